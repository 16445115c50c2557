"""When a host vanishes during a load, the others raise, and their processes end."""

import shutil
import subprocess
import sys
import time

import pytest

from tests.support.clusters import several_hosts
from tests.support.making import ROOT
from tests.support.models import wide_moe
from tests.support.running import ENVIRONMENT

pytestmark = pytest.mark.slow
PROMPTLY = 120  # gloo's own time-out is half an hour
SCRIPT = """
import sys
import torch.distributed as dist
from shardload import Layout, RankError, load_shard

dist.init_process_group("gloo")
try:
    load_shard(sys.argv[1], Layout(tp=2), group=dist.group.WORLD)
except RankError as error:
    print(error, file=sys.stderr)
if dist.get_rank():
    dist.destroy_process_group()
sys.exit(2)
"""


def through_the_launcher(hosts, host):
    command = [ROOT / "launch/nodes.sh", 2, host, "host0:29400", 1, hosts.disk / "model", "--tp", 2]
    return hosts.popen(host, command, ENVIRONMENT, stderr=subprocess.PIPE, text=True)


def in_a_script(hosts, host):
    variables = {"RANK": str(host), "WORLD_SIZE": "2", "MASTER_ADDR": "host0", "MASTER_PORT": "29400"}
    command = [sys.executable, "-c", SCRIPT, hosts.disk / "model"]
    return hosts.popen(host, command, variables, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("start", [through_the_launcher, in_a_script])
def test_both_sides_of_a_pulled_cable_exit(start):
    with several_hosts(2) as hosts:
        wide_moe().save_pretrained(hosts.shared)
        shutil.copytree(hosts.shared, hosts.disk_of(0) / "model")
        hosts.slow(1)
        processes = [start(hosts, host) for host in range(2)]
        while hosts.traffic(1)[1] < 10**6:
            assert [process.poll() for process in processes] == [None, None]
            time.sleep(0.1)
        hosts.link(1, up=False)
        for host, process in enumerate(processes):
            assert f"Rank {1 - host} was lost" in " ".join(process.communicate(timeout=PROMPTLY)[1].split())
            assert process.returncode == 2
