"""Values to the nearest codes on a grid of scales: in C, or with the same bits in plain torch."""

from typing import NamedTuple

import torch

from shardload.formats.encoding import COLUMNS, Field
from shardload.kernels import dispatch, native
from shardload.kernels.repack import pack

FP8_LARGEST = 448.0


class Rounded(NamedTuple):
    stored: torch.Tensor
    squared_error: float
    squared_size: float


def round_to_codes(
    field: Field, values: torch.Tensor, cell: tuple[int, int], scales: torch.Tensor, zeros: torch.Tensor | None
) -> Rounded:
    """For E4M3, or integers packed along the rows. All are contiguous float32 matrices on the CPU."""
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
