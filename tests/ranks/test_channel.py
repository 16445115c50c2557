"""The control channel: busy and stopped ranks, ranks that disagree, and the stores and groups that it works with."""

import ctypes
import json
import math
import os
import signal
import socket
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from shardload import Layout, LayoutError, RankError, ShardloadError, from_pretrained, load_shard, open_checkpoint
from shardload.ranks.communicator import RELAYED_BYTES, together
from tests.support.checking import assert_same_weights
from tests.support.ranks import (
    COLLECTIVES,
    as_among_many_ranks,
    assert_sums_rightly,
    caught,
    fault_at,
    keys_in_store,
    on_ranks,
    outcomes,
)
from tests.support.running import TORCHRUN, run

KEY = "shardload/rank 0"


def assert_loads(source, group=None, **options):
    group = group or dist.group.WORLD
    shard = load_shard(source, Layout(tp=2), group=group, exchange="always", **options)
    assert_same_weights(shard.tensors, load_shard(source, Layout(tp=2), rank=group.rank()).tensors)


def be_busy(rank, source):
    store = dist.group.WORLD.get_group_store()
    work = [
        lambda: ctypes.PyDLL(None).sleep(13),
        lambda: ctypes.PyDLL(None).sleep(13),
        lambda: caught(store.wait, ["never set"], timedelta(seconds=12.5)),
        lambda: None,
    ][rank]
    names = []
    for name, _ in open_checkpoint(source).stream(group=dist.group.WORLD, timeout=100):
        if not names:
            work()
        names.append(name)
    return names


def test_ranks_that_hold_the_gil_or_the_store_are_waited_for(moe):
    assert on_ranks(4, be_busy, moe) == [[name for name, _ in open_checkpoint(moe).stream()]] * 4


def restart_group(store):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def from_each_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def freeze(rank, source, victim, targets):
    """Rank 0 hosts the store. The victim stops until the other rank has given up, and then both go on."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    (port, _), pids = from_each_rank(store and store.port), from_each_rank(os.getpid())
    restart_group(store or dist.TCPStore("127.0.0.1", port))
    keys = keys_in_store()
    with fault_at(targets, 0 if rank == victim else None, "before", lambda: os.kill(os.getpid(), signal.SIGSTOP)):
        error = caught(load_shard, source, Layout(tp=2), group=dist.group.WORLD, exchange="always", timeout=2)
    os.kill(pids[victim], signal.SIGCONT)
    assert_sums_rightly()
    assert_loads(source)
    assert keys_in_store() == keys
    return [error]


@pytest.mark.parametrize(
    ("victim", "targets"),
    [
        (0, ["shardload.ranks.channel.Channel.open"]),
        (0, ["shardload.ranks.channel.Channel.issue"]),
        (0, COLLECTIVES),
        (1, COLLECTIVES),
    ],
)
@pytest.mark.slow
def test_a_stopped_rank_is_named_after_the_time_out_even_if_it_hosts_the_store(moe, victim, targets):
    errors = [error for (error,) in on_ranks(2, freeze, moe, victim, targets)]
    assert all(isinstance(error, RankError) for error in errors)
    assert errors[1 - victim].rank == victim
    assert f"Rank {victim} did not arrive within 2 s" in str(errors[1 - victim])


def die_first(rank, source):
    as_among_many_ranks()
    with fault_at(COLLECTIVES, None if rank else 0, "before", lambda: os.kill(os.getpid(), signal.SIGKILL)):
        return load_shard(source, Layout(ep=3), group=dist.group.WORLD)


def test_the_first_rank_is_named_if_it_dies(moe):
    _, *errors = outcomes(3, die_first, moe)
    assert [(error.rank, "Rank 0 was lost" in str(error)) for error in errors] == [(0, True)] * 2


def disagree(rank, source):
    group, keys = dist.group.WORLD, keys_in_store()
    rules = [("*.q_proj", "replicate"), ("*.self_attn", "colwise")]
    error = caught(load_shard, source, Layout(tp=2, rules=dict(rules[:: -1 if rank else 1])), group=group)
    assert (type(error), "disagree on the layout" in str(error)) == (LayoutError, True)

    with together(group) as comm:
        config = dict([("a", "x"), ("b", "y")][:: -1 if rank else 1])
        comm.agree({"the config": config, "the checkpoint": [config, {"nested": config}]}, LayoutError)

    error = caught(open_checkpoint, source, group=group) if rank else caught(assert_loads, source)
    assert isinstance(error, ShardloadError)
    assert "Ranks 0 and 1 are not making the same call" in str(error)

    for bad in ("60", math.nan, -1, 0, True, timedelta(seconds=-1)):
        error = caught(open_checkpoint, source, group=group, timeout=bad if rank else None)
        assert type(error) is (LayoutError if rank else RankError)
        assert f"`timeout` must be a positive number of seconds or a timedelta, not {bad!r}" in str(error)
    for good in (math.inf, timedelta(minutes=1), timedelta.max):
        assert_loads(source, timeout=good)
    return keys_in_store() == keys


def test_ranks_that_differ_in_rules_or_calls_or_give_a_bad_timeout_all_raise(moe):
    assert on_ranks(2, disagree, moe) == [True] * 2


def gather_any_size(rank):
    for sizes in ((0, 1, 2), (10, 3_000_000, 0), (RELAYED_BYTES // 9, RELAYED_BYTES // 9 - 5, 4094)):
        with together(dist.group.WORLD) as comm:
            expected = [bytes([sender + 1]) * size for sender, size in enumerate(sizes)]
            assert comm.gather(expected[rank], bytes) == expected
    with together(dist.group.WORLD) as comm:
        comm.tally(10**rank)
        comm.gather(None, None)
        return comm.tally(0)


def test_small_and_large_messages_mix_and_the_first_rank_has_the_tally():
    assert on_ranks(3, gather_any_size) == [111, 10, 100]


def nest_and_abandon(rank, source):
    keys, checkpoint = keys_in_store(), open_checkpoint(source)
    for _ in checkpoint.stream("*.input_layernorm.weight", group=dist.group.WORLD):
        assert_loads(source)
    stream = checkpoint.stream(group=dist.group.WORLD)
    next(stream)
    dist.barrier()  # or rank 0 might hear of the closing before its first tensor
    outcome = caught(stream.close if rank else lambda: list(stream))
    assert keys_in_store() == keys
    assert_loads(source)
    return str(outcome)


def test_a_load_may_be_nested_in_a_stream_and_a_stream_may_be_closed_early(moe):
    assert on_ranks(2, nest_and_abandon, moe) == ["Rank 1 failed: it stopped iterating before the end.", "None"]


ABANDONING = """
import sys
import torch.distributed as dist
from shardload import open_checkpoint

