"""A sync between a trainer and two servers, whose links are slow or go down, and whose ranks die or stop."""

import itertools
import os
import signal
import time
from unittest import mock

import pytest
import torch

from shardload import RankError, WeightSync, from_tensors, join_group
from shardload.ranks import wire
from shardload.ranks.links import Links
from tests.support.checking import assert_same_weights
from tests.support.clusters import Cluster, several_hosts
from tests.support.cues import Cues
from tests.support.ranks import caught
from tests.support.syncing import train, trainer

LONG_SECONDS, SOON_SECONDS = 300, 60


class Member:
    """Rank 0 trains, and the others serve. Each of them trains a copy too, to know what it should hold."""

    def __init__(self, rank):
        self.rank, (self._state, self._config) = rank, trainer()
        self._served = {name: torch.zeros_like(tensor) for name, tensor in self._state.items()} if rank else None

    def connect(self, timeout=LONG_SECONDS):
        group = join_group("tcp://host0:29600", self.rank, 3, key="a-test-key", timeout=LONG_SECONDS)
        source = from_tensors({} if self.rank else self._state, self._config, group=group)
        self._sync = WeightSync(self._served, source, group=group, staging_bytes=50_000, timeout=timeout)

    def step(self, number, midway=None):
        """Run the sync, and check every weight. `midway` is called while messages are under way."""
        post, posts = Links.post, itertools.count()

        def posting(*args):
            post(*args)
            if next(posts) == 4 and midway:
                midway()

        train(self._state, number)
        with mock.patch.object(Links, "post", posting):
            self._sync.run()
        if self.rank:
            assert_same_weights(self._served, self._state)

    def catch_up(self, steps):
        for number in range(steps):
            train(self._state, number)


def through_a_bad_link(rank, hosts):
    def outage():
        hosts.link(1, up=False)
        time.sleep(5)
        hosts.link(1, up=True)

    member = Member(rank)
    member.connect()
    member.step(0, outage if rank == 1 else None)
    return [caught(member.step, 1, (lambda: hosts.link(1, up=False)) if rank == 1 else None)]


def test_a_slow_link_and_a_short_outage_are_survived_and_a_pulled_cable_is_noticed():
    with several_hosts(3, debian=True) as hosts:
        hosts.slow(1)
        with Cluster([0, 1, 2], hosts, backend=None).start(through_a_bad_link, hosts) as ranks:
            results = ranks.outcomes(2 * SOON_SECONDS)
    assert all(isinstance(result, list) for result in results), results
    for (error,), lost in zip(results, (1, 0, 1), strict=True):
        assert (type(error), error.rank) == (RankError, lost)
        assert f"Rank {lost} was lost: its host stopped answering" in str(error)


def with_a_fault(process, victim, fault, cues):
    """Process 3 takes the place of a victim that is killed, or that is stopped and then killed."""
    member = Member(victim if process == 3 else process)
    error = None
    if process == 3:
        member.catch_up(2)
        cues.wait("replace")
    else:
        member.connect()
        member.step(0)
        if fault == signal.SIGSTOP:
            member._sync._comm.channel.timeout = 2 + 10 * (process == 2)  # so that rank 2 is never the first to give up
        error = caught(member.step, 1, (lambda: os.kill(os.getpid(), fault)) if process == victim else None)
        cues.give(f"{process} has failed")
    member.connect()
    member.step(2)
    return [error]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT], ids=lambda fault: fault.name)
@pytest.mark.parametrize("victim", [0, 2], ids=["trainer", "server"])
def test_the_rank_at_fault_is_named_and_a_new_group_at_the_same_address_mends_every_weight(victim, fault):
    others = [rank for rank in range(3) if rank != victim]
    is_replaced = fault != signal.SIGINT
    with several_hosts(3, debian=True) as hosts:
        cues, cluster = Cues(hosts.shared), Cluster([0, 1, 2] + [victim] * is_replaced, hosts, backend=None)
        with cluster.start(with_a_fault, victim, fault, cues) as ranks:
            cues.wait(*(f"{rank} has failed" for rank in others))
            if is_replaced:
                ranks.processes[victim].kill()
                ranks.processes[victim].join()
                cues.give("replace")
            results = [ranks.outcome(process, SOON_SECONDS) for process in (*others, 3 if is_replaced else victim)]
    assert all(isinstance(result, list) for result in results), results
    said = {signal.SIGKILL: "was lost", signal.SIGSTOP: "does not answer", signal.SIGINT: "KeyboardInterrupt"}[fault]
    for (error,) in results[:2]:
        assert (type(error), error.rank) == (RankError, victim)
        assert str(error).startswith(f"Rank {victim} ")
        assert said in str(error)


def with_outages_between_runs(rank, hosts, cues):
    """A vanished host is lost after 3 s here, and the outages last 5 s. Only rank 1 is on the host that is cut off."""
    mock.patch.dict(wire._KEEPALIVE, TCP_KEEPIDLE=1, TCP_USER_TIMEOUT=3000).start()
    member = Member(rank)
    member.connect()
    for step, early in enumerate([(), (0, 1, 2), (1,)]):
        cues.give(f"{rank} rests {step}")
        if rank not in early:
            cues.wait(f"up {step}")
        elif rank != 1:
            cues.wait(f"down {step}")
        member.step(step)
    return [caught(member.step, 3, (lambda: hosts.link(1, up=False)) if rank == 1 else None)]


def test_an_outage_between_runs_does_no_harm():
    """First no rank waits for a run; then all do, the last only once the link is down; then only the one cut off."""
    with several_hosts(2) as hosts:
        cues = Cues(hosts.shared)
        with Cluster([0, 1, 0], hosts, backend=None).start(with_outages_between_runs, hosts, cues) as ranks:
            for step in range(3):
                cues.wait(*(f"{rank} rests {step}" for rank in range(3)))
                time.sleep(0.5)
                hosts.link(1, up=False)
                cues.give(f"down {step}")
                time.sleep(5)
                hosts.link(1, up=True)
                cues.give(f"up {step}")
            results = ranks.outcomes(SOON_SECONDS)
    assert all(isinstance(result, list) for result in results), results
    assert [error.rank for (error,) in results] == [1, 0, 1]  # in a run, a pulled cable is noticed again
