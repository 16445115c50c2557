"""Choosing the scale and zero point of each cell, from its least and greatest values. It is the same on any device."""

from collections.abc import Iterator
from functools import cache

import msgspec
import torch

from shardload.formats.encoding import COLUMNS, Encoding, Field, Role
from shardload.kernels.rounding import Grid, Numbers, numbers_of

_FP8_LARGEST = 448.0
_TINY = torch.finfo(torch.float32).tiny
_SEARCH_STEPS = 16
# By the number of bits, the least share of a group's range that is worth keeping. Long rows have more outliers.
_LEAST_KEPT = {1: 0.3, 2: 0.4, 3: 0.6, 4: 0.75, 5: 0.85}


class Quantizer(msgspec.Struct, frozen=True, cache_hash=True):
    """How to quantize one kind of weight. The encoding is the one from `with_row_groups`."""

    encoding: Encoding
    dtype: torch.dtype = torch.float32
    """The source's, in which compressed-tensors computes NVFP4's scales."""
    symmetric: bool = False
    bits: int | None = None
    powers_of_two: bool = False
    search: bool = False
    keeps_negative_zero: bool = True

    @property
    def scale(self) -> Field:
        return self.encoding.fields[1]

    @property
    def numbers(self) -> Numbers:
        return numbers_of(self.encoding.codes, self.bits)

    @property
    def is_asymmetric(self) -> bool:
        return self.encoding.field(Role.ZERO) is not None and not self.symmetric and not self.numbers.mantissa_bits


def new_grids(
    quantizer: Quantizer, low: torch.Tensor, high: torch.Tensor, global_scale: torch.Tensor | None
) -> Iterator[Grid]:
    """Yield the grid that just covers each cell's range. With `search`, others to try follow it."""
    yield _covering(quantizer, low, high, global_scale)
    if not quantizer.search:
        return
    numbers = quantizer.numbers
    if numbers.mantissa_bits:
        powers = quantizer.powers_of_two or quantizer.scale.kind == "e8m0"
        factors = (0.5, 2.0) if powers else _spaced(0.8, 1.7)
        for factor in factors:
            yield _covering(quantizer, low * factor, high * factor, global_scale)
        return
    bits = quantizer.bits or numbers.bits
    least = _LEAST_KEPT.get(bits, 0.92) * (0.6 if quantizer.scale.cell[COLUMNS] > 512 else 1)
    if quantizer.is_asymmetric:
        for factor in _spaced(least, 1.1):
            scales = _covering(quantizer, low * factor, high * factor, None).scales
            centred = (numbers.least + numbers.most) / 2 - (low + high) / (2 * scales)
            yield Grid(scales, _zero_points(quantizer, centred.floor()))
            yield Grid(scales, _zero_points(quantizer, centred.ceil()))
        return
    # There is one more code below zero than above. A negative scale gives it to the side with the largest value.
    has_sign = quantizer.scale.kind != "e8m0" and not quantizer.powers_of_two
    signs = torch.where(high > -low, -1.0, 1.0) if has_sign else torch.ones_like(high)
    for factor in _spaced(least, 1.1):
        grid = _covering(quantizer, low * factor, high * factor, None)
        yield grid._replace(scales=grid.scales * signs)
        if has_sign:
            yield grid._replace(scales=grid.scales * -signs)


def new_global_scale(quantizer: Quantizer, top: float) -> float:
    """Return the global scale with which the largest magnitude `top` takes the largest scale and the largest code."""
    largest, peak = _FP8_LARGEST * quantizer.numbers.most, torch.tensor(top, dtype=quantizer.dtype, device="cpu")
    scale = peak.reciprocal() * largest if quantizer.encoding.global_divides else peak.float() / largest
    return float(scale) if 0 < scale < torch.inf else 1.0


