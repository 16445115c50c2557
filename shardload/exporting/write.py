"""Writing an export's weights. It is a sync whose destination is files, so values are quantized where they are.

Each output has one rank that writes it. If that rank holds all of its values, no other takes part.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from shardload.boxes import Box, as_slices, shape_of
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.calls import waiting
from shardload.core.progress import Advance
from shardload.exporting.files import ExportFiles, FileOpener
from shardload.exporting.options import ExportOptions
from shardload.exporting.plan import ExportPlan, files_by_rank
from shardload.exporting.weights import weights_of
from shardload.families.family import Family
from shardload.kernels.rounding import ErrorSums
from shardload.quantize.actions import Action, run_in_parallel
from shardload.quantize.axes import Matrices
from shardload.quantize.encoder import Encoder
from shardload.quantize.geometry import WeightGeometry
from shardload.quantize.output import Output
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.readings import Readings
from shardload.quantize.references import lacks_reference
from shardload.quantize.settings import EncoderSettings
from shardload.quantize.source_reader import SourceReader
from shardload.ranks.communicator import Communicator
from shardload.ranks.links import Links
from shardload.ranks.topology import CPU
from shardload.sync.budget import GPU_STAGING_BYTES, Budget
from shardload.sync.pipeline import Pipeline
from shardload.sync.receiver import assemble
from shardload.sync.requested_weight import RequestedWeight
from shardload.sync.schedule import Arrival, Schedule, Transfer
from shardload.sync.step_buffer import StepBuffer
from shardload.sync.wiring import find_routes, thread_count

STAGING_BYTES = 128 << 20
_LEAST_THREADS = 2  # even on one core, one reads and quantizes while the other waits for the disk
_MOST_THREADS = 8  # each needs memory, and more would mostly wait for the GIL
_TALLER_IF_TRANSPOSED = 4  # each tile of a transposed source reads all of its matrix
_PartsWriter = Callable[[OutputWeight, Box, Matrices], None]


class Losses(NamedTuple):
    errors: dict[str, float]
    """Each quantized weight's relative error."""
    kept: float | None
    """The share that the export has of the source's change from the reference, if there is any."""


class ExportWriter:
    """Every rank must create it, and call `write`. Creating it plans who quantizes, sends and writes what."""

    def __init__(
        self, comm: Communicator, checkpoint: Checkpoint, plan: ExportPlan, family: Family, options: ExportOptions
    ) -> None:
        self._comm = comm
        reader = SourceReader(checkpoint, once=True)
        outputs = [output for output in plan.outputs if output.elements]
        self._weights, references = weights_of(comm, outputs, checkpoint, reader, family)
        by_name = {weight.name: weight for weight in self._weights}
        in_order = _in_writing_order(plan.outputs, by_name, comm.size)
        shares = files_by_rank(in_order, comm.size, options.max_file_bytes, plan.stem)
        self.files = {name: in_file for share in shares for name, in_file in share.items()}
        self.own_files = shares[comm.rank]
        self._local, travelling = self._divide(shares, by_name)

        # If nothing travels, the ranks need no connections of their own.
        self._has_links = bool(travelling) or any(map(_swaps_measures, self._weights))
        self._has_links |= any(lacks_reference(weight, reference) for weight, reference in references.items())
        topology = find_routes(comm, {reader.device}) if self._has_links else comm.topology({reader.device})
        self._links = Links(comm, topology)
        budget = Budget(GPU_STAGING_BYTES if topology.has_gpus else STAGING_BYTES)
        threads = thread_count(comm, topology, reader.device, is_sender=True, limits=(_LEAST_THREADS, _MOST_THREADS))
        if reader.device == CPU and any(file.is_remote for file in checkpoint.files.values()):
            threads = _MOST_THREADS  # they mostly wait for the network
        settings = EncoderSettings(
            comm.rank,
            topology.device,
            threads,
            budget.tile_elements,
            options.rounding,
            options.search_scales,
            options.reports_kept,
        )
        self._receiver = _FileReceiver(reader.readings)
        with torch.inference_mode():
            self._encoder = Encoder(self._weights, references, reader, settings)
            schedule = Schedule(travelling, topology, budget)
            self.pipeline = Pipeline(schedule, self._encoder, self._receiver, topology.device)

    def _divide(
        self, shares: list[dict[str, list[Output]]], by_name: dict[str, RequestedWeight]
    ) -> tuple[list[OutputWeight], list[RequestedWeight]]:
        """Return the weights that this rank both holds and writes, and all those that must travel to their writer."""
        local: list[OutputWeight] = []
        travelling = []
        for rank, share in enumerate(shares):
            for output in chain.from_iterable(share.values()):
                if not output.elements:
                    continue
                weight = by_name[output.name]
                if rank not in weight.geometry.whole_holders:
                    travelling.append(_requested_whole(weight, rank))
                elif rank == self._comm.rank:
                    local.append(weight)
        return local, travelling

    def write(self, open_file: FileOpener, advance: Advance) -> Losses:
        """`advance` is told the values that this rank has written."""
        comm, links, encoder = self._comm, self._links, self._encoder
        if self._has_links:
            with waiting(comm):
                links.connect()
        with (
            closing(encoder),
            ExportFiles(open_file, self.own_files, advance) as files,
            ThreadPoolExecutor(max(1, encoder.threads - 1), "shardload-quantizer") as pool,
            encoder.source.fetcher,  # closing it ends the threads' remote reads
            torch.inference_mode(),
        ):
            encoder.share(links)
            encoder.settle(links, pool)
            self._receiver.write = files.write
            self.pipeline.run(links, pool, lambda _: None)
            self._write_local(files, pool)
            with waiting(comm):
                return self._losses()

    def _write_local(self, files: ExportFiles, pool: Executor) -> None:
        """Each thread takes the next tile, and reads, quantizes and writes it."""
        tiles = ((weight, box) for weight in self._local for box in self._tiles_of(weight))
        lock = threading.Lock()

        def next_tile() -> tuple[OutputWeight, Box] | None:
            with lock:
                return next(tiles, None)

        def work(thread: int) -> None:
            try:
                for weight, box in iter(next_tile, None):
                    self._comm.check()
                    parts = self._encoder.bind(weight, box, thread).encode()
                    self._encoder.readings.take()  # a new tile has no guess to get wrong
                    files.write(weight, box, parts)
            finally:
                with lock:
                    tiles.close()  # after a failure, the other threads stop too

        run_in_parallel(pool, [[partial(work, thread)] for thread in range(self._encoder.threads)])

    def _tiles_of(self, weight: OutputWeight) -> Iterator[Box]:
        geometry, elements = weight.geometry, self._encoder.tile_elements
        source = weight.sources[0]
        box, _, axes = geometry.spec.pieces[0]
        is_transposed = len(box) > 1 and (axes[-1] == len(box) - 1) == source.encoding.transposed
        if is_transposed and not self._encoder.source.is_in_memory(source):
            elements *= _TALLER_IF_TRANSPOSED
        if geometry.is_quantized:  # a tile with whole bands needs no measure of another
            elements = max(elements, geometry.band_height * geometry.spec.shape[-1])
        return geometry.split(geometry.whole, elements)

    def _losses(self) -> Losses:
        """Add up what all ranks have rounded."""
        indices: dict[OutputWeight, int] = {weight: index for index, weight in enumerate(self._weights)}
        own = np.array([(indices[weight], *sums) for weight, sums in self._encoder.sums.items()], np.float64)
        columns = len(ErrorSums._fields)
        gathered = b"".join(self._comm.gather(own.tobytes(), bytes))
        rows = np.frombuffer(gathered).reshape(-1, 1 + columns)  # a weight's index, and then its sums
        totals = np.zeros((len(self._weights), columns))
        np.add.at(totals, rows[:, 0].astype(int), rows[:, 1:])
        errors = {}
        for weight, sums in zip(self._weights, map(ErrorSums._make, totals.tolist()), strict=True):
            if weight.geometry.is_quantized:
                errors[weight.name] = math.sqrt(sums.squared_error / sums.squared_size) if sums.squared_size else 0.0
        overall = ErrorSums._make(totals.sum(0).tolist())
        return Losses(errors, overall.kept / overall.squared_change if overall.squared_change else None)


