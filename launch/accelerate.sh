#!/usr/bin/env bash
# Load a checkpoint under `accelerate launch`, on RANKS processes of this machine, at least two:
#   launch/accelerate.sh RANKS CKPT [--tp N] [--ep N] ...
# For several nodes, add --num_machines, --machine_rank and --main_process_ip below.
set -euo pipefail
[[ $# -ge 2 ]] || { echo "usage: $0 RANKS CKPT [options of shardload.load]" >&2; exit 2; }
source "$(dirname "$0")/environment.sh"
# --multi_gpu picks accelerate's torchrun launcher, which also serves CPUs.
exec accelerate launch --multi_gpu --num_processes "$1" --num_machines 1 --mixed_precision no --dynamo_backend no \
  --main_process_ip 127.0.0.1 --main_process_port "${PORT:-29500}" -m shardload.load "${@:2}"
