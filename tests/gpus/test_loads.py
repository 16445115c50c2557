"""Loads onto GPUs give the CPU's bits, in the order of the caller's stream, and move only what the shard needs."""

import gc
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from shardload import (
    Layout,
    LayoutError,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_shard,
    open_checkpoint,
)
from shardload.cli.main import main
from tests.support.checking import assert_same_weights, on_cpu, own_threads, same_bits, stored_tensors
from tests.support.clusters import GLOO_AND_NCCL, needs_simulator, simulator, with_gpus
from tests.support.making import COMMITTED, DOWN, REFERENCES, write_moe
from tests.support.models import TOKENS, wide_moe

pytestmark = pytest.mark.filterwarnings("ignore:.*quantizes activations")


def keep_the_stream_busy(cycles=2 * 10**9):
    """The simulator needs no delay, since it reports any work that is out of order."""
    if simulator() is None:
        torch.cuda._sleep(cycles)


def counted(name, function, *args, **options):
    before = simulator().counts().get(name, 0)
    return function(*args, **options), simulator().counts().get(name, 0) - before


def load_references(rank, kernel):
    if kernel:
        os.environ["SHARDLOAD_KERNEL"] = kernel
    for name, source in REFERENCES.items():
        layout = Layout(tp=2, align="group" if "fp4" in name or "mxfp" in name else 1)
        for options in ({"stack_experts": True, "staging_bytes": 200_000}, {"packed": True, "regrid": True}):
            try:
                expected = load_shard(source, layout, rank=1, **options)
            except LayoutError:
                continue
            shard = load_shard(source, layout, rank=1, device="cuda", **options)
            assert all(tensor.is_cuda for tensor in shard.tensors.values())
            assert_same_weights(on_cpu(shard.tensors), expected.tensors)
            assert_same_weights(*({key: one.decode(key).cpu() for key in one.regions} for one in (shard, expected)))
    assert not own_threads()
    return shard.report.kernel


@pytest.mark.parametrize("kernel", ["torch", *([None] if torch.cuda.is_available() else [])])
def test_dense_and_packed_shards_of_every_format(kernel):
    assert with_gpus(1, backend=None).run(load_references, kernel) == [kernel or "triton"]


def load_with_triton(rank, source):
    torch.cuda.set_device(1)
    for options in ({}, {"packed": True, "regrid": True}):
        shard = load_shard(source, Layout(tp=4), rank=1, device="cuda", **options)
        assert_same_weights(on_cpu(shard.tensors), load_shard(source, Layout(tp=4), rank=1, **options).tensors)
    return shard.report.kernel, simulator().contexts()


@needs_simulator
def test_triton_stays_within_the_windows_that_it_is_sent(tmp_path):
    source = write_moe(tmp_path, num_hidden_layers=1, num_experts=2)
    cluster = with_gpus(1, gpus=2, backend=None, sets_device=False, simulated={"triton": True})
    assert cluster.run(load_with_triton, source) == [("triton", {1})]


def use_side_streams(rank, source, wide_head):
    with torch.cuda.stream(torch.cuda.Stream()):
        into = torch.empty(128, 96, dtype=torch.bfloat16, device="cuda")
        keep_the_stream_busy()
        into.fill_(torch.nan)
        load_shard(source, Layout(), out={DOWN: into}, device="cuda")
    torch.cuda.synchronize()
    assert same_bits(into.cpu(), open_checkpoint(source).read(DOWN))

    os.environ["SHARDLOAD_THREADS"] = "4"
    for is_adapted in (False, True):
        model = from_pretrained(wide_head)
        head = model.lm_head.weight.data
        if is_adapted:
            model = get_peft_model(model, LoraConfig(target_modules=["lm_head"]))
        live = from_tensors(model, model.config)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for value in (1, 2, 3):  # at first, loading CUDA's kernels waits for the stream
                keep_the_stream_busy()
                head.fill_(value)
                assert live.read("lm_head.weight").eq(value).all()
    return True


def test_loads_and_their_threads_come_after_the_callers_stream(moe, tmp_path):
    with_gpus(1, backend=None).run(use_side_streams, moe, write_moe(tmp_path, vocab_size=1 << 15))


