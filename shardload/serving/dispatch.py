"""Rank 0's choice of the servers that share a sync, and of what to try after a failure.

Servers that share a sync cost the trainer little more than one does, since they relay for each other. But they also
fail together. So those that are left get a new sync, and a server has failed only if it is lost or fails alone.
"""

import queue
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from shardload.errors import RankError
from shardload.ranks.background import Background
from shardload.ranks.communicator import Communicator
from shardload.ranks.tcp_store import ALL_INTERFACES, HostedStore
from shardload.ranks.wire import GRACE_SECONDS
from shardload.serving.endpoints import Endpoint
from shardload.serving.lines import Meeting, Order, Terms
from shardload.serving.probing import Prober
from shardload.serving.session import Session, Standing

_STRAGGLER_SECONDS = 10.0  # after the first server has paused
_POLL_SECONDS = 0.05


class Attempt(msgspec.Struct):
    """What every rank of the trainer does next: it runs the sync of this name. With a `meeting`, it builds it first."""

    sync: str
    meeting: Meeting | None = None
    host: str = ""
    """Where the meeting is. If it is empty, rank 0 listens on all interfaces."""
    config: dict[str, Any] = {}
    """That of a server's model."""


@dataclass
class Roster:
    """What rank 0 remembers from one update to the next."""

    members: dict[str, list[str]] = field(default_factory=dict)
    """The URLs in each sync, by its name."""
    stores: dict[str, HostedStore] = field(default_factory=dict)
    prober: Prober = field(default_factory=Prober)
    suspects: set[str] = field(default_factory=set)
    """They failed in their last update, so each gets a sync of its own, after the others."""

    def keep_only(self, syncs: set[str]) -> None:
        for name in self.stores.keys() - syncs:
            self.members.pop(name)
            self.stores.pop(name).close()


