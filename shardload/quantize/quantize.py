"""Quantizing rows to any encoding. No value depends on where the rows were cut into chunks, or on the device."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from msgspec.structs import replace

from shardload.formats.encoding import COLUMNS, ROWS, Encoding, Field, Role
from shardload.kernels.rounding import Grid, as_stored, cell_costs, encode, extremes, nearest, numbers_of
from shardload.quantize.scales import Quantizer, effective, new_grids, stored_scales

_SLACK = 2.0**-8  # the most that rounding to bfloat16 changes a value
_NEVER = torch.iinfo(torch.int64).max
# The least squared error clips outliers and shrinks every group, and that adds up through a model where noise cancels.
# So a search counts the part of the error that lies along the values this many more times.
_BIAS_WEIGHT = 8


class FixedScales(NamedTuple):
    """What is settled before some rows are quantized. Grids hold the numbers that are stored, as float32."""

    reference: Grid | None = None
    """A grid that is kept in each cell whose values lie on it, or are no nearer to a new one."""
    fixed: Grid | None = None
    """The grid to use, where a scale spans more rows than these."""
    global_scale: torch.Tensor | None = None
    group_index: torch.Tensor | None = None
    """Each column's group. Groups must have their ordinary sizes."""
    channel_scale: torch.Tensor | None = None


class Trial(NamedTuple):
    grid: Grid
    slack: float = 0.0
    """With some, the trial wins a cell only if no value is further from the grid than that."""
    is_searched: bool = False
    """It wins a cell by its bias too, but never with more squared error than the best plain trial."""


def groups_run_down(encoding: Encoding) -> bool:
    """Return whether the groups run down the stored columns, so that the quantizer works on the transpose."""
    rows, columns = encoding.fields[1].cell
    return rows > columns


@cache
def with_row_groups(encoding: Encoding) -> Encoding:
    """Return the encoding of the matrix that the quantizer works on."""
    if not groups_run_down(encoding):
        return encoding
    axes = {None: None, ROWS: COLUMNS, COLUMNS: ROWS}
    fields = (replace(field, cell=field.cell[::-1], packed_axis=axes[field.packed_axis]) for field in encoding.fields)
    return replace(encoding, fields=tuple(fields), transposed=not encoding.transposed)


def quantize(
    values: torch.Tensor, quantizer: Quantizer, given: FixedScales
) -> tuple[dict[str, torch.Tensor], float, float]:
    """Return each part of some rows as a matrix, and the sums of their squared errors and of their squared values.

    The rows must split no block, and no word that runs down a column.
    """
    encoding = quantizer.encoding
    cell = quantizer.scale.cell
    numbers = quantizer.numbers
    work, order = prepared(values, given)
    grid = given.fixed or _fitted(work, quantizer, given)
    on_grid = _usable(quantizer, grid, given)
    codes, error, size = encode(work, cell, on_grid, numbers, encoding.codes if order is None else None)
    if order is not None:
        codes = as_stored(encoding.codes, codes[:, order.argsort()])
    if given.channel_scale is not None:
        results = nearest(work, cell, on_grid, numbers)[1] * given.channel_scale
        error, size = float((values - results).square().sum()), float(values.float().square().sum())
    terms = {
        Role.SCALE: grid.scales,
        Role.ZERO: grid.zeros,
        Role.GROUP_INDEX: given.group_index,
        Role.GLOBAL_SCALE: given.global_scale,
        Role.CHANNEL_SCALE: given.channel_scale,
    }
    others = {field.part: _stored(field, terms[field.role]) for field in encoding.fields[1:]}
    return {encoding.codes.part: codes} | others, error, size


def prepared(values: torch.Tensor, given: FixedScales) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the values that are rounded, with each group's columns together, and the order of those columns."""
    if (channel := given.channel_scale) is not None:
        values = (values / channel).masked_fill_(channel == 0, 0)
    index = given.group_index
    if index is None or index.min() < 0 or bool((index.diff() >= 0).all()):
        return values, None
    order = index.flatten().argsort(stable=True)
    return values.index_select(1, order), order


def trials(quantizer: Quantizer, low: torch.Tensor, high: torch.Tensor, given: FixedScales) -> Iterator[Trial]:
    """Yield the grids to choose among. Of two that are equally good for a cell, the earlier wins."""
    if given.reference is not None:
        yield from (Trial(given.reference, _SLACK), Trial(given.reference))
    grids = new_grids(quantizer, low, high, given.global_scale)
    yield Trial(next(grids))
    yield from (Trial(grid, is_searched=True) for grid in grids)


def costs_of(
    trial: Trial, work: torch.Tensor, quantizer: Quantizer, given: FixedScales, magnitudes: torch.Tensor
) -> torch.Tensor:
    """Return a trial's three sums of `cell_costs` for each cell. `magnitudes` has each cell's largest."""
    units = magnitudes.reciprocal() * 2.0 ** (7 + (quantizer.bits or quantizer.numbers.bits))
    grid = _usable(quantizer, trial.grid, given)
    return cell_costs(work, quantizer.scale.cell, grid, quantizer.numbers, units, trial.slack)


def best_of(costed: Iterable[tuple[Trial, torch.Tensor]]) -> Grid:
    """Return each cell's best grid. Plain trials must come before searched ones, whose error they bound."""
    best, least_error, least_score = None, torch.empty(0), torch.empty(0)
    for (grid, slack, is_searched), costs in costed:
        error, along, size = costs.unbind(-1)
        if slack:
            error = error.masked_fill(error > 0, _NEVER)
        score = error + along.double().square() / size.clamp(min=1) * _BIAS_WEIGHT
        if best is not None:
            if is_searched:
                wins = (score < least_score) & (error <= least_error)
                error = least_error
            else:
                wins = error < least_error
                error = error.minimum(least_error)
            zeros = None if grid.zeros is None or best.zeros is None else torch.where(wins, grid.zeros, best.zeros)
            grid = Grid(torch.where(wins, grid.scales, best.scales), zeros)
            score = score.where(wins, least_score)
        best, least_error, least_score = grid, error, score
    assert best is not None
    return best


def _fitted(work: torch.Tensor, quantizer: Quantizer, given: FixedScales) -> Grid:
    low, high = extremes(work, quantizer.scale.cell)
    tried = trials(quantizer, low, high, given)
    if given.reference is None and not quantizer.search:
        return next(tried).grid
    magnitudes = torch.maximum(high, -low)
    return best_of((trial, costs_of(trial, work, quantizer, given, magnitudes)) for trial in tried)


def _usable(quantizer: Quantizer, grid: Grid, given: FixedScales) -> Grid:
    """A reference may store a scale of zero. The least float rounds as that would, and gives no NaN."""
    scales, zeros = effective(quantizer, grid, given.global_scale)
    has_reference = given.reference is not None or given.fixed is not None
    return Grid(scales.masked_fill(scales == 0, 2.0**-149) if has_reference else scales, zeros)


def _stored(field: Field, numbers: torch.Tensor | None) -> torch.Tensor:
    assert numbers is not None
    if field.role is Role.ZERO and field.kind in ("int", "uint"):
        code = numbers_of(field)
        return as_stored(field, (numbers.int() + code.offset & (1 << code.bits) - 1).to(torch.uint8))
    return stored_scales(field, numbers)
