"""Rounding that keeps a small change on average, and the survey that tells where values began on a grid."""

import torch

from shardload.kernels import native_rounding
from shardload.kernels.dispatch import runs_in_c, runs_in_triton
from shardload.kernels.grids import Cell, Dither, Grid, Numbers, OnGrid, gaps_at, on_grid, spread

DISTANCE_UNITS = 4096
"""The survey counts distances in these parts of a gap."""
_WORD = 0xFFFFFFFF


def survey(values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers) -> torch.Tensor:
    """Return two integers for each row: how many values count, and the sum of their distances from the grid.

    A value does not count if it rounds to zero or to an end of the range. Unquantized weights crowd there too.
    """
    if runs_in_c(values):
        return native_rounding.survey(values, cell, grid, numbers)
    if runs_in_triton(values):
        from shardload.kernels import triton_measure  # Triton is slow to import

        return triton_measure.survey(values, cell, grid, numbers)
    _, zeros, exact, steps = on_grid(values, cell, grid, numbers)
    counted = (values != 0) & (steps != zeros) & (steps > numbers.least) & (steps < numbers.most)
    distances = ((exact - steps).abs() / gaps_at(exact, numbers) * DISTANCE_UNITS).long()
    return torch.stack([counted.sum(1), (distances * counted).sum(1)], 1)


def dithered_steps(values: torch.Tensor, near: OnGrid, cell: Cell, numbers: Numbers, dither: Dither) -> torch.Tensor:
    """Round each flagged value away from zero if its fraction of a gap is above the threshold of its place."""
    points = near.decoded()
    starts = _as_bfloat16(points) if dither.from_bfloat16 else points
    places = (near.steps + (values - starts) / near.scales).clamp(numbers.least, numbers.most)
    gaps = gaps_at(places, numbers)
    counts = places.abs() / gaps
    below = counts.floor()
    sizes = (below + (counts - below > _thresholds(values, dither))) * gaps
    moved = sizes.copysign(places) + 0.0  # adding 0 gives every zero one code
    if numbers.outresolves_bfloat16:
        second = (near.steps + torch.where(near.exact < near.steps, -1, 1)).clamp(numbers.least, numbers.most)
        moved = torch.where(is_copy(values, near.decoded(second)), second, moved)
    moves = spread(dither.flags, (1, cell[1]), values) & ~is_copy(values, points)
    return torch.where(moves, moved, near.steps)


def is_copy(values: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Return which values are `exact` as a trainer may hold it: in float32, bfloat16, float16, or those two in turn."""
    half = _as_float16(exact)
    return (values == exact) | (values == _as_bfloat16(exact)) | (values == half) | (values == _as_bfloat16(half))


def _as_bfloat16(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().float()


def _as_float16(values: torch.Tensor) -> torch.Tensor:
    """Round as float16 does, but without its overflow."""
    levers = ((values.view(torch.int32) & 0x7F800000).clamp(min=113 << 23) + (13 << 23)).view(torch.float32)
    return (values.abs() + levers - levers).copysign(values)


def _thresholds(values: torch.Tensor, dither: Dither) -> torch.Tensor:
    """Return a number in [0, 1) for each value, which depends only on its weight and its place there."""
    rows, columns = (torch.arange(size, device=values.device) for size in values.shape)
    keys = _mixed(rows + dither.first_key)[:, None] + columns + dither.left
    return (_mixed(keys) >> 8).float() * 2.0**-24


def _mixed(keys: torch.Tensor) -> torch.Tensor:
    """Hash the low 32 bits of each key."""
    keys = keys & _WORD
    keys = ((keys ^ (keys >> 16)) * 0x7FEB352D) & _WORD
    return ((keys ^ (keys >> 15)) * (0x846CA68B - (1 << 32))) & _WORD
