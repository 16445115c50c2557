"""Rounding a matrix to codes on a given grid. Plain torch defines the bits, and C and Triton must give the same.

The values are contiguous bfloat16 or float32. A grid has a float32 for each cell.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional

from shardload.boxes import ceil_div
from shardload.formats.encoding import COLUMNS, Field
from shardload.kernels import dispatch, native
from shardload.kernels.repack import pack

Cell = tuple[int, int]
_FLOATS = {"e4m3": (448.0, 3, -6), "e2m1": (6.0, 1, 0), "e2m3": (7.5, 3, 0)}
_MOST_COST = 2.0**24


class Numbers(NamedTuple):
    """The numbers that codes can stand for, before any zero point or scale."""

    bits: int
    least: float
    most: float
    offset: int = 0
    """What is added to an integer to give its code."""
    mantissa_bits: int = 0
    """With none, the numbers are integers."""
    least_exponent: int = 0


class Grid(NamedTuple):
    scales: torch.Tensor
    zeros: torch.Tensor | None = None


class Rounded(NamedTuple):
    stored: torch.Tensor
    squared_error: float
    squared_size: float


@cache
def numbers_of(field: Field, bits: int | None = None) -> Numbers:
    """`bits` may restrict integers that each have a byte."""
    if field.kind in _FLOATS:
        most, mantissa_bits, least_exponent = _FLOATS[field.kind]
        return Numbers(field.bits, -most, most, 0, mantissa_bits, least_exponent)
    count = 1 << (bits or field.bits)
    least = -count // 2 if field.kind == "int" else -field.offset
    return Numbers(field.bits, least, least + count - 1, field.offset)


def extremes(values: torch.Tensor, cell: Cell) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the least and the greatest value of each cell, counting zero as one of its values."""
    if runs_in_c(values):
        return native.extremes(values, cell)
    cells = _by_cell(values, cell)
    return cells.amin((1, 3)).float().clamp_(max=0), cells.amax((1, 3)).float().clamp_(min=0)


def encode(values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers, field: Field | None) -> Rounded:
    """Return the nearest codes as `field` stores them, or with None as a byte each."""
    rows, columns = values.shape
    if runs_in_c(values):
        packs = field is not None and field.packed_axis == COLUMNS and not field.interleaved
        width, dtype = (field.extent(COLUMNS, columns), field.dtype) if packs and field else (columns, torch.uint8)
        codes = torch.empty(rows, width, dtype=dtype, device="cpu")
        sums = native.encode(values, cell, grid, numbers, codes, packs)
        return Rounded(codes if packs else as_stored(field, codes), *sums)
    if dispatch.kernel_on(values.device, dispatch.default_kernel()) == dispatch.TRITON:
        from shardload.kernels.triton_round import round_on_device  # Triton is slow to import

        codes, *sums_on_device = round_on_device(values, cell, *grid, numbers)
    else:
        codes, results = nearest(values, cell, grid, numbers)
        sums_on_device = [(values - results).square().sum(), values.float().square().sum()]
    return Rounded(as_stored(field, codes), *map(float, sums_on_device))


def as_stored(field: Field | None, codes: torch.Tensor) -> torch.Tensor:
    """Turn a byte for each code into a field's tensor."""
    if field is None:
        return codes
    return codes.view(field.dtype) if field.packed_axis is None else pack(field, codes)


def cell_costs(
    values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers, units: torch.Tensor, slack: float
) -> torch.Tensor:
    """Return three sums for each cell: of error², of error * value / 16, and of (value / 16)².

    Their terms are whole `units`, so that the sums are the same in any order. An error counts as none only if it is
    at most `slack` times its result.
    """
    if runs_in_c(values):
        return native.cell_costs(values, cell, grid, numbers, units, slack)
    _, results = nearest(values, cell, grid, numbers)
    errors, units = values - results, _spread(units, cell, values)
    scaled, coarse, forgiven = errors * units, values * units / 16, errors.abs() <= results.abs() * slack
    terms = (
        (_capped(scaled * scaled) + 1).masked_fill(forgiven, 0),
        (_capped(scaled * coarse) * (1 - 2 * (errors.signbit() ^ values.signbit()))).masked_fill(forgiven, 0),
        _capped(coarse * coarse).masked_fill(values == 0, 0),
    )
    return torch.stack([_by_cell(term, cell).sum((1, 3)) for term in terms], -1)


def nearest(values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a byte for each value's code, and what the code decodes to. Ties go to the even code."""
    scales = _spread(grid.scales, cell, values)
    zeros = -0.0 if grid.zeros is None else _spread(grid.zeros, cell, values)  # adding -0.0 keeps a zero's sign
    exact = (values / scales + zeros).clamp(numbers.least, numbers.most)
    if numbers.mantissa_bits:
        exponents = ((exact.view(torch.int32) >> 23 & 0xFF) - 127).clamp(min=numbers.least_exponent)
        step = (exponents + 127 - numbers.mantissa_bits << 23).view(torch.float32)
        count = (exact.abs() / step).round()
        codes = count.int() + (exponents - numbers.least_exponent << numbers.mantissa_bits)
        codes, steps = codes | exact.signbit().int() << numbers.bits - 1, (count * step).copysign(exact)
    else:
        steps = exact.round()
        codes = steps.int() + numbers.offset & (1 << numbers.bits) - 1
    return codes.to(torch.uint8), (steps - zeros) * scales


def runs_in_c(values: torch.Tensor) -> bool:
    return values.is_cpu and dispatch.default_kernel() in (native.AVX2, native.PORTABLE)


def _capped(terms: torch.Tensor) -> torch.Tensor:
    return terms.abs().nan_to_num(_MOST_COST).clamp(max=_MOST_COST).long()


def _spread(grid: torch.Tensor, cell: Cell, like: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(like.shape[0], device=like.device) // cell[0]
    columns = torch.arange(like.shape[1], device=like.device) // cell[1]
    return grid[rows][:, columns]


def _by_cell(values: torch.Tensor, cell: Cell) -> torch.Tensor:
    """Return (cells down, rows of a cell, cells across, columns of a cell), with zeros past the edges."""
    (rows, columns), (height, width) = values.shape, map(min, cell, values.shape)
    padded = functional.pad(values, (0, -columns % width, 0, -rows % height))
    return padded.view(ceil_div(rows, height), height, -1, width)
