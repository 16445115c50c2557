"""`WeightSync`: keeping the ranks connected, and running their schedule after each training step."""

import dataclasses
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from shardload.allow import Allow, allowing
from shardload.checkpoint.stream import Selection
from shardload.core.calls import logged, phase, waiting
from shardload.core.memory import collector_paused
from shardload.core.progress import Meter, Progress
from shardload.errors import CheckpointError, LayoutError, RankError, ShardloadError, as_count, as_flag, with_note
from shardload.ranks.communicator import Group, Timeout, together
from shardload.ranks.links import Links
from shardload.sharding.shard import Report
from shardload.sync.build import build
from shardload.sync.pipeline import in_parallel
from shardload.sync.schedule import MOST_LANES
from shardload.sync.sources import AnySource, open_source

_UNTOUCHED = "This run wrote nothing."
_PARTLY_WRITTEN = "The destination may be partly written: build a new WeightSync and run it to make it whole."


class WeightSync:
    """Sends a source's current values to the destinations of a group's ranks, quantized where those are packed.

    Every rank of `group` must create it, and then call `run` as often as the others. Dropping it ends its connections.

    Args:
        destination: What `load_into` takes, or a `Shard`, or None on a rank that only sends.
        source: `from_tensors(...)`, a transformers or peft model, or a checkpoint. A rank with none passes {}.
        group: The trainer's and the servers' ranks. `join_group` makes one of separate jobs.
        select: As for `stream`, on the source's names. The weights that it leaves out are neither sent nor touched.
        strict: Refuse unless every name is filled and every selected weight has a place.
        staging_bytes: The most extra memory for a run. By default 64 MiB, or 512 MiB with GPUs.
        timeout: How long, in seconds, a slow rank is waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """

    def __init__(
        self,
        destination: Any,
        source: AnySource,
        *,
        group: Group = None,
        select: Selection = None,
        strict: bool = True,
        staging_bytes: int | None = None,
        timeout: Timeout = None,
        allow: Allow = (),
    ) -> None:
        with logged("WeightSync") as call, ExitStack() as stack:
            # The ranks stay connected between runs, so that one which dies meanwhile is noticed at once.
            self._comm = comm = stack.enter_context(together(group, timeout))
            call.rank = comm.rank
            budget = None if staging_bytes is None else as_count("`staging_bytes`", staging_bytes)
            with phase("building the schedule"), collector_paused(), allowing(allow):
                checkpoint = open_source(comm, source)
                self._built = build(comm, destination, checkpoint, select, as_flag("strict", strict), budget)
            with waiting(comm):
                self._links = Links(comm, self._built.pipeline.wire)
            call.outcome = f"connected {comm.size} rank(s) for the {len(checkpoint.weights):,} weights of its source"
            self._connection = _OpenSync(stack.pop_all(), self._links)
        weakref.finalize(self, self._connection.end, RankError(f"Rank {comm.rank} has dropped this sync.", comm.rank))

    def run(self, *, progress: Progress = False) -> Report:
        """Read the source's current values, and write them in place. It returns once every rank has its values.

        `progress` is as for `load_shard`. It counts the schedule's steps.
        """
        with logged("WeightSync.run") as call:
            call.rank = self._comm.rank
            report = self._run(progress)
            call.outcome = f"sent {report.bytes_sent:,} bytes and received {report.bytes_received:,}"
        return report

    def _run(self, progress: Progress) -> Report:
        started, outcome = time.perf_counter(), _UNTOUCHED
        if self._connection.has_ended:
            raise RankError(f"An earlier run of this sync failed. Build a new one. {_UNTOUCHED}")
        try:
            with waiting(self._comm):
                meter = Meter(self._comm, progress, self._comm.gather(progress is True, bool, "the start of a run")[0])
            with ThreadPoolExecutor(MOST_LANES - 1, "shardload-quantizer") as pool:
                with phase("checking the tensors"):
                    refusal = self._refusal(self._check_places) or self._refusal(partial(self._check_values, pool))
                if refusal is None:
                    with torch.inference_mode(), phase("quantizing, sending and writing"):
                        with phase("measuring shared scales"):
                            self._built.pipeline.ranges.measure(self._links)
                        outcome = _PARTLY_WRITTEN
                        with torch.inference_mode(False):
                            self._built.open_for_writing()
                        self._built.pipeline.run(self._comm, self._links, pool, meter)
                    torch.autograd.graph.increment_version(self._built.destination.tensors)
                    with waiting(self._comm):
                        self._comm.gather(None, None, "the end of a run")
        except BaseException as error:
            self._connection.end(error)
            with_note(error, outcome)
            raise
        if refusal is not None:
            raise with_note(refusal, outcome)
        return dataclasses.replace(self._built.report, seconds=time.perf_counter() - started)

    def _refusal(self, check: Callable[[], None]) -> ShardloadError | None:
        """Return the error to raise if a check fails on any rank. The sync stays usable."""
        error = None
        try:
            with torch.inference_mode(False):  # DTensors and FSDP need this
                check()
        except (LayoutError, CheckpointError) as found:
            error = found
        with waiting(self._comm):
            faults = self._comm.gather(str(error or ""), str, "the start of a run")
        others = (RankError(f"Rank {rank} failed: {each}", rank) for rank, each in enumerate(faults) if each)
        return error or next(others, None)

    def _check_places(self) -> None:
        self._built.source.check()
        self._built.destination.check()

    def _check_values(self, pool: Executor) -> None:
        holdings, lanes = self._built.holdings, self._built.pipeline.lanes
        holdings.gather_adapters()
        checks = [partial(holdings.check_finite, each) for each in self._built.quantized]
        in_parallel(pool, [checks[lane::lanes] for lane in range(lanes)])


class _OpenSync:
    def __init__(self, stack: ExitStack, links: Links) -> None:
        self._stack, self._links, self._process = stack, links, os.getpid()
        self.has_ended = False

    def end(self, reason: BaseException) -> None:
        """Tell the other ranks why, and then close the links, which would only tell them that something failed."""
        if not self.has_ended and self._process == os.getpid():
            self.has_ended = True
            with suppress(type(reason)):
                self._stack.__exit__(type(reason), reason, reason.__traceback__)
            self._links.close()
