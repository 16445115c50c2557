#!/usr/bin/env bash
# Set up, make a tiny 3-bit MoE, and load, verify and run it on two gloo ranks.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
source .venv/bin/activate
python examples/make_tiny_moe.py build/tiny-w3a16
launch/one_node.sh 2 build/tiny-w3a16 --tp 2 --ep 2 --device cpu --verify --generate "Random weights say: " --max-new-tokens 8
