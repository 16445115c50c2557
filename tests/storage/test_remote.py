"""The Hub, web servers and S3, by byte range."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist

from shardload import (
    CheckpointError,
    Layout,
    ShardloadError,
    export_checkpoint,
    from_pretrained,
    load_shard,
    open_checkpoint,
)
from shardload.cli.main import main
from shardload.storage import fetching
from tests.support.checking import assert_same_weights, own_threads, read_all
from tests.support.making import DOWN, edited_tensors, split_in_two
from tests.support.ranks import on_ranks
from tests.support.servers import COMMIT, point_hub_at, web_server

TOKEN = "hf_a_secret_token"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(fetching, "FIRST_PAUSE_SECONDS", 0.001)
    yield
    assert not own_threads()


@pytest.fixture
def server(own_moe, tmp_path, monkeypatch):
    with web_server(split_in_two(own_moe)) as running:
        point_hub_at(running.url, tmp_path / "cache", monkeypatch.setattr)
        yield running


@pytest.fixture(params=["web", "hub"])
def source(request, server):
    return f"{server.url}/files" if request.param == "web" else "org/model"


def test_a_rank_fetches_only_its_own_bytes_in_few_requests(source, server, moe):
    checkpoint = open_checkpoint(source)
    stored = sum(weight.stored_bytes for weight in checkpoint.weights.values())
    assert server.sent < stored / 4
    server.sent, server.requests[:] = 0, []
    shard = load_shard(checkpoint, Layout(tp=2, ep=2), rank=1)
    assert_same_weights(shard.tensors, load_shard(moe, Layout(tp=2, ep=2), rank=1).tensors)
    assert server.sent == shard.report.bytes_read < 0.6 * stored
    assert len(server.requests) < 1.2 * len(shard.tensors)


def test_requests_are_concurrent_and_bounded(source, server, monkeypatch):
    checkpoint, server.delay = open_checkpoint(source), 0.05
    monkeypatch.setattr(fetching, "REQUESTS_AT_ONCE", 6)
    load_shard(checkpoint, Layout(tp=2), rank=0)
    assert 2 <= server.most_at_once <= 6


@pytest.mark.parametrize("fault", [503, 429, "reset", "cut", "short", "shifted"])
def test_a_passing_fault_is_retried_and_a_lasting_one_is_named(fault, source, server, moe):
    rng = random.Random(0)
    server.fault = lambda name: fault if rng.random() < 0.12 else None
    checkpoint = open_checkpoint(source)
    assert_same_weights(
        load_shard(checkpoint, Layout(tp=2), rank=0).tensors, load_shard(moe, Layout(tp=2), rank=0).tensors
    )
    server.fault = lambda name: fault
    with pytest.raises(CheckpointError, match=r"model-0000\d-of-00002.safetensors could not be fetched in 8 attempts"):
        checkpoint.read(DOWN)


def test_a_server_that_ignores_ranges_is_refused(source, server):
    checkpoint, server.fault = open_checkpoint(source), lambda name: "whole"
    with pytest.raises(CheckpointError, match=r"(?i)range"):
        checkpoint.read(DOWN)


def test_an_object_that_changes_is_an_error(server):
    checkpoint = open_checkpoint(f"{server.url}/files/")
    for path in server.folder.glob("*.safetensors"):
        path.write_bytes(path.read_bytes())
    with pytest.raises(CheckpointError, match="has changed since the checkpoint was opened"):
        checkpoint.read(DOWN)


def test_what_is_missing_is_named(source, server):
    (server.folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"model-00002-of-00002\.safetensors is missing"):
        open_checkpoint(source)
    with pytest.raises(CheckpointError, match=r"does not exist|is missing"):
        open_checkpoint(source + "x")


def test_ctrl_c_ends_a_load_that_waits_for_a_stalled_server(source, server):
    checkpoint, waiting = open_checkpoint(source), threading.Event()

    def stall(name):
        if not waiting.is_set():
            waiting.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "stall"

    server.fault = stall
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        load_shard(checkpoint, Layout(), staging_bytes=1 << 20)
    signal.signal(signal.SIGINT, previous)


def test_signed_addresses_and_passwords_reach_no_message(moe, capsys):
    with web_server(moe) as server:
        address = server.url.replace("//", "//user:hunter22@") + f"/signed/model.safetensors?{server.signature}"
        checkpoint = open_checkpoint(address)
        texts = [repr(checkpoint), repr(load_shard(checkpoint, Layout()).report)]
        for fault in (403, 404, 500, "reset"):
            server.fault = lambda name, fault=fault: fault
            with pytest.raises(CheckpointError) as caught:
                checkpoint.read(DOWN)
            texts += traceback.format_exception(caught.value)
        assert main(["inspect", address]) == main(["inspect", "x", address]) == 2
    said = " ".join([*texts, *capsys.readouterr()])
    assert "/signed/model.safetensors" in said
    assert "hunter22" not in said
    assert "signature-1" not in said


def test_the_token_goes_to_the_hub_alone_and_a_signed_address_is_reused_until_it_expires(server, moe):
    with web_server(server.folder) as cdn:
        server.token, server.cdn = TOKEN, cdn
        with pytest.raises(CheckpointError, match="private or gated") as caught:
            open_checkpoint("org/model", token=TOKEN.upper())
        assert TOKEN.upper() not in "".join(traceback.format_exception(caught.value))
        checkpoint = open_checkpoint("org/model", token=TOKEN, revision="v1")
        asked = len(server.requests)
        assert_same_weights(read_all(checkpoint), read_all(open_checkpoint(moe)))
        assert len(server.requests) == asked
        cdn.signature = "signature-2"
        assert torch.equal(checkpoint.read(DOWN), open_checkpoint(moe).read(DOWN))
        assert {token for _, token in cdn.requests} == {None}
    with pytest.raises(CheckpointError, match="no revision 'v2'"):
        open_checkpoint("org/model", token=TOKEN, revision="v2")


def test_the_cache_is_used_and_is_enough_offline(server, moe, tmp_path, monkeypatch):
    open_checkpoint("org/model")
    cached = tmp_path / "cache" / "models--org--model" / "snapshots" / COMMIT
    shutil.copytree(server.folder, cached)
    server.requests.clear()
    expected = load_shard(moe, Layout()).tensors
    assert_same_weights(load_shard("org/model", Layout()).tensors, expected)
    assert all(path.startswith("/api/") for path, _ in server.requests)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    server.requests.clear()
    assert_same_weights(load_shard("org/model", Layout()).tensors, expected)
    with pytest.raises(CheckpointError, match="offline, it must be in the local cache"):
        open_checkpoint("org/other")
    assert not server.requests


def load_from_hub(rank, url, cache):
    point_hub_at(url, cache)
    shard = load_shard("org/model", Layout(tp=2), group=dist.group.WORLD)
    return shard.tensors, shard.report.bytes_read


def test_ranks_pin_the_revision_once_and_fetch_each_byte_once(server, moe, tmp_path):
    results = on_ranks(2, load_from_hub, server.url, tmp_path / "cache")
    for rank, (tensors, _) in enumerate(results):
        assert_same_weights(tensors, load_shard(moe, Layout(tp=2), rank=rank).tensors)
    assert sum(path.startswith("/api/models") for path, _ in server.requests) == 2
    assert server.sent < 1.02 * sum(path.stat().st_size for path in server.folder.iterdir())


def test_models_exports_and_commands_take_remote_sources(source, server, moe, tmp_path, capsys):
    (server.folder / "generation_config.json").write_text('{"max_new_tokens": 7}')
    model = from_pretrained(source, device="cpu")
    assert_same_weights(model.state_dict(), from_pretrained(moe, device="cpu").state_dict())
    assert model.generation_config.max_new_tokens == 7
    export_checkpoint(source, tmp_path / "out", "bf16")
    assert_same_weights(read_all(open_checkpoint(tmp_path / "out")), read_all(open_checkpoint(moe)))
    assert (tmp_path / "out" / "generation_config.json").exists()
    server.sent = 0
    assert main(["plan", source, "--tp=2", "--json"]) == 0
    assert server.sent < json.loads(capsys.readouterr().out)["ranks"][0]["bytes_read"] / 3
    assert main(["load", source, "--verify"]) == 2


def test_a_deep_check_compares_with_the_hubs_checksums(moe, own_moe, tmp_path, monkeypatch, capsys):
    with web_server(moe) as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        assert main(["check", "org/model", "--deep"]) == 0
        with edited_tensors(own_moe) as tensors:
            tensors[f"{DOWN}_packed"][0, 0] += 1
        cached = shutil.copytree(own_moe, tmp_path / "cache" / "models--org--model" / "snapshots" / COMMIT)
        data = (own_moe / "model.safetensors").read_bytes()
        original = (moe / "model.safetensors").read_bytes()
        header = 8 + int.from_bytes(original[:8], "little")
        (cached / "model.safetensors").write_bytes(original[:header] + data[header - len(original) :])
        assert main(["check", "org/model"]) == 0
        assert main(["check", "org/model", "--deep"]) == 1
    assert "has the SHA-256" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"token": 7}, "`token` must be"),
        ({"token": b"hf_secret"}, "`token` must be"),
        ({"token": "hf_secret\n"}, "`token` is empty, or has"),
        ({"token": "hf_secret\u2026"}, "`token` is empty, or has"),
        ({"revision": 1}, "`revision` must be"),
        ({"revision": "../../escape"}, "`revision` must be"),
        ({"revision": "a\0"}, "`revision` must be"),
        ({"cache": "false"}, "`cache` must be"),
        ({"storage_options": "hf_secret"}, "`storage_options` must be"),
        ({"storage_options": {1: 2}}, "keys of `storage_options`"),
        ({"source": "~a\0b"}, "source .* has a NUL"),
        ({"source": b"org/model"}, "A source is"),
        ({"source": "org/a--b"}, "is no Hub id"),
        ({"source": "{url}/files", "cache": True}, "Leave out `cache`"),
        ({"source": "{url}/files", "storage_options": {"client_options": 3}}, "cannot be opened"),
        ({"source": "{url}/files", "storage_options": {"unheard_of": 3}}, "unheard_of"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, said, server, tmp_path):
    source = arguments.get("source", "org/model")
    with pytest.raises(CheckpointError, match=said) as caught:
        open_checkpoint(**arguments | {"source": source.format(url=server.url) if isinstance(source, str) else source})
    assert "hf_secret" not in str(caught.value)
    assert not server.requests
    assert not (tmp_path / "cache").exists()


def test_read_refuses_what_is_no_name_box_dtype_or_device(moe):
    checkpoint = open_checkpoint(moe)
    for name in ([DOWN], {DOWN}, None, 0):
        with pytest.raises(CheckpointError, match="`name` must be"):
            checkpoint.read(name)
    for argument in ("box", "dtype", "device"):
        for value in ("x", [[]], {}, 1.5, torch.zeros(3)):
            with pytest.raises(ShardloadError, match=argument):
                checkpoint.read(DOWN, **{argument: value})


def test_a_relative_source_is_refused_once_the_working_folder_is_deleted(own_moe, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    for source in (".", f"../{own_moe.name}"):
        with pytest.raises(CheckpointError, match="working folder has been deleted"):
            open_checkpoint(source)
    assert DOWN in open_checkpoint(own_moe).weights


def test_files_that_differ_have_different_versions(server, tmp_path):
    """Even with one name, size and modification time."""
    name = "model-00002-of-00002.safetensors"
    other = shutil.copytree(server.folder, tmp_path / "other")
    data, status = (other / name).read_bytes(), (other / name).stat()
    versions = [open_checkpoint(other).files[name].version]
    (other / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(other / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    with web_server(other) as second:
        sources = (other, f"{server.url}/files", f"{second.url}/files")
        versions += [open_checkpoint(source).files[name].version for source in sources]
    assert len(set(versions)) == 4


# anyio warns if it is cancelled just as it connects.
PYTHON = (sys.executable, "-Wignore:coroutine 'connect_tcp")
ABANDONS = """
import sys, shardload
streams = [shardload.open_checkpoint(source).stream() for source in sys.argv[1:]]
for stream in streams:
    next(stream)
