#!/usr/bin/env bash
# Run the tests that depend on torch with its oldest admitted release, with the oldest that runs sharded models, and
# with the newest that pip offers. TORCHES picks others, as in TORCHES="2.13.0 newest".
# Each gets an environment of about 5 GB in .venv, so CI does not run this.
# Arguments go to pytest, in place of the list.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of processes, and each would compile what it imports
packages=$(cd .venv && echo lib/python*/site-packages)

if (($# == 0)); then
  set -- -m 'not slow' tests/test_versions.py tests/sharding/test_{loading,packed}.py tests/core/test_exchange.py \
    tests/checkpoint/test_{groups,from_tensors,dcp_folders}.py tests/ranks/test_{joining,failures}.py \
    tests/exporting/test_export.py tests/sync/test_{sync,layouts}.py tests/models/test_{into,dtensors}.py \
    tests/training/test_{pretrained,training,lora}.py
fi

status=0
for release in ${TORCHES:-2.11.0 2.12.0 newest}; do
  venv=$PWD/.venv/torch-$release
  [[ -d $venv ]] || .venv/bin/python -m venv "$venv"
  requirement=torch==$release
  [[ $release != newest ]] || requirement=torch
  ln -sfn "$PWD/.venv/$packages"/*shardload* --target-directory "$venv/$packages"
  "$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts --upgrade "$requirement" >&2
  "$venv/bin/python" -m pip install --quiet --no-compile "$requirement" 'shardload[test]' >&2
  "$venv/bin/python" -c 'import torch; print("Testing with torch", torch.__version__)'
  "$venv/bin/python" -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal "$@" || status=1
done
exit "$status"
