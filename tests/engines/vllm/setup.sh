#!/usr/bin/env bash
# Make .venv/vllm, in which vLLM's own wheel runs on a CPU. cpu_shim puts plain torch in place of its compiled operators.
set -euo pipefail
cd "$(dirname "$0")/../../.."
launch/setup.sh
source tests/environment.sh

install_packages() {
  pip_install --no-deps vllm==0.35.0 xgrammar==0.2.9
  # These are vLLM's requirements, without its torch and whatever needs a GPU.
  "$venv/bin/python" - >"$venv/requirements.txt" <<'PY'
import re
from importlib.metadata import requires

gpu = r"torch|pynvvideo|flashinfer|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor|quack-|tokenspeed-|humming-|xgrammar"
print(*(line for line in requires("vllm") if "extra ==" not in line and not re.match(gpu, line, re.I)), sep="\n")
PY
  pip_install --requirement "$venv/requirements.txt" 'shardload[test]' --editable tests/engines/vllm/cpu_shim
}
environment vllm tests/engines/vllm/setup.sh
