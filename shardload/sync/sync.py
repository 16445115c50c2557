"""`WeightSync`: keeping the ranks connected, and running their schedule after each training step."""

import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from shardload import devices
from shardload.allow import Allow, allowing
from shardload.checkpoint.stream import Selection
from shardload.choices import Rounding, as_rounding
from shardload.collector import collector_paused
from shardload.core.calls import logged, phase, waiting
from shardload.core.progress import Meter, Progress
from shardload.core.torn import check_whole, is_any_torn, whole_or_torn
from shardload.errors import CheckpointError, LayoutError, RankError, ShardloadError, as_count, as_flag, with_note
from shardload.quantize.actions import run_in_parallel
from shardload.ranks.communicator import Group, Timeout
from shardload.sharding.shard import Report
from shardload.sync.build import MOST_THREADS, build
from shardload.sync.open_source import AnySource, connect_for_sync, open_source
from shardload.sync.source_watch import AdapterWatch, SourceWatch

_UNTOUCHED = "This run wrote nothing."
_PARTLY_WRITTEN = "The destination may be partly written, and needs a run of a new sync to be whole."


class WeightSync:
    """Sends a source's current values to the destinations of a group's ranks, quantized where those are packed.

    Every rank of `group` must create it, and then call `run` as often as the others. Dropping it ends its connections.
    Between runs, a model on either side may be offloaded and brought back.

    Args:
        destination: What `load_into` takes but a Megatron model, or a `Shard`, or None on a rank that only sends.
        source: `from_tensors(...)`, a transformers or peft model, or a checkpoint. A rank with none passes {}.
        group: The trainer's and the servers' ranks. `join_group` makes one of separate jobs.
        select: As for `stream`, on the source's names. The weights that it leaves out are neither sent nor touched.
        strict: Refuse unless every name is filled and every selected weight has a place.
        staging_bytes: The most extra memory for a run. By default 64 MiB, or 512 MiB with GPUs.
        rounding: "dithered" keeps a small change to a quantized weight on average. Any rank may ask for "nearest".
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
        rounding: Rounding = "dithered",
        timeout: Timeout = None,
        allow: Allow = (),
    ) -> None:
        with logged("WeightSync") as call, ExitStack() as stack:
            # The ranks stay connected between runs, so that one which dies meanwhile is noticed at once.
            self._comm = comm = connect_for_sync(stack, group, timeout, source)
            call.rank = comm.rank
            if staging_bytes is not None:
                staging_bytes = as_count("`staging_bytes`", staging_bytes)
            with phase("building the schedule"), collector_paused(), allowing(allow):
                checkpoint = open_source(comm, source)
                options = select, as_flag("strict", strict), staging_bytes, as_rounding(rounding)
                self._built = build(comm, destination, checkpoint, *options)
                self._adapter_watch = AdapterWatch(checkpoint)
            with waiting(comm):
                self._built.links.connect()
            with phase("reading the destination's scales"), torch.inference_mode():
                self._built.encoder.share(self._built.links)
            self._wait_for_devices()  # a run may come on another stream
            self._give_back()
            comm.rest()
            call.outcome = f"connected {comm.size} rank(s) for the {len(checkpoint.weights):,} weights of its source"
            self._connections = _SyncConnections(stack.pop_all())
        self._turn, self._is_running = threading.RLock(), False
        dropped = RankError(f"Rank {comm.rank} has dropped this sync.", comm.rank)
        weakref.finalize(self, self._connections.end, dropped)
        weakref.finalize(self, self._built.encoder.close)

    def run(self, *, progress: Progress = False) -> Report:
        """Read the source's current values, and write them in place. It returns once every rank has its values.

        `progress` is as for `load_shard`. It counts the schedule's steps. A call from a second thread waits its turn.
        """
        # To refuse a second thread would depend on timing, and so could leave the ranks at different runs.
        with self._turn, logged("WeightSync.run") as call:
            if self._is_running:
                raise LayoutError("This sync is running already. Call `run` after that, and not from within it.")
            call.rank = self._comm.rank
            try:
                self._is_running = True
                report = self._run(progress)
            finally:
                self._is_running = False
            call.outcome = f"sent {report.bytes_sent:,} bytes and received {report.bytes_received:,}"
        return report

    def _run(self, progress: Progress) -> Report:
        started = time.perf_counter()
        if self._connections.has_ended:
            raise RankError(f"An earlier run of this sync failed. Build a new one. {_UNTOUCHED}")
        self._error_note = _UNTOUCHED
        try:
            with waiting(self._comm):
                first_rank_draws = self._comm.gather(progress is True, bool, "the start of a run")[0]
                meter = Meter(self._comm, progress, first_rank_draws)
            with ThreadPoolExecutor(MOST_THREADS - 1, "shardload-quantizer") as pool:
                with phase("checking the tensors"):
                    refusal = self._refusal(self._take) or self._refusal(partial(self._check_values, pool))
                    refusal = refusal or self._refusal(self._built.tied_copies.check)
                    refusal = refusal or self._built.stale_scales.refusal()
                if refusal is None:
                    self._measure(pool)
                    # This is also a barrier, so no destination is opened while a sender may still fail to measure.
                    refusal = self._refusal(self._source_watch.check)
                if refusal is None:
                    self._transfer(pool, meter)
            self._give_back()
            self._comm.rest()
        except BaseException as error:
            self._connections.end(error)  # the memory stays, since a message that was abandoned may still use it
            with_note(error, self._error_note)
            raise
        # No message is under way at a refusal, so it leaves the connections open.
        if refusal is not None:
            raise with_note(refusal, _UNTOUCHED)
        return dataclasses.replace(self._built.report, seconds=time.perf_counter() - started)

    def _measure(self, pool: Executor) -> None:
        self._built.encoder.memory.allocate()
        with torch.inference_mode(), phase("measuring shared scales"):
            self._built.encoder.settle(self._built.links, pool)

    def _transfer(self, pool: Executor, meter: Meter) -> None:
        pipeline, written = self._built.pipeline, self._built.destination_loan.tensors
        self._error_note = _PARTLY_WRITTEN
        with whole_or_torn(lambda: written, self._built.destination.module):
            with torch.inference_mode(False):
                self._built.destination.open_for_writing()
            with torch.inference_mode(), phase("quantizing, sending and writing"):
                with self._source_watch.excusing():  # the destination may be the source
                    torch.autograd.graph.increment_version(written)
                with meter.counting(len(pipeline.steps), "Syncing", unit_bytes=None) as advance:
                    pipeline.run(self._built.links, pool, advance)
                self._wait_for_devices()
            self._source_watch.check()
            with waiting(self._comm):
                self._comm.gather(None, None, "the end of a run")

    def _refusal(self, check: Callable[[], None]) -> ShardloadError | None:
        """Run a check on every rank. Return the error to raise if it fails on any."""
        own_error = None
        try:
            with torch.inference_mode(False):  # DTensors and FSDP need this
                check()
        except (LayoutError, CheckpointError) as error:
            own_error = error
        with waiting(self._comm):
            messages = self._comm.gather(str(own_error or ""), str, "the start of a run")
        if own_error is not None:
            return own_error
        for rank, message in enumerate(messages):
            if message:
                return RankError(f"Rank {rank} failed: {message}", rank)
        return None

    def _take(self) -> None:
        self._adapter_watch.check()
        if is_any_torn():
            check_whole(self._built.source_loan.current())
        self._built.source_loan.take()
        self._built.destination_loan.take()

    def _wait_for_devices(self) -> None:
        for device in self._built.devices:
            devices.synchronize_stream(device)

    def _give_back(self) -> None:
        """Let go of all memory that only a run needs."""
        self._source_watch = SourceWatch([])
        self._built.source_loan.give_back()
        self._built.destination_loan.give_back()
        self._built.source.drop_adapters()
        self._built.source.readings.drop()
        self._built.encoder.memory.free()

    def _check_values(self, pool: Executor) -> None:
        source = self._built.source
        source.gather_adapters()
        self._source_watch = SourceWatch([*self._built.source_loan.tensors, *source.adapter_tensors()])
        checks = [partial(source.check_finite, weight) for weight in self._built.weights_to_check]
        run_in_parallel(pool, [()] * self._built.encoder.threads, checks)
        source.readings.take()


class _SyncConnections:
    """A sync's control channel and links, which `stack` closes. A forked child leaves them alone."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._process = os.getpid()
        self.has_ended = False

    def end(self, reason: BaseException) -> None:
        """Tell the other ranks why, and disconnect."""
        if not self.has_ended and self._process == os.getpid():
            self.has_ended = True
            with suppress(type(reason)):
                self._stack.__exit__(type(reason), reason, reason.__traceback__)
