#!/usr/bin/env bash
# Install Azurite, the Azure Blob Storage server that the tests start on loopback, from npm into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -x .venv/azurite/node_modules/.bin/azurite-blob ]] || command -v azurite-blob >/dev/null; then
  exit 0
fi
command -v npm >/dev/null || {
  echo "Installing Azurite needs Node.js and npm. Or put its \`azurite-blob\` on the PATH." >&2
  exit 1
}
# Later releases do not run on Node.js 20.
npm install --prefix "$PWD/.venv/azurite" --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.35.0 >&2
