"""The rule of `fitting.py` as one call of the C kernel, from a tile's values to its stored scales and codes."""

from collections.abc import Mapping
from functools import cache

import torch

from shardload.formats.encoding import COLUMNS, ROWS, Role
from shardload.kernels import native_rounding
from shardload.kernels.dispatch import runs_in_c
from shardload.kernels.grids import MOST_ERROR, grid_shape
from shardload.kernels.native_rounding import SCALE_KINDS, Rule, TileTensors
from shardload.kernels.rounding import ErrorSums, as_stored, packs_rows
from shardload.quantize.fitting import Given, stored_term
from shardload.quantize.scales import Quantizer
from shardload.quantize.tuning import luck_of

_ROLES = {Role.CODES, Role.SCALE, Role.ZERO}


class TileJob:
    """A tile that has all values of its cells and bands. A part goes straight into a slot that takes all of it."""

    def __init__(
        self, values: torch.Tensor, quantizer: Quantizer, given: Given, slots: Mapping[str, torch.Tensor]
    ) -> None:
        encoding, (rows, columns) = quantizer.encoding, values.shape
        self._values, self._codes, self._scale = values, encoding.codes, quantizer.scale
        self._zero, self._packs = encoding.field(Role.ZERO), packs_rows(encoding.codes)
        self._is_stored = self._packs or self._codes.packed_axis is None
        """Whether the kernel writes the codes as they are stored. Otherwise each has a byte."""
        self._cells = grid_shape(values, self._scale.cell)
        self._codes_shape = rows, self._codes.extent(COLUMNS, columns) if self._packs else columns
        self._codes_slot = _if_whole(slots.get(self._codes.part), self._codes_shape) if self._is_stored else None
        self._scales_slot = _if_whole(slots.get(self._scale.part), self._cells)
        place = given.seed + given.corner[ROWS], given.corner[COLUMNS], quantizer.dtype == torch.bfloat16
        self._settings = self._scale.cell, quantizer.numbers, _rule(quantizer, given.band), self._packs, place
        self._described = b""

    @staticmethod
    def can_fit(values: torch.Tensor, quantizer: Quantizer) -> bool:
        return _has_rule(quantizer) and runs_in_c(values)

    def run(
        self, reference: torch.Tensor | None, release: torch.Tensor | None, adds_sums: bool
    ) -> tuple[dict[str, torch.Tensor], ErrorSums] | None:
        """Return the parts, or None if a value or a scale is not finite or is huge. `Fitting` deals with those.

        `reference` and `release` must have the same form in each run.
        """
        values, codes, scales, zeros = self._values, self._codes_slot, self._scales_slot, None
        if codes is None:
            codes = values.new_empty(self._codes_shape, dtype=self._codes.dtype if self._is_stored else torch.uint8)
        if scales is None:
            scales = values.new_empty(self._cells, dtype=self._scale.dtype)
        if self._zero is not None:
            zeros = values.new_empty(self._cells, dtype=torch.float32)
        tensors = TileTensors(values, reference, release, codes, scales, zeros)
        self._described = self._described or native_rounding.describe_tile(tensors, *self._settings)
        sums = native_rounding.fit(self._described, tensors, adds_sums)
        if sums is None:
            return None
        parts = {
            self._codes.part: codes if self._is_stored else as_stored(self._codes, codes),
            self._scale.part: scales,
        }
        if self._zero is not None:
            parts[self._zero.part] = stored_term(self._zero, zeros)
        return parts, ErrorSums(*sums)


def _if_whole(slot: torch.Tensor | None, shape: tuple[int, int]) -> torch.Tensor | None:
    return slot if slot is not None and slot.is_cpu and slot.shape == shape else None


@cache
def _has_rule(quantizer: Quantizer) -> bool:
    """The kernel has no search, no calibration and no global scale, and does not round an adapter's bits away."""
    rounds_adapters = quantizer.is_merged and quantizer.tile_dtype != quantizer.dtype
    is_plain = {field.role for field in quantizer.encoding.fields} <= _ROLES and quantizer.scale.kind in SCALE_KINDS
    return is_plain and not quantizer.search and not rounds_adapters


@cache
def _rule(quantizer: Quantizer, band: int) -> Rule:
    return Rule(
        scale_kind=SCALE_KINDS[quantizer.scale.kind],
        has_zeros=quantizer.encoding.field(Role.ZERO) is not None,
        is_asymmetric=quantizer.is_asymmetric,
        least_zero=int(quantizer.least_zero),
        powers_of_two=quantizer.has_powers_of_two,
        is_microscaled=quantizer.is_microscaled,
        adds_zero=quantizer.adds_zero,
        rounds_reference_up=quantizer.powers_of_two,
        tries_doubled=quantizer.tries_doubled_reference,
        magnitude_units=int(quantizer.magnitude_units),
        most_error=int(MOST_ERROR),
        band=band if quantizer.dithers else 0,
        luck=luck_of(quantizer.scale.cell),
    )
