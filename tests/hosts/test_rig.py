"""The test hosts are apart as real ones are, and their traffic is counted."""

import os
import socket

import torch
import torch.distributed as dist

from tests.support.clusters import Cluster, several_hosts


def send_a_megabyte(rank, disk):
    dist.broadcast(torch.zeros(10**6, dtype=torch.uint8), src=0)
    return socket.gethostname(), os.listdir(disk)


def test_hosts_have_their_own_names_disks_and_networks():
    with several_hosts(2) as hosts:
        (hosts.disk_of(0) / "only-here").touch()
        assert Cluster([0, 1], hosts).run(send_a_megabyte, hosts.disk) == [("host0", ["only-here"]), ("host1", [])]
        sent, received = hosts.traffic(1)
    assert sent < 10**5
    assert 10**6 < received < 1.1 * 10**6
