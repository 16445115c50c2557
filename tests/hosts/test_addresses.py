"""Ranks find each other on hosts whose own name leads to 127.0.1.1, with no GLOO_SOCKET_IFNAME."""

import os
import socket

import psutil
import pytest
import torch
import torch.distributed as dist

from shardload import Layout, RankError, from_pretrained, join_group, load_shard
from shardload.ranks.groups import subgroup
from tests.rigs.hosts import bind
from tests.support.checking import assert_same_weights
from tests.support.clusters import Cluster, several_hosts
from tests.support.ranks import caught

KEY = "a-test-key"


def assert_sums(group):
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == group.size()


def assert_exchanges(source, group):
    layout = Layout(ep=group.size())
    shard = load_shard(source, layout, group=group, exchange="always", device="cpu", timeout=60)
    assert_same_weights(shard.tensors, load_shard(source, layout, rank=group.rank(), device="cpu").tensors)


def join_by_each_address(rank, source):
    for port, (first, others) in enumerate([("host0", "host0"), ("192.0.2.1",) * 2, ("0.0.0.0", "host0")], 29600):
        group = join_group(f"tcp://{others if rank else first}:{port}", rank, 3, key=KEY, timeout=60)
        assert_sums(group)
        assert_exchanges(source, group)
        for pair in ([0, 1], [0, 2], [1, 2]):
            if rank in pair:
                assert_sums(subgroup(group, pair, f"{port} {pair}", "a pair", 60))
    return "GLOO_SOCKET_IFNAME" in os.environ


def test_joined_groups_and_their_subgroups(moe):
    with several_hosts(2, debian=True) as hosts:
        assert Cluster([0, 1, 0], hosts, backend=None).run(join_by_each_address, moe) == [False] * 3


def load_as_launched(rank, source):
    os.environ.update(MASTER_ADDR="host0", MASTER_PORT="29600", RANK=str(rank), WORLD_SIZE="4")
    model = from_pretrained(source, Layout(tp=2), dtype=torch.float32, timeout=60)
    assert_sums(dist.new_group())
    return model(torch.arange(8)[None]).logits.tolist()


def test_the_default_group_that_from_pretrained_starts(moe):
    expected = from_pretrained(moe, dtype=torch.float32, device="cpu")(torch.arange(8)[None]).logits
    with several_hosts(2, debian=True) as hosts:
        for logits in Cluster([0, 1, 0, 1], hosts, backend=None).run(load_as_launched, moe):
            torch.testing.assert_close(torch.tensor(logits), expected, rtol=0, atol=1e-4)


def load_on_the_default_group(rank, source):
    assert_exchanges(source, dist.group.WORLD)
    return True


def test_a_default_group_that_has_only_nccl(moe):
    with several_hosts(2, debian=True) as hosts:
        Cluster([0, 1], hosts, gpus=1, backend="nccl").run(load_on_the_default_group, moe)


def load_by_a_file_store(rank, source, hosts):
    """The user's own group is told its interface. In the end, both hosts are clones that know only their own name."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", init_method=f"file://{hosts.shared}/store", rank=rank, world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"]
    assert_exchanges(source, dist.group.WORLD)
    (hosts.disk / "names").write_text("127.0.0.1 localhost\n127.0.1.1 clone\n")
    bind(hosts.disk / "names", "/etc/hosts")
    socket.sethostname("clone")
    assert_exchanges(source, dist.group.WORLD)
    return True


def add_docker_bridges(hosts):
    for host in range(hosts.count):
        hosts.ip(host, "link add docker0 up type bridge", "address add 198.51.100.1/24 dev docker0")


def test_a_file_store(moe):
    with several_hosts(2, debian=True) as hosts:
        add_docker_bridges(hosts)
        Cluster([0, 1], hosts, backend=None).run(load_by_a_file_store, moe, hosts)


def load_on_one_host(rank, source):
    os.environ.update(MASTER_ADDR="host0", MASTER_PORT="29600", RANK=str(rank), WORLD_SIZE="2")
    from_pretrained(source, Layout(tp=2), timeout=60)
    assert_exchanges(source, join_group("tcp://host0:29601", rank, 2, key=KEY, timeout=60))
    sockets = psutil.Process().net_connections("tcp")
    return {
        own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN and own.laddr.port not in (29600, 29601)
    }


@pytest.mark.parametrize("has_network", [True, False])
def test_the_ranks_of_one_host_keep_to_loopback(has_network, moe):
    with several_hosts(1, debian=True) as hosts:
        if not has_network:
            hosts.ip(0, "link delete eth0")
        for listening in Cluster([0, 0], hosts, backend=None).run(load_on_one_host, moe):
            assert listening <= {"127.0.0.1", "127.0.1.1"}


def join_wrongly(rank):
    def error_of(address, timeout):
        error = caught(join_group, address, rank, 2, key=KEY, timeout=timeout)
        assert isinstance(error, RankError), error
        return str(error)

    errors = {}
    for port, interface in enumerate(["lo", "eth7"], 29600):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        errors[interface] = error_of(f"tcp://host0:{port}", 300)
    errors["no such host"] = error_of("tcp://192.0.2.9:29600", 0.2)
    errors["no such name"] = rank and error_of("tcp://host9:29600", 0.2)
    errors["no rank 0"] = rank and error_of("tcp://host0:29700", 0.2)
    return errors


def test_the_advice_fits_the_cause():
    with several_hosts(2, debian=True) as hosts, Cluster([0, 1], hosts, backend=None).start(join_wrongly) as ranks:
        first, second = ranks.outcomes(100)
    for errors in (first, second):
        assert "listened on lo. Unless a rank was lost, set GLOO_SOCKET_IFNAME" in errors["lo"]
        assert "GLOO_SOCKET_IFNAME names 'eth7', but the interfaces of host" in errors["eth7"]
    assert "Rank 0 must run on that host" in first["no such host"]
    assert "host1 cannot reach that host" in second["no such host"]
    assert "host1 cannot look up that name" in second["no such name"]
    assert "rank 0 did not join in time: nothing listens there" in second["no rank 0"]