sys.exit(7)
"""


def hub_variables(server, tmp_path):
    own = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "cache")}
    return os.environ | own | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}


def test_an_abandoned_stream_leaves_the_exit_and_its_status_alone(own_moe, tmp_path):
    with edited_tensors(own_moe) as tensors:
        tensors.update({f"extra.{number}": torch.zeros(24 << 20, dtype=torch.uint8) for number in range(4)})
    with web_server(own_moe) as server:
        command = [*PYTHON, "-c", ABANDONS, f"{server.url}/files", "org/model", own_moe]
        result = subprocess.run(command, capture_output=True, timeout=300, env=hub_variables(server, tmp_path))
    assert (result.returncode, result.stderr) == (7, b"")


STALLED = """
import sys, shardload
from shardload.storage.fetching import Fetcher
files = [next(iter(shardload.open_checkpoint(source).files.values())) for source in sys.argv[1:]]
print(flush=True)
input()
Fetcher().start([(file, 0, memoryview(bytearray(9))) for file in files])
input()
sys.exit(7)
"""


def test_a_read_from_a_stalled_server_leaves_the_exit_alone(server, tmp_path):
    command, stalled = [*PYTHON, "-c", STALLED, f"{server.url}/files", "org/model"], threading.Semaphore(0)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, bufsize=0, env=hub_variables(server, tmp_path)) as process:
        try:
            process.stdout.readline()
            server.fault = lambda name: stalled.release() or "stall"
            process.stdin.write(b"\n")
            assert all(stalled.acquire(timeout=120) for _ in range(2))
            assert (process.communicate(b"\n", timeout=120)[1], process.returncode) == (b"", 7)
        finally:
            process.kill()


def in_a_fork(function):
    """What the function returns in a forked child, or the text of its error."""
    receiving, sending = multiprocessing.Pipe(duplex=False)

    def child():
        try:
            sending.send(function())
        except CheckpointError as error:
            sending.send(str(error))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        assert receiving.poll(60), "the child hung"
        return receiving.recv()
    finally:
        process.kill()
        process.join()


def fork_between_loads(rank, url, cache):
    point_hub_at(url, cache)
    web = f"{url}/files"

    def read(source):
        return open_checkpoint(source).read(DOWN).tolist()

    before = in_a_fork(lambda: read(web))
    checkpoint, hub = open_checkpoint(web), open_checkpoint("org/model")
    with fetching.Fetcher() as fetcher:
        reads = [(next(iter(hub.files.values())), 0, memoryview(bytearray(9)))]
        fetcher.read(reads)
        refusals = [in_a_fork(lambda: fetcher.read(reads))]
    refusals += [in_a_fork(partial(read, source)) for source in (web, checkpoint)]
    return [before, *(in_a_fork(partial(read, source)) for source in ("org/model", hub)), read(web)], refusals


def test_a_forked_child_gets_the_right_values_or_an_error_that_names_the_fork(server, moe, tmp_path):
    ((values, refusals),) = on_ranks(1, fork_between_loads, server.url, tmp_path / "cache")
    assert values == [open_checkpoint(moe).read(DOWN).tolist()] * 4
    assert all("a fork" in refusal for refusal in refusals)
