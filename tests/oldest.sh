#!/usr/bin/env bash
# Run the tests that depend on other libraries against the oldest versions that pyproject.toml admits.
# Arguments go to pytest, in place of the list.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
source tests/environment.sh

install_packages() {
  pip_install --constraint tests/oldest.txt 'shardload[test]'
}
environment oldest tests/oldest.sh tests/oldest.txt

if (($# == 0)); then
  set -- tests/test_versions.py tests/storage/test_{remote,hub}.py tests/sharding/test_{loading,packed}.py \
    tests/exporting/test_export.py tests/models/test_{into,keywords,buffers}.py \
    tests/training/test_{pretrained,packed_models}.py tests/formats/test_references.py::test_agrees_with_the_independent_decoders
fi
export PATH="$PWD/.venv/seaweedfs/bin:$PATH"
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
