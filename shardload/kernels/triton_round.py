"""Rounding to codes on a GPU, in one pass. grids.py, dithering.py and rounding.py define the bits."""

from typing import Any

import torch
import triton
import triton.language as tl

from shardload import devices
from shardload.kernels.grids import Cell, Dither, Grid, Numbers

_HEIGHT, _WIDTH = 16, 128


@triton.jit
def as_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_values(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The values come as integers. Those of 16 bits are the upper halves of floats."""
    bits = tl.load(pointers, mask=mask, other=0)
    return as_float(bits.to(tl.int32) << 32 - bits.dtype.primitive_bitwidth)


@triton.jit
def with_sign(size: tl.tensor, values: tl.tensor) -> tl.tensor:
    return as_float(as_bits(size) | as_bits(values) >> 31 << 31)


@triton.jit
def clamped(values: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    return tl.where(values < LEAST, LEAST, tl.where(values > MOST, MOST, values))


@triton.jit
def binade_of(values: tl.tensor, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    return tl.maximum(as_bits(values) & 0x7F800000, 127 + LEAST_EXPONENT << 23)


@triton.jit
def gap_at(steps: tl.tensor, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    gap = tl.full(steps.shape, 1, tl.float32)
    if MANTISSA_BITS:
        gap = as_float(binade_of(steps, LEAST_EXPONENT) - (MANTISSA_BITS << 23))
    return gap


@triton.jit
def in_gaps(size: tl.tensor, gap: tl.tensor) -> tl.tensor:
    return size * as_float((254 << 23) - as_bits(gap))


@triton.jit
def nearest_steps(exact: tl.tensor, MANTISSA_BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    """Adding a power of two whose last place is the gap makes the hardware round."""
    lever = gap_at(exact, MANTISSA_BITS, LEAST_EXPONENT) * 8388608.0
    return with_sign(tl.abs(exact) + lever - lever, exact)


@triton.jit
def as_bfloat16(values: tl.tensor) -> tl.tensor:
    bits = as_bits(values)
    return as_float(bits + 0x7FFF + (bits >> 16 & 1) >> 16 << 16)


@triton.jit
def is_copy(value: tl.tensor, exact: tl.tensor) -> tl.tensor:
    half = nearest_steps(exact, 10, -14)
    return (value == exact) | (value == as_bfloat16(exact)) | (value == half) | (value == as_bfloat16(half))


@triton.jit
def mixed(keys: tl.tensor) -> tl.tensor:
    keys = keys & 0xFFFFFFFF
    keys = (keys ^ keys >> 16) * 0x7FEB352D & 0xFFFFFFFF
    return (keys ^ keys >> 15) * -0x7B935975 & 0xFFFFFFFF


@triton.jit(do_not_specialize=["rows", "columns", "cell_rows", "cell_columns", "first_key", "left", "row_bytes"])
def round_block(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    flags: tl.tensor,
    release: tl.tensor,
    codes: tl.tensor,
    sums: tl.tensor,
    rows: int,
    columns: int,
    cell_rows: int,
    cell_columns: int,
    first_key: int,
    left: int,
    row_bytes: int,
    IN_A_BYTE: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    DITHERS: tl.constexpr,
    FROM_BFLOAT16: tl.constexpr,
    HAS_RELEASE: tl.constexpr,
    BITS: tl.constexpr,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    OFFSET: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program rounds up to WIDTH values of HEIGHT rows."""
    blocks_across = tl.cdiv(columns, WIDTH)
    row = tl.program_id(0) // blocks_across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % blocks_across * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = (row < rows) & (column < columns)
    index = row.to(tl.int64) * columns + column
    across = tl.cdiv(columns, cell_columns)
    cell = (row // cell_rows).to(tl.int64) * across + column // cell_columns
    value = load_values(values + index, mask)
    scale, zero = tl.load(scales + cell, mask=mask, other=1), tl.zeros([HEIGHT, WIDTH], tl.float32)
    exact = tl.div_rn(value, scale)
    if HAS_ZEROS:
        zero = tl.load(zeros + cell, mask=mask, other=0)
        exact += zero
    exact = clamped(exact, LEAST, MOST)
    steps = nearest_steps(exact, MANTISSA_BITS, LEAST_EXPONENT)
    if DITHERS:
        point = (steps - zero) * scale
        start = as_bfloat16(point) if FROM_BFLOAT16 else point
        place = clamped(steps + tl.div_rn(value - start, scale), LEAST, MOST)
        gap = gap_at(place, MANTISSA_BITS, LEAST_EXPONENT)
        count = in_gaps(tl.abs(place), gap)
        below = count.to(tl.int32).to(tl.float32)
        keys = mixed(row.to(tl.int64) + first_key) + column + left
        threshold = (mixed(keys) >> 8).to(tl.float32) * 2.0**-24
        size = (below + (count - below > threshold).to(tl.float32)) * gap
        is_flagged = tl.load(flags + row.to(tl.int64) * across + column // cell_columns, mask=mask, other=0) != 0
        moved = tl.where(size == 0, size, with_sign(size, place))
        if MANTISSA_BITS == 0 and MOST - LEAST > 128:
            second = clamped(steps + tl.where(exact < steps, -1.0, 1.0), LEAST, MOST)
            moved = tl.where(is_copy(value, (second - zero) * scale), second, moved)
        steps = tl.where(is_flagged & ~is_copy(value, point), moved, steps)
    if MANTISSA_BITS:
        above = binade_of(steps, LEAST_EXPONENT) - (127 + LEAST_EXPONENT << 23) >> 23 - MANTISSA_BITS
        code = in_gaps(tl.abs(steps), gap_at(steps, MANTISSA_BITS, LEAST_EXPONENT)).to(tl.int32) + above
        code |= as_bits(steps) >> 31 & 1 << BITS - 1
    else:
        code = steps.to(tl.int32) + OFFSET & (1 << BITS) - 1
    neighbours = tl.reshape(tl.where(mask, code, 0), [HEIGHT, WIDTH // IN_A_BYTE, IN_A_BYTE])
    packed = tl.sum(neighbours << tl.arange(0, IN_A_BYTE)[None, None, :] * BITS, 2)
    byte = tl.program_id(0) % blocks_across * (WIDTH // IN_A_BYTE) + tl.arange(0, WIDTH // IN_A_BYTE)[None, :]
    tl.store(codes + row.to(tl.int64) * row_bytes + byte, packed.to(tl.uint8), mask=(row < rows) & (byte < row_bytes))
    result = (steps - zero) * scale
    own_sums = sums + 4 * tl.program_id(0).to(tl.int64)
    tl.store(own_sums, tl.sum((value - result) * (value - result)))
    tl.store(own_sums + 1, tl.sum(value * value))
    if HAS_RELEASE:
        released = tl.load(release + index, mask=mask, other=0)
        change = tl.where(is_copy(value, released) | (value == 0), 0.0, value - released)
        tl.store(own_sums + 2, tl.sum((result - released) * change))
        tl.store(own_sums + 3, tl.sum(change * change))


def round_on_device(
    values: torch.Tensor,
    cell: Cell,
    grid: Grid,
    numbers: Numbers,
    into: torch.Tensor,
    packs: bool,
    dither: Dither | None,
    release: torch.Tensor | None,
) -> torch.Tensor:
    """Write the codes, a byte each, or packed along the rows if none straddles a byte. Return the `ErrorSums`."""
    blocks = triton.cdiv(len(values), _HEIGHT) * triton.cdiv(values.shape[1], _WIDTH)
    codes, sums = into.view(torch.uint8), grid.scales.new_zeros(blocks, 4)
    flags, first_key, left, from_bfloat16 = dither or (codes, 0, 0, False)
    inputs = (*grid_arguments(values, grid), flags.view(torch.uint8), sums if release is None else release)
    sizes = (*size_arguments(values, cell), first_key, left, codes.shape[1], 8 // numbers.bits if packs else 1)
    switches = (grid.zeros is not None, dither is not None, from_bfloat16, release is not None)
    with devices.on_device_of(values):
        arguments = (*inputs, codes, sums, *sizes, *switches, *constants(numbers), _HEIGHT, _WIDTH)
        round_block[(blocks,)](*arguments, enable_fp_fusion=False)
    return sums.sum(0)


def grid_arguments(values: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, ...]:
    """Return the values as integers, the scales, and the zero points or a stand-in for them."""
    integers = values.view(torch.int16 if values.dtype == torch.bfloat16 else torch.int32)
    return integers, grid.scales, grid.scales if grid.zeros is None else grid.zeros


def size_arguments(values: torch.Tensor, cell: Cell) -> tuple[int, ...]:
    return *values.shape, *map(min, cell, values.shape)


def constants(numbers: Numbers) -> tuple[Any, ...]:
    return numbers._replace(least=float(numbers.least), most=float(numbers.most))
