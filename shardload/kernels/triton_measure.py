"""The survey and the trials on a GPU. dithering.py and trials.py define their sums.

A segment is up to WIDTH consecutive values of one row and one cell. A program takes several, and adds up each.
"""

import torch
import triton
import triton.language as tl

from shardload import devices
from shardload.kernels.grids import Cell, Grid, Numbers, Trials
from shardload.kernels.triton_round import (
    clamped,
    constants,
    gap_at,
    grid_arguments,
    in_gaps,
    load_values,
    nearest_steps,
    size_arguments,
)

_BLOCK = 2048
_WIDEST = 64  # the costs of a segment fit in 32 bits
_SIZES = ["rows", "columns", "cell_rows", "cell_columns"]


@triton.jit
def load_segments(
    values: tl.tensor,
    rows: int,
    columns: int,
    cell_rows: int,
    cell_columns: int,
    SEGMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the program's values with zeros around them, and each segment's row, its cell, and whether it exists."""
    across, in_cell = tl.cdiv(columns, cell_columns), tl.cdiv(cell_columns, WIDTH)
    segment = tl.program_id(0).to(tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS)
    row, cell_column = segment // (across * in_cell), segment // in_cell % across
    offset = (segment % in_cell * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    column = (cell_column * cell_columns)[:, None] + offset
    exists = row < rows
    mask = exists[:, None] & (offset < cell_columns) & (column < columns)
    value = load_values(values + row[:, None] * columns + column, mask)
    return value, row, row // cell_rows * across + cell_column, exists


@triton.jit
def load_grid(
    scales: tl.tensor, zeros: tl.tensor, cell: tl.tensor, exists: tl.tensor, HAS_ZEROS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.load(scales + cell, mask=exists, other=1)
    zero = tl.load(zeros + cell, mask=exists, other=0) if HAS_ZEROS else tl.zeros_like(scale)
    return scale[:, None], zero[:, None]


@triton.jit
def add_up(sums: tl.tensor, terms: tl.tensor, exists: tl.tensor) -> None:
    tl.atomic_add(sums, tl.sum(terms.to(tl.int32), 1).to(tl.int64), mask=exists, sem="relaxed")


@triton.jit(do_not_specialize=_SIZES)
def survey_block(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    sums: tl.tensor,
    rows: int,
    columns: int,
    cell_rows: int,
    cell_columns: int,
    HAS_ZEROS: tl.constexpr,
    BITS: tl.constexpr,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    OFFSET: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    value, row, cell, exists = load_segments(values, rows, columns, cell_rows, cell_columns, SEGMENTS, WIDTH)
    scale, zero = load_grid(scales, zeros, cell, exists, HAS_ZEROS)
    exact = clamped(tl.div_rn(value, scale) + zero, LEAST, MOST)
    steps = nearest_steps(exact, MANTISSA_BITS, LEAST_EXPONENT)
    counted = (value != 0) & (steps != zero) & (steps > LEAST) & (steps < MOST)
    distance = in_gaps(tl.abs(exact - steps), gap_at(exact, MANTISSA_BITS, LEAST_EXPONENT)) * 4096.0
    add_up(sums + 2 * row, counted, exists)
    add_up(sums + 2 * row + 1, tl.where(counted, distance, 0.0), exists)


@triton.jit(do_not_specialize=[*_SIZES, "cells"])
def cost_block(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    units: tl.tensor,
    sums: tl.tensor,
    rows: int,
    columns: int,
    cell_rows: int,
    cell_columns: int,
    cells: int,
    TRIALS: tl.constexpr,
    COSTS: tl.constexpr,
    HAS_REFERENCE: tl.constexpr,
    MOST_ERROR: tl.constexpr,
    SLACK: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    BITS: tl.constexpr,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    OFFSET: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    value, _, cell, exists = load_segments(values, rows, columns, cell_rows, cell_columns, SEGMENTS, WIDTH)
    unit = tl.load(units + cell, mask=exists, other=0)[:, None]
    own_sums = sums + cell * COSTS
    coarse = clamped(value * unit * 0.0625, -MOST_ERROR / 2, MOST_ERROR / 2)
    if COSTS > TRIALS + 1:
        add_up(own_sums + COSTS - 1, coarse * coarse, exists)
    for trial in range(TRIALS):
        scale, zero = load_grid(scales, zeros, cell + trial * cells, exists, HAS_ZEROS)
        inverse = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
        steps = nearest_steps(clamped(value * inverse + zero, LEAST, MOST), MANTISSA_BITS, LEAST_EXPONENT)
        result = (steps - zero) * scale
        exact = tl.where(value != 0, value - result, 0.0)
        error = clamped(exact * unit, -MOST_ERROR, MOST_ERROR)
        add_up(own_sums + trial, error * error, exists)
        if COSTS > TRIALS + 1:
            add_up(own_sums + TRIALS + 1 + trial, error * coarse, exists)
        if HAS_REFERENCE:
            add_up(own_sums + TRIALS, tl.abs(exact) > tl.abs(result) * SLACK, exists & (trial == 0))


def survey(values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers) -> torch.Tensor:
    sums = values.new_zeros(len(values), 2, dtype=torch.int64)
    _launch(survey_block, values, cell, grid, numbers, (sums,), ())
    return sums


def add_costs(
    values: torch.Tensor,
    cell: Cell,
    numbers: Numbers,
    trials: Trials,
    sums: torch.Tensor,
    most_error: float,
    slack: float,
) -> None:
    counts = (trials.units.numel(), len(trials.grids.scales), sums.shape[-1])
    settings = (*counts, trials.has_reference, most_error, slack)
    _launch(cost_block, values, cell, trials.grids, numbers, (trials.units, sums), settings)


def _launch(
    kernel: triton.JITFunction,
    values: torch.Tensor,
    cell: Cell,
    grid: Grid,
    numbers: Numbers,
    tensors: tuple[torch.Tensor, ...],
    settings: tuple[float, ...],
) -> None:
    rows, columns, _, cell_columns = sizes = size_arguments(values, cell)
    width = min(_WIDEST, triton.next_power_of_2(cell_columns))
    segments = rows * triton.cdiv(columns, cell_columns) * triton.cdiv(cell_columns, width)
    arguments = (
        *grid_arguments(values, grid),
        *tensors,
        *sizes,
        *settings,
        grid.zeros is not None,
        *constants(numbers),
    )
    with devices.on_device_of(values):
        kernel[(triton.cdiv(segments, _BLOCK // width),)](*arguments, _BLOCK // width, width, enable_fp_fusion=False)
