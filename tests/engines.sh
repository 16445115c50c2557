#!/usr/bin/env bash
# Set up vLLM, SGLang and megatron-core for a CPU, and test shardload with each.
#   tests/engines.sh [--all] [vllm|sglang|megatron [PYTEST ARGUMENTS]]
# The older of vLLM's two releases gets only the tests marked `both_releases`, unless --all is given.
# The older of megatron-core's always gets only those.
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
  "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "tests/engines/$engine" "$@"
}

for engine in ${1:-vllm sglang megatron}; do
  "tests/engines/$engine/setup.sh"
  python=.venv/$engine/bin/python
  [[ $engine != megatron ]] || python=.venv/bin/python
  [[ $engine != vllm ]] || tests/engines/megatron/setup.sh # one of its tests has a Megatron trainer
  run_tests "${@:2}"
  # pytest exits with 5 if the arguments select none of the older release's tests.
  if [[ $engine == vllm ]]; then
    PYTHONPATH="$PWD/.venv/vllm/older${PYTHONPATH:+:$PYTHONPATH}" run_tests -m "$marks" "${@:2}" || (($? == 5 && $# > 1))
  elif [[ $engine == megatron ]]; then
    MEGATRON_RELEASE=0.16.1 run_tests -m both_releases "${@:2}" || (($? == 5 && $# > 1))
  fi
done
