#!/usr/bin/env bash
# Run the tests that depend on other libraries against the oldest versions that pyproject.toml admits. Then run those of
# sharded models against the oldest transformers that has them. Arguments go to pytest, in place of both lists.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
source tests/environment.sh

# run_with NAME SED_SCRIPT TEST...: test in an environment that has the versions of oldest.txt, as the script edits them.
run_with() {
  edit=$2
  environment "$1" tests/oldest.sh tests/oldest.txt
  "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "${@:3}"
}

install_packages() {
  sed -E "$edit" tests/oldest.txt >"$venv/constraints.txt"
  pip_install --constraint "$venv/constraints.txt" 'shardload[test]'
}

core=(
  tests/test_versions.py tests/storage/test_{remote,hub}.py tests/sharding/test_{loading,packed}.py
  tests/exporting/test_export.py tests/sync/test_{load_into,tied_heads}.py tests/models/test_{into,keywords,buffers}.py
  tests/formats/test_references.py::test_agrees_with_the_independent_decoders tests/stores/test_changes.py
)
sharded=(tests/test_versions.py tests/training/test_{pretrained,packed_models}.py)
run_with oldest '' "${@:-${core[@]}}"
run_with oldest-sharded 's/^(transformers)==.*/\1==5.16.1/; s/^(compressed-tensors)==.*/\1==0.18/' "${@:-${sharded[@]}}"
