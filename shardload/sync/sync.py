"""`WeightSync`: building a schedule on every rank, and running it after each training step."""

import os
import socket
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.streaming import Selection, selected_tensors
from shardload.core.memory import collector_paused
from shardload.core.schedule import DEFAULT_STAGING_BYTES
from shardload.errors import CheckpointError, LayoutError, RankError, ShardloadError, as_count, as_flag, with_note
from shardload.integrations.accounting import Claims, account
from shardload.kernels.dispatch import default_kernel, kernel_on
from shardload.kernels.rounding import runs_in_c
from shardload.ranks.communicator import Communicator, Group, Timeout, together
from shardload.ranks.links import Links
from shardload.ranks.process import thread_share
from shardload.sharding.shard import Report
from shardload.sync.announcing import gather_once
from shardload.sync.destinations import destination_for
from shardload.sync.pipeline import Pipeline, in_parallel
from shardload.sync.reading import Tiles
from shardload.sync.schedule import MOST_LANES, Budget
from shardload.sync.sources import AnySource, Holdings, open_source
from shardload.sync.wants import Wants
from shardload.sync.watching import Watch

GPU_STAGING_BYTES = 512 << 20  # a GPU needs large tiles to hide its launches
_UNTOUCHED = "This run wrote nothing."
_PARTLY_WRITTEN = "The destination may be partly written: build a new WeightSync and run it to make it whole."
_CPU = torch.device("cpu")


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
    ) -> None:
        with ExitStack() as stack:
            # The ranks stay connected between runs, so that one which dies meanwhile is noticed at once.
            self._comm = comm = stack.enter_context(together(group, timeout))
            budget = None if staging_bytes is None else as_count("`staging_bytes`", staging_bytes)
            with collector_paused():
                wire = self._plan(
                    comm, destination, open_source(comm, source), select, as_flag("strict", strict), budget
                )
            self._links = Links(comm, wire)
            self._connection = _Connection(stack.pop_all(), self._links)
        weakref.finalize(self, self._connection.end, RankError(f"Rank {comm.rank} has dropped this sync.", comm.rank))

    def run(self) -> Report:
        """Read the source's current values, and write them in place. It returns once every rank has its values."""
        started, outcome = time.perf_counter(), _UNTOUCHED
        if self._connection.has_ended:
            raise RankError(f"An earlier run of this sync failed. Build a new one. {_UNTOUCHED}")
        try:
            with ThreadPoolExecutor(MOST_LANES - 1, "shardload-quantizer") as pool:
                refusal = self._refusal(self._check_places) or self._refusal(partial(self._check_values, pool))
                if refusal is None:
                    with torch.inference_mode():
                        self._pipeline.ranges.measure(self._links)
                        outcome = _PARTLY_WRITTEN
                        self._pipeline.run(self._comm, self._links, pool)
                    torch.autograd.graph.increment_version(self._watches[1].tensors)
                    self._comm.gather(None, None, "the end of a run")
        except BaseException as error:
            self._connection.end(error)
            with_note(error, outcome)
            raise
        if refusal is not None:
            raise with_note(refusal, outcome)
        return Report(seconds=time.perf_counter() - started, **self._facts)

    def _plan(
        self, comm: Communicator, given: Any, source: Checkpoint, select: Selection, strict: bool, budget: int | None
    ) -> torch.device:
        """Check everything and make the pipeline. Return the device that messages are on."""
        comm.agree({"`strict`": strict}, LayoutError)
        if not any(comm.gather(given is not None, bool)):
            raise LayoutError("No rank has a destination. Pass a `group` that has the servers' ranks too.")
        select = list(select) if isinstance(select, Iterator) else select
        destination, holdings = destination_for(given), Holdings(comm, source)
        selected = _selected(comm, source, select, given is not None)
        claims = _narrowed(destination.match(source), select)
        accounts = account(source, claims, comm, strict, left_out=source.weights.keys() - selected)
        destination.want(wants := Wants(holdings.numbers, selected))
        written = wants.tensors
        self._holdings = holdings
        self._watches = (
            Watch("source", holdings.current, holdings.tensors.values()),
            Watch("destination", destination.tensors, written),
        )
        outputs = wants.share(comm, holdings)
        wire, on_gpus = _wire(comm, {each.device for each in (*holdings.tensors.values(), *written)})
        budgets = list(filter(None, comm.gather(budget, int | None)))
        total = min(budgets, default=GPU_STAGING_BYTES if on_gpus else DEFAULT_STAGING_BYTES)
        device = next((each.device for each in holdings.tensors.values() if not each.is_cpu), _CPU)
        # A receiver has little to compute, so a node's cores are divided among its senders. A GPU has one stream.
        host = socket.gethostname() if holdings.tensors or given is None else ""
        senders = comm.gather(host, str).count(host)
        self._lanes = (
            min(MOST_LANES, thread_share(senders)) if wire == _CPU and runs_in_c(torch.empty(0, device=device)) else 1
        )
        with torch.inference_mode():
            tiles = Tiles(holdings, comm.rank, Budget(total), device)
            self._pipeline = pipeline = Pipeline(outputs, wants.paddings, tiles, comm.size, wire, self._lanes)
        anew = {x.name: x for each in outputs if each.wants and each.is_quantized_anew for x in each.sources}
        self._quantized = list(anew.values())
        if comm.rank == 0 and (again := sum(each.encoding.quantized for each in self._quantized)):
            message = f"{again} weights of {source.source} are in another format, and requantizing adds a second error."
            warnings.warn(message, stacklevel=3)
        sent, received = pipeline.ranges.traffic
        self._facts: dict[str, Any] = accounts | {
            "bytes_read": holdings.bytes_read,
            "kernel": kernel_on(device, default_kernel()),
            "bytes_sent": pipeline.schedule.bytes_sent[comm.rank] + sent,
            "bytes_received": pipeline.schedule.bytes_received[comm.rank] + received,
        }
        return wire

    def _refusal(self, check: Callable[[], None]) -> ShardloadError | None:
        """Return the error to raise if a check fails on any rank. The sync stays usable."""
        error = None
        try:
            with torch.inference_mode(False):  # DTensors and FSDP need this
                check()
        except (LayoutError, CheckpointError) as found:
            error = found
        faults = self._comm.gather(str(error or ""), str, "the start of a run")
        others = (RankError(f"Rank {rank} failed: {each}", rank) for rank, each in enumerate(faults) if each)
        return error or next(others, None)

    def _check_places(self) -> None:
        for watch in self._watches:
            watch.check()

    def _check_values(self, pool: Executor) -> None:
        self._holdings.gather_adapters()
        checks = [partial(self._holdings.check_finite, each) for each in self._quantized]
        in_parallel(pool, [checks[lane :: self._lanes] for lane in range(self._lanes)])


