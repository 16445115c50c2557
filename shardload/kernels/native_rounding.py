"""Calling the C kernel's quantizing functions. It trusts addresses, so every tensor's form is checked here."""

import struct
from contextlib import suppress
from typing import NamedTuple

import torch

from shardload.boxes import Shape
from shardload.kernels.dispatch import default_kernel, runs_in_c
from shardload.kernels.grids import MOST_ERROR, Cell, Dither, Grid, Numbers, Trials, grid_shape
from shardload.kernels.native import C_KERNELS, FLOAT_KINDS

with suppress(ImportError):  # `native` says so, and then nothing here is called
    from shardload.kernels import _native

# These mirror csrc/quantizer.h and csrc/kernel.h.
_GRID = struct.Struct("10q2d11q")
_TRIALS = struct.Struct("11q")
_FITTING = struct.Struct("12qd6q")
SCALE_KINDS: dict[str | None, int] = {"e8m0": 5, "bf16": 7, "f16": 8, "f32": 9}
_NO_NUMBERS = Numbers(0, 0, 0)
_NO_OUTPUT = (0,) * 8
_EXPONENT_BITS = {
    torch.float32: 0x7F800000,
    torch.bfloat16: 0x7F807F80,
    torch.float16: 0x7C007C00,
    torch.float8_e4m3fn: 0x7F7F7F7F,  # it has no infinity, and its NaN has all bits set
}
_Sums = tuple[float, float, float, float]
_Place = tuple[int, int, bool]
"""The `first_key`, `left` and `from_bfloat16` of a `Dither`."""


class Rule(NamedTuple):
    """How one kind of weight gets its scales. `Quantizer` explains most of these."""

    scale_kind: int
    has_zeros: bool
    is_asymmetric: bool
    least_zero: int
    powers_of_two: bool
    is_microscaled: bool
    adds_zero: bool
    rounds_reference_up: bool
    tries_doubled: bool
    magnitude_units: int
    most_error: int
    band: int
    """It is 0 if nothing is dithered."""
    luck: float


def is_finite(tensor: torch.Tensor) -> bool | None:
    """Return whether all values are finite, or None if C cannot tell."""
    if tensor.dtype not in _EXPONENT_BITS or not tensor.is_contiguous() or not runs_in_c(tensor):
        return None
    return _native.all_finite(tensor.data_ptr(), tensor.nbytes, _EXPONENT_BITS[tensor.dtype], _instructions())


class TileTensors(NamedTuple):
    values: torch.Tensor
    reference: torch.Tensor | None
    """It is (scales and zero points, cells down, cells across)."""
    release: torch.Tensor | None
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None


def describe_tile(tensors: TileTensors, cell: Cell, numbers: Numbers, rule: Rule, packs: bool, place: _Place) -> bytes:
    """Return all that `fit` needs but for the addresses, which may change."""
    values, reference, release, codes, scales, zeros = tensors
    cells = grid_shape(values, cell)
    _address(release, values.shape)
    _address(codes, (values.shape[0], codes.shape[1]), codes.dtype)
    _address(scales, cells, scales.dtype)
    _address(zeros, cells)
    output = 0, codes.shape[1] * codes.itemsize, packs, 0, 0, *place
    layout = _layout_of(reference, (1 + rule.has_zeros, *cells))
    return _describe(values, cell, None, numbers, output) + _FITTING.pack(*rule, 0, *layout, 0, 0)


def fit(described: bytes, tensors: TileTensors, adds_sums: bool) -> _Sums | None:
    """Write a tile's codes, scales and zero points. Return the sums of `ErrorSums`, or None for an unusual tile."""
    values, reference, release, codes, scales, zeros = [0 if part is None else part.data_ptr() for part in tensors]
    return _native.fit(described, values, reference, release, codes, scales, zeros, adds_sums)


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
) -> _Sums:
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
    shape = grid_shape(values, cell)
    count = len(trials.grids.scales)
    by_cell = _address(trials.units, shape), _address(trials.settled, shape, torch.bool)
    settings = count, trials.plain, trials.has_reference, trials.is_bounded, int(MOST_ERROR), trials.bias_weight
    described = _TRIALS.pack(*by_cell, costs, best, shape[0] * shape[1], *settings)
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
    return _GRID.pack(address, *terms, _instructions(), dtype.itemsize, *values.shape, *cell, *numbers, *output)


def _instructions() -> int:
    return C_KERNELS.index(default_kernel())


def _layout_of(reference: torch.Tensor | None, shape: Shape) -> tuple[int, int, int]:
    """Return a reference's kind, and the bytes between its planes and between its rows."""
    if reference is None:
        return 0, 0, 0
    plane, row, column = reference.stride()
    if reference.shape != shape or not reference.is_cpu or (column != 1 and shape[-1] > 1):
        raise ValueError(f"The C kernel needs a reference of {shape} with contiguous rows, not {reference.shape}.")
    kind = SCALE_KINDS[FLOAT_KINDS[reference.dtype]]
    return kind, plane * reference.itemsize, row * reference.itemsize


def _address(tensor: torch.Tensor | None, shape: Shape, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if (tensor.shape, tensor.dtype) != (shape, dtype) or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"The C kernel needs contiguous {dtype} of {shape}, not {tensor.dtype} of {tensor.shape}.")
    return tensor.data_ptr()
