"""launch/nodes.sh on hosts that are set up as Debian's are: it works, and it ends when it should."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.clusters import several_hosts
from tests.support.cues import wait_until
from tests.support.making import ROOT
from tests.support.running import ENVIRONMENT

SOON_SECONDS = 120  # the ranks' time-out is 1,800 s, and torchrun's 600 s or more


def start(hosts, node, *arguments):
    command = ["launch/nodes.sh", 2, node, "host0:29500", 1, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    return hosts.popen(node, command, ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}, **options)


def ending_of(node):
    """Return the status, the output and the error messages. The pipes end only once no rank is left."""
    printed, complaints = node.communicate(timeout=SOON_SECONDS)
    assert "Traceback" not in complaints, complaints
    return node.returncode, printed, [line for line in complaints.splitlines() if line.startswith("shardload: error")]


def listens(node):
    tables = "".join(path.read_text() for path in Path(f"/proc/{node.pid}/net").glob("tcp*"))
    return re.search(rf":{29500:X} 0+:0000 ", tables)


def start_a_slow_load(hosts, moe):
    """Return both nodes once host 1, which has no files, is being sent its weights."""
    shutil.copytree(moe, hosts.disk_of(0) / "model")
    hosts.slow(1, "100kbit", "2s")
    nodes = [start(hosts, node, hosts.disk / "model", "--tp=2") for node in range(2)]
    wait_until(lambda: hosts.traffic(1)[1] > 100_000 or any(node.poll() is not None for node in nodes))
    return nodes


@pytest.mark.slow
def test_it_loads(moe):
    with several_hosts(2, debian=True) as hosts:
        nodes = [start(hosts, node, moe, "--tp=2", "--exchange=always", "--verify", "--json") for node in range(2)]
        (first, printed, _), (second, _, _) = map(ending_of, nodes)
    assert (first, second, json.loads(printed)["verified"]) == (0, 0, True)


@pytest.mark.slow
def test_after_a_rank_is_killed_each_node_says_why_and_exits_with_2(moe):
    with several_hosts(2, debian=True) as hosts:
        nodes = start_a_slow_load(hosts, moe)
        psutil.Process(nodes[0].pid).children()[0].kill()
        (first, _, killed), (second, _, lost) = map(ending_of, nodes)
    assert (first, second, len(killed), len(lost)) == (2, 2, 1, 1)
    assert "Rank 0 was ended by a signal" in killed[0]
    assert "Rank 0 was lost" in lost[0]


@pytest.mark.slow
def test_a_cable_that_is_pulled_while_the_model_runs(demo_moe, tmp_path):
    """The model's own collectives are then pending on the default group."""
    (tmp_path / "text").write_text("A long text to score. " * 50_000)
    arguments = [demo_moe, "--tp=2", "--exchange=never", "--perplexity", tmp_path / "text", "--max-tokens=1000000"]
    with several_hosts(2, debian=True) as hosts:
        hosts.slow(1)
        nodes = [start(hosts, node, *arguments) for node in range(2)]
        wait_until(lambda: hosts.traffic(1)[1] > 10**6 or any(node.poll() is not None for node in nodes))
        hosts.link(1, up=False)
        (first, _, (of_first,)), (second, _, (of_second,)) = map(ending_of, nodes)
    assert (first, second, "Rank 1 was lost" in of_first, "Rank 0 was lost" in of_second) == (2, 2, True, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_signal_ends_a_node_that_loads(number, moe):
    with several_hosts(2, debian=True) as hosts:
        nodes = start_a_slow_load(hosts, moe)
        nodes[1].send_signal(number)
        (first, _, messages), (second, _, _) = map(ending_of, nodes)
    assert (first, second) == (2, 128 + number)
    assert ["Rank 1 " in message for message in messages] == [True]


@pytest.mark.slow
def test_a_node_that_waits_for_another_keeps_to_the_time_out_and_to_ctrl_c(moe):
    with several_hosts(1, debian=True) as hosts:
        status, _, (message,) = ending_of(start(hosts, 0, moe, "--timeout=1"))
        assert (status, "The 2 nodes did not meet at host0:29500" in message) == (2, True)
        node = start(hosts, 0, moe)
        wait_until(lambda: listens(node))
        node.send_signal(signal.SIGINT)
        assert ending_of(node)[0] == -signal.SIGINT
