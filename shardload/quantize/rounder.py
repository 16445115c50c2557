"""Bringing together all that rounding a tile needs: its values, its reference, and the measures of shared cells."""

import math
import operator
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial

import torch

from shardload.boxes import Box, as_region, as_slices, shape_of
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.errors import CheckpointError
from shardload.formats.encoding import Field, Role
from shardload.kernels.reference import INTEGER_OF_SIZE
from shardload.kernels.rounding import ErrorSums, as_stored
from shardload.quantize.axes import Matrices, on_quantizer_axes
from shardload.quantize.fitting import Fitting, Given, Measure, Shortcut, Total, planes_of
from shardload.quantize.geometry import SourceShard, WeightGeometry, WeightSpec
from shardload.quantize.global_scales import GlobalScales
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.readings import not_finite
from shardload.quantize.references import Reference, References, StoredGrids
from shardload.quantize.run_memory import RunMemory
from shardload.quantize.scales import Quantizer, searches_by_default
from shardload.quantize.settings import EncoderSettings
from shardload.quantize.shared_cells import SharedCells
from shardload.quantize.tile_job import TileJob
from shardload.quantize.tile_reader import HeldTile, TileReader
from shardload.quantize.tuning import band_rows
from shardload.ranks.links import Links
from shardload.storage.header import dtype_name

_AFTER_PEAK = list(Measure)[1:]


class Rounder:
    """It serves the rounded weights of an `Encoder`, and measures them for their `SharedCells`."""

    def __init__(
        self,
        weights: Sequence[OutputWeight],
        references: dict[OutputWeight, Reference],
        tiles: TileReader,
        memory: RunMemory,
        settings: EncoderSettings,
    ) -> None:
        self._tiles, self._source, self._settings, self._reference_of = tiles, tiles.source, settings, references
        self.rank, self.threads, self.tile_elements = settings.rank, settings.threads, settings.tile_elements
        self.device, self.memory = self._source.device, memory
        self.sums: dict[OutputWeight, ErrorSums] = {}
        self._lock = threading.Lock()
        self._quantizers: dict[tuple[WeightSpec, bool], Quantizer] = {}
        self._planes: dict[WeightGeometry, dict[Measure, int]] = {}
        self._references = References(references, self.rank, self.device, self._source.once)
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
        if not self._source.once:
            self._reference_of.clear()  # a reference may have a destination's tensors, which must be free to go

    def settle(self, links: Links, pool: Executor) -> None:
        for measure, shared in self._shared.items():
            shared.exchange(links, pool)
            if measure is Measure.PEAK:
                self._global_scales.settle(shared.table.tolist())

    def close(self) -> None:
        """The shared cells refer back to this object, so they would keep the source until a garbage collection."""
        while self._shared:
            self._shared.popitem()[1].close()

    def bind(
        self, weight: OutputWeight, aligned: Box, shards: list[SourceShard], thread: int, masks: bool, slots: Matrices
    ) -> tuple[Callable[[], Matrices], HeldTile]:
        """Return a function that rounds a box, and the tile that it reads. Where it can, it makes one call of C."""
        quantizer = self._quantizer(weight)
        tile = self._tiles.tile(weight, aligned, shards, quantizer.tile_dtype, thread)
        totals = self._totals(weight, aligned, tile, _AFTER_PEAK, has_all_held=True)
        fitting = self._fitting(weight, aligned, tile, totals)
        shortcut = partial(self._source.readings.guess, {})
        in_stages = partial(self._run_in_stages, weight, aligned, tile, fitting, shortcut, masks and not tile.is_whole)
        if totals or not TileJob.can_fit(tile.values, quantizer):
            return in_stages, tile
        job = TileJob(tile.values, quantizer, self._calibrated(weight, aligned), slots)
        return partial(self._run_job, weight, aligned, tile, job, self._reference(weight, aligned), in_stages), tile

    def planes(self, weight: OutputWeight, measure: Measure) -> int:
        if weight.geometry not in self._planes:
            self._planes[weight.geometry] = planes_of(self._quantizer(weight))
        return self._planes[weight.geometry].get(measure, 0)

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

    def _quantizer(self, weight: OutputWeight) -> Quantizer:
        spec, encoding = weight.geometry.spec, weight.geometry.encoding
        is_merged = self._source.has_adapters(weight.sources)
        key = spec, is_merged
        if key not in self._quantizers:
            search = self._settings.search
            if search is None:
                search = searches_by_default(encoding) and not spec.has_reference
            self._quantizers[key] = Quantizer(
                encoding,
                spec.source_dtype,
                *spec.limits,
                spec.powers_of_two,
                search=search,
                has_reference=spec.has_reference,
                dithers=spec.may_be_tuned and self._settings.rounding == "dithered",
                is_merged=is_merged,
            )
        return self._quantizers[key]

    def _totals(
        self, weight: OutputWeight, aligned: Box, tile: HeldTile, measures: Sequence[Measure], has_all_held: bool
    ) -> dict[Measure, Total]:
        """Return how a tile gets those of `measures` that depend on values outside of it."""
        totals = {}
        for measure in measures:
            if not self.planes(weight, measure):
                continue
            if total := self._shared[measure].total_for(weight, aligned, tile.is_whole, has_all_held):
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
        """Return a function that reads the tile's current values, and gives them as a `Fitting`."""
        quantizer, calibrated = self._quantizer(weight), self._calibrated(weight, aligned)
        reference = self._reference(weight, aligned)

        def fitting() -> Fitting:
            given = calibrated
            if reference:
                given = given._replace(reference=self._references.as_grid(weight, reference()))
            if self.planes(weight, Measure.PEAK):
                given = self._with_global_scale(given, weight, weight.geometry.matrices(aligned).start, quantizer)
            return Fitting(tile.read(), quantizer, given, totals)

        return fitting

    def _calibrated(self, weight: OutputWeight, aligned: Box) -> Given:
        """Return what is given for a box and never changes: its place, and the reference's calibration."""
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
        planes = reference() if reference else None
        fitted = job.run(planes, self._release(weight, aligned), adds_sums=self._source.once)
        if fitted is None:
            return in_stages()
        parts, sums = fitted
        self._count_errors(weight, tile, sums)
        return parts

    def _run_in_stages(
        self,
        weight: OutputWeight,
        aligned: Box,
        tile: HeldTile,
        fitting: Callable[[], Fitting],
        shortcut: Shortcut,
        masks: bool,
    ) -> Matrices:
        parts, sums = fitting().quantize(self._release(weight, aligned), shortcut)
        self._source.readings.add([sums], partial(self._count_errors, weight, tile))
        encoding = weight.geometry.encoding
        if masks:
            parts[encoding.codes.part] = _held_codes_only(parts[encoding.codes.part], encoding.codes, tile)
        return parts

    def _count_errors(self, weight: OutputWeight, tile: HeldTile, numbers: Sequence[float]) -> None:
        sums = ErrorSums(*numbers)
        if not math.isfinite(sums.squared_error + sums.squared_size):
            raise _unquantizable(weight, tile.read())  # later tiles may have used its buffer
        if self._source.once:
            with self._lock:
                so_far = self.sums.get(weight, ErrorSums())
                self.sums[weight] = ErrorSums(*map(operator.add, sums, so_far))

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
        self._source.copy_action([Copy(release, values)])()
        return release.view(release.shape[-2:])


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
