"""A run's speed, guarded by counts: its torch operations, its passes in C, and its batches of messages."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardload import Layout, WeightSync, from_pretrained, from_tensors, load_shard
from shardload.core.run import Runner
from shardload.kernels import native, native_rounding
from shardload.ranks.links import Links
from tests.support.ranks import on_ranks
from tests.support.syncing import assert_as_loaded, exported, trainer

pytestmark = pytest.mark.skipif(native.chosen_kernel() == native.TORCH, reason="there is no C kernel")


class Operations(TorchDispatchMode):
    """It counts those of its own thread."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[str(operation)] += 1
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("SHARDLOAD_THREADS", "1")


def counted_run(folder, form, is_tuned, **sizes):
    """Return the torch operations of a second run, its jobs and its programs, and the number of quantized weights."""
    state, config = trainer(**{"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32} | sizes)
    release = exported(state, config, folder / "release", form)
    if is_tuned:
        state = from_pretrained(release, dtype=torch.bfloat16, device="cpu").state_dict()
        for tensor in state.values():
            tensor += torch.randn_like(tensor) * tensor.std() / 100
    shard = load_shard(release, Layout(), packed=True)
    sync = WeightSync(shard, from_tensors(state, config))
    sync.run()
    with (
        mock.patch.object(native_rounding, "fit", wraps=native_rounding.fit) as jobs,
        mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as programs,
        Operations() as operations,
    ):
        sync.run()
    assert_as_loaded(shard, exported(state, config, folder / "expected", release), Layout(), packed=True)
    quantized = sum(name.endswith(("weight_scale", "weight_scale_inv")) for name in shard.tensors)
    return operations.counts, jobs.call_count, programs.call_count, quantized


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("form", ["w4a16", "fp8_dynamic", "fp8_block"])
def test_a_quantized_weight_takes_one_job_and_no_torch_operation(form, is_tuned, tmp_path):
    few, jobs, programs, quantized = counted_run(tmp_path / "few", form, is_tuned, num_experts=2)
    assert (jobs, programs) == (quantized, 0)
    many, jobs, programs, more = counted_run(tmp_path / "many", form, is_tuned, num_experts=6)
    assert (jobs, programs) == (more, 0)
    assert more > quantized
    assert many == few


@pytest.mark.parametrize("form", ["w4a16", "nvfp4"])
def test_the_operations_do_not_grow_with_the_rows_of_a_tile(form, tmp_path):
    low, *_ = counted_run(tmp_path / "low", form, True, num_experts=2)
    high, *_ = counted_run(tmp_path / "high", form, True, num_experts=2, moe_intermediate_size=512)
    assert 0 < high.total() <= low.total()


def send_large_tensors(rank):
    """Return how many batches a run posts, how many steps it has, and whether all values arrived."""
    sent = {f"model.layers.{layer}.mlp.up_proj.weight": torch.randn(512, 512) for layer in range(40)}
    for tensor in sent.values():
        dist.broadcast(tensor, 0)
    held = {name: torch.zeros_like(tensor) for name, tensor in sent.items()} if rank else None
    source = from_tensors({} if rank else sent, {}, group=dist.group.WORLD)
    sync = WeightSync(held, source, group=dist.group.WORLD, staging_bytes=10 << 20)
    with mock.patch.object(Links, "post", autospec=True, side_effect=Links.post) as post:
        sync.run()
    batches = sum(bool(receives or sends) for (_, receives, sends), _ in post.call_args_list)
    return batches, len(sync._built.pipeline.steps), all(sent[name].equal(held[name]) for name in held or ())


def test_steps_that_need_no_buffer_are_posted_together():
    for batches, steps, has_arrived in on_ranks(2, send_large_tensors):
        assert has_arrived
        assert batches * 10 < steps
