"""Rounding to nearest, onto any grid that an `Encoding` describes. No value depends on where the rows were cut."""

from typing import NamedTuple

import torch
from torch.nn import functional

from shardload.formats.encoding import ROWS, WHOLE, Encoding, Role
from shardload.kernels.repack import pack

_FP8_LARGEST = 448.0
_BMM_CELL = (WHOLE, 1)


class Quantized(NamedTuple):
    parts: dict[str, torch.Tensor]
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
    """Whether each column has one scale, as a BMM expert's output channel does."""
    return encoding.cell == _BMM_CELL


def quantize(
    values: torch.Tensor, encoding: Encoding, powers_of_two: bool = False, peaks: torch.Tensor | None = None
) -> Quantized:
    """Finite float32 rows that split no block. Where scales span rows, `peaks` gives each column's largest size."""
    rows, columns = values.shape
    height, width = (min(cell, size) for cell, size in zip(encoding.cell, values.shape, strict=True))
    padded = (
        functional.pad(values, (0, -columns % width, 0, -rows % height)) if rows % height or columns % width else values
    )
    cells = padded.view(len(padded) // height, height, -1, width)
    if peaks is None:
        low, high = cells.amin((1, 3), keepdim=True).clamp_(max=0), cells.amax((1, 3), keepdim=True).clamp_(min=0)
    else:
        low, high = -peaks.view(1, 1, -1, 1), peaks.view(1, 1, -1, 1)
    codes, scales, zeros = encoding.codes, encoding.fields[1], encoding.field(Role.ZERO)
    levels = 2 * _FP8_LARGEST if codes.kind == "e4m3" else 2**codes.bits - 1
    half_span = torch.maximum(high, -low) if zeros is None else high / 2 - low / 2
    stored = _stored_scales(half_span / (levels / 2), scales.dtype, powers_of_two or scales.kind == "e8m0")
    scale = (stored.view(torch.float8_e8m0fnu) if scales.kind == "e8m0" else stored).float()
    parts, steps = {scales.part: stored[:, 0, :, 0]}, cells / scale

    if codes.kind == "e4m3":
        rounded = steps.clamp_(-_FP8_LARGEST, _FP8_LARGEST).to(codes.dtype)
        parts[codes.part], steps = rounded.view(padded.shape)[:rows, :columns], _from_fp8(rounded)
    else:
        least, most = -codes.offset, codes.offset - 1
        if zeros is None:
            signed = steps.round_().clamp_(least, most).to(torch.int8)
        else:
            zero = (least - low / scale).round_().clamp_(least, most)
            signed = steps.add_(zero).round_().clamp_(least, most).to(torch.int8)
            parts[zeros.part], steps = pack(zeros, zero[:, 0, :, 0] + codes.offset), steps.sub_(zero)
        parts[codes.part] = pack(codes, signed.view(torch.uint8).add_(codes.offset).view(padded.shape)[:rows, :columns])
    error, whole = torch.addcmul(cells, steps, scale, value=-1, out=steps).view(-1), padded.view(-1)
    return Quantized(parts, float(error.dot(error)), float(whole.dot(whole)))


def _stored_scales(scales: torch.Tensor, dtype: torch.dtype, powers_of_two: bool) -> torch.Tensor:
    """Never zero, so that no code is NaN."""
    scales = scales.masked_fill(scales == 0, 1).clamp_(min=torch.finfo(torch.float32).tiny)
    if powers_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    if dtype.itemsize == 1:
        return (scales.view(torch.int32) >> 23).to(torch.uint8).view(dtype)
    stored = scales.to(dtype)
    # Among subnormals, rounding down could clip much of a group.
    coarse = (stored < scales) & (scales < torch.finfo(dtype).tiny)
    return torch.where(coarse, stored.nextafter(stored + 1), stored)


def _from_fp8(codes: torch.Tensor) -> torch.Tensor:
    """Several times faster than torch's cast: moved into a float16, a code is its value over 256."""
    halves = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return halves.view(torch.float16).float().mul_(256)
