"""Turning any box of an output weight into its stored parts, from the values that this rank holds."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import torch

from shardload.boxes import Box, as_region, as_slices, shape_of
from shardload.choices import Rounding
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError
from shardload.formats.encoding import ROWS, Field, Role, stored_shapes
from shardload.kernels.rounding import ErrorSums, as_stored
from shardload.quantize.axes import groups_run_down, on_quantizer_axes
from shardload.quantize.carrying import Carry
from shardload.quantize.fitting import Fitting, Given, Measure, Shortcut, Total, planes_of
from shardload.quantize.geometry import SourceShard, Treatment, WeightGeometry, WeightSpec
from shardload.quantize.global_scales import GlobalScales
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.readings import Readings, not_finite
from shardload.quantize.references import Reference, References, StoredGrids
from shardload.quantize.run_memory import RunMemory
from shardload.quantize.scales import Quantizer, searches_by_default
from shardload.quantize.shared_cells import SharedCells
from shardload.quantize.source_reader import SourceReader
from shardload.quantize.tile_job import TileJob
from shardload.quantize.tile_reader import HeldTile, TileReader
from shardload.quantize.tuning import band_rows
from shardload.ranks.links import Links
from shardload.storage.header import dtype_name

Matrices = dict[str, torch.Tensor]
"""The parts of a box, by name. A quantized weight's are matrices on the quantizer's axes."""
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_AFTER_PEAK = list(Measure)[1:]


class EncoderSettings(NamedTuple):
    rank: int
    message_device: torch.device
    threads: int
    tile_elements: int
    rounding: Rounding = "dithered"
    search: bool | None = None
    """With None, only a preset of few bits searches its scales."""
    reports_kept: bool = False
    """Sum up how much of the change from the reference is kept. That takes all of the reference's codes."""


class BoundBox(NamedTuple):
    encode: Callable[[], Matrices]
    uses_buffer: bool = True
    """Without a thread's buffer, any thread may encode it."""


