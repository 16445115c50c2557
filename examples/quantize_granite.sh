#!/usr/bin/env bash
# Quantize Granite 3.1 1B-A400M from the Hub (2.7 GB is read) on two ranks, to W3A16 unless options say otherwise:
#   examples/quantize_granite.sh granite-w3a16 [--format w8a16] [options of shardload.export]
# MODEL names another Granite MoE's Hub id or folder.
set -euo pipefail
[[ $# -ge 1 ]] || { echo "usage: $0 FOLDER [options of shardload.export]" >&2; exit 2; }
source "$(dirname "$0")/../launch/environment.sh"
exec torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  -m shardload.export "${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}" "$1" --format w3a16 "${@:2}"
