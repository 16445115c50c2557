"""`vllm serve` with vLLM's own defaults, which spawn every process."""

import json
import multiprocessing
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

from shardload import WeightSync, export_checkpoint, from_tensors, join_group
from tests.engines.vllm.rig import FORKING
from tests.support.servers import free_ports, web_server
from tests.support.syncing import exported, train, trainer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ONLINE = {name: setting for name, setting in os.environ.items() if name not in (*FORKING, "HF_HUB_OFFLINE")}


@pytest.fixture(scope="module")
def granite():
    script = f"import huggingface_hub as hub; print(hub.snapshot_download({GRANITE!r}))"
    download = subprocess.run([sys.executable, "-c", script], env=ONLINE, capture_output=True, text=True)
    if download.returncode:
        pytest.skip(f"{GRANITE} cannot be downloaded: {download.stderr.splitlines()[-1]}")
    return Path(download.stdout.splitlines()[-1])


@contextmanager
def served(model, log, *flags, **variables):
    """Yield a function that posts JSON to a path of the server, or with no body gets it."""
    (port,), opener = free_ports(1), build_opener(ProxyHandler({}))
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--load-format", "shardload", "--enforce-eager", "--max-model-len", "64", *flags]
    with log.open("w") as output:
        environment = ONLINE | {"OMP_NUM_THREADS": "1"} | variables
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        return json.load(opener.open(request, timeout=300))

    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the group is the server's own
        server.wait()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("bits", [16, 3])
@pytest.mark.slow
def test_granite_answers_and_each_rank_reads_about_half(bits, granite, tmp_path):
    model, flags, log = GRANITE, [], tmp_path / "log"
    if bits == 3:
        model, flags = tmp_path / "w3a16", ["--config-format", "shardload"]
        export_checkpoint(granite, model, "w3a16", group_size=32, symmetric=False)
    with served(model, log, "-tp", "2", "--enable-expert-parallel", *flags) as ask:
        answer = ask("/v1/completions", prompt="The capital of France is", max_tokens=2, temperature=0)
    assert "Paris" in answer["choices"][0]["text"]
    shares = [float(share) for share in re.findall(r"shardload: rank \d read .* \(([\d.]+)%", log.read_text())]
    assert len(shares) == 2
    assert max(shares) <= 55
    assert ("widened to int4-g32-asym" in log.read_text()) == (bits == 3)


def test_an_update_over_http_resets_the_cache_and_no_secret_is_told(tmp_path):
    state, config = trainer(vocab_size=256, hidden_size=128, head_dim=64, num_hidden_layers=1)
    folder, log = exported(state, config, tmp_path / "model", "bf16"), tmp_path / "log"
    secret, address = "planted-secret", f"tcp://127.0.0.1:{free_ports(1)[0]}"

    def send():
        group = join_group(address, 0, 2, key=secret, timeout=120)
        train(state, 0)
        WeightSync(None, from_tensors(state, config, group=group), group=group, timeout=120).run()

    def cached_tokens(ask):
        answer = ask("/v1/completions", prompt=list(range(50)), max_tokens=1)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    with web_server(folder) as store:
        storage = {"endpoint": store.url, "metadata_endpoint": store.url, "access_key_id": "a"}
        extra = {"source": "s3://models/moe", "storage_options": storage | {"secret_access_key": secret}}
        flags = [
            "--model-loader-extra-config",
            json.dumps(extra),
            "--weight-transfer-config",
            '{"backend": "shardload"}',
        ]
        flags += ["--skip-tokenizer-init", "--enable-prompt-tokens-details"]
        with served(
            folder, log, *flags, VLLM_SERVER_DEV_MODE="1", VLLM_LOGGING_LEVEL="DEBUG", HF_HUB_OFFLINE="1"
        ) as ask:
            assert cached_tokens(ask) == 0 < cached_tokens(ask)
            multiprocessing.get_context("fork").Process(target=send).start()
            info = {"address": address, "rank_offset": 1, "world_size": 2, "key": secret}
            ask("/init_weight_transfer_engine", init_info=info)
            for step in ("/start_weight_update", "/update_weights", "/finish_weight_update"):
                ask(step, update_info={})
            assert cached_tokens(ask) == 0
            reported = ask("/server_info?config_format=json")
    shown = reported["vllm_config"]["load_config"]["model_loader_extra_config"]
    assert shown == {"source": "s3://models/moe", "storage_options": "***"}
    assert "non-default args" in log.read_text()
    assert secret not in f"{reported}{log.read_text()}"
