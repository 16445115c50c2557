"""The rule that gives a tile its scales and its codes. No bit depends on how a weight was cut, or on the device.

1. A row that began on the reference's grid is tuned. Its cells keep their scales, unless the values outgrow them.
2. Any other cell takes the trial with the least error: the reference's grid, or a new one.
3. A tuned row is dithered where it stays on the reference's grid. All other values are rounded to nearest.

This file defines the bits. The C of a `TileJob` must give the same.
"""

import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Field, Role
from shardload.kernels.dithering import is_copy, survey
from shardload.kernels.grids import MOST_ERROR, Dither, Grid, Trials, grid_shape, in_cells, numbers_of, on_grid, spread
from shardload.kernels.rounding import as_stored, encode, extremes
from shardload.kernels.trials import best_of, cost_count, costs, winners
from shardload.quantize.scales import Quantizer, candidates, effective, stored_scales, trial_counts
from shardload.quantize.tuning import tuned_rows

_LEAST_FLOAT = 2.0**-149
_LEAST_MAGNITUDE = 2.0**-100  # its inverse leaves room for the units


class Given(NamedTuple):
    """What a tile's values do not tell. Scales are the numbers that are stored, as float32."""

    reference: Grid | None = None
    global_scale: torch.Tensor | None = None
    group_index: torch.Tensor | None = None
    """Each column's group. Groups must have their ordinary sizes."""
    group_order: torch.Tensor | None = None
    """The order that puts each group's columns together, unless they are."""
    channel_scale: torch.Tensor | None = None
    seed: int = 0
    """It differs for each matrix of each weight."""
    corner: tuple[int, int] = (0, 0)
    """The tile's first row and column in its matrix."""
    band: int = 1
    """How many rows are surveyed together."""
    rows_above: int = 0
    """How many rows before the tile's first the total of its survey has. That total begins with a band."""


class Measure(enum.Enum):
    """What is measured of values, in this order. Each is a tensor of (cells down, cells across, planes)."""

    PEAK = enum.auto()
    """The largest magnitude of a whole tensor, for its global scale."""
    SURVEY = enum.auto()
    """How near each row is to the reference's grid."""
    RANGES = enum.auto()
    """Each cell's greatest value, the magnitude of its least, and whether it has a tuned row."""
    COSTS = enum.auto()
    """What each trial costs in each cell."""

    @property
    def adds_up(self) -> bool:
        """Whether the measures of two parts are integers to add. Otherwise they are floats, and the larger counts."""
        return self in (Measure.SURVEY, Measure.COSTS)


Total = Callable[[Callable[[], torch.Tensor]], torch.Tensor]
"""Given a way to measure the tile, it returns the measure of all values in the tile's cells, wherever they are."""


Shortcut = Callable[[torch.Tensor, str], bool]
"""Given a condition and its name, it says whether to leave out the work that the condition makes needless."""


def _if_it_holds(condition: torch.Tensor, name: str) -> bool:
    return bool(condition)


def planes_of(quantizer: Quantizer) -> dict[Measure, int]:
    """Return the measures that a quantizer takes, and the length of each one's last axis."""
    planes = {Measure.RANGES: 2 + quantizer.dithers}
    if quantizer.encoding.field(Role.GLOBAL_SCALE):
        planes[Measure.PEAK] = 1
    if quantizer.dithers:
        planes[Measure.SURVEY] = 2
    count, plain = trial_counts(quantizer)
    if count > 1:
        planes[Measure.COSTS] = cost_count(count, plain)
    return planes


