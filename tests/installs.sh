#!/usr/bin/env bash
# Install the last commit as a user would, from a wheel and from a git URL, each in a new environment outside the
# checkout. There, run the main job on two ranks, and then have vLLM load a model through the plugin.
#   tests/installs.sh [wheel] [git]
# VLLM_VENV names an environment that tests/engines/vllm/setup.sh has made already.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -n ${VLLM_VENV:-} ]] || tests/engines/vllm/setup.sh
checkout=$PWD commit=$(git rev-parse HEAD) vllm_needs=$(realpath "${VLLM_VENV:-.venv/vllm}/requirements.txt")
read -ra vllm < <(grep -o 'vllm==.*' tests/engines/vllm/setup.sh)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
git archive "$commit" | tar -x -C "$work/source"
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 VLLM_CACHE_ROOT=$work/cache TORCHDYNAMO_DISABLE=1

pip_install() {
  "$way/bin/pip" install --quiet --no-compile --no-warn-conflicts --constraint source/constraints.txt "$@"
}

# expect PATTERN COMMAND...: the command must succeed and print the pattern.
expect() {
  if "${@:2}" >log 2>&1 && grep -E "$1" log; then return; fi
  cat log >&2
  echo "$way: '${*:2}' failed or did not print '$1'." >&2
  exit 1
}

for way in ${*:-wheel git}; do
  "${PYTHON:-python3}" -m venv "$way"
  pip_install torch # first, so that no other package's range picks its build
  case $way in
    wheel) "$way/bin/pip" wheel --quiet --no-deps --wheel-dir dist ./source && pip_install dist/shardload-*.whl ;;
    git) pip_install "git+file://$checkout@$commit" ;;
    *) echo "usage: $0 [wheel] [git]" >&2 && exit 2 ;;
  esac
  expect "^$work/$way/" "$way/bin/python" -c 'import shardload; print(shardload.__file__)'
  expect '^shardload [0-9]' "$way/bin/shardload" --version

  expect '^Wrote' "$way/bin/python" source/examples/make_tiny_moe.py "$way-tiny"
  expect '^Verified: all' "$way/bin/torchrun" --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
    --local-addr 127.0.0.1 -m shardload.load "$way-tiny" --tp 2 --ep 2 --device cpu --verify --generate Hello
  grep 'kernel native-' log # the C kernel was built and installed

  pip_install --no-deps "${vllm[@]}"
  pip_install --requirement "$vllm_needs" source/tests/engines/vllm/cpu_shim
  expect 'shardload: rank 0 read' env VLLM_ENABLE_V1_MULTIPROCESSING=0 "$way/bin/python" -c "
from vllm import LLM
LLM('$way-tiny', load_format='shardload', config_format='shardload', enforce_eager=True, max_model_len=64)"
  rm -rf "$way"
  echo "$way: the install works."
done