def use_memory_and_streams(rank, source):
    reserved = []
    for _ in range(5):
        load_shard(source, Layout(), device="cuda")
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]
    assert_same_weights(on_cpu(dict(open_checkpoint(source).stream(device="cuda"))), stored_tensors(source))
    assert main(["load", str(source), "--device", "cuda", "--verify"]) == 0

    # Decoding packed experts waits for no other stream.
    model = from_pretrained(source, packed=True)
    live, other, name = from_tensors(model, model.config), torch.cuda.Stream(), "model.layers.0.mlp.experts.down_proj"
    expected = live.read(name)
    if simulator():
        assert counted("device waits", live.read, name)[1] == 0
    else:
        with torch.cuda.stream(other):
            keep_the_stream_busy(10**10)
        assert same_bits(live.read(name), expected)
        assert not other.query()

    # They leave the GPU with their model.
    del live
    with torch.no_grad():
        model(TOKENS.cuda())
    model.cpu()
    gc.collect()
    with_model = torch.cuda.memory_allocated()
    del model
    gc.collect()
    return with_model - torch.cuda.memory_allocated()


def test_loads_keep_no_memory_and_wait_for_no_other_stream(moe):
    routing_tables = 2 * 512  # each layer keeps one, in the allocator's smallest block
    assert with_gpus(1, backend=None).run(use_memory_and_streams, moe)[0] <= routing_tables


def bytes_over_the_bus(rank, sources):
    ratios = {}
    for name, source in sources.items():
        options = {"rank": 3, "packed": True, "regrid": True}
        shard, moved = counted("bytes to GPU", load_shard, source, Layout(tp=8), device="cuda", **options)
        assert_same_weights(on_cpu(shard.tensors), load_shard(source, Layout(tp=8), **options).tensors)
        ratios[name] = moved / sum(tensor.nbytes for tensor in shard.tensors.values())
    return ratios


@needs_simulator
@pytest.mark.filterwarnings("ignore:.*will not load")
def test_at_tp_8_little_more_than_the_shard_crosses_the_bus(tmp_path, record_property):
    wide_moe().save_pretrained(tmp_path / "bf16")
    forms = {"w4a16": {"group_size": 32}, "w3a16": {"group_size": 32}, "fp8_block": {}, "nvfp4": {}}
    for form, options in forms.items():
        export_checkpoint(tmp_path / "bf16", tmp_path / form, form, **options)
    export_checkpoint(
        tmp_path / "bf16", tmp_path / "awq", COMMITTED / "awq-qwen3_moe-w4-g32-asym", allow="unlisted_modules"
    )
    (ratios,) = with_gpus(1, backend=None).run(bytes_over_the_bus, {path.name: path for path in tmp_path.iterdir()})
    record_property("bytes over the bus, over the shard's", ratios)
    assert all(0.9 < ratio <= 1.25 for ratio in ratios.values()), ratios


def exchange(rank, sources, source):
    group, size = dist.group.WORLD, dist.get_world_size()
    cases = [(Layout(tp=size), {}), (Layout(), {"staging_bytes": 400_000}), (Layout(ep=size), {"packed": True})]
    with torch.cuda.stream(torch.cuda.Stream()):
        for layout, options in cases:
            shard = load_shard(sources[rank], layout, group=group, device="cuda", exchange="always", **options)
            assert_same_weights(on_cpu(shard.tensors), load_shard(source, layout, rank=rank, **options).tensors)

        # The source is live tensors, of which each rank has some columns.
        if "gloo" in dist.get_backend() and torch.cuda.device_count() == size:
            mesh, weights = init_device_mesh("cuda", (size,)), {"a.weight": torch.arange(64.0 * 32).view(64, 32)}
            state = {"a.weight": distribute_tensor(weights["a.weight"].cuda(), mesh, [Shard(1)], src_data_rank=None)}
            live = from_tensors(state, {}, group=group)
            keep_the_stream_busy()
            state["a.weight"].to_local().neg_()
            assert_same_weights(
                on_cpu(dict(live.stream(device="cuda", group=group))), {"a.weight": -weights["a.weight"]}
            )
    if simulator() is None:
        return "not counted"
    assert simulator().contexts() == {torch.cuda.current_device()}
    return simulator().counts().get("bytes over NCCL", 0)


@pytest.mark.parametrize(
    ("ranks", "gpus", "backend"), [(2, 2, "nccl"), (4, 4, GLOO_AND_NCCL), (4, 2, "nccl"), (2, 1, "gloo")]
)
def test_an_exchange_takes_nccl_between_different_gpus(moe, tmp_path, ranks, gpus, backend):
    sources = [moe] * (ranks - 1) + [
        shutil.copytree(moe, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    ]
    sent = with_gpus(ranks, gpus, backend).run(exchange, sources, moe)
    assert bool(sent[0]) == (backend != "gloo") or sent[0] == "not counted"
