#!/usr/bin/env bash
# Run the tests that depend on other libraries against the oldest versions that pyproject.toml admits.
# They get an environment of their own, which shares only .venv's torch. Arguments go to pytest, in place of the list.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh

oldest=$PWD/.venv/oldest
wanted=$(cat .venv/shardload.stamp tests/oldest.sh tests/oldest.txt | cksum)
if [[ "$(cat "$oldest/shardload.stamp" 2>/dev/null)" != "$wanted" ]]; then
  echo "Setting up $oldest" >&2
  .venv/bin/python -m venv --clear "$oldest"
  packages=$(cd .venv && echo lib/python*/site-packages)
  ln -s "$PWD/.venv/$packages"/{torch,torchgen,functorch,torch-*.dist-info} "$oldest/$packages"
  printf '#!/bin/sh\nexec "%s" -m torch.distributed.run "$@"\n' "$oldest/bin/python" >"$oldest/bin/torchrun"
  chmod +x "$oldest/bin/torchrun"
  "$oldest/bin/python" -m pip install --quiet -c constraints.txt -c tests/oldest.txt --editable '.[test]' >&2
  echo "$wanted" >"$oldest/shardload.stamp"
fi

if (($# == 0)); then
  set -- tests/test_{versions,loading,packed,export,remote,hub,into,pretrained}.py \
    tests/test_references.py::test_agrees_with_the_independent_decoders
fi
export PATH="$PWD/.venv/seaweedfs/bin:$PATH"
exec "$oldest/bin/python" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
