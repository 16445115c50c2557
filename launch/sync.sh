#!/usr/bin/env bash
# On a CPU, one job trains a tiny MoE with FSDP2, and a second serves it at 4 bits: launch/sync.sh [FOLDER [PORT]]
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -n ${VIRTUAL_ENV:-} ]] || { launch/setup.sh && source .venv/bin/activate; }
folder=${1:-build/tiny-sync} address=tcp://127.0.0.1:${2:-29600} steps=5

python examples/make_tiny_moe.py "$folder/source"
python -m shardload export "$folder/source" "$folder/w4a16" --format w4a16 --overwrite >/dev/null

job=(torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node 2)
"${job[@]}" examples/sync_server.py "$folder/w4a16" "$address" 2 "$steps" &
server=$!
trap 'kill "$server" 2>/dev/null || true' EXIT
"${job[@]}" examples/sync_trainer.py "$folder/w4a16" "$address" 2 "$steps"
wait "$server"
