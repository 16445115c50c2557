"""Quantizing by rounding to nearest. No value depends on where the rows were cut into chunks."""

from typing import NamedTuple

import torch
from torch.nn import functional

from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Encoding, Field, Role
from shardload.kernels import dispatch, native
from shardload.kernels.repack import pack

_BMM_CELL = (WHOLE, 1)
FP8_LARGEST = 448.0


class Rounded(NamedTuple):
    stored: torch.Tensor
    squared_error: float
    squared_size: float


def can_write(encoding: Encoding) -> bool:
    if not encoding.quantized:
        return True
    roles, zero = {field.role for field in encoding.fields[2:]}, encoding.field(Role.ZERO)
    if encoding.fixed_grid or encoding.transposed or (encoding.cell[ROWS] == WHOLE and not spans_rows(encoding)):
        return False
    if encoding.codes.kind == "e4m3":
        return not roles
    return encoding.padded and roles <= {Role.ZERO} and (zero is None or zero.packed_axis == ROWS)


def spans_rows(encoding: Encoding) -> bool:
    """Return whether each column has one scale, as the output channels of (experts, in, out) stacks do."""
    return encoding.cell == _BMM_CELL


def quantize(
    values: torch.Tensor, encoding: Encoding, powers_of_two: bool = False, peaks: torch.Tensor | None = None
) -> tuple[dict[str, torch.Tensor], float, float]:
    """Return the stored parts of some rows, and the sums of their squared errors and of their squared values.

    The rows must be finite float32, and split no block. Where scales span rows, `peaks` gives each column's largest
    magnitude.
    """
    low, high = _extremes(values, encoding.cell) if peaks is None else (-peaks[None], peaks[None])
    codes, scales, zeros = encoding.codes, encoding.fields[1], encoding.field(Role.ZERO)
    levels = 2 * FP8_LARGEST if codes.kind == "e4m3" else 2**codes.bits - 1
    half_span = torch.maximum(high, -low) if zeros is None else high / 2 - low / 2
    stored = _stored_scales(half_span / (levels / 2), scales.dtype, powers_of_two or scales.kind == "e8m0")
    scale = (stored.view(torch.float8_e8m0fnu) if scales.kind == "e8m0" else stored).float()
    parts, zero = {scales.part: stored}, None
    if zeros is not None:
        zero = (-codes.offset - low / scale).round_().clamp_(-codes.offset, codes.offset - 1)
        parts[zeros.part] = pack(zeros, zero + codes.offset)
    rounded = round_to_codes(codes, values, encoding.cell, scale, zero)
    return parts | {codes.part: rounded.stored}, rounded.squared_error, rounded.squared_size


def _extremes(values: torch.Tensor, cell: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the least and the greatest value of each group or block, counting zero as one of its values."""
    (rows, columns), (height, width) = values.shape, map(min, cell, values.shape)
    if rows % height or columns % width:
        values = functional.pad(values, (0, -columns % width, 0, -rows % height))
    cells = values.view(len(values) // height, height, -1, width)
    return cells.amin(3).amin(1).clamp_(max=0), cells.amax(3).amax(1).clamp_(min=0)


def _stored_scales(scales: torch.Tensor, dtype: torch.dtype, powers_of_two: bool) -> torch.Tensor:
    """Return the scales as they are stored. None is zero, so that no code is NaN."""
    scales = scales.masked_fill(scales == 0, 1).clamp_(min=torch.finfo(torch.float32).tiny)
    if powers_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    if dtype.itemsize == 1:
        return (scales.view(torch.int32) >> 23).to(torch.uint8).view(dtype)
    stored = scales.to(dtype)
    if dtype != torch.float16:
        return stored
    # Among subnormals, rounding down could clip much of a group.
    coarse = (stored < scales) & (scales < torch.finfo(dtype).tiny)
    return torch.where(coarse, stored.nextafter(stored + 1), stored)


def round_to_codes(
    field: Field, values: torch.Tensor, cell: tuple[int, int], scales: torch.Tensor, zeros: torch.Tensor | None
) -> Rounded:
    """Round to E4M3, or to integers packed along the rows. The tensors are contiguous float32 matrices on the CPU."""
    if dispatch.default_kernel() != native.TORCH:
        stored = torch.empty(len(values), field.extent(COLUMNS, values.shape[1]), dtype=field.dtype, device="cpu")
        return Rounded(stored, *native.encode(values, cell, scales, zeros, field.packed_bits or 0, stored))
    rows, columns = (torch.arange(size, device="cpu") // each for size, each in zip(values.shape, cell, strict=True))
    scale, zero = scales[rows][:, columns], 0 if zeros is None else zeros[rows][:, columns]
    if field.kind == "e4m3":
        steps = stored = (values / scale).clamp(-FP8_LARGEST, FP8_LARGEST).to(field.dtype)
    else:
        steps = (values / scale + zero).round().clamp(-field.offset, field.offset - 1)
        stored = pack(field, steps + field.offset)
    error = values - (steps.float() - zero) * scale
    return Rounded(stored, float(error.square().sum()), float(values.square().sum()))