class _Connection:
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


def _selected(comm: Communicator, source: Checkpoint, select: Selection, receives: bool) -> set[str]:
    """A receiver selects for itself, and a rank that only sends selects for all."""
    names = set(source.weights)
    if select is not None:
        parts = {each.name for each in selected_tensors(source.source, source.weights, select)}
        names = {name for name, each in source.weights.items() if any(x.name in parts for x in each.parts.values())}
    withheld = gather_once(comm, [] if receives else sorted(source.weights.keys() - names), list[str])
    return names.difference(*withheld)


def _narrowed(claims: Claims, select: Selection) -> Claims:
    """A source need not have the weights that `select` would leave out."""
    if callable(select):
        claims.missing = list(filter(select, claims.missing))
    elif select is not None:
        globs = [select] if isinstance(select, str) else list(select)
        claims.missing = [name for name in claims.missing if any(fnmatchcase(name, each) for each in globs)]
    return claims


def _wire(comm: Communicator, devices: set[torch.device]) -> tuple[torch.device, bool]:
    """Return the device for messages, and whether any rank has a GPU. NCCL needs a different one on each rank."""
    gpus = [each for each in devices if each.type == "cuda"]
    own = str(torch.cuda.get_device_properties(gpus[0]).uuid) if len(gpus) == 1 else ""
    everyone = comm.gather(own, str)
    if all(everyone) and len(set(everyone)) == comm.size and (comm.has_nccl or comm.size == 1):
        return gpus[0], True
    if all(everyone) and comm.rank == 0:
        message = "Weights will pass through the host. NCCL needs a group that has it, and a GPU for each rank."
        warnings.warn(message, stacklevel=4)
    return _CPU, any(everyone)
