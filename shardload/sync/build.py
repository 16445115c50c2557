"""Building a sync: checking everything, and making this rank's pipeline. Every rank does so together."""

import socket
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from shardload import devices
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.stream import Selection, selected_tensors
from shardload.checkpoint.weight import Weight
from shardload.core.schedule import DEFAULT_STAGING_BYTES
from shardload.errors import LayoutError, warn
from shardload.kernels.dispatch import default_kernel, kernel_on
from shardload.kernels.rounding import runs_in_c
from shardload.models.accounting import account
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.ranks.process import thread_share
from shardload.sharding.shard import Report
from shardload.sync.actions import MAX_THREADS
from shardload.sync.budget import Budget
from shardload.sync.destinations import SyncDestination, destination_for
from shardload.sync.moved_tensors import MoveDetector
from shardload.sync.pipeline import Pipeline
from shardload.sync.requested_weight import RequestedWeight
from shardload.sync.requests import Requests
from shardload.sync.schedule import Schedule
from shardload.sync.source_layout import SourceLayout
from shardload.sync.source_reader import SourceReader
from shardload.sync.tied_copies import TiedCopies
from shardload.sync.tile_reader import TileReader
from shardload.sync.translating import matched

GPU_STAGING_BYTES = 512 << 20  # a GPU needs large tiles to hide its launches
_CPU = torch.device("cpu")


class BuiltSync(NamedTuple):
    """All that one rank needs for a run."""

    pipeline: Pipeline
    source: SourceReader
    destination: SyncDestination
    source_places: MoveDetector
    destination_places: MoveDetector
    weights_to_quantize: list[Weight]
    """The source's weights that are quantized on the way."""
    tied_copies: TiedCopies
    report: Report
    """It is the same for every run, but for the seconds."""


def build(
    comm: Communicator, into: Any, source: Checkpoint, select: Selection, strict: bool, staging_bytes: int | None
) -> BuiltSync:
    """Plan a sync of `source`. `into` is this rank's destination, or None."""
    comm.agree({"`strict`": strict}, LayoutError)
    is_receiver = into is not None
    if not any(comm.gather(is_receiver, bool)):
        raise LayoutError("No rank has a destination. Pass a `group` that has the servers' ranks too.")
    if isinstance(select, Iterator):
        select = list(select)
    destination = destination_for(into)

    # Find who holds what.
    reader = SourceReader(source)
    layout = SourceLayout(comm, source, reader)

    # Match the names, and find who requests what.
    selected = _selected_names(comm, source, select, is_receiver)
    claims = matched(comm, destination, source)
    claims.missing = _selected_among(claims.missing, select)  # a source need not have what `select` would leave out
    accounts = account(source, claims, comm, strict, left_out=source.weights.keys() - selected)
    tied_copies = TiedCopies(comm, source, claims.duplicates, selected)
    requests = Requests(layout, selected)
    destination.add_requests(requests)
    weights = requests.gather(comm)

    # Agree on the devices and the memory.
    source_tensors = list(reader.tensors.values())
    written_tensors = requests.written_tensors()
    message_device, any_gpu = _message_device(comm, {tensor.device for tensor in (*source_tensors, *written_tensors)})
    budget = _budget(comm, staging_bytes, any_gpu)
    source_device = next((tensor.device for tensor in source_tensors if not tensor.is_cpu), _CPU)
    threads = _thread_count(comm, source_device, message_device, is_sender=bool(source_tensors) or not is_receiver)

    # Schedule the steps, and bind this rank's to its memory.
    schedule = Schedule(weights, comm.rank, comm.size, budget)
    with torch.inference_mode():
        tiles = TileReader(reader, comm.rank, budget, source_device)
        pipeline = Pipeline(schedule, weights, requests.paddings, tiles, message_device, threads)

    accounts |= {"bytes_sent": pipeline.bytes_sent, "bytes_received": pipeline.bytes_received}
    return BuiltSync(
        pipeline,
        reader,
        destination,
        MoveDetector("source", reader.current_tensors, source_tensors),
        MoveDetector("destination", destination.tensors, written_tensors),
        _weights_to_quantize(weights, source, warns=comm.rank == 0),
        tied_copies,
        Report(reader.bytes_read, 0.0, kernel_on(source_device, default_kernel()), **accounts),
    )


def _selected_names(comm: Communicator, source: Checkpoint, select: Selection, is_receiver: bool) -> set[str]:
    """Return the source weights that this rank may request. A receiver selects for itself, and other ranks for all."""
    names = set(source.weights)
    if select is not None:
        selected_parts = {tensor.name for tensor in selected_tensors(source.source, source.weights, select)}
        for name, weight in source.weights.items():
            if not any(part.name in selected_parts for part in weight.parts.values()):
                names.remove(name)
    withheld = [] if is_receiver else sorted(source.weights.keys() - names)
    return names.difference(*gather_once(comm, withheld, list[str]))


def _selected_among(names: list[str], select: Selection) -> list[str]:
    if select is None:
        return names
    if callable(select):
        return list(filter(select, names))
    globs = [select] if isinstance(select, str) else list(select)
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def _message_device(comm: Communicator, used: set[torch.device]) -> tuple[torch.device, bool]:
    """Return the device for messages, and whether any rank has a GPU. NCCL needs a different one on each rank."""
    gpus = [device for device in used if device.type == "cuda"]
    own_uuid = devices.uuid(gpus[0]) if len(gpus) == 1 else ""
    uuids = comm.gather(own_uuid, str)
    if all(uuids) and len(set(uuids)) == comm.size and (comm.has_nccl or comm.size == 1):
        return gpus[0], True
    if all(uuids) and comm.rank == 0:
        message = "Weights will pass through the host. NCCL needs a group that has it, and a GPU for each rank."
        warn(message, stacklevel=4)
    return _CPU, any(uuids)


def _budget(comm: Communicator, staging_bytes: int | None, any_gpu: bool) -> Budget:
    """If ranks pass different values, the smallest is used."""
    passed = [nbytes for nbytes in comm.gather(staging_bytes, int | None) if nbytes]
    default = GPU_STAGING_BYTES if any_gpu else DEFAULT_STAGING_BYTES
    return Budget(min(passed, default=default))


def _thread_count(
    comm: Communicator, source_device: torch.device, message_device: torch.device, is_sender: bool
) -> int:
    """A receiver has little to compute, so a node's cores are divided among its senders. A GPU has one stream."""
    host = socket.gethostname() if is_sender else ""
    senders_on_host = comm.gather(host, str).count(host)
    if message_device == _CPU and runs_in_c(torch.empty(0, device=source_device)):
        return min(MAX_THREADS, thread_share(senders_on_host))
    return 1


def _weights_to_quantize(requested: list[RequestedWeight], source: Checkpoint, warns: bool) -> list[Weight]:
    by_name: dict[str, Weight] = {}
    for weight in requested:
        if weight.receivers and weight.needs_quantizing:
            for source_weight in weight.sources:
                by_name[source_weight.name] = source_weight
    if warns and (count := sum(weight.encoding.quantized for weight in by_name.values())):
        message = f"{count} weights of {source.source} are in another format, and requantizing adds a second error."
        warn(message, stacklevel=4)
    return list(by_name.values())