dist.init_process_group("gloo")
stream = open_checkpoint(sys.argv[1]).stream(group=dist.group.WORLD)
next(stream)
dist.barrier()
dist.destroy_process_group()
"""


def test_a_stream_that_is_abandoned_does_not_hold_up_the_exit(moe, tmp_path):
    (tmp_path / "job.py").write_text(ABANDONING)
    result = run(*TORCHRUN, "--nproc-per-node=2", tmp_path / "job.py", moe)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr


def use_other_stores(rank, source, folder):
    pair = dist.new_group([1, 2])
    if rank:
        assert_loads(source, pair)
    # With no interface named, ranks find rank 0 by the store's host, or by its host name.
    with mock.patch("socket.gethostname", return_value="localhost"):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=""):
            open_checkpoint(source, group=dist.group.WORLD, timeout=100)
        restart_group(dist.FileStore(str(folder / "store"), 3))
        keys = keys_in_store()
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=""):
            experts = [load_shard(source, Layout(ep=3), group=dist.group.WORLD, timeout=100).experts for _ in range(2)]
    assert keys_in_store() == keys
    return experts[1]["model.layers.0.mlp.experts"]


def test_subgroups_file_stores_and_unnamed_interfaces_work(moe, tmp_path):
    assert on_ranks(3, use_other_stores, moe, tmp_path) == [(0, 1), (2,), (3,)]


def meet_strangers(rank, source):
    store = dist.group.WORLD.get_group_store()
    # A stale key leads to a server that is not rank 0's. It must be sent nothing.
    with socket.create_server(("127.0.0.1", 0)) as other:
        if rank == 0:
            stale = {"hosts": ["127.0.0.1"], "port": other.getsockname()[1], "greeting": "A" * 22 + "=="}
            store.set(KEY, json.dumps(stale))
            with other.accept()[0] as connection:
                connection.sendall(b"another protocol")
                assert connection.recv(1) == b""
        assert_loads(source)
    assert_sums_rightly()
    # A client without the password is turned away, and takes no rank's place.
    if rank == 1:
        address = json.loads(store.get(KEY))
        with socket.create_connection((address["hosts"][0], address["port"])) as stranger:
            stranger.sendall(bytes(16) + (1).to_bytes(4))
            assert len(stranger.makefile("rb").read()) == 16
    assert_loads(source)
    return True


def test_stale_addresses_and_wrong_passwords_do_no_harm(moe):
    on_ranks(2, meet_strangers, moe)


def start_alone(rank, source):
    """The launcher's store is there, but rank 1 never comes."""
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "RANK": "0", "WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, job, TORCHELASTIC_USE_AGENT_STORE="True"):
        error = caught(from_pretrained, source, Layout(tp=2), timeout=1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return [error]


def test_the_timeout_also_bounds_the_start_of_the_default_group(moe):
    ((error,),) = on_ranks(1, start_alone, moe)
    assert (type(error), error.rank, "rank 1 did not join in time" in str(error)) == (RankError, 1, True)