class _FileReceiver:
    """It writes the slabs that other ranks send. `write` is set once the files have a folder."""

    first_actions: Sequence[Action] = ()
    write: _PartsWriter

    def __init__(self, readings: Readings) -> None:
        self._readings = readings

    def direct_views(self, arrivals: Sequence[Arrival]) -> Callable[[Transfer], torch.Tensor | None]:
        return lambda _: None

    def actions(self, arrivals: Sequence[Arrival], buffer: StepBuffer) -> list[Action]:
        actions: list[Action] = []
        for arrival in arrivals:
            if arrival.weight.geometry.is_quantized:
                assembled = assemble(arrival, buffer)
                actions += *assembled.actions, partial(self._write, arrival, assembled.matrices)
            else:
                actions.append(partial(self._write_dense, arrival))
        return actions

    def _write(self, arrival: Arrival, parts: Matrices) -> None:
        self.write(arrival.weight, arrival.slab.aligned_box, parts)

    def _write_dense(self, arrival: Arrival) -> None:
        values = arrival.transfers[0].slots[0].new_empty(shape_of(arrival.slab.aligned_box))
        for transfer in arrival.transfers:
            values[as_slices(transfer.fragment.slices[0].box)] = transfer.slots[0]
        self._readings.require_finite(values, arrival.weight.source_names)
        self._write(arrival, {arrival.weight.geometry.encoding.codes.part: values})


def _requested_whole(weight: RequestedWeight, rank: int) -> RequestedWeight:
    geometry = weight.geometry
    parts = tuple(field.part for field in geometry.sent_fields)
    weight.receivers[geometry.whole, parts] = [rank]
    weight.sinks[geometry.whole] = []
    return weight


def _swaps_measures(weight: OutputWeight) -> bool:
    """Return whether a rank holds only a part of a weight that is rounded, and so may ask for the rest's measures."""
    return weight.is_rounded and len(weight.geometry.holder_sets) > 1


def _in_writing_order(outputs: list[Output], weights: dict[str, RequestedWeight], ranks: int) -> list[Output]:
    """Ranks write runs of this order. It puts an output near its holders, and like ones, planned as one, together."""
    if all(len(weight.geometry.whole_holders) == ranks for weight in weights.values()):
        return outputs
    places: dict[WeightGeometry, tuple[int, int]] = {}
    for weight in weights.values():
        if weight.geometry not in places:
            places[weight.geometry] = min(weight.geometry.holder_sets)[0], len(places)
    return sorted(outputs, key=lambda output: places[weights[output.name].geometry] if output.elements else (0, 0))
