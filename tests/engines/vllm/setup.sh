#!/usr/bin/env bash
# Make .venv/vllm, in which vLLM's own wheel runs on a CPU. cpu_shim puts plain torch in place of its compiled operators.
# The older release shares its packages, and runs with .venv/vllm/older on PYTHONPATH.
set -euo pipefail
cd "$(dirname "$0")/../../.."
launch/setup.sh
source tests/environment.sh

install_packages() {
  pip_install --no-deps vllm==0.36.0 xgrammar==0.2.9
  pip_install --no-deps --target "$venv/older" vllm==0.35.0
  # These are the requirements of both, without their torch and whatever needs a GPU.
  "$venv/bin/python" - "$venv/older" >"$venv/requirements.txt" <<'PY'
import re
import sys
from importlib.metadata import distributions

gpu = r"torch|pynvvideo|flashinfer|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor|quack-|tokenspeed-|humming-|xgrammar"
for release in distributions(name="vllm", path=[sys.argv[1], *sys.path]):
    for line in release.requires:
        if "extra ==" not in line and not re.match(gpu, line, re.I):
            print(line)
PY
  pip_install --requirement "$venv/requirements.txt" 'shardload[test]' trl==1.21.0 datasets \
    --editable tests/engines/vllm/cpu_shim
}
environment vllm tests/engines/vllm/setup.sh
