"""The Hub as it really behaves: signed addresses, rate limits, refusals, and its cache."""

import logging
import os
import shutil
import signal
import threading
import traceback
from collections import Counter
from hashlib import sha256
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardload import (
    CheckpointError,
    Layout,
    RankError,
    export_checkpoint,
    from_pretrained,
    load_shard,
    open_checkpoint,
)
from shardload.cli.main import main
from shardload.storage import fetching, hub_cache
from tests.support.checking import assert_same_weights, own_threads
from tests.support.making import ROOT, split_in_two
from tests.support.ranks import on_ranks, outcomes
from tests.support.servers import COMMIT, free_ports, point_hub_at, web_server

MODEL, NEXT_COMMIT = "org/model", "b" * 40
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
BARRED = (429, {"RateLimit": '"api";r=0;t=300'})


@pytest.fixture
def hub(own_moe, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(fetching, "REQUEST_BYTES", 4096)  # so that small files take many requests
    with web_server(split_in_two(own_moe)) as server, web_server(own_moe) as server.cdn:
        (own_moe / "vocab.txt").write_text("a side file")
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        server.cache = tmp_path / "cache" / "models--org--model"
        yield server
    assert not own_threads()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def assert_loads(folder, **options):
    stored = {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}
    assert_same_weights(dict(open_checkpoint(MODEL, **options).stream()), stored)


def push_another(hub, tmp_path):
    folder = shutil.copytree(hub.folder, tmp_path / "next")
    data = (folder / SECOND).read_bytes()
    (folder / SECOND).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    for server in (hub, hub.cdn):
        server.push(folder, NEXT_COMMIT)
    return folder


def signings(hub):
    return Counter(Path(path).name for path in hub.asked("/resolve/") if path.endswith(".safetensors"))


def test_a_file_is_signed_once_and_once_more_when_its_address_expires_under_many_requests(hub):
    assert_loads(hub.folder)
    assert signings(hub) == {FIRST: 1, SECOND: 1}
    assert len(hub.asked("/resolve/")) == 4
    assert len(hub.cdn.requests) > 64
    assert set(hub.cdn.statuses) == {206}

    def expire(name):
        if len(hub.cdn.requests) > 20:
            hub.cdn.signature = "signature-2"

    hub.requests.clear(), hub.cdn.requests.clear()
    hub.cdn.fault, hub.cdn.delay, hub.delay = expire, 0.02, 0.05
    assert_loads(hub.folder)
    assert 403 in hub.cdn.statuses
    assert max(signings(hub).values()) == 2


def test_an_address_that_is_always_refused_is_an_error(hub):
    hub.cdn.refusal = lambda path: (403, {})
    with pytest.raises(CheckpointError, match="8 attempts: the server answered 403 to the Hub's signed address"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("knows_head", [True, False])
def test_a_mirror_that_serves_everything_itself_gets_the_token(knows_head, hub):
    hub.cdn, hub.token, hub.knows_head = None, "hf_secret", knows_head
    assert_loads(hub.folder, token="hf_secret")


def test_a_mirror_that_redirects_to_another_hub_is_asked_once_a_file(hub):
    with web_server(hub.folder) as origin:
        origin.cdn, hub.token = hub.cdn, "hf_secret"
        hub.refusal = lambda path: "/resolve/" in path and (308, {"Location": origin.url + path})
        assert_loads(hub.folder, token="hf_secret")
    assert signings(hub) == signings(origin) == {FIRST: 1, SECOND: 1}
    assert {token for _, token in origin.requests + hub.cdn.requests} == {None}


@pytest.mark.parametrize("kind", ["api", "resolvers"])
def test_a_rate_limit_is_waited_out(kind, hub):
    """The attempts alone would be used up within half a second."""
    hub.limits[kind], hub.used_by_others = (20, 2), 20
    assert_loads(hub.folder)
    assert 1 <= hub.statuses.count(429) <= 2


def test_a_rate_limit_costs_no_attempt_while_other_requests_get_through(hub, monkeypatch):
    monkeypatch.setattr(fetching, "ATTEMPTS", 3)
    checkpoint = open_checkpoint(MODEL)
    file, buffer, turns = checkpoint.files[FIRST], memoryview(bytearray(5 * 4096)), threading.Semaphore()

    def one_at_a_time(path):
        if not turns.acquire(blocking=False):
            return 429, {"Retry-After": "1"}
        threading.Timer(0.5, turns.release).start()

    hub.cdn.refusal = one_at_a_time
    with fetching.Fetcher() as fetcher:
        fetcher.read([(file, 0, buffer)])
    assert buffer == (hub.folder / FIRST).read_bytes()[: len(buffer)]


@pytest.mark.parametrize("fault", [(503, {}), (429, {}), "reset", (200, {})])
def test_a_passing_fault_of_the_api_is_retried_and_a_lasting_one_is_named(fault, hub):
    hub.refusal = lambda path: "/api/models" in path and len(hub.asked("/api/models")) % 3 and fault
    assert_loads(hub.folder)
    hub.refusal = lambda path: fault
    with pytest.raises(CheckpointError, match="org/model could not be fetched in 8 attempts"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("where", ["/api/models", "/tree/", "config.json", ".safetensors"])
def test_a_refusal_gives_the_hubs_reason(where, hub):
    headers = {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "Your quota is used up."}
    hub.refusal = lambda path: where in path and (402, headers)
    with pytest.raises(CheckpointError, match="402 EgressLimitReached Your quota is used up") as caught:
        open_checkpoint(MODEL)
    assert "login" not in str(caught.value)
    assert hub.statuses.count(402) <= 2


@pytest.mark.parametrize(("where", "cache"), [("/api/models", False), (FIRST, False), (FIRST, True)])
def test_ctrl_c_ends_the_wait_for_a_rate_limit(where, cache, hub):
    once = threading.Lock()

    def bar(path):
        if where in path:
            if once.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return (429, {"RateLimit": '"api";r=0;t=3'}) if cache else BARRED

    hub.refusal, previous = bar, signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(MODEL, cache=cache)
    signal.signal(signal.SIGINT, previous)
    if cache:  # huggingface_hub sleeps on, and then stops at the first bytes
        (download,) = own_threads()
        hub.refusal = lambda path: None
        download.join()
        assert not (hub.cache / "snapshots" / COMMIT / FIRST).exists()
    assert not list(hub.cache.glob("refs/*")) + list(hub.cache.glob("blobs/*.incomplete"))


def open_unless_interrupted(rank, url, folder):
    point_hub_at(url, folder / "cache")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    dist.barrier()
    return open_checkpoint(MODEL, group=dist.group.WORLD, cache=True)


@pytest.mark.parametrize("where", ["/api/models", FIRST])
def test_another_ranks_failure_ends_the_wait_for_a_rate_limit(where, hub, tmp_path):
    once = threading.Lock()

    def bar(path):
        if where in path and once.acquire(blocking=False):
            os.kill(int((tmp_path / "pid-1").read_text()), signal.SIGINT)
        return where in path and BARRED

    hub.refusal = bar
    first, second = outcomes(2, open_unless_interrupted, hub.url, tmp_path)
    assert (type(first), type(second)) == (RankError, KeyboardInterrupt)


def fill_cache(hub, how):
    if how == "shardload":
        open_checkpoint(MODEL, cache=True)
    elif how == "huggingface_hub":
        huggingface_hub.snapshot_download(MODEL)
    else:  # as transformers does, which saves no listing
        for path in (*hub.folder.glob("*.json"), *hub.folder.glob("*.safetensors")):
            huggingface_hub.hf_hub_download(MODEL, path.name)
    hub.requests.clear(), hub.cdn.requests.clear()


@pytest.mark.parametrize("how", ["shardload", "huggingface_hub", "file by file"])
def test_a_full_cache_is_used_at_once_after_any_error_and_a_cached_commit_asks_nothing(how, hub, monkeypatch):
    fill_cache(hub, how)
    assert_loads(hub.folder, revision=COMMIT)
    assert not hub.requests
    with pytest.raises(CheckpointError, match="no revision 'v2'"):
        open_checkpoint(MODEL, revision="v2")
    for fault in (BARRED, (503, {}), (401, {}), (402, {}), "reset"):
        hub.refusal, hub.requests[:] = lambda path, fault=fault: fault, []
        with pytest.warns(UserWarning, match="Using the cached commit c0ffee"):
            assert_loads(hub.folder, cache=fault == BARRED)
        assert len(hub.requests) == 1
    point_hub_at(f"http://127.0.0.1:{free_ports(1)[0]}", hub.cache.parent, monkeypatch.setattr)
    with pytest.warns(UserWarning, match="ConnectError"):
        assert_loads(hub.folder)


def test_side_files_that_the_cache_lacks_are_fetched_if_the_hub_answers(hub, tmp_path):
    fill_cache(hub, "file by file")
    hub.refusal = lambda path: BARRED
    with pytest.warns(UserWarning, match="only the cached side files"):
        from_pretrained(open_checkpoint(MODEL, revision=COMMIT), device="cpu")
    hub.refusal = lambda path: None
    export_checkpoint(open_checkpoint(MODEL, revision=COMMIT), tmp_path / "out", "bf16")
    assert (tmp_path / "out" / "vocab.txt").read_text() == "a side file"


@pytest.mark.filterwarnings("ignore:Using (only )?the cached")
@pytest.mark.parametrize("revision", [None, COMMIT])
def test_an_export_is_refused_if_a_listed_side_file_cannot_be_had(revision, hub, tmp_path):
    (hub.folder / "README.md").write_text("no model needs this")
    fill_cache(hub, "shardload")
    cached = hub.cache / "snapshots" / COMMIT
    hub.refusal = lambda path: BARRED
    (cached / "README.md").unlink()
    export_checkpoint(open_checkpoint(MODEL, revision=revision), tmp_path / "sound", "bf16")
    assert (tmp_path / "sound" / "vocab.txt").read_text() == "a side file"

    (cached / "vocab.txt").unlink()
    with pytest.raises(CheckpointError, match=r"vocab\.txt.*not in the cache"):
        export_checkpoint(open_checkpoint(MODEL, revision=revision), tmp_path / "out", "bf16")
    assert not (tmp_path / "out").exists()
    export_checkpoint(cached, tmp_path / "out", "bf16")
    assert (tmp_path / "out" / "config.json").exists()


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("lacking", ["config.json", SECOND, "hf_quant_config.json", "b.safetensors"])
def test_a_partial_cache_is_not_mistaken_for_the_model(lacking, listed, hub, tmp_path, go_offline):
    if lacking == "hf_quant_config.json":
        folder = shutil.copytree(ROOT / "tests/checkpoints/modelopt-llama4-nvfp4", tmp_path / "modelopt")
        text = (folder / "config.json").read_text()
        (folder / "config.json").write_text(text.replace('"quantization_config"', '"unused"'))
        hub.folder = hub.cdn.folder = folder
    if lacking == "b.safetensors":
        (hub.folder / "model.safetensors.index.json").unlink()
        (hub.folder / FIRST).rename(hub.folder / "a.safetensors")
        (hub.folder / SECOND).rename(hub.folder / lacking)
    fill_cache(hub, "shardload" if listed else "file by file")
    (hub.cache / "snapshots" / COMMIT / lacking).unlink()
    found, expected = open_checkpoint(MODEL, revision=COMMIT), open_checkpoint(hub.folder)
    assert (found.weights.keys(), found.modelopt_config) == (expected.weights.keys(), expected.modelopt_config)
    hub.refusal = lambda path: (503, {})
    with pytest.raises(CheckpointError, match="503"):
        open_checkpoint(MODEL)
    go_offline()
    with pytest.raises(CheckpointError, match="has only part of revision 'main'"):
        open_checkpoint(MODEL)


def test_a_ref_never_names_a_commit_that_is_not_cached(hub, tmp_path, go_offline):
    fill_cache(hub, "huggingface_hub")
    first, second = hub.folder, push_another(hub, tmp_path)
    assert_loads(second)
    from_pretrained(MODEL, device="cpu")
    hub.cdn.fault = lambda name: 500 if name == SECOND else None
    with pytest.raises(CheckpointError, match="500"):
        open_checkpoint(MODEL, cache=True)
    go_offline()
    assert_loads(first)
    assert Path(huggingface_hub.snapshot_download(MODEL)).name == COMMIT


@pytest.mark.parametrize("symlinks", [True, False])
def test_cached_weights_are_fetched_once_and_load_offline_in_every_library(
    symlinks, hub, moe, tmp_path, go_offline, monkeypatch
):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", not symlinks)
    folder = hub.folder = hub.cdn.folder = tmp_path / "dense"
    export_checkpoint(moe, folder, "bf16", max_file_bytes=500_000)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "original/model.safetensors"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("weights that no load reads")
    (folder / "__init__.py").touch()
    assert main(["inspect", MODEL, "--cache"]) == 0
    weights = list(folder.glob("model-*.safetensors"))
    assert signings(hub) == {path.name: 1 for path in weights}
    assert hub.cdn.sent == sum(path.stat().st_size for path in weights)
    assert not hub.asked("pytorch_model")
    hub.requests.clear()
    assert_loads(folder)
    assert_loads(folder, cache=True, revision="refs/pr/1")
    assert main(["load", MODEL, "--cache", "--verify", "--device=cpu"]) == 0
    assert not hub.asked("/resolve/")
    assert not huggingface_hub.scan_cache_dir(hub.cache.parent).warnings
    go_offline()
    assert_loads(folder, revision="refs/pr/1")
    assert Path(huggingface_hub.snapshot_download(MODEL), "__init__.py").exists()
    theirs = AutoModelForCausalLM.from_pretrained(MODEL)
    assert torch.equal(theirs.lm_head.weight, open_checkpoint(MODEL).read("lm_head.weight"))


def test_a_new_commit_downloads_only_what_changed_and_a_damaged_file_is_not_cached(hub, tmp_path, go_offline):
    fill_cache(hub, "huggingface_hub")
    first, second = hub.folder, push_another(hub, tmp_path)
    hub.cdn.folder = first
    with pytest.raises(CheckpointError, match="arrived with the SHA-256"):
        open_checkpoint(MODEL, cache=True)
    assert not (hub.cache / "snapshots" / NEXT_COMMIT / SECOND).exists()
    assert not (hub.cache / "blobs" / sha256((second / SECOND).read_bytes()).hexdigest()).exists()
    hub.cdn.folder = second
    assert_loads(second, cache=True)
    assert hub.cdn.asked(SECOND)
    assert not hub.cdn.asked(FIRST)
    go_offline()
    assert_loads(second)


@pytest.mark.parametrize("is_damaged", [True, False])
def test_a_file_whose_check_was_interrupted_is_checked_before_it_is_used(is_damaged, hub, monkeypatch):
    def interrupt(file, check):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(hub_cache, "sha256_of", interrupt)
        with pytest.raises(KeyboardInterrupt):
            open_checkpoint(MODEL, cache=True)
    cached = hub.cache / "snapshots" / COMMIT / FIRST
    if is_damaged:
        data = cached.read_bytes()
        cached.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert_loads(hub.folder)
    hub.cdn.requests.clear()
    assert_loads(hub.folder, cache=True)
    assert bool(hub.cdn.asked(FIRST)) == is_damaged


def test_a_download_retries_a_servers_error_and_shows_no_secret(hub, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    faults = iter([500, "cut", 503])
    hub.token, hub.cdn.fault = "hf_secret", lambda name: 404 if name == SECOND else next(faults, None)
    with pytest.raises(CheckpointError, match=f"{SECOND} cannot be fetched from the Hub.* 404") as caught:
        open_checkpoint(MODEL, cache=True, token="hf_secret")
    assert (hub.cache / "snapshots" / COMMIT / FIRST).exists()
    assert "Error while downloading" in caplog.text
    shown = "".join(traceback.format_exception(caught.value)).replace('token="hf_secret"', "") + caplog.text
    assert "hf_secret" not in shown
    assert hub.cdn.signature not in shown
    assert {token for _, token in hub.cdn.requests} == {None}


def test_a_cache_that_cannot_be_written_is_named(hub):
    hub.cache.parent.write_text("a file in the folder's place")
    assert_loads(hub.folder)
    with pytest.raises(CheckpointError, match=r"cache/models--org--model.* cannot be written"):
        open_checkpoint(MODEL, cache=True)


def load_on_two_nodes(rank, url, folder, cache):
    point_hub_at(url, folder / f"node-{rank // 2}")
    checkpoint = open_checkpoint(MODEL, group=dist.group.WORLD, cache=cache)
    shard = load_shard(checkpoint, Layout(tp=2), group=dist.group.WORLD)
    return shard.tensors, {name: file.version for name, file in checkpoint.files.items()}


def test_a_job_signs_each_file_once_and_caches_it_once_a_node(hub, moe, tmp_path):
    results = on_ranks(4, load_on_two_nodes, hub.url, tmp_path, False)
    assert signings(hub) == {FIRST: 1, SECOND: 1}
    # No file is served until all four ranks are downloading one each.
    hub.cdn.sent, all_busy = 0, threading.Barrier(4)
    hub.cdn.fault = lambda name: None if all_busy.wait(120) < 4 else 500
    results += on_ranks(4, load_on_two_nodes, hub.url, tmp_path, True)
    assert hub.cdn.sent == 2 * sum(path.stat().st_size for path in hub.folder.glob("*.safetensors"))
    assert [path.read_text() for path in tmp_path.glob("node-*/*/refs/main")] == [COMMIT] * 2
    for rank, (tensors, versions) in enumerate(results):
        assert_same_weights(tensors, load_shard(moe, Layout(tp=2), rank=rank % 2).tensors)
        assert versions == results[0][1]
