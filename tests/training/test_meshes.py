"""The subgroups of a sharded model: how many are made, and what a failure among them leaves."""

import os
import signal
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist

from shardload import Layout, LayoutError, RankError
from tests.support.checking import own_threads
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import assert_sums_rightly, caught, fault_at, keys_in_store, on_ranks
from tests.support.tuning import load

MAKER = "torch.distributed.distributed_c10d._new_process_group_helper"
"""torch makes every group with this. With `device_id=`, each call is a split that all ranks join."""


def count_groups(rank, folder):
    dist.new_group([0])  # the ranks now have different numbers of groups
    counts = []
    for _ in range(2):
        with fault_at([MAKER], None, None, None) as calls:
            model = load(folder, Layout(tp=2))
        counts.append(len(calls))
    for group in (*model._device_mesh.get_all_groups(), dist.new_group()):
        assert_sums_rightly(group)
    return counts, model(TOKENS).logits.detach()


def test_the_number_of_groups_that_are_made_does_not_grow_with_the_ranks(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    for counts, logits in on_ranks(6, count_groups, tmp_path):
        assert counts == [3, 0]  # replicas, tp, and all axes of one rank
        assert error_of(logits, model(TOKENS).logits.detach()) <= 1e-5


def fail_while_making_groups(rank, folder):
    outcome = caught(load, folder, {"tp": 2} if rank == 1 else Layout(tp=2))
    assert (type(outcome), "Layout" in str(outcome)) == (LayoutError if rank == 1 else RankError, True)
    faults = {ZeroDivisionError: lambda: 1 / 0, KeyboardInterrupt: lambda: os.kill(os.getpid(), signal.SIGINT)}
    for number, when, kind in [
        (0, "before", KeyboardInterrupt),
        (0, "before", ZeroDivisionError),
        (1, "before", ZeroDivisionError),
        (1, "after", ZeroDivisionError),
        (2, "after", KeyboardInterrupt),
    ]:
        with fault_at([MAKER], number if rank == 1 else None, when, faults[kind]):
            outcome = caught(load, folder, Layout(tp=2), timeout=100)
        assert type(outcome) is (kind if rank == 1 else RankError), repr(outcome)
        assert rank == 1 or str(outcome).startswith(f"Rank 1 failed: {kind.__name__}")
        assert not own_threads()
        assert_sums_rightly(dist.new_group())
        model = load(folder, Layout(tp=2))
        for group in model._device_mesh.get_all_groups():
            assert_sums_rightly(group)
        for group in list(dist.distributed_c10d._world.pg_map)[1:]:
            dist.destroy_process_group(group)
    # If rank 1 cannot make a group at all, the others wait for it only as long as they were told to.
    with mock.patch(MAKER, side_effect=ZeroDivisionError) if rank == 1 else nullcontext():
        assert type(caught(load, folder, Layout(tp=2), timeout=8)) is (ZeroDivisionError if rank == 1 else RankError)
    assert_sums_rightly(dist.new_group())
    group = load(folder, Layout(tp=2))._device_mesh.get_group("tp")
    assert_sums_rightly(group)
    before = keys_in_store(), dist.get_pg_count()
    load(folder, Layout(tp=2))
    assert (keys_in_store(), dist.get_pg_count()) == before
    return group._get_backend(torch.device("cpu")).options._timeout


def test_a_failure_leaves_groups_to_be_made_and_none_pile_up(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    assert on_ranks(4, fail_while_making_groups, tmp_path) == [dist.default_pg_timeout] * 4