class Encoder:
    """Every rank must create it with the same weights, call `share` once, and call `settle` before each pass.

    A box that splits a row or a band must be bound before `settle`. What is encoded counts only once
    `readings` have been taken, and have had no wrong guess.
    """

    def __init__(
        self,
        weights: Sequence[OutputWeight],
        references: dict[OutputWeight, Reference],
        source: SourceReader,
        settings: EncoderSettings,
    ) -> None:
        self.source, self._settings, self._reference_of = source, settings, references
        self.rank, self.threads, self.tile_elements = settings.rank, settings.threads, settings.tile_elements
        self.device, self.readings, self.memory = source.device, source.readings, RunMemory()
        self.sums: dict[OutputWeight, ErrorSums] = {}
        """What this rank has rounded, if the source is read once."""
        self._lock = threading.Lock()
        self._quantizers: dict[tuple[WeightSpec, bool], Quantizer] = {}
        self._planes: dict[WeightGeometry, dict[Measure, int]] = {}
        self._tiles = TileReader(source, self.memory, self.threads, self.tile_elements)
        self._references = References(references, self.rank, self.device, source.once)
        self._global_scales = GlobalScales(weights)
        self._shared: dict[Measure, SharedCells] = {}
        rounded = [weight for weight in weights if weight.is_rounded]
        for measure in Measure:  # measuring a piece needs the totals of the measures before
            self._shared[measure] = SharedCells(measure, self, settings.message_device)
            self._shared[measure].plan(rounded)

    @property
    def bytes_sent(self) -> int:
        return sum(shared.bytes_sent for shared in self._shared.values())

    @property
    def bytes_received(self) -> int:
        return sum(shared.bytes_received for shared in self._shared.values())

    def share(self, links: Links) -> None:
        self._references.share(links)
        self._global_scales.share(self._references, links)
        if not self.source.once:
            self._reference_of.clear()  # a reference may have a destination's tensors, which must be free to go

    def settle(self, links: Links, pool: Executor) -> None:
        """Measure all that spans tiles or ranks, from the source's current values."""
        for measure, shared in self._shared.items():
            shared.exchange(links, pool)
            if measure is Measure.PEAK:
                self._global_scales.settle(shared.table.tolist())

    def close(self) -> None:
        """Let go of the source now, and not at the next garbage collection."""
        while self._shared:
            self._shared.popitem()[1].close()

    def bind(
        self, weight: OutputWeight, aligned: Box, thread: int, masks: bool = False, slots: Matrices | None = None
    ) -> BoundBox:
        """Return a function with which `thread` gets a box's parts. They last until it encodes the next box.

        With `masks`, the codes of values that this rank does not hold have zero bits. `slots` are where some parts will
        go. A part that is its slot is there already.
        """
        treatment = weight.geometry.spec.treatment
        if treatment is Treatment.PASSED:
            return BoundBox(self._passing(weight, aligned, thread))
        if treatment is Treatment.CARRIED:
            return BoundBox(partial(self._carried, weight, aligned))
        shards = [shard for shard in weight.geometry.shards_in(aligned) if self.rank in shard.holders]
        if treatment is Treatment.CAST:
            field = weight.geometry.encoding.codes
            tile = self._tiles.tile(weight, aligned, shards, field.dtype, thread)
            return BoundBox(partial(_cast, weight, field, tile, self.readings))
        quantizer = self._quantizer(weight)
        tile = self._tiles.tile(weight, aligned, shards, quantizer.tile_dtype, thread)
        totals = self._totals(weight, aligned, tile, _AFTER_PEAK, has_all_held=True)
        fitting, shortcut = self._fitting(weight, aligned, tile, totals), partial(self.readings.guess, {})
        encode = partial(self._rounded, weight, aligned, tile, fitting, shortcut, masks and not tile.is_whole)
        if not totals and TileJob.can_fit(tile.values, quantizer):
            job = TileJob(tile.values, quantizer, self._calibrated(weight, aligned), slots or {})
            encode = partial(self._run_job, weight, aligned, tile, job, self._reference(weight, aligned), encode)
        return BoundBox(encode, uses_buffer=bool(tile.read_actions))

    def planes(self, weight: OutputWeight, measure: Measure) -> int:
        return self._planes_of(weight).get(measure, 0)

    def measuring(
        self, weight: OutputWeight, aligned: Box, shard: SourceShard, thread: int, measure: Measure
    ) -> Callable[[], torch.Tensor]:
        quantizer = self._quantizer(weight)
        tile = self._tiles.tile(weight, aligned, [shard], quantizer.tile_dtype, thread)
        if measure is Measure.PEAK:
            given = self._calibrated(weight, aligned)
            return lambda: Fitting(tile.read(), quantizer, given, {}).measure(measure)
        totals = self._totals(weight, aligned, tile, _AFTER_PEAK[: _AFTER_PEAK.index(measure)], has_all_held=False)
        fitting = self._fitting(weight, aligned, tile, totals)
        return lambda: fitting().measure(measure)

    def _planes_of(self, weight: OutputWeight) -> dict[Measure, int]:
        if weight.geometry not in self._planes:
            self._planes[weight.geometry] = planes_of(self._quantizer(weight))
        return self._planes[weight.geometry]

    def _quantizer(self, weight: OutputWeight) -> Quantizer:
        spec, encoding = weight.geometry.spec, weight.geometry.encoding
        is_merged = self.source.has_adapters(weight.sources)
        key = spec, is_merged
        if key not in self._quantizers:
            search, rounding = self._settings.search, self._settings.rounding
            self._quantizers[key] = Quantizer(
                encoding,
                spec.source_dtype,
                *spec.limits,
                spec.powers_of_two,
                search=searches_by_default(encoding) and not spec.has_reference if search is None else search,
                has_reference=spec.has_reference,
                dithers=spec.may_be_tuned and rounding == "dithered",
                is_merged=is_merged,
            )
        return self._quantizers[key]

    def _totals(
        self, weight: OutputWeight, aligned: Box, tile: HeldTile, measures: Sequence[Measure], has_all_held: bool
    ) -> dict[Measure, Total]:
        """Return how a tile gets those of `measures` that depend on values outside of it."""
        totals = {}
        for measure in measures:
            if self.planes(weight, measure) and (
                total := self._shared[measure].total_for(weight, aligned, tile.is_whole, has_all_held)
            ):
                totals[measure] = total
        return totals

    def _reference(self, weight: OutputWeight, aligned: Box) -> Callable[[], torch.Tensor] | None:
        geometry = weight.geometry
        if not geometry.spec.has_reference:
            return None
        return self._references.planes_of(weight, geometry.matrices(aligned).start, geometry.cells(aligned))

    def _fitting(
        self, weight: OutputWeight, aligned: Box, tile: HeldTile, totals: dict[Measure, Total]
    ) -> Callable[[], Fitting]:
        """Return a function that reads a tile."""
        quantizer, fixed = self._quantizer(weight), self._calibrated(weight, aligned)
        reference = self._reference(weight, aligned)

        def fitting() -> Fitting:
            given = fixed._replace(reference=self._references.as_grid(weight, reference())) if reference else fixed
            if self.planes(weight, Measure.PEAK):
                given = self._with_global_scale(given, weight, weight.geometry.matrices(aligned).start, quantizer)
            return Fitting(tile.read(), quantizer, given, totals)

        return fitting

    def _calibrated(self, weight: OutputWeight, aligned: Box) -> Given:
        """Return what is given for a box whatever the values are."""
        geometry = weight.geometry
        matrix, (rows, columns) = geometry.matrices(aligned).start, geometry.spec.shape[-2:]
        calibration = weight.calibration_rows(matrix, self.device)
        return Given(
            group_index=calibration.get(Role.GROUP_INDEX),
            group_order=weight.group_order(matrix, self.device),
            channel_scale=calibration[Role.CHANNEL_SCALE].float() if Role.CHANNEL_SCALE in calibration else None,
            seed=weight.seed + matrix * rows,
            corner=(aligned[-2].start, aligned[-1].start),
            band=band_rows(columns),
            rows_above=aligned[-2].start % geometry.band_height,
        )

    def _with_global_scale(self, given: Given, weight: OutputWeight, matrix: int, quantizer: Quantizer) -> Given:
        scale, factor = self._global_scales.scale_of(weight, matrix, quantizer)
        reference = given.reference
        if reference is not None and factor != 1:
            reference = reference._replace(scales=(reference.scales * factor).to(quantizer.scale.dtype).float())
        global_scale = torch.full((1, 1), scale, dtype=torch.float32, device=self.device)
        return given._replace(reference=reference, global_scale=global_scale)

    def _run_job(
        self,
        weight: OutputWeight,
        aligned: Box,
        tile: HeldTile,
        job: TileJob,
        reference: Callable[[], torch.Tensor] | None,
        in_stages: Callable[[], Matrices],
    ) -> Matrices:
        tile.read()
        fitted = job.run(reference() if reference else None, self._release(weight, aligned), adds_sums=self.source.once)
        if fitted is None:
            return in_stages()
        parts, sums = fitted
        self._count_errors(weight, tile, sums)
        return parts

    def _rounded(
        self,
        weight: OutputWeight,
        aligned: Box,
        tile: HeldTile,
        fitting: Callable[[], Fitting],
        shortcut: Shortcut,
        masks: bool,
    ) -> Matrices:
        parts, sums = fitting().quantize(self._release(weight, aligned), shortcut)
        self.readings.add([sums], partial(self._count_errors, weight, tile))
        encoding = weight.geometry.encoding
        if masks:
            parts[encoding.codes.part] = _held_codes_only(parts[encoding.codes.part], encoding.codes, tile)
        return parts

    def _count_errors(self, weight: OutputWeight, tile: HeldTile, numbers: Sequence[float]) -> None:
        sums = ErrorSums(*numbers)
        if not math.isfinite(sums.squared_error + sums.squared_size):
            raise _unquantizable(weight, tile.read())  # later tiles may have used its buffer
        if self.source.once:
            with self._lock:
                self.sums[weight] = ErrorSums(*map(sum, zip(sums, self.sums.get(weight, ErrorSums()), strict=True)))

    def _release(self, weight: OutputWeight, aligned: Box) -> torch.Tensor | None:
        """Return the reference's own values for a box, if an export is to report how much of a change it kept."""
        reference = self._reference_of.get(weight)
        if not self._settings.reports_kept or reference is None or not isinstance(reference.own, StoredGrids):
            return None
        stored = reference.own.weight
        if not stored.codes.file.visible:
            return None
        release = torch.empty(shape_of(aligned), dtype=torch.float32, device=self.device)
        values = on_quantizer_axes(lazy(stored), stored.encoding).region(as_region(aligned))
        self.source.copy_action([Copy(release, values)])()
        return release.view(release.shape[-2:])

    def _passing(self, weight: OutputWeight, aligned: Box, thread: int) -> Callable[[], Matrices]:
        """Load the source's own parts of a box into the thread's buffer."""
        source, geometry = self.source.readable(weight.sources[0]), weight.geometry
        encoding, box = geometry.spec.encoding, geometry.encoding.oriented(aligned)
        shapes, rows = stored_shapes(encoding, shape_of(box)), encoding.oriented(shape_of(box))[-2]
        sizes = {field: math.prod(shapes[field.part]) * field.dtype.itemsize for field in encoding.fields}
        memory = self._tiles.buffer(sum(sizes.values()) + 4 * len(sizes), thread)
        parts, matrices, start = {}, {}, 0
        for field, nbytes in sizes.items():
            parts[field.part] = memory[start : start + nbytes].view(field.dtype).view(shapes[field.part])
            start += nbytes + -nbytes % 4  # the next part begins on a word
            matrix = parts[field.part].view(field.extent(ROWS, rows), -1)
            matrices[field.part] = matrix.T if groups_run_down(encoding) else matrix
        loaded = QuantizedTensor(source.name, shape_of(box), encoding, parts)
        load = self.source.copy_action([Copy(loaded, lazy(source, as_region(box)))])

        def passed() -> Matrices:
            load()
            for part in parts.values():
                self.readings.require_finite(part, source.name)
            return matrices

        return passed

    def _carried(self, weight: OutputWeight, aligned: Box) -> Matrices:
        values = weight.values(list(map(self.source.readable, weight.sources))).region(as_region(aligned))
        carry = Carry(values.unbind()[0] if len(aligned) > 2 else values, weight.geometry.spec.encoding, self.device)
        self.source.copy_action(carry.copies)()
        return carry.parts()


def _cast(weight: OutputWeight, field: Field, tile: HeldTile, readings: Readings) -> Matrices:
    values = tile.read()
    readings.require_finite(values, weight.source_names)
    return {field.part: values}


def _held_codes_only(codes: torch.Tensor, field: Field, tile: HeldTile) -> torch.Tensor:
    mask = torch.zeros_like(tile.values, dtype=torch.uint8)
    for place in tile.held_places:
        mask[as_slices(place[-2:])] = (1 << field.bits) - 1
    word = INTEGER_OF_SIZE[field.dtype.itemsize]
    return codes.view(word) & as_stored(field, mask).view(word)


def _unquantizable(weight: OutputWeight, values: torch.Tensor) -> CheckpointError:
    if not values.isfinite().all():
        return not_finite(weight.source_names)
    return CheckpointError(
        f"{weight.source_names} has a value of {values.abs().max():g}, which is too large to quantize with "
        f"{dtype_name(weight.geometry.encoding.fields[1].dtype)} scales. Fix the source, or leave it unquantized."
    )
