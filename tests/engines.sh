#!/usr/bin/env bash
# Set up vLLM and SGLang for a CPU, and test the plugins on them: tests/engines.sh [vllm|sglang [PYTEST ARGUMENTS]]
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/environment.sh
export PATH="$PWD/.venv/seaweedfs/bin:$PATH"

for engine in ${1:-vllm sglang}; do
  "tests/engines/$engine/setup.sh"
  ".venv/$engine/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "tests/engines/$engine" "${@:2}"
done
