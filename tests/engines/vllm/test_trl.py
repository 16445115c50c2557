"""TRL's trainers from `shardload.trl`, against vLLM's real server."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from tests.engines.vllm.rig import forked  # isort: skip (it sets vLLM's environment)
import pytest
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests

from shardload import export_checkpoint
from tests.engines.vllm import trl_runs
from tests.engines.vllm.ranks import loaded, on_vllm_ranks
from tests.engines.vllm.serving import BACKEND, Server
from tests.engines.vllm.updating import SIZES
from tests.support.clusters import GLOO_AND_NCCL, Cluster, needs_simulator, several_hosts
from tests.support.families import retrained
from tests.support.making import ROOT
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.trl_trainers import tokenizer
from tests.support.tuning import by_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_models(root, form, **changes):
    """Write the trainer's model to root/start, and the server's to root/served."""
    model = tiny_model("qwen3_moe", **SIZES | {"vocab_size": 66, "moe_intermediate_size": 128}, **changes)
    model.bfloat16().save_pretrained(root / "start")
    tokenizer().save_pretrained(root / "start")
    export_checkpoint(root / "start", root / "served", form)


def server_of(root, form, *flags):
    write_models(root, form)
    return Server(root / "served", root / "log", *BACKEND, "--logprobs-mode", "processed_logprobs", *flags)


def checksums_by_vllms_loader(config, exports):
    found = []
    for export in exports:
        config.model_config.model = str(export)
        found.append(compute_tensor_digests(loaded(config)))
    return found


def differing(first, second):
    """A fused layer's `weight_shape` is that of whichever part is read last, which depends on the files' order."""
    names = [name for name in first | second if not name.endswith("qkv_proj.weight_shape")]
    return [name for name in names if first.get(name) != second.get(name)]


def assert_each_generation_is_the_trainers(root, runs):
    exports = [generation["export"] for generations in runs.values() for generation in generations]
    (checksums,), _ = on_vllm_ranks(checksums_by_vllms_loader, root / "served", exports)
    expected = dict(zip(exports, checksums, strict=True))
    for name, generations in runs.items():
        served = [generation["checksums"] for generation in generations]
        assert len(served) >= 2, name
        for generation in generations:
            assert differing(generation["checksums"], expected[generation["export"]]) == [], generation["export"]
        assert all(before != after for before, after in pairwise(served)), name


def test_an_int4_server_generates_from_the_trainers_weights_whatever_one_process_does(tmp_path):
    with server_of(tmp_path, "w4a16") as server:
        untrained = trl_runs.checksums_at(server.url)
        (runs,) = on_ranks(1, trl_runs.on_one_rank, tmp_path, server.url)
    assert_each_generation_is_the_trainers(tmp_path, runs)
    for name in ("full", "RLOO with LoRA", "LoRA on packed experts"):
        assert runs[name][0]["checksums"] == untrained, name
    assert runs["evaluated, then resumed"][1]["checksums"] == runs["full"][1]["checksums"]
    changed = differing(runs["full"][-1]["checksums"], untrained)
    assert any("experts" in name for name in changed)
    assert any("qkv_proj.weight_packed" in name for name in changed)


def test_a_correction_that_leaves_nothing_to_learn_from_is_warned_of(tmp_path):
    with server_of(tmp_path, "w4a16") as server:
        (warnings,) = on_ranks(1, trl_runs.long_completions, tmp_path, server.url)
    assert 'Set vllm_importance_sampling_mode="token_truncate"' in warnings["sequence_mask"]
    assert "importance sampling" not in warnings["token_truncate"]


def test_top_k_is_corrected_for_although_the_trainer_has_no_vllm(tmp_path):
    with server_of(tmp_path, "w4a16", "--return-sampling-mask", "--enable-scale-out") as server:
        (logged,) = on_ranks(1, trl_runs.with_top_k, tmp_path, server.url)
    assert 0 < logged["sampling/sampling_logp_difference/mean"] < 0.3  # over the whole vocabulary it would be above 2


def test_an_int4_server_follows_ddp_tp_ep_and_fsdp2(tmp_path):
    with server_of(tmp_path, "w4a16") as server:
        first, second = on_ranks(2, trl_runs.on_two_ranks, tmp_path, server.url)
    assert_each_generation_is_the_trainers(tmp_path, first)
    for name in first:
        for ours, theirs in zip(first[name], second[name], strict=True):
            assert (ours["completions"] == theirs["completions"]) == name.endswith("TP"), name


@needs_simulator
def test_trainers_on_the_gpus_of_two_hosts_update_a_server_on_a_third(tmp_path):
    with several_hosts(3) as hosts:
        write_models(tmp_path, "w4a16")
        place = {"host": hosts.address(2), "prepare": partial(hosts.enter, 2)}
        flags = (*BACKEND, "--logprobs-mode", "processed_logprobs")
        with Server(tmp_path / "served", tmp_path / "log", *flags, **place) as server:
            cluster = Cluster([0, 1], hosts, gpus=1, backend=GLOO_AND_NCCL)
            first, _ = cluster.run(trl_runs.on_gpus, tmp_path, server.url)
    assert_each_generation_is_the_trainers(tmp_path, first)


def test_an_fp8_server_generates_from_the_trainers_weights_although_it_restarts(tmp_path):
    cue, restarts = tmp_path / "restart", 0
    with server_of(tmp_path, "fp8_block") as server, ThreadPoolExecutor(1) as pool:
        training = pool.submit(on_ranks, 1, trl_runs.with_restarts, tmp_path, server.url)
        while not training.done():
            if cue.exists():
                server.kill()
                cue.unlink()
                server.start()
                restarts += 1
            time.sleep(0.05)
    (runs,) = training.result()
    assert (restarts, len(runs["restarts"])) == (2, 3)
    assert_each_generation_is_the_trainers(tmp_path, runs)


def test_the_example_updates_the_server(tmp_path, monkeypatch):
    write_models(tmp_path, "fp8_block", tie_word_embeddings=True)
    model = retrained(by_transformers(tmp_path / "start"), 1)  # so that its first update shows
    model.save_pretrained(tmp_path / "start")
    export_checkpoint(model, tmp_path / "expected", tmp_path / "served")
    monkeypatch.chdir(tmp_path)
    with Server(tmp_path / "served", tmp_path / "log", *BACKEND, "--logprobs-mode", "processed_logprobs") as server:
        monkeypatch.setattr("sys.argv", ["grpo.py", "start", "--server", server.url, "--steps", "1"])
        forked(exec, (ROOT / "examples/grpo.py").read_text(), {"__name__": "__main__"})
        served = trl_runs.checksums_at(server.url)
    exports = [tmp_path / "served", tmp_path / "expected"]
    ((before, after),), _ = on_vllm_ranks(checksums_by_vllms_loader, exports[0], exports)
    assert served == after != before
    assert (tmp_path / "build/grpo/checkpoint-1/model.safetensors").exists()
