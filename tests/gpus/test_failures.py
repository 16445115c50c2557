"""NCCL has no time limit while it connects, and never notices a lost peer. Every rank must raise all the same."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardload import CheckpointError, Layout, RankError, WeightSync, from_tensors, load_shard, open_checkpoint
from shardload.ranks.private_groups import PrivateGroup
from tests.support.checking import assert_same_weights, on_cpu, read_all
from tests.support.clusters import needs_simulator, with_gpus
from tests.support.making import COMMITTED, DOWN
from tests.support.ranks import caught, fault_at

AWQ = COMMITTED / "awq-qwen3_moe-w4-g32-asym"
PROMPTLY, FOR_GOOD = 120, 3600


def new_sync(rank, timeout=FOR_GOOD, dtype=None):
    """Rank 0 trains. Return the sync, with the trainer's weights or the server's shard."""
    checkpoint = open_checkpoint(AWQ)
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    state = {} if rank else {name: tensor.to("cuda", dtype) for name, tensor in read_all(checkpoint).items()}
    shard = load_shard(AWQ, Layout(), packed=True, device="cuda") if rank else None
    sync = WeightSync(
        shard, from_tensors(state, config, group=dist.group.WORLD), group=dist.group.WORLD, timeout=timeout
    )
    return sync, shard.tensors if rank else state


def assert_recovers(rank):
    """The user's own NCCL group still works, and so does a new sync."""
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    assert total.item() == dist.get_world_size()
    sync, tensors = new_sync(rank)
    sync.run()
    if rank:
        assert_same_weights(on_cpu(tensors), load_shard(AWQ, Layout(), packed=True).tensors)


def outcomes_of(cluster, function, *args):
    with cluster.start(function, *args) as ranks:
        return ranks.outcomes(PROMPTLY)


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


def fail_in_the_first_run(rank):
    sync, _ = new_sync(rank)
    with fault_at(["shardload.sync.pipeline.run_steps"], None if rank else 0, "before", run_out_of_memory):
        errors = [caught(sync.run)]
    sync, tensors = new_sync(rank, dtype=torch.float32)
    if rank == 0:
        tensors[DOWN][0, 0] = 1e30  # no float16 scale can hold it
    errors.append(caught(sync.run))
    assert_recovers(rank)
    return errors


def test_a_failure_before_the_first_message_reaches_the_rank_that_is_connecting():
    own, others = outcomes_of(with_gpus(2), fail_in_the_first_run)
    assert [type(error) for error in own] == [torch.OutOfMemoryError, CheckpointError]
    assert [(type(error), error.rank) for error in others] == [(RankError, 0)] * 2


def fail_while_nccl_connects(rank, fault):
    connect = PrivateGroup.connect

    def faulty(group, *args):
        if group.device.type == "cuda" and rank == 1:
            run_out_of_memory() if fault == "raise" else time.sleep(FOR_GOOD)
        elif group.device.type == "cuda" and fault == "interrupt":
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        connect(group, *args)

    with mock.patch.object(PrivateGroup, "connect", faulty):
        return [caught(new_sync, rank, 10 if fault == "stall" else FOR_GOOD)]


@pytest.mark.parametrize(
    ("fault", "kind"), [("raise", RankError), ("stall", RankError), ("interrupt", KeyboardInterrupt)]
)
@pytest.mark.slow
def test_a_rank_that_waits_for_nccl_to_connect_still_raises(fault, kind):
    (waiting,), (other,) = outcomes_of(with_gpus(2), fail_while_nccl_connects, fault)
    assert type(waiting) is kind
    assert isinstance(other, RankError)
    if fault == "raise":
        assert "out of memory" in str(waiting)


def die_in_a_run(rank, is_load):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def load():
        options = {"device": "cuda", "exchange": "always", "staging_bytes": 200_000}
        return load_shard(AWQ, Layout(tp=2), group=dist.group.WORLD, **options)

    action = load if is_load else new_sync(rank)[0].run
    if not is_load:
        action()
    with fault_at(
        ["shardload.ranks.private_groups.PrivateGroup.start"], 2 * is_load if rank == 1 else None, "before", die
    ):
        error = caught(action)
    time.sleep(2)  # the watchdog would have ended the process by now
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ
    return [error, torch.ones(1, device="cuda").item()]


@pytest.mark.parametrize("is_load", [False, True])
def test_a_rank_that_dies_is_named(is_load):
    (error, still_computes), dead = outcomes_of(with_gpus(2), die_in_a_run, is_load)
    assert (dead, error.rank, still_computes) == (None, 1, 1)
    assert "Rank 1 was lost" in str(error)


@needs_simulator
def test_the_watchdog_spares_a_rank_whose_peer_on_another_host_died():
    cluster = with_gpus(2, simulated={"network": True, "watchdog_seconds": 0.2})
    (error, still_computes), _ = outcomes_of(cluster, die_in_a_run, False)
    assert (error.rank, still_computes) == (1, 1)
