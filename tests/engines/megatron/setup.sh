#!/usr/bin/env bash
# Put two releases of megatron-core under .venv/megatron, with none of their requirements but einops.
# They are no environment: cpu_shim.py adds one to the path of whichever Python runs the tests.
set -euo pipefail
cd "$(dirname "$0")/../../.."
launch/setup.sh

for release in 0.21.0 0.16.1; do
  folder=.venv/megatron/$release
  [[ ! -d $folder ]] || continue
  echo "Setting up $folder" >&2
  rm -rf "$folder.partial"
  # 0.21 asks for Python 3.12. cpu_shim.py adds the two things that 3.11 lacks.
  .venv/bin/python -m pip install --quiet --no-compile --no-deps --target "$folder.partial" \
    --python-version 3.12 --ignore-requires-python --only-binary :all: "megatron-core==$release" einops==0.8.2 >&2
  mv "$folder.partial" "$folder"
done
