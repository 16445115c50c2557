"""join_group, and syncs between jobs in which a rank dies or is interrupted."""

import os
import signal
import socket
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardload import Layout, LayoutError, RankError, WeightSync, from_tensors, join_group, load_shard
from shardload.ranks.links import Links
from tests.checking import own_threads
from tests.ranks import as_among_many_ranks, assert_sums_rightly, caught, on_ranks, outcomes
from tests.servers import free_ports
from tests.syncing import assert_as_loaded, exported, train, trainer


def free_addresses(count=1):
    return [f"tcp://127.0.0.1:{port}" for port in free_ports(count)]


def joined_twice(rank, address, moe):
    """The ranks are numbered backwards. The second time, there is no default group."""
    as_among_many_ranks()
    for has_default in (True, False):
        group = join_group(address, 2 - rank, 3, timeout=60)
        assert (group.rank(), group.size(), dist.is_initialized()) == (2 - rank, 3, has_default)
        value = torch.tensor([group.rank() + 1])
        dist.all_reduce(total := value.clone(), group=group)
        dist.broadcast(value, src=1, group=group)
        assert (total, value) == (6, 2)
        if has_default:
            assert_sums_rightly()
            store = dist.group.WORLD.get_group_store()
            dist.destroy_process_group()
        shard = load_shard(moe, Layout(ep=3), group=group, exchange="always")
        assert_as_loaded(shard, moe, Layout(ep=3), rank=2 - rank)
    dist.destroy_process_group(group)
    dist.init_process_group("gloo", store=dist.PrefixStore("again", store), rank=rank, world_size=3)
    return True


def test_a_joined_group_serves_torch_and_shardload(moe):
    on_ranks(3, joined_twice, *free_addresses(), moe)


def joined_badly(rank, addresses):
    sizes = caught(join_group, addresses[0], rank, 2 + rank, timeout=30)
    absent = caught(join_group, addresses[1], rank, 3, timeout=1 + 30 * rank)
    return sizes, absent


def test_a_group_that_cannot_form_says_why_on_every_rank():
    for sizes, absent in on_ranks(2, joined_badly, free_addresses(2)):
        assert (type(sizes), type(absent)) == (RankError, RankError)
        assert "rank 1 gave world_size=3, and rank 0 gave 2" in str(sizes)
        assert "rank 2 did not join" in str(absent)


def joined_at_another_server(rank):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        return [caught(join_group, address, each, 2, timeout=1) for each in range(2)]


def test_a_port_that_another_server_has():
    for error in on_ranks(1, joined_at_another_server)[0]:
        assert isinstance(error, RankError)
        assert "with the port free" in str(error)


@pytest.mark.parametrize(
    "change", [{"address": "127.0.0.1:1"}, {"rank": 1}, {"world_size": 0}, {"backend": "mpi"}, {"timeout": -1}]
)
def test_bad_arguments(change):
    with pytest.raises(LayoutError, match=f"`{next(iter(change))}`"):
        join_group(**{"address": free_addresses()[0], "rank": 0, "world_size": 1} | change)


def with_a_fault(rank, root, addresses, victim, fault):
    """Ranks 0 and 1 are replicas of the trainer. Afterwards, the ranks that are left build a new sync."""
    (state, config), options = trainer(), {"rank": 0, "packed": True}
    folder = exported(state, config, root / str(rank), "w4a16", group_size=32)
    shard = load_shard(folder, Layout(), **options) if rank > 1 else None

    def build(group):
        source = from_tensors({} if shard else state, config, group=group)
        return WeightSync(shard, source, group=group, staging_bytes=50_000, timeout=100)

    sync, post, posts = build(group := join_group(addresses[0], rank, 4)), Links.post, []
    sync.run()
    train(state, 0)
    if (rank, fault) == (victim, "between runs"):
        os._exit(0)

    def faulty(*args):
        posts.append(post(*args))
        if rank == victim and len(posts) == 8:
            os.kill(os.getpid(), getattr(signal, fault))

    with patch.object(Links, "post", faulty):
        started, error = time.monotonic(), caught(sync.run)
    waited = time.monotonic() - started
    if fault != "SIGINT":
        group = join_group(addresses[1], rank - (rank > victim), 3)
    build(group).run()
    if shard is not None:
        assert_as_loaded(shard, exported(state, config, folder, "w4a16", group_size=32), Layout(), **options)
    return type(error), " ".join([str(error), *getattr(error, "__notes__", ())]), waited, own_threads() == []


@pytest.mark.parametrize(
    ("victim", "fault"),
    [(0, "SIGKILL"), (1, "SIGKILL"), (3, "SIGKILL"), (0, "between runs"), (0, "SIGINT"), (2, "SIGINT")],
)
def test_the_others_raise_and_a_new_sync_makes_the_destination_whole(victim, fault, tmp_path):
    results = outcomes(4, with_a_fault, tmp_path, free_addresses(2), victim, fault)
    for rank, result in enumerate(results):
        if rank == victim and fault != "SIGINT":
            assert result is None
            continue
        assert isinstance(result, tuple), result
        kind, message, waited, is_clean = result
        assert kind is (KeyboardInterrupt if rank == victim else RankError)
        assert rank == victim or f"Rank {victim} " in message
        assert ("wrote nothing" if fault == "between runs" else "may be partly written") in message
        assert waited < 50  # half of the time-out
        assert is_clean
