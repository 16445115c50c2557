#!/usr/bin/env bash
# Load a checkpoint on several nodes. Run this once on each, with its own NODE_RANK:
#   launch/nodes.sh NODES NODE_RANK FIRST_NODE:PORT RANKS_PER_NODE CKPT [--tp N] [--ep N] ...
# CKPT may be another folder on each node, with only some of the files.
set -euo pipefail
[[ $# -ge 5 ]] || { echo "usage: $0 NODES NODE_RANK FIRST_NODE:PORT RANKS_PER_NODE CKPT [options]" >&2; exit 2; }
source "$(dirname "$0")/environment.sh"
# The first node's torchrun holds two sockets for each rank.
ulimit -Sn "$(ulimit -Hn)" 2>/dev/null || true
# This is torchrun, but it exits with the ranks' status.
exec python -m shardload.cli.nodes --nnodes "$1" --node-rank "$2" --master-addr "${3%:*}" --master-port "${3##*:}" \
  --nproc-per-node "$4" -m shardload.load "${@:5}"
