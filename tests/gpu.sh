#!/usr/bin/env bash
# Run the GPU tests on this machine's GPUs, and print a report to paste into a bug:
#   tests/gpu.sh [--simulated] [PYTEST ARGUMENTS]
# It needs an environment with a CUDA build of torch and shardload's dev extra.
set -euo pipefail
cd "$(dirname "$0")/.."
exec python -m tests.gpu_report "$@"
