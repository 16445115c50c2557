"""`vllm serve` on a real model, with vLLM's own defaults, which spawn every process."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from shardload import export_checkpoint
from tests.engines.vllm.rig import FORKING
from tests.servers import free_ports

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ONLINE = {name: each for name, each in os.environ.items() if name not in (*FORKING, "HF_HUB_OFFLINE")}


@pytest.fixture(scope="module")
def granite():
    script = f"import huggingface_hub as hub; print(hub.snapshot_download({GRANITE!r}))"
    download = subprocess.run([sys.executable, "-c", script], env=ONLINE, capture_output=True, text=True)
    if download.returncode:
        pytest.skip(f"{GRANITE} cannot be downloaded: {download.stderr.splitlines()[-1]}")
    return Path(download.stdout.splitlines()[-1])


@contextmanager
def served(model, log, *flags):
    """Yield a function that completes a prompt over HTTP."""
    (port,), opener = free_ports(1), build_opener(ProxyHandler({}))
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--load-format", "shardload", "-tp", "2", "--enable-expert-parallel", "--max-model-len", "64", *flags]
    with log.open("w") as output:
        environment = ONLINE | {"OMP_NUM_THREADS": "1"}
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)

    def complete(prompt):
        body = json.dumps({"prompt": prompt, "max_tokens": 2, "temperature": 0}).encode()
        request = Request(f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"})
        return json.load(opener.open(request, timeout=300))["choices"][0]["text"]

    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield complete
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the group is the server's own
        server.wait()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("bits", [16, 3])
def test_granite_answers_and_each_rank_reads_about_half(bits, granite, tmp_path):
    model, flags, log = GRANITE, [], tmp_path / "log"
    if bits == 3:
        model, flags = tmp_path / "w3a16", ["--config-format", "shardload"]
        export_checkpoint(granite, model, "w3a16", group_size=32, symmetric=False)
    with served(model, log, "--enforce-eager", *flags) as complete:
        assert "Paris" in complete("The capital of France is")
    shares = [float(each) for each in re.findall(r"shardload: rank \d read .* \(([\d.]+)%", log.read_text())]
    assert len(shares) == 2
    assert max(shares) <= 55
    assert ("widened to int4-g32-asym" in log.read_text()) == (bits == 3)
