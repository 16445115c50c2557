"""Calling the C kernel's quantizing functions. It trusts addresses, so every tensor's form is checked here."""

import struct
from contextlib import suppress

import torch

from shardload.boxes import Shape
from shardload.kernels.dispatch import default_kernel
from shardload.kernels.grids import MOST_ERROR, Cell, Dither, Grid, Numbers, Trials, grid_shape
from shardload.kernels.native import AVX2

with suppress(ImportError):  # `native` says so, and then nothing here is called
    from shardload.kernels import _native

# These mirror csrc/kernel.h.
_GRID, _TRIALS = struct.Struct("10q2d11q"), struct.Struct("10q")
_NO_NUMBERS = Numbers(0, 0, 0)
_NO_OUTPUT = (0,) * 8


def extremes(values: torch.Tensor, cell: Cell) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = torch.zeros(2, *grid_shape(values, cell), dtype=torch.float32, device="cpu")
    _native.extremes(_describe(values, cell, None, _NO_NUMBERS), low.data_ptr(), high.data_ptr())
    return low, high


def survey(values: torch.Tensor, cell: Cell, grid: Grid, numbers: Numbers) -> torch.Tensor:
    sums = torch.zeros(len(values), 2, dtype=torch.int64, device="cpu")
    _native.survey(_describe(values, cell, grid, numbers), sums.data_ptr())
    return sums


def encode(
    values: torch.Tensor,
    cell: Cell,
    grid: Grid,
    numbers: Numbers,
    into: torch.Tensor,
    packs: bool,
    dither: Dither | None,
    release: torch.Tensor | None,
) -> tuple[float, float, float, float]:
    """Write the values' codes, packed along the rows or a byte each. Return the sums of `ErrorSums`."""
    output = (into.data_ptr(), into.stride(0) * into.element_size(), packs, _address(release, values.shape))
    dithering = (0, 0, 0, False)
    if dither is not None:
        flags = _address(dither.flags, grid_shape(values, (1, cell[1])), torch.bool)
        dithering = (flags, dither.first_key, dither.left, dither.from_bfloat16)
    return _native.encode(_describe(values, cell, grid, numbers, output + dithering))


def add_costs(values: torch.Tensor, cell: Cell, numbers: Numbers, trials: Trials, costs: torch.Tensor) -> None:
    _run_trials(values, cell, numbers, trials, costs.data_ptr(), 0)


def winners(values: torch.Tensor, cell: Cell, numbers: Numbers, trials: Trials) -> torch.Tensor:
    best = torch.zeros(grid_shape(values, cell), dtype=torch.uint8, device="cpu")
    _run_trials(values, cell, numbers, trials, 0, best.data_ptr())
    return best.long()


def _run_trials(values: torch.Tensor, cell: Cell, numbers: Numbers, trials: Trials, costs: int, best: int) -> None:
    shape, count = grid_shape(values, cell), len(trials.grids.scales)
    by_cell = _address(trials.units, shape), _address(trials.settled, shape, torch.bool)
    settings = count, trials.plain, trials.has_reference, trials.is_bounded, int(MOST_ERROR), trials.bias_weight
    described = _TRIALS.pack(*by_cell, costs, best, *settings)
    _native.run_trials(_describe(values, cell, trials.grids, numbers, stack=(count,)), described)


def _describe(
    values: torch.Tensor,
    cell: Cell,
    grid: Grid | None,
    numbers: Numbers,
    output: tuple[int, ...] = _NO_OUTPUT,
    stack: Shape = (),
) -> bytes:
    dtype = torch.bfloat16 if values.dtype == torch.bfloat16 else torch.float32
    shape = (*stack, *grid_shape(values, cell))
    terms = [_address(term, shape) for term in grid or (None, None)]
    address = _address(values, values.shape, dtype)
    return _GRID.pack(
        address, *terms, default_kernel() == AVX2, dtype.itemsize, *values.shape, *cell, *numbers, *output
    )


def _address(tensor: torch.Tensor | None, shape: Shape, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if (tensor.shape, tensor.dtype) != (shape, dtype) or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"The C kernel needs contiguous {dtype} of {shape}, not {tensor.dtype} of {tensor.shape}.")
    return tensor.data_ptr()
