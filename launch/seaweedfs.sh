#!/usr/bin/env bash
# Install SeaweedFS, the S3 server that the tests start on loopback, from conda-forge into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -x .venv/seaweedfs/bin/weed ]] || command -v weed >/dev/null; then
  exit 0
fi
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "Installing SeaweedFS needs micromamba, mamba or conda. Or put its \`weed\` on the PATH." >&2
  exit 1
}
"$conda" create --yes --quiet --prefix "$PWD/.venv/seaweedfs" --override-channels --channel conda-forge seaweedfs >&2
