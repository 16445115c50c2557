"""What a call leaves behind: wherever it fails, the group, the store and the process are as they were."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from shardload import Layout, RankError, load_shard, open_checkpoint
from tests.support.checking import assert_same_weights, own_threads
from tests.support.ranks import (
    COLLECTIVES,
    as_among_many_ranks,
    caught,
    fault_at,
    keys_in_store,
    on_ranks,
)
from tests.support.running import TORCHRUN, run

MEETINGS = ["shardload.ranks.channel.Channel.meet"]


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


FAULTS = {ZeroDivisionError: lambda: 1 / 0, KeyboardInterrupt: interrupt}


def assert_blames(rank, victim, kind, outcome):
    if rank == victim:
        assert type(outcome) is kind, repr(outcome)
    else:
        assert isinstance(outcome, RankError), repr(outcome)
        assert outcome.rank == victim
        assert str(outcome).startswith(f"Rank {victim} failed: {kind.__name__}")


def fail_everywhere(rank, source, exchange, targets):
    as_among_many_ranks()
    layout = Layout(tp=2)
    expected, keys = load_shard(source, layout, rank=rank).tensors, keys_in_store()

    def load():
        options = {"exchange": exchange, "staging_bytes": 150_000, "timeout": 60}
        return load_shard(source, layout, group=dist.group.WORLD, **options).tensors

    with fault_at(targets, None, None, None) as calls:
        load()
    steps = list(itertools.product(range(len(calls)), ("before", "after")))
    if targets == MEETINGS:
        steps = steps[1:-1]  # before the first, the rank has not made the call, and after the last, it is over
    for (number, when), (turn, kind) in itertools.product(steps, enumerate(FAULTS)):
        for victim in (0, 1) if targets == COLLECTIVES else [(number + turn) % 2]:
            with fault_at(targets, number if rank == victim else None, when, FAULTS[kind]):
                outcome = caught(load)
            assert_blames(rank, victim, kind, outcome)
            assert not own_threads()
            assert keys_in_store() == keys
            assert_same_weights(load(), expected)
    return calls


@pytest.mark.parametrize("exchange", ["never", "always"])
def test_a_failure_at_each_collective_leaves_the_group_sound(moe, exchange):
    calls, _ = on_ranks(2, fail_everywhere, moe, exchange, COLLECTIVES)
    assert "all_reduce" in calls
    assert (calls.count("start") > 1) == (exchange == "always")


@pytest.mark.parametrize("exchange", ["never", "always"])
@pytest.mark.slow
def test_a_failure_at_each_meeting_leaves_the_group_sound(moe, exchange):
    assert len(on_ranks(2, fail_everywhere, moe, exchange, MEETINGS)[0]) > 10


def interrupt_while_waiting(rank, source):
    """Rank 1 gets Ctrl-C at a meeting that rank 0 comes to late, so that the verdict and the signal cross."""
    as_among_many_ranks()  # so that there is a second collective, at which rank 1 waits for a late signal
    options = {"group": dist.group.WORLD, "exchange": "always", "timeout": 60}
    keys, issue = keys_in_store(), "shardload.ranks.channel.Channel.issue"
    for delay in range(12):
        timer = threading.Timer(delay / 2000, interrupt)
        with (
            fault_at([issue], 0, "before", timer.start if rank else lambda: time.sleep(0.003)),
            fault_at([issue], 1, "before", (lambda: time.sleep(60)) if rank else int),
        ):
            outcome = caught(load_shard, source, Layout(tp=2), **options)
        assert_blames(rank, 1, KeyboardInterrupt, outcome)
        assert keys_in_store() == keys
    return True


def test_ctrl_c_may_cross_the_verdict_of_a_meeting(moe):
    on_ranks(2, interrupt_while_waiting, moe)


def call_alone_then_together(rank, source):
    keys = keys_in_store()
    for alone in (0, 1):
        if rank == alone:
            error = caught(load_shard, source, Layout(tp=2), group=dist.group.WORLD, timeout=0.5)
            assert (error.rank, f"Rank {1 - rank} did not arrive within 0.5 s" in str(error)) == (1 - rank, True)
        assert keys_in_store() == keys
        if rank == alone:
            threading.Timer(0.3, interrupt).start()
            assert type(caught(open_checkpoint, source, group=dist.group.WORLD)) is KeyboardInterrupt
        assert not own_threads()
        assert keys_in_store() == keys
        shard = load_shard(source, Layout(tp=2), group=dist.group.WORLD, timeout=60)
        assert_same_weights(shard.tensors, load_shard(source, Layout(tp=2), rank=rank).tensors)
    return True


def test_a_call_that_one_rank_made_alone_does_not_shift_the_next(moe):
    on_ranks(2, call_alone_then_together, moe)


def usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = keys_in_store(), threading.active_count(), len(os.listdir("/proc/self/fd"))
    return counts, len(os.listdir("/proc/self/task")), len(gc.get_objects()), pages * os.sysconf("SC_PAGESIZE")


def load_many_times(rank, source):
    def load(times):
        for number in range(times):
            load_shard(source, Layout(tp=2), group=dist.group.WORLD, exchange=bool(number % 2))
        return usage()

    return load(20), load(200)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_200_loads_leave_keys_threads_files_and_memory_level(moe):
    for before, after in on_ranks(2, load_many_times, moe):
        assert after[0] == before[0]
        assert after[1] <= before[1] + 2  # a thread that was joined may take a moment to leave /proc
        assert after[2] < before[2] + 100
        assert after[3] < before[3] + (16 << 20)


RESTARTING = """
import os, sys, time
import torch.distributed as dist
from shardload import Layout, load_shard

dist.init_process_group("gloo")
dist.barrier()
store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
if attempt == "0" and rank == 1:
    store.wait(["shardload/rank 0"])
    for key in store.list_keys():
        if "cpu/" in key:  # gloo's own keys go stale too
            store.delete_key(key)
    os._exit(1)
if rank == 0:
    time.sleep(0.5)  # so that rank 1 first meets the key of the last attempt
shard = load_shard(sys.argv[1], Layout(ep=2), group=dist.group.WORLD, timeout=120)
os.write(1, f"{attempt} {rank} {shard.experts['model.layers.0.mlp.experts']}\\n".encode())
dist.destroy_process_group()
"""


def test_a_job_that_torchrun_restarts_loads(moe, tmp_path):
    (tmp_path / "job.py").write_text(RESTARTING)
    result = run(*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", tmp_path / "job.py", moe)
    assert sorted(result.stdout.splitlines()) == ["1 0 (0, 1)", "1 1 (2, 3)"], result.stderr
