#!/usr/bin/env bash
# On a machine with a GPU, in an environment with a CUDA build of torch and shardload's dev extra:
# the GPU tests, then the GPU benchmark. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This torch sees no GPU.")'
python -m pytest --numprocesses auto --maxprocesses 8 tests/kernels/test_gpu.py "$@"
python benchmarks/gpu.py
