"""Destinations that overlap, sources that they would overwrite, and arguments of the wrong type."""

import random
import re
import threading
from collections import defaultdict
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

from shardload import (
    Layout,
    LayoutError,
    ShardloadError,
    StorageReader,
    Target,
    devices,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
    plan_shard,
    resolve_shapes,
)
from shardload.boxes import as_slices
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import lazy
from shardload.core.quantized import unchanged
from shardload.core.run import Runner
from shardload.storage.header import StoredTensor
from shardload.storage.memory import ComputedFile
from tests.support.checking import same_bits
from tests.support.making import DOWN, edited_tensors

K, V = (f"model.layers.0.self_attn.{role}_proj.weight" for role in "kv")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WAYS = {
    "out": lambda source, views: load_shard(source, Layout(), out=views),
    "targets": lambda source, views: load_into([Target(k, None, v) for k, v in views.items()], source, strict=False),
    "state dict": lambda source, views: load_into(views, source, strict=False),
    "dcp": lambda source, views: dcp.load(views, storage_reader=StorageReader(source), no_dist=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def views_of(cut, shape):
    rows, columns = shape
    arena = torch.zeros(2 * rows, columns, dtype=torch.bfloat16)
    flat, wide = arena.view(-1), arena.view(rows, 2 * columns)
    first, second = {
        "the same": (arena[:rows], arena[:rows]),
        "one row": (arena[:rows], arena[rows - 1 : -1]),
        "one element": (flat[: rows * columns].view(shape), flat[rows * columns - 1 : -1].view(shape)),
        "one column": (wide[:, :columns], wide[:, columns - 1 : -1]),
        "transposed": (arena[:rows], flat[: rows * columns].view(columns, rows).T),
        "alternate rows": (arena[::2], arena[1::2]),
        "alternate columns": (wide[:, ::2], wide[:, 1::2]),
        "column halves": wide.chunk(2, 1),
    }[cut]
    return arena, {K: first, V: second}


@pytest.mark.parametrize("cut", ["the same", "one row", "one element", "one column", "transposed"])
@pytest.mark.parametrize("way", WAYS)
def test_destinations_that_share_an_element_are_refused_before_any_write(way, cut, moe):
    arena, views = views_of(cut, open_checkpoint(moe).weights[K].shape)
    with pytest.raises(dcp.CheckpointException if way == "dcp" else ShardloadError) as caught:
        WAYS[way](moe, views)
    assert K in str(caught.value)
    assert V in str(caught.value)
    assert not arena.any()


@pytest.mark.parametrize("cut", ["alternate rows", "alternate columns", "column halves"])
@pytest.mark.parametrize("way", WAYS)
def test_interleaved_destinations_load(way, cut, moe):
    checkpoint = open_checkpoint(moe)
    _, views = views_of(cut, checkpoint.weights[K].shape)
    WAYS[way](moe, views)
    assert all(same_bits(views[name], checkpoint.read(name)) for name in (K, V))


@pytest.mark.parametrize("way", WAYS)
def test_tied_weights_that_are_stored_twice_may_share_a_tensor(way, own_moe):
    with edited_tensors(own_moe) as stored:
        stored[HEAD] = stored[EMBEDDING].clone()
    tied = torch.zeros_like(stored[HEAD])
    WAYS[way](own_moe, {EMBEDDING: tied, HEAD: tied})
    assert same_bits(tied, stored[HEAD])


def test_random_views_are_refused_exactly_when_they_meet():
    rng = random.Random(0)
    source = from_tensors({"a": torch.ones(3, 4), "b": torch.full((3, 4), 2.0)}, {})
    for _ in range(200):
        arena, counts = torch.zeros(200), torch.zeros(200)
        places = [((3, 4), rng.choice([(4, 1), (9, 2), (1, 3), (2, 7), (20, 5)]), rng.randrange(40)) for _ in "ab"]
        for place in places:
            counts.as_strided(*place).add_(1)
        out = {name: arena.as_strided(*place) for name, place in zip("ab", places, strict=True)}
        with pytest.raises(LayoutError, match="share memory") if counts.max() > 1 else nullcontext():
            load_shard(source, Layout(), out=out)
        assert arena.sum() == (0 if counts.max() > 1 else 36)


def test_packed_parts_that_overlap_are_refused(moe):
    planned = plan_shard(open_checkpoint(moe), Layout(), 0, packed=True).tensors
    words = torch.zeros(planned[f"{DOWN}_packed"].shape, dtype=torch.int32)
    out = {f"{DOWN}_packed": words, f"{DOWN}_shape": words.view(-1)[:4].view(torch.int64)}
    with pytest.raises(LayoutError, match="share memory"):
        load_shard(moe, Layout(), packed=True, out=out)
    assert not words.any()


@pytest.mark.parametrize("way", ["out", "targets", "state dict"])
def test_a_source_tensor_is_not_overwritten_before_it_is_read(way):
    a, b = torch.ones(2048, 2048), torch.full((2048, 2048), 2.0)
    source = from_tensors({"a": a, "b": b}, {})
    for views in ({"a": b, "b": a}, {"a": a.T}):
        with pytest.raises(LayoutError, match=r"destination of [ab] shares memory with the source's [ab]"):
            WAYS[way](source, views)
    WAYS[way](source, {"a": a, "b": b})
    assert (a == 1).all()
    assert (b == 2).all()


def test_a_source_tensor_that_is_not_read_may_be_a_destination():
    a, b = torch.ones(4, 4), torch.zeros(4, 4)
    load_into([Target("a", None, b)], from_tensors({"a": a, "b": b}, {}), strict=False)
    assert (b == 1).all()


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda ckpt: next(ckpt.stream(re.compile("norm"))), "select"),
        (lambda ckpt: next(ckpt.stream([3])), "select"),
        (lambda ckpt: next(ckpt.stream(b"norm")), "select"),
        (lambda ckpt: load_into({0: torch.zeros(1)}, ckpt), "destination"),
        (lambda ckpt: load_into({}, ckpt, strict="false"), "`strict` must"),
        (lambda ckpt: load_into([Target([K], None, torch.zeros(1))], ckpt), "name"),
        (lambda ckpt: ckpt.read(K, dtype=torch.ones(2).numpy()), "dtype"),
        (lambda ckpt: from_tensors({0: torch.zeros(1)}, {}), "state_dict"),
        (lambda ckpt: resolve_shapes({0: torch.zeros(1)}, {}), "state_dict"),
        (lambda ckpt: resolve_shapes([], {}), "state_dict"),
        (lambda ckpt: Layout(tp=torch.tensor(2.0)), "tp"),
        (lambda ckpt: Layout(ep=torch.tensor([1, 2])), "ep"),
        (lambda ckpt: Layout(align=torch.tensor([1, 2]).numpy()), "align"),
        (lambda ckpt: plan_shard(ckpt, Layout(), 0, dtype=[]), "dtype"),
        (lambda ckpt: plan_shard(ckpt, Layout(), 0, packed="false"), "packed"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, argument, moe):
    with pytest.raises(ShardloadError, match=argument):
        call(open_checkpoint(moe))


def test_a_reader_thread_sets_its_gpu_before_any_other_cuda_call(moe, monkeypatch):
    """The destinations stay on the CPU, and stand-ins record what each thread asks of CUDA."""
    from shardload.core import staging

    calls, gpu, init = {}, torch.device("cuda", 3), staging.Staging.__init__

    def recorder(name):
        def record(*args):
            calls.setdefault(threading.current_thread(), []).append((name, *args))
            return mock.MagicMock(device=gpu)

        return record

    def as_if_on_a_gpu(self, *args):
        init(self, *args)
        self._gpu = gpu

    monkeypatch.setattr(torch.accelerator, "set_device_index", recorder("set_device"))
    for name in ("device", "Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, recorder(name))
    monkeypatch.setattr(staging.Staging, "__init__", as_if_on_a_gpu)
    monkeypatch.setattr(staging, "_PinnedStage", staging.Stage)
    monkeypatch.setattr(devices, "_idle_streams", defaultdict(list))
    monkeypatch.setattr("shardload.core.compile.BATCH_BYTES", 4096)
    monkeypatch.setenv("SHARDLOAD_THREADS", "3")
    load_shard(moe, Layout())
    assert "set_device" not in [name for name, *_ in calls.pop(threading.current_thread())]
    assert [of_thread[0] for of_thread in calls.values()] == [("set_device", gpu)] * 2


def test_each_run_waits_for_the_callers_stream_before_it_reads_live_tensors(monkeypatch):
    """The wait stands in for work that the stream has yet to do."""
    live, gpu = torch.zeros(8, 4), torch.device("cuda", 3)
    file = ComputedFile("x", live.shape, live.dtype, lambda box: live[as_slices(box)])
    source = unchanged(StoredTensor("x", live.dtype, tuple(live.shape), file, 0, live.nbytes))
    monkeypatch.setattr(devices, "gpus_in_use", lambda: [gpu])
    monkeypatch.setattr(devices, "synchronize_stream", lambda device: live.add_(device == gpu))
    into = torch.empty(8, 4)
    runner = Runner(compile_copies([Copy(into, lazy(source))]))
    for step in (1, 2):
        runner.run()
        assert into.eq(step).all()
