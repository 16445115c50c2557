#!/usr/bin/env bash
# Install the last commit as a user would, from a wheel and from a git URL, each in a new environment outside the
# checkout. There, verify a load on two ranks, and run the README's first recipe as it is written, which downloads a
# small model and serves it on port 8000 of loopback.
#   tests/installs.sh [wheel] [git]
# VLLM_VENV names an environment that tests/engines/vllm/setup.sh has made already.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -n ${VLLM_VENV:-} ]] || tests/engines/vllm/setup.sh
checkout=$PWD commit=$(git rev-parse HEAD) vllm_needs=$(realpath "${VLLM_VENV:-.venv/vllm}/requirements.txt")
read -ra vllm < <(grep -o 'vllm==.*' tests/engines/vllm/setup.sh)

work=$(mktemp -d)
server=''
trap '[[ -z $server ]] || kill -- "-$server"; rm -rf "$work"' EXIT
mkdir "$work/source"
git archive "$commit" | tar -x -C "$work/source"
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo no_proxy=127.0.0.1${no_proxy:+,$no_proxy}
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

# readme HEADING NUMBER: print that block of bash, counted from the heading.
readme() {
  awk -v heading="$1" -v wanted="$2" '
    $0 == heading { found = 1 }
    /^```$/ { inside = 0 }
    inside && count == wanted
    found && /^```bash/ { inside = 1; count++ }' source/README.md
}

first_recipe() {
  local -x PATH=$work/$way/bin:$PATH
  expect '^Wrote build/smol-int4' bash -ec "$(readme '## Five jobs' 1)"
  : >server.log
  setsid bash -ec "$(readme '### Serve' 1)" >server.log 2>&1 &
  server=$!
  until grep -q 'Application startup complete' server.log; do
    kill -0 "$server" || { cat server.log >&2 && exit 1; }
    sleep 1
  done
  grep 'shardload: rank 0 read' server.log
  expect Paris bash -ec "$(readme '### Serve' 2)"
  kill -- "-$server"
  wait "$server" || true
  server=''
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
  first_recipe
  rm -rf "$way" build
  echo "$way: the install works."
done