class Dispatcher:
    """It serves one update. Call `next_attempt` and `conclude` in turn until there is none, and in any case `close`."""

    def __init__(
        self, comm: Communicator, endpoints: Mapping[str, Endpoint], roster: Roster, terms: Terms, version: str
    ) -> None:
        self._comm, self._endpoints, self._roster = comm, endpoints, roster
        self._terms, self._version = terms, version
        self._sessions: dict[str, Session] = {}
        self._wakeups = queue.SimpleQueue[None]()
        self._hosts, self.failed = roster.prober.probe(endpoints, terms.seconds)
        trusted = [url for url in self._hosts if url not in roster.suspects]
        self._cohorts = [trusted, *([url] for url in self._hosts if url in roster.suspects)]
        """The servers that are still to be updated, in the groups that will share a sync."""
        self._cohort: list[Session] = []
        self._attempt = Attempt("")

    def next_attempt(self) -> Attempt | None:
        """Wait for the next servers to pause, and give them their orders."""
        self._cohort = []
        while not self._cohort:
            if not self._cohorts:
                return None
            self._cohort = self._assemble(self._cohorts.pop(0))
        self._attempt = attempt = self._reuse() or self._convene()
        rank = self._comm.size
        for session in self._cohort:
            session.order(Order(attempt.sync, rank, attempt.meeting))
            rank += len(session.hellos)
        return attempt

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Ranks that build a sync would wait for one that is lost before it comes. Closing their store ends that."""
        store, is_building = self._roster.stores[self._attempt.sync], True

        def watch() -> None:
            with suppress(RankError):
                while is_building and not any(session.error for session in self._cohort):
                    self._comm.check()
                    time.sleep(_POLL_SECONDS)
            if is_building:
                store.close()

        Background("watching", watch).start()
        try:
            yield
        finally:
            is_building = False

    def conclude(self, error: RankError | None) -> None:
        """Wait for the servers' outcomes, and decide who goes next. `error` is the trainer's."""
        culprit = self._owner_of(error.rank) if error else None
        others = [session for session in self._cohort if session is not culprit]
        self._wait(lambda: not _at(Standing.WORKING, others), self._terms.seconds)
        self._wait(lambda: not _at(Standing.WORKING, self._cohort), 2 * GRACE_SECONDS if culprit else 0)
        for session in _at(Standing.WORKING, self._cohort):
            session.dismiss(str(error or f"It did not finish within {self._terms.seconds:g} s."))
        left = _at(Standing.WAITING, self._cohort)
        urls = [session.url for session in left]
        if self._attempt.meeting is None or _at(Standing.FAILED, self._cohort):
            self._cohorts.insert(0, urls)  # the old sync may no longer fit the trainer, or the cause has gone
        elif len(self._cohort) == 1:  # it has failed alone
            for session in left:
                session.dismiss()
        elif culprit in left:  # the one that is blamed goes alone, after the others
            self._cohorts[:0] = [[url for url in urls if url != culprit.url], [culprit.url]]
        else:  # nobody is blamed, so each goes alone
            self._cohorts[:0] = [[url] for url in urls]

    def close(self, reason: str = "") -> None:
        """Let every server go on. Without a `reason`, those that have failed are remembered."""
        with ThreadPoolExecutor(len(self._sessions) or 1) as pool:
            pool.map(partial(Session.dismiss, reason=reason), self._sessions.values())
        if reason:
            return
        for url, session in self._sessions.items():
            if session.standing is Standing.UPDATED:
                self._roster.suspects.discard(url)
            else:
                self._roster.suspects.add(url)
                self.failed[url] = session.error

    def _assemble(self, urls: list[str]) -> list[Session]:
        """Return those of the servers that pause in good time. The slow ones go next."""
        seconds, notify = self._terms.seconds, partial(self._wakeups.put, None)
        for url in urls:
            if url not in self._sessions:
                self._sessions[url] = Session(
                    url, self._endpoints[url], self._hosts[url], self._version, seconds, notify
                )
        sessions = [self._sessions[url] for url in urls]
        self._wait(lambda: bool(_at(Standing.WAITING, sessions)) or not _at(Standing.ARRIVING, sessions), seconds)
        if not _at(Standing.WAITING, sessions):
            for session in sessions:
                session.dismiss(f"It did not pause within {seconds:g} s. If it is only slow, raise `timeout`.")
            return []
        self._wait(lambda: not _at(Standing.ARRIVING, sessions), min(_STRAGGLER_SECONDS, seconds))
        ready = _at(Standing.WAITING, sessions)
        self._cohorts.insert(0, [session.url for session in sessions if session not in ready])
        return ready

    def _reuse(self) -> Attempt | None:
        """A sync can run again if these are its very servers, and all of their workers still have it."""
        name, *others = {session.sync for session in self._cohort}
        if others or self._roster.members.get(name) != [session.url for session in self._cohort]:
            return None
        return Attempt(name)

    def _convene(self) -> Attempt:
        """Open a store in which the trainer and the cohort meet to build a new sync."""
        host, *others = {session.host for session in self._cohort}
        if others or not self._comm.is_on_one_host:
            host = ALL_INTERFACES
        name, store = uuid.uuid4().hex, HostedStore(host)
        self._roster.members[name], self._roster.stores[name] = [session.url for session in self._cohort], store
        size = self._comm.size + sum(len(session.hellos) for session in self._cohort)
        return Attempt(name, Meeting(store.port, size, self._terms), host, self._cohort[0].hellos[0].config)

    def _owner_of(self, rank: int | None) -> Session | None:
        """Return the server that has a rank of the sync. The first ranks are the trainer's."""
        owners: list[Session | None] = [None] * self._comm.size
        owners += [session for session in self._cohort for _ in session.hellos]
        return None if rank is None else owners[rank]

    def _wait(self, is_over: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_over() and time.monotonic() < deadline:
            self._comm.check()
            with suppress(queue.Empty):
                self._wakeups.get(timeout=_POLL_SECONDS)


def _at(standing: Standing, sessions: list[Session]) -> list[Session]:
    return [session for session in sessions if session.standing is standing]
