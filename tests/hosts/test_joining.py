"""Ranks are killed, stopped and interrupted while a group forms, by `join_group` or as a launched job's default."""

import os
import resource
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardload import RankError, ShardloadError, join_group
from shardload.ranks.communicator import together
from shardload.ranks.launched import join_launched_job
from shardload.ranks.mailbox import Mailbox
from tests.support.checking import own_threads
from tests.support.clusters import Cluster, several_hosts
from tests.support.cues import Cues
from tests.support.ranks import caught

LONG_SECONDS, AT_ONCE_SECONDS = 300, 30
both_ways = pytest.mark.parametrize("way", ["joined", "launched"])


def join(way, rank, size, timeout=LONG_SECONDS, port=29600):
    if way == "joined":
        return join_group(f"tcp://host0:{port}", rank, size, key="a-test-key", timeout=timeout)
    os.environ.update(MASTER_ADDR="host0", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(size))
    return join_launched_job(timeout)


def cue_on_posting(cues, name):
    """Give the cue once this process has posted a message to the store."""
    post = Mailbox.post
    mock.patch.object(Mailbox, "post", lambda *args: (post(*args), cues.give(name))).start()


def stall_in(target, cues, name):
    mock.patch(target, side_effect=lambda *_, **__: (cues.give(name), time.sleep(LONG_SECONDS))).start()


def join_in_turn(process, way, cues):
    """Processes 0 to 2 are those ranks, and are killed. Processes 3 to 5 are their restarts."""
    rank = process % 3
    if process == 2:
        stall_in("shardload.ranks.groups.choose_address", cues, "connecting")
    cue_on_posting(cues, f"{process} has come")
    cues.wait(f"start {process}")
    group = join(way, rank, 3)
    dist.all_reduce(total := torch.tensor([10**process]), group=group)
    return int(total)


@both_ways
def test_ranks_that_are_killed_and_restarted(way):
    with several_hosts(3, debian=True) as hosts:
        cues = Cues(hosts.shared)
        with Cluster([0, 1, 2] * 2, hosts, backend=None).start(join_in_turn, way, cues) as ranks:

            def start(process):
                cues.give(f"start {process}")
                cues.wait(f"{process} has come")

            start(0)
            start(1)
            for waiting in (0, 1):
                ranks.processes[waiting].kill()
                ranks.processes[waiting].join()
                start(waiting + 3)
            start(2)
            cues.wait("connecting")
            ranks.processes[2].kill()
            start(5)
            assert [ranks.outcome(process, 100) for process in (3, 4, 5)] == [111_000] * 3


def join_without_rank_1(rank, way, cues):
    """Rank 1 first never comes, and then dies once it is admitted. Rank 2, and then rank 0, gives up first."""
    errors = []
    if rank == 1:
        cues.wait("0 has given up", "2 has given up")
        mock.patch("shardload.ranks.forming._Applicant._open_and_connect", side_effect=lambda _: os._exit(0)).start()
    else:
        cue_on_posting(cues, f"{rank} has come")
        if rank == 2:
            cues.wait("0 has come")
        errors.append(caught(join, way, rank, 3, 1.5 if rank else 4))
        cues.give(f"{rank} has given up")
        cues.wait("0 has given up")
    errors.append(caught(join, way, rank, 3, LONG_SECONDS if rank else 6, 29601))
    assert not own_threads()  # one that woke within torch would abort the exit
    return errors


@both_ways
def test_a_rank_that_stays_away_is_named_on_every_other(way):
    with several_hosts(2) as hosts:
        cues = Cues(hosts.shared)
        with Cluster([0, 1, 1], hosts, backend=None).start(join_without_rank_1, way, cues) as ranks:
            first, _, third = ranks.outcomes(100)
    for error in (*first, *third):
        assert (type(error), error.rank, "rank 1 did not join in time" in str(error)) == (RankError, 1, True), error


def be_interrupted(process, way, cues):
    """Each stage has a port of its own. A process that stalls stands for a rank that is stopped there."""
    stage, rank, size = STAGES[process]
    if process == 3:
        stall_in("shardload.ranks.groups.choose_address", cues, "stalled in gloo")
    if process == 7:
        stall_in("torch.distributed.init_process_group", cues, "stalled in torch")
    cue_on_posting(cues, f"{process} has come")
    cues.give(f"{process} has started")
    return [caught(join, way, rank, size, port=29600 + stage)]


# The stage, the rank and the group's size of each process.
STAGES = [(0, 0, 2), (1, 1, 2), (2, 0, 2), (2, 1, 2), (3, 1, 3), (3, 0, 3), (4, 0, 2), (4, 1, 2)]


@both_ways
def test_ctrl_c_at_every_stage(way):
    """Rank 0 waits for a claim; rank 1 for the port; rank 0 in gloo; rank 1 for a stopped store; rank 0 in torch."""
    stages = STAGES if way == "launched" else STAGES[:-2]
    with several_hosts(2) as hosts:
        cues = Cues(hosts.shared)
        with Cluster([rank for _, rank, _ in stages], hosts, backend=None).start(be_interrupted, way, cues) as ranks:
            cues.wait("0 has come", "1 has started", "stalled in gloo", "4 has come")
            if way == "launched":
                cues.wait("stalled in torch")
            ranks.send_signal(5, signal.SIGSTOP)
            time.sleep(1)
            for process in {0, 1, 2, 4, 6} & set(range(len(stages))):
                ranks.send_signal(process, signal.SIGINT)
                assert [type(error) for error in ranks.outcome(process, AT_ONCE_SECONDS)] == [KeyboardInterrupt]


def limit_open_files(more, is_hard):
    limit = len(os.listdir("/proc/self/fd")) + more
    hard = limit if is_hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def call(group):
    with together(group, 60) as comm:
        comm.private_groups.gloo()
        return comm.gather(comm.rank, int)


def connect_with_few_files(rank):
    limit_open_files(8, is_hard=False)
    group = join("joined", rank, 6)
    limit_open_files(8, is_hard=False)
    assert call(group) == list(range(6))
    if rank == 0:
        limit_open_files(14, is_hard=True)
    return [caught(call, group), *([] if rank else [caught(join, "joined", 0, 6, port=29601)])]


def test_the_soft_limit_on_open_files_is_raised_and_a_low_hard_one_is_explained():
    with several_hosts(2) as hosts:
        results = Cluster([0, 1] * 3, hosts, backend=None).run(connect_with_few_files)
    for errors in results:
        for error in errors:
            assert isinstance(error, ShardloadError), error
            assert "Connecting 6 ranks takes at least" in str(error)
            assert "ulimit -n" in str(error)
