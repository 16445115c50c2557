"""The points that codes can stand for, and the nearest of them, in plain torch. C and Triton must give the same bits.

A matrix is cut into cells, each with one scale and zero point. A value is `(steps - zero) * scale`, where `steps` is
one of the numbers that a code stands for. The values are contiguous bfloat16 or float32.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional

from shardload.boxes import ceil_div
from shardload.formats.encoding import Field

Cell = tuple[int, int]
MOST_ERROR = 4096.0
"""In a trial's units. A larger error counts as this, so that sums fit."""
_FLOATS = {"e4m3": (448.0, 3, -6), "e2m1": (6.0, 1, 0), "e2m3": (7.5, 3, 0)}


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

    @property
    def outresolves_bfloat16(self) -> bool:
        """Whether bfloat16 may round a point of the grid so far that another is nearer."""
        return not self.mantissa_bits and self.most - self.least > 128

    @property
    def widest_gap(self) -> float:
        return 2.0 ** (int(self.most).bit_length() - 1 - self.mantissa_bits) if self.mantissa_bits else 1.0


class Grid(NamedTuple):
    """A float32 scale for each cell, and perhaps a zero point."""

    scales: torch.Tensor
    zeros: torch.Tensor | None = None


class Dither(NamedTuple):
    """Which values are dithered, and where they lie in their weight."""

    flags: torch.Tensor
    """There is one for each row of each cell."""
    first_key: int
    """The weight's seed, plus the number of the first row."""
    left: int
    """The number of the first column."""
    from_bfloat16: bool
    """The tuning began from the grid's points as bfloat16 holds them."""


class Trials(NamedTuple):
    """Several grids for each cell. Of two that are equally good, the earlier wins."""

    grids: Grid
    """The first axis counts the trials."""
    plain: int
    """This many compete on their squared error alone. The others are searched."""
    has_reference: bool
    """The first is the reference's. It wins wherever all values lie on it."""
    units: torch.Tensor
    """What each cell's errors are multiplied by, before they are counted as integers."""
    settled: torch.Tensor | None = None
    """The cells that take the first trial whatever it costs."""
    is_bounded: bool = False
    """No value is above `MOST_ERROR` in units."""
    bias_weight: int = 0
    """A search counts the part of the error that lies along the values this many more times."""


@cache
def numbers_of(field: Field, bits: int | None = None) -> Numbers:
    """`bits` may restrict integers that each have a byte."""
    if field.kind in _FLOATS:
        most, mantissa_bits, least_exponent = _FLOATS[field.kind]
        return Numbers(field.bits, -most, most, 0, mantissa_bits, least_exponent)
    count = 1 << (bits or field.bits)
    least = -count // 2 if field.kind == "int" else -field.offset
    return Numbers(field.bits, least, least + count - 1, field.offset)


class OnGrid(NamedTuple):
    """Values beside their nearest points. Each tensor has an element for each value."""

    scales: torch.Tensor
    zeros: torch.Tensor | float
    exact: torch.Tensor
    """The value in steps, within their range."""
    steps: torch.Tensor
    """Ties go to the even code."""

    def decoded(self, steps: torch.Tensor | None = None) -> torch.Tensor:
        return ((self.steps if steps is None else steps) - self.zeros) * self.scales


def on_grid(values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers, is_rough: bool = False) -> OnGrid:
    """With `is_rough`, values are multiplied by the scale's inverse. That is quicker, and may break a tie otherwise."""
    scales = spread(grid.scales, cell, values)
    zeros = -0.0 if grid.zeros is None else spread(grid.zeros, cell, values)  # adding -0.0 keeps a zero's sign
    quotients = values * scales.reciprocal() if is_rough else values / scales
    exact = (quotients + zeros).clamp(numbers.least, numbers.most)
    gaps = gaps_at(exact, numbers)
    return OnGrid(scales, zeros, exact, (exact / gaps).round() * gaps)


def gaps_at(steps: torch.Tensor, numbers: Numbers) -> torch.Tensor:
    """Return the distance between the two numbers around each of `steps`."""
    if not numbers.mantissa_bits:
        return steps.new_ones(())
    return ((_exponents(steps, numbers) + 127 - numbers.mantissa_bits) << 23).view(torch.float32)


def codes_of(steps: torch.Tensor, numbers: Numbers) -> torch.Tensor:
    """Return a byte for the code of each number."""
    if not numbers.mantissa_bits:
        return ((steps.int() + numbers.offset) & ((1 << numbers.bits) - 1)).to(torch.uint8)
    above = (_exponents(steps, numbers) - numbers.least_exponent) << numbers.mantissa_bits
    sizes = (steps.abs() / gaps_at(steps, numbers)).int() + above
    return (sizes | (steps.signbit().int() << (numbers.bits - 1))).to(torch.uint8)


def grid_shape(values: torch.Tensor, cell: Cell) -> tuple[int, int]:
    return ceil_div(values.shape[0], cell[0]), ceil_div(values.shape[1], cell[1])


def spread(by_cell: torch.Tensor, cell: Cell, like: torch.Tensor) -> torch.Tensor:
    """Give each element of `like` the entry of its cell."""
    rows = torch.arange(like.shape[0], device=like.device) // cell[0]
    columns = torch.arange(like.shape[1], device=like.device) // cell[1]
    return by_cell[rows][:, columns]


def in_cells(values: torch.Tensor, cell: Cell) -> torch.Tensor:
    """Return (cells down, rows of a cell, cells across, columns of a cell), with zeros past the edges."""
    (rows, columns), (height, width) = values.shape, map(min, cell, values.shape)
    if rows % height or columns % width:
        values = functional.pad(values, (0, -columns % width, 0, -rows % height))
    return values.view(ceil_div(rows, height), height, -1, width)


def _exponents(steps: torch.Tensor, numbers: Numbers) -> torch.Tensor:
    return (((steps.view(torch.int32) >> 23) & 0xFF) - 127).clamp(min=numbers.least_exponent)
