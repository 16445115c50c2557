"""One update of many servers, as every rank of the trainer takes part in it."""

import dataclasses
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import msgspec

from shardload.core.calls import logged, logger, waiting
from shardload.errors import LayoutError, NotFiniteError, RankError, ShardloadError, listing, masked_source, printable
from shardload.ranks.communicator import Communicator, Group, together
from shardload.ranks.stores import StoreAddress, group_in
from shardload.serving.dispatch import Attempt, Dispatcher, Roster
from shardload.serving.endpoints import Endpoint
from shardload.serving.lines import Terms
from shardload.serving.sources import TrainerWeights
from shardload.sharding.shard import Report
from shardload.sync.sync import WeightSync

_DISPATCH_TIMEOUTS = 4  # rank 0 may wait in vain for several servers, while the other ranks wait for it


class _Setback(msgspec.Struct):
    """Why an attempt has failed on one rank of the trainer."""

    message: str
    culprit: int | None
    is_fatal: bool
    """No other server would fare better."""


class Fleet:
    """A trainer's syncs with its servers. `options` are those of `WeightSync` that only a trainer passes."""

    def __init__(self, weights: TrainerWeights, group: Group, terms: Terms, options: Mapping[str, Any]) -> None:
        self._weights, self._group, self._terms, self._options = weights, group, terms, options
        self._syncs: dict[str, WeightSync] = {}
        self._roster = Roster()
        self._version = 0
        self._turn = threading.Lock()

    def update(self, endpoints: Mapping[str, Endpoint], version: int | None = None) -> Report:
        """Every rank must call this. Only the first uses the endpoints."""
        started = time.perf_counter()
        with self._turn, logged("Servers.update") as call, together(self._group, self._terms.seconds) as comm:
            call.rank = comm.rank
            version = self._version + 1 if version is None else version
            comm.agree({"the servers": sorted(endpoints), "the version": version}, LayoutError)
            if not endpoints:
                raise LayoutError("There is no server to update. Add one first.")
            comm.wait_longer(_DISPATCH_TIMEOUTS)
            with self._weights.held(), self._dispatching(comm, endpoints, version) as dispatcher:
                reports = self._make_attempts(comm, dispatcher)
            failed = comm.from_first(lambda: dispatcher.failed if dispatcher else {}, dict[str, str])
            failed = {url: printable(reason) for url, reason in failed.items()}
            if len(failed) == len(endpoints):
                raise RankError(f"No server took the update. {_described(failed)}")
            if failed and comm.rank == 0:
                logger.warning("%d server(s) lack version %d. %s", len(failed), version, _described(failed))
            self._version = version
            bytes_sent = sum(report.bytes_sent for report in reports)
            call.outcome = f"sent {bytes_sent:,} bytes to {len(endpoints) - len(failed)} server(s)"
        last = reports[-1] if reports else Report(0, 0.0, "")  # a server may finish a run that the trainer could not
        seconds = time.perf_counter() - started
        return dataclasses.replace(last, seconds=seconds, bytes_sent=bytes_sent, version=version, failed=failed)

    def disconnect(self) -> None:
        with self._turn:
            self._keep_only(set())

    @contextmanager
    def _dispatching(
        self, comm: Communicator, endpoints: Mapping[str, Endpoint], version: int
    ) -> Iterator[Dispatcher | None]:
        dispatcher = None if comm.rank else Dispatcher(comm, endpoints, self._roster, self._terms, str(version))
        try:
            yield dispatcher
        except BaseException:
            self._keep_only(set())  # a worker may be waiting in one of them
            if dispatcher:
                dispatcher.close("The trainer has failed.")
            raise
        if dispatcher:
            dispatcher.close()

    def _make_attempts(self, comm: Communicator, dispatcher: Dispatcher | None) -> list[Report]:
        reports: dict[str, Report] = {}
        while True:
            with waiting(comm):
                attempt = comm.from_first(lambda: dispatcher.next_attempt() if dispatcher else None, Attempt | None)
            if attempt is None:
                self._keep_only(set(reports))
                return list(reports.values())
            own_error = None
            try:
                if attempt.meeting:
                    with dispatcher.watching() if dispatcher else nullcontext():
                        self._syncs[attempt.sync] = self._build(comm, attempt)
                report = self._syncs[attempt.sync].run()
            except ShardloadError as error:
                own_error = error
            failure = _failure_among(comm, own_error)
            if failure is None:
                reports[attempt.sync] = report
            else:
                self._syncs.pop(attempt.sync, None)
            if dispatcher:
                dispatcher.conclude(failure)

    def _build(self, comm: Communicator, attempt: Attempt) -> WeightSync:
        assert attempt.meeting is not None
        address = StoreAddress(attempt.host or comm.first_host, attempt.meeting.port)
        return WeightSync(
            None,
            self._weights.as_source(attempt.config),
            group=group_in(address, comm.rank, attempt.meeting.size, self._terms.seconds),
            strict=self._terms.strict,
            timeout=self._terms.seconds,
            allow=self._terms.allow,
            **self._options,
        )

    def _keep_only(self, names: set[str]) -> None:
        self._syncs = {name: sync for name, sync in self._syncs.items() if name in names}
        self._roster.keep_only(names)


def _failure_among(comm: Communicator, own_error: ShardloadError | None) -> RankError | None:
    """Return the first rank's error, if any has one. Raise on all ranks if the trainer's weights are at fault."""
    own = None
    if own_error is not None:
        own = _Setback(str(own_error), getattr(own_error, "rank", None), isinstance(own_error, NotFiniteError))
    setbacks = comm.gather(own, _Setback | None)
    if isinstance(own_error, NotFiniteError):
        raise own_error
    for rank, setback in enumerate(setbacks):
        if setback and setback.is_fatal:
            raise RankError(f"Rank {rank} failed: {setback.message}", rank)
    first = next(filter(None, setbacks), None)
    return RankError(first.message, first.culprit) if first else None


def _described(failed: Mapping[str, str]) -> str:
    return listing((f"{masked_source(url)}: {reason}" for url, reason in failed.items()), 3)
