#!/usr/bin/env bash
# Load a checkpoint on RANKS processes of this machine:
#   launch/one_node.sh RANKS CKPT [--tp N] [--ep N] [--verify] ...
set -euo pipefail
[[ $# -ge 2 ]] || { echo "usage: $0 RANKS CKPT [options of shardload.load]" >&2; exit 2; }
source "$(dirname "$0")/environment.sh"
# Port 0 takes any free one, so that jobs on one machine do not collide.
exec torchrun --nproc-per-node "$1" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  -m shardload.load "${@:2}"
