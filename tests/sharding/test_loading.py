"""What `load_shard` and `read` promise about dtypes, memory, destinations and reading."""

import os
import threading
import warnings
import weakref

import pytest
import torch

from shardload import CheckpointError, Layout, LayoutError, Position, load_shard, open_checkpoint, plan_shard
from shardload.collector import collector_paused
from shardload.ranks.process import thread_share
from shardload.storage import reading
from tests.support.checking import assert_same_weights, same_bits
from tests.support.making import DOWN, edited_json, edited_tensors, write

STACK = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.fixture
def reads(monkeypatch):
    """The (offset, size) of each read that reaches the system. They are made in Python, where this can see them."""
    monkeypatch.setattr(reading, "CAN_READ", False)
    monkeypatch.setenv("SHARDLOAD_THREADS", "1")
    seen, preadv = [], os.preadv

    def recording(descriptor, buffers, offset):
        seen.append((offset, len(buffers[0])))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", recording)
    return seen


def test_a_rank_reads_only_its_own_in_few_requests(moe, reads):
    checkpoint = open_checkpoint(moe)
    layout, touched = Layout(ep=2, pp=2), set()
    reads.clear()
    plan = plan_shard(checkpoint, layout, 3)
    assert plan.bytes_read > 0
    assert reads == []
    shard = load_shard(checkpoint, layout, rank=3)
    for weight in checkpoint.weights.values():
        for part in weight.parts.values():
            if any(offset < part.offset + part.nbytes and part.offset < offset + size for offset, size in reads):
                touched.add(weight.name)
    assert touched == shard.tensors.keys()
    assert sum(size for _, size in reads) == shard.report.bytes_read == plan.bytes_read
    assert len(reads) <= 6
    assert plan.bytes_resident == sum(tensor.nbytes for tensor in shard.tensors.values())


@pytest.mark.parametrize("shape", [(1 << 20,), (4, 1 << 18), (1 << 10, 1 << 10), (8, 4, 2, 1 << 14)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_read_outgrows_the_staging_budget(shape, dtype, reads, tmp_path):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    shard = load_shard(write(tmp_path, {"x": values}), Layout(), dtype=dtype, staging_bytes=1 << 16)
    assert same_bits(shard.tensors["x"], values.to(dtype))
    assert max(size for _, size in reads) <= 1 << 16


def test_tensors_own_their_memory(tmp_path):
    tensors = {f"t{number}": torch.full((700, 1000), float(number)) for number in range(4)}
    shard = load_shard(write(tmp_path, tensors), Layout())
    (tmp_path / "model.safetensors").write_bytes(b"")
    kept = shard.tensors.pop("t2")
    assert all(
        tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        for tensor in shard.tensors.values()
    )
    for tensor in shard.tensors.values():
        tensor.fill_(-1)
    del shard
    assert same_bits(kept, tensors["t2"])


def test_a_shard_is_freed_as_soon_as_it_is_dropped(moe):
    with collector_paused():
        tensors = [weakref.ref(tensor.untyped_storage()) for tensor in load_shard(moe, Layout()).tensors.values()]
        assert not any(reference() is not None for reference in tensors)


def test_threads_give_the_same_result_and_none_is_left(moe, monkeypatch):
    expected, before = load_shard(moe, Layout()).tensors, threading.active_count()
    monkeypatch.setenv("SHARDLOAD_THREADS", "5")
    monkeypatch.setattr("shardload.core.compile.BATCH_BYTES", 4096)
    assert_same_weights(load_shard(moe, Layout()).tensors, expected)
    assert threading.active_count() == before


def test_cores_are_shared_between_the_ranks_of_a_node(monkeypatch):
    monkeypatch.setattr("shardload.ranks.process._core_quota", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    assert [thread_share(), thread_share(3), thread_share(32)] == [16, 5, 1]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert thread_share() == 4
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16 if pid else 4)))
    assert thread_share() == 4  # a pinned rank's cores are not divided again


