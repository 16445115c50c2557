"""Rounding a matrix to codes on a given grid. Plain torch defines the bits, and C and Triton must give the same."""

from typing import NamedTuple

import torch

from shardload.formats.encoding import COLUMNS, Field
from shardload.kernels import native_rounding
from shardload.kernels.dispatch import runs_in_c, runs_in_triton
from shardload.kernels.dithering import dithered_steps, is_copy
from shardload.kernels.grids import Cell, Dither, Grid, Numbers, codes_of, in_cells, on_grid
from shardload.kernels.repack import pack


class ErrorSums(NamedTuple):
    """Sums over some values. A change is a value less the release's, and counts only where a release is given."""

    squared_error: float = 0.0
    squared_size: float = 0.0
    kept: float = 0.0
    """Of the change times how far the result is from the release."""
    squared_change: float = 0.0


def extremes(values: torch.Tensor, cell: Cell) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the least and the greatest value of each cell, counting zero as one of its values."""
    if runs_in_c(values):
        return native_rounding.extremes(values, cell)
    cells = in_cells(values, cell)
    return cells.amin((1, 3)).float().clamp_(max=0), cells.amax((1, 3)).float().clamp_(min=0)


def encode(
    values: torch.Tensor,
    cell: Cell,
    grid: Grid,
    numbers: Numbers,
    field: Field | None,
    dither: Dither | None = None,
    release: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes, and the numbers of their `ErrorSums`. They are the nearest, but for `dither`.

    The codes are as `field` stores them, or with None a byte each. Nothing waits for a GPU.
    """
    in_c = runs_in_c(values)
    if not in_c and not runs_in_triton(values):
        codes, sums = _encode(values, cell, grid, numbers, dither, release)
        return as_stored(field, codes), sums
    rows, columns = values.shape
    packs = field is not None and packs_rows(field) and (in_c or 8 % numbers.bits == 0)
    width, dtype = (field.extent(COLUMNS, columns), field.dtype) if packs and field else (columns, torch.uint8)
    codes = values.new_empty(rows, width, dtype=dtype)
    arguments = values, cell, grid, numbers, codes, packs, dither, release
    if in_c:
        sums = torch.tensor(native_rounding.encode(*arguments), dtype=torch.float64, device="cpu")
    else:
        from shardload.kernels.triton_round import round_on_device  # Triton is slow to import

        sums = round_on_device(*arguments)
    return codes if packs else as_stored(field, codes), sums


def packs_rows(field: Field) -> bool:
    """Return whether each row's codes are one stream of bits, which a kernel can write."""
    return field.packed_axis == COLUMNS and not field.interleaved


def as_stored(field: Field | None, codes: torch.Tensor) -> torch.Tensor:
    """Turn a byte for each code into a field's tensor."""
    if field is None:
        return codes
    return codes.view(field.dtype) if field.packed_axis is None else pack(field, codes)


def _encode(
    values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers, dither: Dither | None, release: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    near = on_grid(values, cell, grid, numbers)
    steps = near.steps if dither is None else dithered_steps(values, near, cell, numbers, dither)
    results = near.decoded(steps)
    sums = [(values - results).square().sum(), values.float().square().sum()]
    if release is not None:
        # A zero may stand for a value that another rank holds.
        changes = (values - release).masked_fill(is_copy(values, release) | (values == 0), 0)
        sums += ((results - release) * changes).sum(), changes.square().sum()
    return codes_of(steps, numbers), torch.stack(sums)
