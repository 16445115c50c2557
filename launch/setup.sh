#!/usr/bin/env bash
# Make .venv, and install shardload into it with its native kernel and its test tools.
# Does nothing while the requirements and the C sources are unchanged. PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$({ pwd; cat pyproject.toml setup.py constraints.txt shardload/*/csrc/*; } | cksum)
if [[ "$(cat .venv/shardload.stamp 2>/dev/null)" == "$wanted" ]] && compgen -G 'shardload/kernels/_native*.so' >/dev/null; then
  exit 0
fi

echo "Setting up .venv; the first time takes a few minutes." >&2
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
# torch comes first, so that no other package's range picks its build.
.venv/bin/python -m pip install --quiet --constraint constraints.txt torch >&2
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]' >&2
echo "$wanted" >.venv/shardload.stamp