class _Ranges(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor
    settled: torch.Tensor | None
    """The cells that keep the reference's grid whatever that costs."""


class Fitting:
    """One tile's values. It splits no word, and `totals` has each measure for which it has only a part of some cell."""

    def __init__(
        self, values: torch.Tensor, quantizer: Quantizer, given: Given, totals: Mapping[Measure, Total]
    ) -> None:
        self._quantizer, self._given, self._totals = quantizer, given, totals
        self._cell, self._numbers = quantizer.scale.cell, quantizer.numbers
        self._order = given.group_order
        self._values = self._ordered(values)
        self._reference = None if given.reference is None else self._usable(given.reference)

    def measure(self, measure: Measure) -> torch.Tensor:
        """Return a measure of this tile's own values."""
        if measure is Measure.PEAK:
            low, high = extremes(self._unsmoothed(self._values), (WHOLE, WHOLE))
            return torch.maximum(high, low.abs())[..., None]
        if measure is Measure.SURVEY:
            return self._survey()
        tuned = self._tuned_rows()
        work = self._work(tuned)
        if measure is Measure.RANGES:
            return self._own_ranges(work, tuned)
        ranges = self._ranges(work, tuned)
        return costs(work, self._cell, self._numbers, self._trials(self._candidates(ranges), ranges))

    def quantize(
        self, release: torch.Tensor | None = None, shortcut: Shortcut = _if_it_holds
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Return each part as a matrix, and the numbers of their `ErrorSums`.

        `release` has the reference's own values, if the change is to be measured.
        """
        encoding, given, tuned = self._quantizer.encoding, self._given, self._tuned_rows()
        work = self._work(tuned)
        grid, best = self._choose(work, self._ranges(work, tuned), shortcut)
        if tuned is not None and shortcut(~tuned.any(), "no row is tuned"):
            tuned = None
        if release is not None:
            release = self._unsmoothed(self._ordered(release))
        usable = self._usable(grid)
        field = encoding.codes if self._order is None else None  # reordered codes are packed once they are back
        codes, sums = encode(work, self._cell, usable, self._numbers, field, self._dither(tuned, best), release)
        if self._order is not None:
            codes = as_stored(encoding.codes, codes[:, self._order.argsort()])
        if given.channel_scale is not None:
            sums = self._with_smoothed_error(sums, work, usable)
        terms = {
            Role.SCALE: grid.scales,
            Role.ZERO: grid.zeros,
            Role.GROUP_INDEX: given.group_index,
            Role.GLOBAL_SCALE: given.global_scale,
            Role.CHANNEL_SCALE: given.channel_scale,
        }
        others = {field.part: stored_term(field, terms[field.role]) for field in encoding.fields[1:]}
        return {encoding.codes.part: codes} | others, sums

    def _total(self, measure: Measure, of_tile: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._totals[measure](of_tile) if measure in self._totals else of_tile()

    def _survey(self) -> torch.Tensor:
        assert self._reference is not None
        return survey(self._unsmoothed(self._values), self._cell, self._reference, self._numbers)[:, None]

    def _tuned_rows(self) -> torch.Tensor | None:
        """Return which rows began on the reference's grid, or None if nothing is dithered."""
        if not self._quantizer.dithers:
            return None
        sums, first = self._total(Measure.SURVEY, self._survey)[:, 0], self._given.rows_above
        return tuned_rows(sums, self._given.band, self._cell)[first : first + len(self._values)]

    def _work(self, tuned: torch.Tensor | None) -> torch.Tensor:
        """Return the values that are rounded."""
        values = self._values
        if self._quantizer.is_merged and values.dtype != self._quantizer.dtype:
            # Only a tuned row needs an adapter's last bits. Any other is as peft would merge it.
            merged = values.to(self._quantizer.dtype).float()
            values = merged if tuned is None else torch.where(tuned[:, None], values, merged)
        return self._unsmoothed(values)

    def _own_ranges(self, work: torch.Tensor, tuned: torch.Tensor | None) -> torch.Tensor:
        low, high = extremes(work, self._cell)
        planes = [high, low.abs_()]
        if tuned is not None:
            planes.append(in_cells(tuned[:, None].float(), (self._cell[ROWS], 1)).amax((1, 3)).expand_as(high))
        return torch.stack(planes).movedim(0, -1)

    def _ranges(self, work: torch.Tensor, tuned: torch.Tensor | None) -> _Ranges:
        if tuned is None and Measure.RANGES not in self._totals:
            return _Ranges(*extremes(work, self._cell), None)
        high, depth, *has_tuned_row = self._total(Measure.RANGES, partial(self._own_ranges, work, tuned)).unbind(-1)
        ranges = _Ranges(0 - depth, high, None)  # negating would turn 0 into -0
        if self._reference is None or not has_tuned_row:
            return ranges
        is_within = self._overshoot(self._reference, ranges) <= self._numbers.widest_gap
        return ranges._replace(settled=is_within & (has_tuned_row[0] > 0))

    def _overshoot(self, grid: Grid, ranges: _Ranges) -> torch.Tensor:
        """Return by how many steps each cell's range exceeds a grid's."""
        first, last = ranges.low / grid.scales, ranges.high / grid.scales
        if grid.zeros is not None:
            first, last = first + grid.zeros, last + grid.zeros
        below, above = self._numbers.least - torch.minimum(first, last), torch.maximum(first, last) - self._numbers.most
        return torch.maximum(below, above)

    def _candidates(self, ranges: _Ranges) -> Grid:
        return candidates(self._quantizer, ranges.low, ranges.high, self._given.reference, self._given.global_scale)

    def _trials(self, stored: Grid, ranges: _Ranges) -> Trials:
        quantizer, grids = self._quantizer, self._usable(stored)
        magnitude_units = quantizer.magnitude_units
        units = torch.maximum(ranges.high, -ranges.low).clamp_(min=_LEAST_MAGNITUDE).reciprocal_() * magnitude_units
        is_bounded = magnitude_units < MOST_ERROR
        if not is_bounded:  # a grid that clips by more than an error can count must not win
            clips = self._overshoot(grids, ranges) * grids.scales.abs() * units > MOST_ERROR
            grids = grids._replace(scales=grids.scales.masked_fill(clips, _LEAST_FLOAT))
        _, plain = trial_counts(quantizer)
        return Trials(grids, plain, quantizer.has_reference, units, ranges.settled, is_bounded, quantizer.bias_weight)

    def _choose(self, work: torch.Tensor, ranges: _Ranges, shortcut: Shortcut) -> tuple[Grid, torch.Tensor | None]:
        """Return the grid, and the number of each cell's trial unless all have the first."""
        reference, settled = self._given.reference, ranges.settled
        if settled is not None and reference is not None and shortcut(settled.all(), "all cells are settled"):
            return reference, None
        scales, zeros = stored = self._candidates(ranges)
        if len(scales) == 1:
            return Grid(scales[0], None if zeros is None else zeros[0]), None
        trials = self._trials(stored, ranges)
        if Measure.COSTS in self._totals:
            own_costs = partial(costs, work, self._cell, self._numbers, trials)
            best = best_of(self._total(Measure.COSTS, own_costs), trials)
        else:
            best = winners(work, self._cell, self._numbers, trials)
        return Grid(scales.gather(0, best[None])[0], None if zeros is None else zeros.gather(0, best[None])[0]), best

    def _dither(self, tuned: torch.Tensor | None, best: torch.Tensor | None) -> Dither | None:
        if tuned is None:
            return None
        given, flags = self._given, tuned[:, None].expand(-1, grid_shape(self._values, self._cell)[COLUMNS])
        if best is not None:
            flags = flags & spread(best == 0, (self._cell[ROWS], 1), flags)
        from_bfloat16 = self._quantizer.dtype == torch.bfloat16 and given.channel_scale is None
        return Dither(flags.contiguous(), given.seed + given.corner[ROWS], given.corner[COLUMNS], from_bfloat16)

    def _usable(self, grid: Grid) -> Grid:
        """A reference may store a scale of zero. The least float rounds as that would, and gives no NaN."""
        scales, zeros = effective(self._quantizer, grid, self._given.global_scale)
        return Grid(scales.masked_fill(scales == 0, _LEAST_FLOAT) if self._quantizer.has_reference else scales, zeros)

    def _ordered(self, columns: torch.Tensor) -> torch.Tensor:
        """Put each group's columns together."""
        return columns if self._order is None else columns.index_select(1, self._order)

    def _unsmoothed(self, values: torch.Tensor) -> torch.Tensor:
        """Divide the channel scales out. A value that nobody trained then lands on its point of the grid again."""
        if self._given.channel_scale is None:
            return values
        channel = self._ordered(self._given.channel_scale)
        divided = (values / channel).masked_fill_(channel == 0, 0)
        if self._reference is None:
            return divided
        points = on_grid(divided, self._cell, self._reference, self._numbers).decoded()
        return torch.where(is_copy(values, points * channel), points, divided)

    def _with_smoothed_error(self, sums: torch.Tensor, work: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Return the error of the values themselves, as nearest rounding gives it."""
        assert self._given.channel_scale is not None
        results = on_grid(work, self._cell, grid, self._numbers).decoded()
        errors = self._values - results * self._ordered(self._given.channel_scale)
        return torch.hstack([errors.float().square().sum(), self._values.float().square().sum(), sums[2:]])


def stored_term(field: Field, numbers: torch.Tensor | None) -> torch.Tensor:
    """Return scales, zero points or a calibration as their field stores them."""
    assert numbers is not None
    if field.role is Role.ZERO and field.kind in ("int", "uint"):
        code = numbers_of(field)
        return as_stored(field, (numbers.int() + code.offset & (1 << code.bits) - 1).to(torch.uint8))
    return stored_scales(field, numbers)