def effective(quantizer: Quantizer, grid: Grid, global_scale: torch.Tensor | None) -> Grid:
    """Return the grid that values are rounded on: with the global scale, as the decoder applies it."""
    scales, zeros = grid
    if global_scale is not None:
        scales = scales / global_scale if quantizer.encoding.global_divides else scales * global_scale
    if zeros is None and not quantizer.keeps_negative_zero:
        zeros = torch.zeros_like(scales)
    return Grid(scales, zeros)


def next_power_of_two(scales: torch.Tensor) -> torch.Tensor:
    return ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def stored_scales(field: Field, scales: torch.Tensor) -> torch.Tensor:
    if field.kind == "e8m0":
        return (scales.view(torch.int32) >> 23).to(torch.uint8).view(field.dtype)
    return scales.to(field.dtype)


def _covering(quantizer: Quantizer, low: torch.Tensor, high: torch.Tensor, global_scale: torch.Tensor | None) -> Grid:
    numbers, field, encoding = quantizer.numbers, quantizer.scale, quantizer.encoding
    half_span = high / 2 - low / 2 if quantizer.is_asymmetric else torch.maximum(high, -low)
    # On a GPU, dividing by a Python number multiplies by its inverse, which gives other bits.
    exact = half_span / _constant((numbers.most - numbers.least) / 2, half_span.device)
    if global_scale is not None:
        exact = exact.to(quantizer.dtype).float()
        exact = exact * global_scale if encoding.global_divides else exact / global_scale
        scales = exact.clamp_(max=_FP8_LARGEST).to(field.dtype).float()
        scales.masked_fill_(scales == 0, 0.125)
    elif field.kind == "e8m0" and encoding.fixed_grid:
        scales = _microscales(half_span, numbers)
    else:
        scales = _representable(exact, field, quantizer.powers_of_two or field.kind == "e8m0")
    if encoding.field(Role.ZERO) is None:
        return Grid(scales)
    if quantizer.is_asymmetric:
        return Grid(scales, _zero_points(quantizer, (numbers.least - low / scales).round_()))
    return Grid(scales, torch.full_like(scales, 0 if numbers.mantissa_bits else (numbers.least + numbers.most + 1) / 2))


def _zero_points(quantizer: Quantizer, wanted: torch.Tensor) -> torch.Tensor:
    """GPTQ stores one less than each, and its readers disagree on what that makes of a zero."""
    field, numbers = quantizer.encoding.field(Role.ZERO), quantizer.numbers
    return wanted.clamp(numbers.least + bool(field and field.less_one), numbers.most)


def _microscales(peaks: torch.Tensor, numbers: Numbers) -> torch.Tensor:
    """Return the MX formats' powers of two, as compressed-tensors does: a mantissa from 1.75 up counts as 2."""
    exponents = (peaks.view(torch.int32) + (1 << 21) >> 23) - (int(numbers.most).bit_length() - 1)
    return exponents.clamp_(0, 254).to(torch.uint8).view(torch.float8_e8m0fnu).float()


def _representable(scales: torch.Tensor, field: Field, powers_of_two: bool) -> torch.Tensor:
    """Return the scales that the field can store. None is zero, so that no code is NaN."""
    scales = scales.masked_fill(scales == 0, 1).clamp_(min=_TINY)
    scales = next_power_of_two(scales) if powers_of_two else scales
    if field.kind == "e8m0":
        return scales
    stored = scales.to(field.dtype)
    if field.dtype == torch.float16:
        # Among subnormals, rounding down could clip much of a group.
        coarse = (stored < scales) & (scales < torch.finfo(field.dtype).tiny)
        stored = torch.where(coarse, stored.nextafter(stored + 1), stored)
    return stored.float()


@cache
def _constant(value: float, device: torch.device) -> torch.Tensor:
    return torch.full((1, 1), value, dtype=torch.float32, device=device)


def _spaced(first: float, last: float) -> list[float]:
    return [first + (last - first) * step / (_SEARCH_STEPS - 1) for step in range(_SEARCH_STEPS)]
