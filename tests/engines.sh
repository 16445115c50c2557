#!/usr/bin/env bash
# Set up vLLM and SGLang for a CPU, and test the plugins on them.
#   tests/engines.sh [--all] [vllm|sglang [PYTEST ARGUMENTS]]
# The older of vLLM's two releases gets only the tests marked `both_releases`, unless --all is given.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/environment.sh
export PATH="$PWD/.venv/seaweedfs/bin:$PATH"

marks=both_releases
if [[ ${1:-} == --all ]]; then
  marks=''
  shift
fi

run_tests() {
  ".venv/$engine/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "tests/engines/$engine" "$@"
}

for engine in ${1:-vllm sglang}; do
  "tests/engines/$engine/setup.sh"
  run_tests "${@:2}"
  if [[ $engine == vllm ]]; then
    # pytest exits with 5 if the arguments select none of those tests.
    PYTHONPATH="$PWD/.venv/vllm/older${PYTHONPATH:+:$PYTHONPATH}" run_tests -m "$marks" "${@:2}" || (($? == 5 && $# > 1))
  fi
done
