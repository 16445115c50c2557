"""Building a sync: checking everything, and making this rank's pipeline. Every rank does so together."""

import socket
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.stream import Selection, selected_tensors
from shardload.checkpoint.weight import Weight
from shardload.core.schedule import DEFAULT_STAGING_BYTES
from shardload.errors import LayoutError, warn
from shardload.kernels.dispatch import default_kernel, kernel_on
from shardload.kernels.rounding import runs_in_c
from shardload.models.accounting import Claims, account
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.ranks.process import thread_share
from shardload.sharding.shard import Report
from shardload.sync.destinations import destination_for
from shardload.sync.moved_tensors import TensorPlaces
from shardload.sync.pipeline import Pipeline
from shardload.sync.requests import RequestedWeight, Requests
from shardload.sync.schedule import MOST_LANES, Budget
from shardload.sync.sources import SourceLayout
from shardload.sync.tile_reader import TileReader

GPU_STAGING_BYTES = 512 << 20  # a GPU needs large tiles to hide its launches
_CPU = torch.device("cpu")


class Built(NamedTuple):
    pipeline: Pipeline
    holdings: SourceLayout
    source: TensorPlaces
    destination: TensorPlaces
    open_for_writing: Callable[[], None]
    quantized: list[Weight]
    """The source's weights that are quantized on the way."""
    report: Report
    """It is the same for every run, but for the seconds."""


def build(
    comm: Communicator, given: Any, source: Checkpoint, select: Selection, strict: bool, staging_bytes: int | None
) -> Built:
    """`given` is the destination."""
    comm.agree({"`strict`": strict}, LayoutError)
    if not any(comm.gather(given is not None, bool)):
        raise LayoutError("No rank has a destination. Pass a `group` that has the servers' ranks too.")
    select = list(select) if isinstance(select, Iterator) else select
    destination, holdings = destination_for(given), SourceLayout(comm, source)
    selected = _selected(comm, source, select, given is not None)
    claims = _narrowed(destination.match(source), select)
    accounts = account(source, claims, comm, strict, left_out=source.weights.keys() - selected)
    destination.want(wants := Requests(holdings.numbers, selected))
    outputs, read, written = wants.share(comm, holdings), list(holdings.tensors.values()), wants.tensors

    wire, on_gpus = _wire(comm, {each.device for each in (*read, *written)})
    default = GPU_STAGING_BYTES if on_gpus else DEFAULT_STAGING_BYTES
    budget = Budget(min(filter(None, comm.gather(staging_bytes, int | None)), default=default))
    device = next((each.device for each in read if not each.is_cpu), _CPU)
    lanes = _lanes(comm, device, wire, sends=bool(read) or given is None)
    with torch.inference_mode():
        pipeline = Pipeline(
            outputs, wants.paddings, TileReader(holdings, comm.rank, budget, device), comm.size, wire, lanes
        )

    kernel = kernel_on(device, default_kernel())
    accounts |= pipeline.traffic
    report = Report(holdings.bytes_read, 0.0, kernel, **accounts)
    watches = TensorPlaces("source", holdings.current, read), TensorPlaces("destination", destination.tensors, written)
    quantized = _quantized(outputs, source, warns=comm.rank == 0)
    return Built(pipeline, holdings, *watches, destination.open_for_writing, quantized, report)


def _quantized(outputs: list[RequestedWeight], source: Checkpoint, warns: bool) -> list[Weight]:
    weights = {x.name: x for each in outputs if each.wants and each.is_quantized_anew for x in each.sources}
    if warns and (again := sum(each.encoding.quantized for each in weights.values())):
        message = f"{again} weights of {source.source} are in another format, and requantizing adds a second error."
        warn(message, stacklevel=4)
    return list(weights.values())


def _lanes(comm: Communicator, device: torch.device, wire: torch.device, sends: bool) -> int:
    """A receiver has little to compute, so a node's cores are divided among its senders. A GPU has one stream."""
    host = socket.gethostname() if sends else ""
    senders = comm.gather(host, str).count(host)
    return min(MOST_LANES, thread_share(senders)) if wire == _CPU and runs_in_c(torch.empty(0, device=device)) else 1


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
        warn(message, stacklevel=4)
    return _CPU, any(everyone)
