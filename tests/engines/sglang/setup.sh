#!/usr/bin/env bash
# Make .venv/sglang, in which SGLang's own wheel loads and serves models on a CPU. stubs.py stands in for what is left out.
set -euo pipefail
cd "$(dirname "$0")/../../.."
launch/setup.sh
source tests/environment.sh

install_packages() {
  # SGLang imports Triton everywhere.
  ln -s "$PWD"/.venv/lib/python*/site-packages/triton{,-*.dist-info} "$venv"/lib/python*/site-packages
  pip_install --no-deps sglang==1.0.1
  pip_install transformers==5.19.0 compressed-tensors==0.18.0 tokenizers==0.23.2 openai==2.8.0 \
    'meteorjson>=3.13,<4' 'pillow<13' aiohttp einops fastapi pybase64 python-multipart pyzmq requests setproctitle \
    'uvicorn>=0.51' uvloop 'shardload[test]'
}
environment sglang tests/engines/sglang/setup.sh
