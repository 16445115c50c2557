"""Choosing the scale and zero point of each cell, from its least and greatest values. It is the same on any device."""

from functools import cache

import msgspec
import torch

from shardload.formats.encoding import COLUMNS, Encoding, Field, Role
from shardload.kernels.grids import Grid, Numbers, numbers_of

_FP8_LARGEST = 448.0
_TINY = torch.finfo(torch.float32).tiny
_SEARCHED_GRIDS, _GRIDS_ABOVE_EXACT = 16, 4
_MOST_SEARCHED_BITS = 4
_ROUND_UP_FROM_ROOT_TWO = 0x4AFB0D  # added to a float's bits, it carries into the exponent from there on
# By the number of bits, the least share of a group's range that is worth keeping. Long rows have more outliers.
_LEAST_KEPT = {1: 0.3, 2: 0.45, 3: 0.62, 4: 0.78, 5: 0.87}


class Quantizer(msgspec.Struct, frozen=True, cache_hash=True):
    """How to quantize one kind of weight. The encoding is the one from `with_row_groups`."""

    encoding: Encoding
    dtype: torch.dtype = torch.float32
    """The source's, if that has 16 bits. compressed-tensors computes NVFP4's scales in it."""
    symmetric: bool = False
    bits: int | None = None
    powers_of_two: bool = False
    search: bool = False
    has_reference: bool = False
    dithers: bool = False
    is_merged: bool = False
    """The values have adapters added to them."""

    @property
    def scale(self) -> Field:
        return self.encoding.fields[1]

    @property
    def tile_dtype(self) -> torch.dtype:
        """What the values are read as. Dithering needs the bits of an adapter that bfloat16 would round away."""
        is_exact = self.dtype == torch.bfloat16 and not (self.dithers and self.is_merged)
        return torch.bfloat16 if is_exact else torch.float32

    @property
    def numbers(self) -> Numbers:
        return numbers_of(self.encoding.codes, self.bits)

    @property
    def bias_weight(self) -> int:
        """The least squared error shrinks every group, and that adds up through a model where noise cancels.

        Both weights were chosen on Granite. Grids that must clip more need the smaller.
        """
        is_int4 = (self.bits or self.numbers.bits) == 4 and not self.numbers.mantissa_bits
        return 24 if is_int4 and not self.is_asymmetric else 8

    @property
    def is_asymmetric(self) -> bool:
        return self.encoding.field(Role.ZERO) is not None and not self.symmetric and not self.numbers.mantissa_bits

    @property
    def least_zero(self) -> float:
        """GPTQ stores one less than each zero point, and its readers disagree on what that makes of a zero."""
        field = self.encoding.field(Role.ZERO)
        return self.numbers.least + bool(field and field.less_one)

    @property
    def adds_zero(self) -> bool:
        """compressed-tensors adds a zero point of 0 to the values, which turns -0 into 0."""
        return self.encoding.fixed_grid and not self.has_reference

    @property
    def has_powers_of_two(self) -> bool:
        return self.powers_of_two or self.scale.kind == "e8m0"

    @property
    def is_microscaled(self) -> bool:
        return self.scale.kind == "e8m0" and self.encoding.fixed_grid

    @property
    def tries_doubled_reference(self) -> bool:
        """A searched or calibrated grid is better than a new one for values that have only doubled or halved."""
        return self.has_reference and not self.numbers.mantissa_bits

    @property
    def magnitude_units(self) -> float:
        """A trial counts errors in units of which a cell's largest magnitude has this many."""
        return 2.0 ** (7 + (self.bits or self.numbers.bits))


def searches_by_default(encoding: Encoding) -> bool:
    numbers = numbers_of(encoding.codes)
    return not numbers.mantissa_bits and numbers.bits <= _MOST_SEARCHED_BITS


def trial_counts(quantizer: Quantizer) -> tuple[int, int]:
    """Return how many grids `candidates` gives, and how many of them are not searched."""
    plain = 1 + quantizer.has_reference + quantizer.tries_doubled_reference
    if not quantizer.search:
        return plain, plain
    return plain + len(_search_factors(quantizer)) * (2 if quantizer.is_asymmetric else 1), plain


def candidates(
    quantizer: Quantizer,
    low: torch.Tensor,
    high: torch.Tensor,
    reference: Grid | None,
    global_scale: torch.Tensor | None,
) -> Grid:
    """Return the grids to try, along a first axis: the reference's, one that just covers the range, and a search's."""
    covering = _covering(quantizer, low[None], high[None], global_scale)
    grids = [covering]
    if reference is not None:
        scales, zeros = reference
        grids.insert(0, Grid(scales[None], None if zeros is None else zeros[None]))
        if quantizer.tries_doubled_reference:
            grids.insert(1, _doubled(quantizer, grids[0], covering))
    if quantizer.search:
        grids += _searched(quantizer, low, high, global_scale)
    if len(grids) == 1:
        return covering
    all_zeros = [grid.zeros for grid in grids if grid.zeros is not None]
    return Grid(torch.cat([grid.scales for grid in grids]), torch.cat(all_zeros) if all_zeros else None)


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
    if zeros is None and quantizer.adds_zero:
        zeros = torch.zeros_like(scales)
    return Grid(scales, zeros)