def test_dtype_converts_weights_but_not_integers_scales_or_float32_routers(tmp_path, kernel):
    kept = {
        "model.layers.0.mlp.gate.e_score_correction_bias": torch.tensor([1.0001]),
        "model.layers.0.mlp.gate.weight": torch.full((1, 4), 1.0001),
        "model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0001),
        "model.layers.0.mlp.up_proj.input_scale": torch.tensor([1.0001]),
        "position_ids": torch.arange(5),
        "mask": torch.tensor([True, False]),
    }
    converted = {"model.norm.weight": torch.full((4,), 1.0001), "empty": torch.zeros(0, 3), "one": torch.tensor(2.5)}
    source = write(tmp_path, kept | converted, model_type="deepseek_v3", torch_dtype="float16")
    for dtype, expected in ((None, torch.float16), (torch.bfloat16, torch.bfloat16), (torch.float64, torch.float64)):
        wanted = kept | {name: tensor.to(expected) for name, tensor in converted.items()}
        assert_same_weights(load_shard(source, Layout(), dtype=dtype).tensors, wanted)
    with pytest.raises(LayoutError, match="dtype must be"):
        load_shard(source, Layout(), dtype=torch.int8)


def test_out_fills_views_and_parameters_in_place(moe, kernel):
    options = {"rank": 1, "stack_experts": True}
    expected = load_shard(moe, Layout(tp=2), **options).tensors
    arena = torch.full((4, 130, 100), 7.0, dtype=torch.bfloat16)
    parameter = torch.nn.Parameter(torch.empty(128, dtype=torch.bfloat16))
    out, version = {STACK: arena[:, 1:129, 2:98].mT, "model.norm.weight": parameter}, parameter._version
    shard = load_shard(moe, Layout(tp=2), out=out, **options)
    assert all(shard.tensors[name] is out[name] for name in out)
    assert_same_weights(shard.tensors, expected)
    assert (arena == 7).sum() == arena.numel() - expected[STACK].numel()
    assert parameter._version > version


def freed():
    tensor = torch.empty(128, 96, dtype=torch.bfloat16)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        (DOWN, lambda: torch.empty(96, 128).bfloat16(), r"is \(96, 128\).*gets \(128, 96\)"),
        (DOWN, lambda: torch.empty(128, 96, dtype=torch.int16), "torch.int16"),
        (DOWN, lambda: torch.empty(96).bfloat16().expand(128, 96), "overlaps itself"),
        (DOWN, lambda: torch.empty(128, 96, device="meta").bfloat16(), "no ordinary memory"),
        (DOWN, freed, "has been freed"),
        ("stray", lambda: torch.empty(1), "does not get"),
    ],
)
def test_a_bad_destination_is_refused_before_any_write(moe, name, make, message):
    good = torch.zeros(128, dtype=torch.bfloat16)
    with pytest.raises(LayoutError, match=message):
        load_shard(moe, Layout(), out={"model.norm.weight": good, name: make()})
    assert not good.any()


def test_the_rank_is_never_assumed(moe, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(LayoutError, match="nothing says which this process is"):
        load_shard(moe, Layout(ep=2))
    monkeypatch.setenv("RANK", "3")
    assert set(load_shard(moe, Layout(ep=2)).experts.values()) == {(2, 3)}
    assert set(load_shard(moe, Layout(tp=2, ep=2), rank=Position(tp=1, ep=0)).experts.values()) == {(0, 1)}
    with pytest.raises(LayoutError, match="is outside"):
        load_shard(moe, Layout(ep=2), rank=Position(ep=2))


def test_read_takes_slices_as_indexing_does_and_refuses_the_rest(moe):
    checkpoint = open_checkpoint(moe)
    whole = checkpoint.read(DOWN)
    for box in [(slice(-5, None),), (slice(None), slice(90, 500)), (slice(7, 7),)]:
        assert same_bits(checkpoint.read(DOWN, box), whole[box])
    for box in [(3,), (slice(None, None, -1),), (slice(1),) * 3]:
        with pytest.raises(LayoutError, match="box"):
            checkpoint.read(DOWN, box)
    with pytest.raises(CheckpointError, match=f"Did you mean {DOWN}"):
        checkpoint.read(f"{DOWN}_packed")


def test_a_stored_head_beats_the_tie_in_the_config(own_moe):
    with edited_json(own_moe / "config.json") as config:
        config["tie_word_embeddings"] = True
    with pytest.warns(UserWarning, match="The stored head is loaded"):
        tensors = load_shard(own_moe, Layout()).tensors
    assert not torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"])
    with edited_tensors(own_moe) as stored:
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    with warnings.catch_warnings(action="error"):
        load_shard(own_moe, Layout())


def test_torchs_global_modes_do_not_get_in_the_way(moe, kernel):
    expected = load_shard(moe, Layout(), stack_experts=True).tensors
    with torch.inference_mode(), torch.device("meta"):
        assert_same_weights(load_shard(moe, Layout(), stack_experts=True).tensors, expected)
