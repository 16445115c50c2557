"""Building a sync: checking everything, and making this rank's pipeline. Every rank does so together."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.stream import Selection, selected_tensors
from shardload.checkpoint.weight import Weight
from shardload.choices import Rounding
from shardload.core.schedule import DEFAULT_STAGING_BYTES
from shardload.errors import LayoutError, warn
from shardload.kernels.dispatch import default_kernel, kernel_on
from shardload.models.accounting import account
from shardload.quantize.encoder import Encoder
from shardload.quantize.settings import EncoderSettings
from shardload.quantize.source_layout import SourceLayout
from shardload.quantize.source_reader import SourceReader
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.ranks.links import Links
from shardload.sharding.shard import Report
from shardload.sync.borrowing import Loan, find_views
from shardload.sync.budget import GPU_STAGING_BYTES, Budget
from shardload.sync.destination_kinds import destination_for, loan_of
from shardload.sync.destinations import SyncDestination
from shardload.sync.open_source import borrowed
from shardload.sync.pipeline import Pipeline
from shardload.sync.receiver import Receiver
from shardload.sync.requested_weight import RequestedWeight
from shardload.sync.requests import Requests
from shardload.sync.schedule import Schedule
from shardload.sync.stale_scales import StaleScales
from shardload.sync.tied_copies import TiedCopies
from shardload.sync.translating import matched
from shardload.sync.wiring import find_routes, thread_count

MOST_THREADS = 2
"""The most threads that quantize. Each needs memory, and more would mostly wait for the GIL."""


class BuiltSync(NamedTuple):
    """All that one rank needs for a run."""

    links: Links
    pipeline: Pipeline
    encoder: Encoder
    source: SourceReader
    destination: SyncDestination
    source_loan: Loan
    destination_loan: Loan
    devices: set[torch.device]
    """Those of the tensors that this rank reads or writes."""
    weights_to_check: list[Weight]
    """The source's weights in which this rank looks for a NaN before each run."""
    tied_copies: TiedCopies
    stale_scales: StaleScales
    report: Report
    """It is the same for every run, but for the seconds."""


def build(
    comm: Communicator,
    into: Any,
    source: Checkpoint,
    select: Selection,
    strict: bool,
    staging_bytes: int | None,
    rounding: Rounding = "dithered",
) -> BuiltSync:
    """Plan a sync of `source`. `into` is this rank's destination, or None. Both loans are still held."""
    comm.agree({"`strict`": strict}, LayoutError)
    is_receiver = into is not None
    if not any(comm.gather(is_receiver, bool)):
        raise LayoutError("No rank has a destination. Pass a `group` that has the servers' ranks too.")
    if isinstance(select, Iterator):
        select = list(select)
    destination = destination_for(into)

    # Find who holds what.
    source, source_loan = borrowed(source)
    reader = SourceReader(source)
    layout = SourceLayout(comm, source.weights.values(), reader)

    # Match the names, and find who requests what.
    selected = _selected_names(comm, source, select, is_receiver)
    claims = matched(comm, destination, source)
    claims.missing = _selected_among(claims.missing, select)  # a source need not have what `select` would leave out
    accounts = account(source, claims, comm, strict, left_out=source.weights.keys() - selected)
    tied_copies = TiedCopies(comm, source, claims.duplicates, selected)
    requests = Requests(source, layout, selected)
    destination.add_requests(requests)
    source_tensors = [tensor for slices in reader.tensors.values() for tensor in slices]
    used_devices = {tensor.device for tensor in (*source_tensors, *requests.written_tensors())}
    topology = find_routes(comm, used_devices)
    weights, references = requests.gather(comm, topology.hosts)
    destination_loan = _borrow_destination(destination, weights, requests)

    # Agree on the memory and the threads.
    budget = _budget(comm, staging_bytes, topology.has_gpus)
    reader.staging_bytes = budget.step_bytes
    is_sender = bool(source_tensors) or not is_receiver
    threads = thread_count(comm, topology, reader.device, is_sender, (1, MOST_THREADS))
    if "nearest" in comm.gather(rounding, str):
        rounding = "nearest"

    # Schedule the steps, and bind this rank's to its memory.
    schedule = Schedule(weights, topology, budget)
    settings = EncoderSettings(comm.rank, topology.device, threads, budget.tile_elements, rounding)
    with torch.inference_mode():
        encoder = Encoder(weights, references, reader, settings)
        receiver = Receiver(budget.step_bytes, requests.paddings, reader.readings)
        pipeline = Pipeline(schedule, encoder, receiver, topology.device)
    if comm.rank == 0:
        _warn_of_second_rounding(weights, source)

    stale_scales = StaleScales(comm, source, destination.feeders(), selected)
    find_views((source_loan, destination_loan))

    accounts |= {"bytes_sent": pipeline.bytes_sent, "bytes_received": pipeline.bytes_received}
    return BuiltSync(
        Links(comm, topology),
        pipeline,
        encoder,
        reader,
        destination,
        source_loan,
        destination_loan,
        used_devices,
        _weights_to_check(weights, layout, reader, comm.rank),
        tied_copies,
        stale_scales,
        Report(reader.bytes_read, 0.0, kernel_on(reader.device, default_kernel()), **accounts),
    )


def _borrow_destination(destination: SyncDestination, weights: list[RequestedWeight], requests: Requests) -> Loan:
    """Make all sinks and paddings write through a loan."""

    def alias_of(dst: Any) -> Any:
        if torch.is_tensor(dst):
            return loan.alias_of(dst)
        return replace(dst, parts={part: loan.alias_of(tensor) for part, tensor in dst.parts.items()})

    with loan_of(destination) as loan:
        for weight in weights:
            for box, sinks in weight.sinks.items():
                weight.sinks[box] = [sink._replace(dst=alias_of(sink.dst)) for sink in sinks]
        requests.paddings = [copy._replace(dst=alias_of(copy.dst)) for copy in requests.paddings]
    return loan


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


def _budget(comm: Communicator, staging_bytes: int | None, any_gpu: bool) -> Budget:
    """If ranks pass different values, the smallest is used."""
    passed = [nbytes for nbytes in comm.gather(staging_bytes, int | None) if nbytes]
    default = GPU_STAGING_BYTES if any_gpu else DEFAULT_STAGING_BYTES
    return Budget(min(passed, default=default))


def _weights_to_check(
    requested: list[RequestedWeight], layout: SourceLayout, reader: SourceReader, rank: int
) -> list[Weight]:
    """Each rank checks what it has in memory. The ranks that see a file take turns with its weights."""
    sources = {source.name: source for weight in requested if weight.is_written for source in weight.sources}
    checked = []
    for turn, source in enumerate(sources.values()):
        if reader.is_in_memory(source):
            checked.append(source)
        elif reader.held_region(source) is not None:
            holders = layout.shard_map(layout.weight_ids[source.name]).holders[0]
            if holders[turn % len(holders)] == rank:
                checked.append(source)
    return checked


def _warn_of_second_rounding(requested: list[RequestedWeight], source: Checkpoint) -> None:
    rounded = [weight for weight in requested if weight.is_written and weight.is_rounded]
    if names := {stored.name for weight in rounded for stored in weight.sources if stored.encoding.quantized}:
        message = (
            f"{len(names)} weights of {source.source} are in another format, and requantizing adds a second error."
        )
        warn(message, stacklevel=4)
