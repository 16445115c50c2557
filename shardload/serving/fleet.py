"""One update of many servers, as every rank of the trainer takes part in it."""

import dataclasses
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, Self

import torch.distributed as dist

from shardload.allow import Allow, allowed_now, allowing
from shardload.checkpoint.stream import Selection
from shardload.choices import Rounding, as_rounding
from shardload.core.calls import logged, logger, waiting
from shardload.errors import (
    LayoutError,
    RankError,
    ShardloadError,
    as_count,
    as_flag,
    listing,
    masked_source,
    printable,
)
from shardload.quantize.readings import tells_of_not_finite
from shardload.ranks.communicator import Communicator, Group, Timeout, as_seconds, together
from shardload.ranks.tcp_store import StoreAddress, group_in
from shardload.serving.dispatch import Attempt, Dispatcher, Roster
from shardload.serving.endpoints import Endpoint
from shardload.serving.lines import Terms
from shardload.sharding.shard import Report
from shardload.sync.sync import WeightSync
from shardload.sync.trainer_weights import TrainerWeights

_DISPATCH_TIMEOUTS = 4  # rank 0 may wait in vain for several servers, while the other ranks wait for it


class FleetOptions(NamedTuple):
    """A user's options, once they are checked."""

    select: Selection
    seconds: float
    strict: bool
    staging_bytes: int | None
    rounding: Rounding
    allow: list[str]

    @classmethod
    def of(
        cls, select: Selection, timeout: Timeout, strict: bool, staging_bytes: int | None, rounding: str, allow: Allow
    ) -> Self:
        if isinstance(select, Iterator):
            select = list(select)
        if staging_bytes is not None:
            staging_bytes = as_count("`staging_bytes`", staging_bytes)
        with allowing(allow):
            allowed = sorted(allowed_now())
        return cls(
            select, as_seconds(timeout), as_flag("strict", strict), staging_bytes, as_rounding(rounding), allowed
        )


def or_whole_job(group: Group) -> Group:
    return dist.group.WORLD if group is None and dist.is_initialized() else group


class Fleet:
    """A trainer's syncs with its servers."""

    def __init__(self, weights: TrainerWeights, group: Group, options: FleetOptions) -> None:
        self._weights, self._group, self._options = weights, group, options
        self._terms = Terms(options.seconds, options.strict, options.allow, _globs_of(options.select), weights.path)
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
            # After a failure, only some ranks may have dropped a sync.
            self._keep_only(set.intersection(*comm.gather(set(self._syncs), set[str])))
            comm.wait_longer(_DISPATCH_TIMEOUTS)
            with self._weights.held(), self._dispatching(comm, endpoints, version) as dispatcher:
                reports = self._make_attempts(comm, dispatcher)
            failed = comm.from_first(lambda: dispatcher.failed if dispatcher else {}, dict[str, str])
            failed = check_some_took(comm, endpoints, failed, version)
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
                if tells_of_not_finite(error):  # no other server would fare better
                    raise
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
        options, address = self._options, StoreAddress(attempt.host or comm.first_host, attempt.meeting.port)
        return WeightSync(
            None,
            self._weights.as_source(attempt.config),
            group=group_in(address, comm.rank, attempt.meeting.size, options.seconds),
            select=options.select,
            strict=options.strict,
            staging_bytes=options.staging_bytes,
            rounding=options.rounding,
            timeout=options.seconds,
            allow=options.allow,
        )

    def _keep_only(self, names: set[str]) -> None:
        self._syncs = {name: sync for name, sync in self._syncs.items() if name in names}
        self._roster.keep_only(names)


def _globs_of(select: Selection) -> list[str] | None:
    """Return a selection as servers can be told it. A function cannot be sent."""
    if select is None or callable(select):
        return None
    return [select] if isinstance(select, str) else list(select)


def _failure_among(comm: Communicator, own_error: ShardloadError | None) -> RankError | None:
    """Return the error of the first rank that has one."""
    own = None if own_error is None else (str(own_error), getattr(own_error, "rank", None))
    first = next(filter(None, comm.gather(own, tuple[str, int | None] | None)), None)
    return RankError(*first) if first else None


def check_some_took(
    comm: Communicator, urls: Collection[str], failed: Mapping[str, str], version: int
) -> dict[str, str]:
    """Raise if every server has failed, and log it if some have. Return their reasons, safe to show."""
    reasons = {url: printable(reason) for url, reason in failed.items()}
    described = listing((f"{masked_source(url)}: {reason}" for url, reason in reasons.items()), 3)
    if failed and len(failed) == len(urls):
        raise RankError(f"No server took the update. {described}")
    if failed and comm.rank == 0:
        logger.warning("%d server(s) lack version %d. %s", len(failed), version, described)
    return reasons
