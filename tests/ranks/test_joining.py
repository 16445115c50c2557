"""join_group, and syncs between jobs in which a rank dies or is interrupted."""

import os
import re
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist

from shardload import Layout, LayoutError, RankError, WeightSync, from_tensors, join_group, load_shard
from shardload.ranks import rendezvous
from shardload.ranks.communicator import together
from shardload.ranks.links import Links
from tests.support.checking import own_threads
from tests.support.ranks import as_among_many_ranks, assert_sums_rightly, caught, on_ranks, outcomes
from tests.support.servers import free_ports
from tests.support.syncing import assert_as_loaded, exported, train, trainer

KEY = "planted-join-key"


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


def summed(*args, **options):
    """The sum of 1 over a group that is joined, or the message of its refusal."""
    try:
        group = join_group(*args, **{"timeout": 60} | options)
    except RankError as error:
        return "".join(traceback.format_exception(error))
    dist.all_reduce(total := torch.ones(1), group=group)
    return int(total)


def joined_by_too_many(rank, addresses):
    """Each time, the third process is one too many."""
    own, results = min(rank, 1), {}
    with patch.dict(os.environ, SHARDLOAD_JOIN_KEY=KEY):
        if rank == 1:
            dist.barrier()  # the strangers come first
        if rank == 2:
            results["keys"] = [
                summed(addresses[0], claim, 2, key=key) for claim, key in ((1, KEY * 2), (1, ""), (0, "?"))
            ]
            dist.barrier()
        elif rank == 1:
            with patch.dict(os.environ, SHARDLOAD_JOIN_KEY="overruled"):
                results["keys"] = summed(addresses[0], 1, 2, key=KEY)
        else:
            waiting = dist.barrier(async_op=True)
            results["keys"] = summed(addresses[0], 0, 2)
            waiting.wait()
        dist.barrier()
        results["late"] = rank == 2 and summed(addresses[0], 1, 2, timeout=1)
    dist.barrier()
    results["twice"] = summed(addresses[1], own, 3)
    dist.barrier()
    results["two hosts"] = rank < 2 and summed(addresses[2], 0, 2)
    return results


def test_a_stranger_spoils_nothing_and_a_rank_that_is_claimed_twice_is_refused():
    first, second, third = results = on_ranks(3, joined_by_too_many, free_addresses(3))
    assert (first["keys"], second["keys"]) == (2, 2)
    assert ["have different keys" in message for message in third["keys"]] == [True, True, False]
    assert "another program has its port" in third["keys"][2]
    assert "rank 1 may be claimed twice" in third["late"]
    assert all("rank 1 is claimed twice" in result["twice"] for result in results)
    assert sorted("rank 0 is claimed twice" in result["two hosts"] for result in (first, second)) == [False, True]
    assert KEY not in str(results)


def joined_through_a_tap(rank, port):
    """Rank 1 reaches rank 0 through a relay, which keeps all that passes."""
    if rank == 0:
        return summed(f"tcp://127.0.0.1:{port}", 0, 2, key=KEY)
    heard = bytearray()

    def relay(source, target):
        with suppress(OSError):
            while data := source.recv(4096):
                heard.extend(data)
                target.sendall(data)

    def accept(listener):
        while True:
            near, far = listener.accept()[0], socket.socket()
            while far.connect_ex(("127.0.0.1", port)):
                time.sleep(0.05)
            for ends in ((near, far), (far, near)):
                threading.Thread(target=relay, args=ends, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, args=(listener,), daemon=True).start()
    return summed(f"tcp://127.0.0.1:{listener.getsockname()[1]}", 1, 2, key=KEY), bytes(heard)


def test_the_key_is_never_sent():
    first, (second, heard) = on_ranks(2, joined_through_a_tap, *free_ports(1))
    assert (first, second) == (2, 2)
    assert b"world_size" in heard
    assert KEY.encode() not in heard


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "trainer.invalid"])
def test_a_key_is_needed_off_loopback(host, monkeypatch):
    """No socket is opened: the attempt to listen shows that the call was let through."""
    monkeypatch.delenv("SHARDLOAD_JOIN_KEY", raising=False)
    address = f"tcp://{host}:29600"
    with patch("socket.create_server", side_effect=OSError("It would listen")) as listen:
        with pytest.raises(LayoutError, match=r"needs a key.*SHARDLOAD_JOIN_KEY.*keyless_group"):
            join_group(address, 0, 1)
        for options in ({"key": KEY}, {"allow": ["keyless_group"]}):
            with pytest.raises(RankError, match="It would listen"):
                join_group(address, 0, 1, **options)
    assert [call.args[0][0] for call in listen.call_args_list] == [host.strip("[]").replace("trainer.invalid", "")] * 2


def listening():
    """The addresses at which this process listens."""
    connections = psutil.Process().net_connections("tcp")
    return {connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN}


def listeners_of_a_sync(rank, port):
    """gloo would fail on this interface, and would by itself use any that is named."""
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    before, (state, config) = listening(), trainer()
    group = join_group(f"tcp://localhost:{port}", rank, 2, timeout=60)
    copy = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    sync = WeightSync(copy if rank else None, from_tensors({} if rank else state, config, group=group), group=group)
    opened = listening() - before
    sync.run()
    assert not rank or all(copy[name].equal(tensor) for name, tensor in state.items())
    return opened


def test_ranks_of_one_host_listen_only_on_loopback():
    (port,) = free_ports(1)
    first, second = on_ranks(2, listeners_of_a_sync, port)
    assert ("127.0.0.1", port) in first
    assert (len(first), len(second)) == (4, 2)  # two gloo groups, and on rank 0 the store and the coordinator
    assert {address.ip for address in first | second} == {"127.0.0.1"}


def with_a_rank_elsewhere(rank):
    """Rank 2 stands for one on another host, whose loopback leads elsewhere."""
    before, join = listening(), rendezvous.join

    async def from_afar(address, own):
        return None if rank == 2 and address.is_local else await join(address, own)

    with patch.object(rendezvous, "join", from_afar), together(dist.group.WORLD, 60) as comm:
        return comm.gather(rank, int), len(listening() - before), comm.channel.is_local


def test_rank_0_listens_further_for_a_rank_that_needs_it():
    assert on_ranks(3, with_a_rank_elsewhere)[0] == ([0, 1, 2], 2, False)


def joined_at_another_server(rank):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        return [caught(join_group, address, claimed, 2, timeout=1) for claimed in range(2)]


def test_a_port_that_another_server_has():
    for error in on_ranks(1, joined_at_another_server)[0]:
        assert isinstance(error, RankError)
        assert re.search("another program (has its|may have the) port", str(error))


@pytest.mark.parametrize(
    "change",
    [
        {"address": "127.0.0.1:1"},
        {"rank": 1},
        {"world_size": 0},
        {"backend": "mpi"},
        {"timeout": -1},
        {"key": 1},
        {"allow": "all"},
    ],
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
        assert_as_loaded(shard, exported(state, config, root / f"{rank}-trained", folder), Layout(), **options)
    return type(error), " ".join([str(error), *getattr(error, "__notes__", ())]), waited, own_threads() == []


@pytest.mark.parametrize(
    ("victim", "fault"),
    [(0, "SIGKILL"), (1, "SIGKILL"), (3, "SIGKILL"), (0, "between runs"), (0, "SIGINT"), (2, "SIGINT")],
)
@pytest.mark.slow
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
