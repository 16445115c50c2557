#!/usr/bin/env bash
# Load a checkpoint on RANKS processes of this machine:
#   launch/one_node.sh RANKS CKPT [--tp N] [--ep N] [--verify] ...
set -euo pipefail
[[ $# -ge 2 ]] || { echo "usage: $0 RANKS CKPT [options of shardload.load]" >&2; exit 2; }
# The active environment's torchrun, or else the one that setup.sh installed.
[[ -n "${VIRTUAL_ENV:-}" ]] || PATH="$(cd "$(dirname "$0")/.." && pwd)/.venv/bin:$PATH"
# shardload shares out the cores itself. Setting this only spares torchrun's notice about it.
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
# Port 0 takes any free one, so that jobs on one machine do not collide.
exec torchrun --nproc-per-node "$1" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  -m shardload.load "${@:2}"
