"""The decoder in plain torch: for any device, and the definition of the bits that the C kernel must give."""

import torch

from shardload.formats.encoding import COLUMNS, ROWS, Field, Role
from shardload.kernels import faults
from shardload.planning.schedule import Band, Piece, Window

# These bound the temporaries, which are many times the packed size. Off the CPU, each step also waits for the device.
_ELEMENTS_AT_ONCE, _ELEMENTS_AT_ONCE_OFF_CPU = 1 << 18, 1 << 21
_MANTISSA_BITS = {"e2m1": 1, "e2m3": 3}


def decode(staged: torch.Tensor, band: Band, piece: Piece, into: torch.Tensor) -> None:
    """`staged` holds the batch's bytes, on the device of `into`."""
    *leading, top, left = piece.start
    destination = into[tuple(leading)][top : top + len(piece.rows), left : left + len(piece.columns)]
    matrix = _Matrix(staged, band)
    height = max(1, (_ELEMENTS_AT_ONCE if into.is_cpu else _ELEMENTS_AT_ONCE_OFF_CPU) // len(piece.columns))
    for start in range(0, len(piece.rows), height):
        destination[start : start + height] = matrix.values(
            piece.rows[start : start + height], piece.columns, into.dtype
        )


def stored_rows(staged: torch.Tensor, field: Field, window: Window, matrix: tuple[int, int]) -> torch.Tensor:
    raw = staged[window.staged_at : window.staged_at + window.nbytes]
    raw = raw.clone() if window.staged_at % field.dtype.itemsize else raw
    return raw.view(field.dtype).view(-1, field.extent(COLUMNS, matrix[1]))


class _Matrix:
    def __init__(self, staged: torch.Tensor, band: Band) -> None:
        self._weight, self._shape, self._device = band.weight, band.matrix, staged.device
        self._fields: dict[Role, tuple[Field, torch.Tensor, int]] = {}
        for field, window in zip(band.weight.encoding.fields, band.windows, strict=True):
            self._fields[field.role] = (field, stored_rows(staged, field, window, band.matrix), window.first_row)
        self._shuffle = self._group_index()

    def values(self, rows: range, columns: range, dtype: torch.dtype) -> torch.Tensor:
        if not self._weight.encoding.quantized:
            _, stored, first = self._fields[Role.CODES]
            values = stored[rows[0] - first : rows[-1] - first + 1 : rows.step]
            values = values[:, columns[0] : columns[-1] + 1 : columns.step]
            if values.dtype == dtype or not dtype.is_floating_point:
                return values
            return self._rounded(values if values.dtype == torch.float64 else values.float(), dtype, [values])
        at = [torch.arange(axis.start, axis.stop, axis.step, device=self._device) for axis in (rows, columns)]
        terms = {role: self._term(role, at) for role in self._fields if role is not Role.GROUP_INDEX}
        codes, scale = terms[Role.CODES], terms[Role.SCALE]
        if (second := terms.get(Role.GLOBAL_SCALE)) is not None:
            scale = scale / second if self._weight.encoding.global_divides else scale * second
        values = (codes - terms[Role.ZERO] if Role.ZERO in terms else codes) * scale
        factors = [codes, scale]
        if (channel := terms.get(Role.CHANNEL_SCALE)) is not None:
            values, factors = values * channel, [*factors, channel]
        return self._rounded(values, dtype, factors)

    def _rounded(self, values: torch.Tensor, dtype: torch.dtype, factors: list[torch.Tensor]) -> torch.Tensor:
        """Stored infinities and NaNs pass, NaNs in one form. A value made of finite parts must stay finite."""
        rounded = values.to(dtype)
        if rounded.isfinite().all():
            return rounded
        overflowed = rounded.isinf()
        for factor in factors:
            overflowed &= factor.isfinite()
        if overflowed.any():
            raise faults.overflow(self._weight, dtype)
        return rounded.masked_fill(rounded.isnan(), torch.nan)

    def _term(self, role: Role, at: list[torch.Tensor]) -> torch.Tensor:
        """A field's value for each of the weight's elements at these rows and columns."""
        field, stored, first_row = self._fields[role]
        cells = [indices // size for indices, size in zip(at, field.cell, strict=True)]
        if self._shuffle is not None and role in (Role.SCALE, Role.ZERO):
            axis, groups = self._shuffle
            cells[axis] = groups[at[axis]]
        if field.packed_axis is None:
            return _numbers(field, stored[cells[ROWS] - first_row])[:, cells[COLUMNS]]
        if field.packed_axis == COLUMNS:
            return _numbers(field, _unpack(field, stored[cells[ROWS] - first_row], cells[COLUMNS], 0))
        return _numbers(field, _unpack(field, stored.T, cells[ROWS], first_row).T)[:, cells[COLUMNS]]

    def _group_index(self) -> tuple[int, torch.Tensor] | None:
        if Role.GROUP_INDEX not in self._fields:
            return None
        field, stored, _ = self._fields[Role.GROUP_INDEX]
        axis, groups = ROWS if field.cell[ROWS] == 1 else COLUMNS, stored.flatten().long()
        last = (self._shape[axis] - 1) // self._fields[Role.SCALE][0].cell[axis]
        if groups.min() < -1 or groups.max() > last:
            raise faults.bad_group_index(self._weight)
        return None if groups.min() == -1 else (axis, groups)  # a -1 anywhere means ordinary groups


def _unpack(field: Field, words: torch.Tensor, indices: torch.Tensor, first_word: int) -> torch.Tensor:
    """Values `indices` of each row of `words`, whose first column is word `first_word` of the stream."""
    bits, word_bits, mask = field.bits, field.word_bits, (1 << field.bits) - 1
    word_mask, straddles = (1 << word_bits) - 1, word_bits % bits != 0 and not field.word_aligned
    words = words.long() & word_mask
    if field.less_one and not straddles:
        words = (words + word_mask // mask) & word_mask
    if field.interleaved:
        indices = indices // 8 * 8 + indices % 8 // 2 + indices % 2 * 4
    if straddles:
        words = words | words.roll(-1, dims=1) << word_bits
        word, shift = indices * bits // word_bits, indices * bits % word_bits
    else:
        word, shift = indices // (word_bits // bits), indices % (word_bits // bits) * bits
    codes = words[:, word - first_word] >> shift
    return (codes + 1 if field.less_one and straddles else codes) & mask


def _numbers(field: Field, codes: torch.Tensor) -> torch.Tensor:
    sign = 1 << (field.bits - 1)
    if field.code == "e8m0":
        return codes.view(torch.float8_e8m0fnu).float()
    if field.code == "int":
        return ((codes ^ sign) - sign).float()
    if field.code in _MANTISSA_BITS:
        steps = 1 << _MANTISSA_BITS[field.code]
        # The first binade counts evenly from zero, and each later one doubles the spacing.
        sizes = [
            code / steps if code < steps else (1 + code % steps / steps) * 2 ** (code // steps - 1)
            for code in range(sign)
        ]
        return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float32, device=codes.device)[codes]
    return codes.float() - field.offset if field.offset else codes.float()
