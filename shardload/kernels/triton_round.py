"""Rounding to codes on a GPU, in one pass. rounding.py defines the bits."""

from typing import Any

import torch
import triton
import triton.language as tl

from shardload import devices

_BLOCK = 1024


@triton.jit
def round_block(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    codes: tl.tensor,
    sums: tl.tensor,
    count: int,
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
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    cell = index // columns // cell_rows * tl.cdiv(columns, cell_columns) + index % columns // cell_columns
    # The values come as integers. Those of 16 bits are the upper halves of floats.
    bits = tl.load(values + index, mask=mask, other=0)
    value = (bits.to(tl.int32) << 32 - bits.dtype.primitive_bitwidth).to(tl.float32, bitcast=True)
    scale, zero = tl.load(scales + cell, mask=mask, other=1), tl.zeros([BLOCK], tl.float32)
    exact = tl.div_rn(value, scale)
    if HAS_ZEROS:
        zero = tl.load(zeros + cell, mask=mask, other=0)
        exact += zero
    negative = exact.to(tl.int32, bitcast=True) < 0
    size = tl.minimum(tl.abs(exact), tl.where(negative, -LEAST, MOST).to(tl.float32))
    # Adding a power of two whose last place is the step makes the hardware round, and count the steps.
    binade = tl.zeros([BLOCK], tl.int32) + 127
    if MANTISSA_BITS:
        binade = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 + LEAST_EXPONENT)
    lever = (binade + 23 - MANTISSA_BITS) << 23
    total = size + lever.to(tl.float32, bitcast=True)
    code, step = total.to(tl.int32, bitcast=True) - lever, total - lever.to(tl.float32, bitcast=True)
    if MANTISSA_BITS:
        code = code + ((binade - 127 - LEAST_EXPONENT) << MANTISSA_BITS) | negative.to(tl.int32) << BITS - 1
    else:
        code = tl.where(negative, -code, code) + OFFSET & (1 << BITS) - 1
    error = value - (tl.where(negative, -step, step) - zero) * scale
    tl.store(codes + index, code.to(tl.uint8), mask=mask)
    tl.store(sums + 2 * tl.program_id(0), tl.sum(error * error))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(value * value))


def round_on_device(
    values: torch.Tensor, cell: tuple[int, int], scales: torch.Tensor, zeros: torch.Tensor | None, numbers: Any
) -> tuple[torch.Tensor, ...]:
    """Return a byte for each code, the squared error, and the values' squared size."""
    blocks = triton.cdiv(values.numel(), _BLOCK)
    codes, sums = values.new_empty(values.shape, dtype=torch.uint8), scales.new_empty(blocks, 2)
    integers = values.view(torch.int16 if values.dtype == torch.bfloat16 else torch.int32)
    tensors = (integers, scales, scales if zeros is None else zeros, codes, sums)
    sizes = (values.numel(), values.shape[1], *map(min, cell, values.shape))
    with devices.on_device_of(values):
        round_block[(blocks,)](*tensors, *sizes, zeros is not None, *numbers, _BLOCK, enable_fp_fusion=False)
    return codes, *sums.sum(0)