def next_power_of_two(scales: torch.Tensor) -> torch.Tensor:
    return ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def stored_scales(field: Field, scales: torch.Tensor) -> torch.Tensor:
    if field.kind == "e8m0":
        return (scales.view(torch.int32) >> 23).to(torch.uint8).view(field.dtype)
    return scales.to(field.dtype)


def _doubled(quantizer: Quantizer, reference: Grid, covering: Grid) -> Grid:
    """Return the reference's grid times the power of two that brings it nearest to the covering one."""
    ratios = (covering.scales / reference.scales).abs_().nan_to_num_(1, 1).clamp_(2.0**-64, 2.0**64)
    powers = (ratios.view(torch.int32) + _ROUND_UP_FROM_ROOT_TWO & 0x7F800000).view(torch.float32)
    scales = reference.scales * powers
    if quantizer.scale.kind != "e8m0":
        largest = torch.finfo(quantizer.scale.dtype).max
        scales = scales.clamp_(-largest, largest).to(quantizer.scale.dtype).float()
    return reference._replace(scales=scales)


@cache
def _search_factors(quantizer: Quantizer) -> tuple[float, ...]:
    """Return the shares of a cell's range that the searched grids cover."""
    numbers = quantizer.numbers
    if numbers.mantissa_bits:
        return (0.5, 2.0) if quantizer.has_powers_of_two else _spaced(0.8, 1.7, _SEARCHED_GRIDS // 2)
    bits = quantizer.bits or numbers.bits
    least = _LEAST_KEPT.get(bits, 0.96) * (0.7 if quantizer.scale.cell[COLUMNS] > 512 and bits < 6 else 1)
    if quantizer.is_asymmetric:
        return _spaced(least, 1.03, _SEARCHED_GRIDS // 2)  # each is tried with two zero points
    # One share puts the largest value exactly on the last code. A model may hang on a single such outlier.
    exact = 1 - 2.0**-bits
    step = (exact - least) / (_SEARCHED_GRIDS - 1 - _GRIDS_ABOVE_EXACT)
    return _spaced(least, exact + step * _GRIDS_ABOVE_EXACT, _SEARCHED_GRIDS)


def _searched(
    quantizer: Quantizer, low: torch.Tensor, high: torch.Tensor, global_scale: torch.Tensor | None
) -> list[Grid]:
    factors = _constant(_search_factors(quantizer), low.device)[:, None]
    grid = _covering(quantizer, low * factors, high * factors, global_scale)
    if quantizer.is_asymmetric:
        numbers = quantizer.numbers
        centred = (numbers.least + numbers.most) / 2 - (low + high) / (2 * grid.scales)
        return [Grid(grid.scales, _zero_points(quantizer, zeros)) for zeros in (centred.floor(), centred.ceil())]
    if quantizer.numbers.mantissa_bits or quantizer.has_powers_of_two:
        return [grid]
    # There is one more code below zero than above. A negative scale gives it to the side with the largest value.
    return [grid._replace(scales=grid.scales * torch.where(high > -low, -1.0, 1.0))]


def _covering(quantizer: Quantizer, low: torch.Tensor, high: torch.Tensor, global_scale: torch.Tensor | None) -> Grid:
    numbers, field, encoding = quantizer.numbers, quantizer.scale, quantizer.encoding
    half_span = high / 2 - low / 2 if quantizer.is_asymmetric else torch.maximum(high, -low)
    # On a GPU, dividing by a Python number multiplies by its inverse, which gives other bits.
    exact = half_span / _constant(((numbers.most - numbers.least) / 2,), half_span.device)
    if global_scale is not None:
        exact = exact.to(quantizer.dtype).float()
        exact = exact * global_scale if encoding.global_divides else exact / global_scale
        scales = exact.clamp_(max=_FP8_LARGEST).to(field.dtype).float()
        scales.masked_fill_(scales == 0, 0.125)
    elif quantizer.is_microscaled:
        scales = _microscales(half_span, numbers)
    else:
        scales = _representable(exact, field, quantizer.has_powers_of_two)
    if encoding.field(Role.ZERO) is None:
        return Grid(scales)
    if quantizer.is_asymmetric:
        return Grid(scales, _zero_points(quantizer, (numbers.least - low / scales).round_()))
    middle = 0 if numbers.mantissa_bits else (numbers.least + numbers.most + 1) / 2
    return Grid(scales, torch.full_like(scales, middle))


def _zero_points(quantizer: Quantizer, wanted: torch.Tensor) -> torch.Tensor:
    return wanted.clamp(quantizer.least_zero, quantizer.numbers.most)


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
def _constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Return the values as a column."""
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None]


def _spaced(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(first + (last - first) * step / (count - 1) for step in range(count))
