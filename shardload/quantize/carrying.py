"""Carrying a quantized weight's codes and scales into another encoding that holds them, so that nothing is rounded.

Rows are those of the quantizer's matrix, along which the groups run. The core repacks the codes and repeats the scales.
"""

from collections.abc import Sequence

import torch
from msgspec.structs import replace

from shardload.boxes import as_region, as_slices
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.core.quantized import QuantizedTensor, unchanged
from shardload.errors import CheckpointError
from shardload.formats.encoding import COLUMNS, GRID_ROLES, ROWS, Encoding, Field, Role
from shardload.formats.method import Limits
from shardload.kernels.repack import pack
from shardload.quantize.axes import transposed_field, with_row_groups
from shardload.quantize.readings import not_finite

_MIDDLE = 128
_BYTES = Field(Role.CODES, "", (torch.uint8,), code="uint", packed_bits=8, packed_axis=COLUMNS, offset=_MIDDLE)
"""Integers of any width, one in each byte, with the middle of their range at that of a byte's."""
_FP8_NAN = 0x7F
_CARRIED_ROLES = {Role.CODES, Role.SCALE, Role.ZERO, Role.GROUP_INDEX, Role.GLOBAL_SCALE}
_WIDER_SCALES = {"bf16": ("f32",), "f16": ("f32",), "e8m0": ("bf16", "f32")}
ByRole = dict[Role, torch.Tensor]


def can_carry(values: LazyTensor, encoding: Encoding, limits: Limits) -> bool:
    """Return whether a preset's encoding holds the codes and scales of a weight's sources, which keep to `limits`."""
    new = with_row_groups(encoding)
    if not all(piece.sources for piece in values.pieces) or not new.is_plain:
        return False
    old, *others = {piece.sources[0].encoding for piece in values.pieces}
    if others or not old.quantized or not _holds_codes(new, old, limits) or not _holds_scales(new, old):
        return False
    if len(values.pieces) > 1 and (new.fields[1].cell[ROWS] > 1 or new.field(Role.GLOBAL_SCALE)):
        return False
    if new.transposed:
        values = values.transpose(-1, -2)
    return all(_holds_grid(new.fields[1].cell, piece, values.shape[-1]) for piece in values.pieces)


class Carry:
    """Some rows of one matrix of a weight for which `can_carry` holds. Run `copies`, and then call `parts`."""

    def __init__(self, rows: LazyTensor, encoding: Encoding, device: torch.device) -> None:
        self._rows, self._new, self._device = rows, with_row_groups(encoding), device
        self._old: Encoding = rows.sources[0].encoding
        self._name = rows.sources[0].name
        self._fields = _staged_fields(self._new, self._old)
        self._group_indices: list[torch.Tensor] = []
        self.copies: list[Copy] = []
        self._staged = [self._stage(piece) for piece in rows.pieces]

    def parts(self) -> dict[str, torch.Tensor]:
        """Return each part as a matrix, as the quantizer does. Raise if what was read is not as its config says."""
        new, old = self._new, self._old
        self._check_group_order()
        matrices = self._joined()
        if old.codes.kind == "e4m3" and (matrices[Role.CODES].view(torch.uint8) & _FP8_NAN).max() == _FP8_NAN:
            raise not_finite(self._name)
        if old.codes.kind in ("int", "uint"):
            matrices |= self._integers(matrices)
        if Role.GLOBAL_SCALE in matrices and old.global_divides != new.global_divides:
            matrices[Role.GLOBAL_SCALE] = matrices[Role.GLOBAL_SCALE].float().reciprocal()
        for field in new.fields:
            if field.role in (Role.SCALE, Role.GLOBAL_SCALE):
                matrices[field.role] = self._scales(matrices[field.role], field)
        return {field.part: matrices[field.role] for field in new.fields}

    def _stage(self, piece: Piece) -> ByRole:
        """Add the copies for a piece, and return the matrices that they fill."""
        (weight,) = piece.sources
        row_axis, column_axis = piece.axes
        assert row_axis is not None
        assert column_axis is not None
        # A packed copy takes no steps, so the rows between those of an interleaved gate or up come along.
        rows = piece.box[row_axis]
        box = tuple(range(indices[0], indices[-1] + 1) for indices in piece.box)
        is_transposed = (row_axis > column_axis) != self._old.transposed
        stack = (None,) * (len(box) - 2)
        matrices, fields, parts = {}, [], {}
        for field in self._fields:
            if field.role in GRID_ROLES:  # the core only makes a grid finer, though a small cell may span its axis
                old_rows, old_columns = (self._old.cell[axis - len(box)] for axis in (row_axis, column_axis))
                field = replace(field, cell=(min(field.cell[ROWS], old_rows), min(field.cell[COLUMNS], old_columns)))
            shape = field.extent(ROWS, len(box[row_axis])), field.extent(COLUMNS, len(box[column_axis]))
            matrix = torch.empty(shape, dtype=field.dtype, device=self._device)
            matrices[field.role] = matrix[:: rows.step]
            stored = replace(field, axes="erc" if stack else "rc")
            fields.append(transposed_field(stored) if is_transposed else stored)
            parts[field.part] = (matrix.T if is_transposed else matrix)[stack]
        encoding = Encoding(self._new.label, tuple(fields), self._old.transposed)
        source = lazy(weight, as_region(box))
        self.copies.append(Copy(QuantizedTensor(weight.name, source.shape, encoding, parts), source))
        if field_of_index := self._old.field(Role.GROUP_INDEX):
            stored_index = weight.parts[field_of_index.part]
            self._group_indices.append(torch.empty(stored_index.shape, dtype=stored_index.dtype, device=self._device))
            self.copies.append(Copy(self._group_indices[-1], lazy(unchanged(stored_index))))
        return matrices

    def _joined(self) -> ByRole:
        first, *others = self._staged
        if not others:
            return {role: matrix.contiguous() for role, matrix in first.items()}
        joined = {role: matrix.new_empty(self._rows.shape[ROWS], matrix.shape[1]) for role, matrix in first.items()}
        for piece, matrices in zip(self._rows.pieces, self._staged, strict=True):
            for role, matrix in matrices.items():
                joined[role][as_slices(piece.place[:1])] = matrix
        return joined

    def _integers(self, matrices: ByRole) -> ByRole:
        """Return the packed codes and zero points. If the new encoding has no zero points, codes take them in."""
        codes, zeros = matrices[Role.CODES], matrices.get(Role.ZERO)
        packed = {}
        if zero_field := self._new.field(Role.ZERO):
            if zeros is None:
                zeros = torch.full_like(matrices[Role.SCALE], _MIDDLE, dtype=torch.uint8)
            packed[Role.ZERO], zeros = self._packed(zeros.short() - _MIDDLE, zero_field), None
        if self._fields[0].dtype == torch.uint8:
            steps = codes.short()
            if zeros is None:
                steps -= _MIDDLE
            else:
                steps.unflatten(1, (zeros.shape[1], -1)).sub_(zeros[..., None])
            packed[Role.CODES] = self._packed(steps, self._new.codes)
        elif zeros is not None and (zeros != _MIDDLE).any():
            raise CheckpointError(
                f"The config calls {self._name} symmetric, but its zero points are not. Correct config.json."
            )
        return packed

    def _packed(self, numbers: torch.Tensor, field: Field) -> torch.Tensor:
        low, high = map(int, numbers.aminmax())
        if low < -field.offset or high >= field.offset:
            raise CheckpointError(
                f"{self._name} has integers from {low} to {high}, which by its config should fit in {field.bits} bits. "
                "Correct config.json."
            )
        return pack(field, numbers + field.offset)

    def _scales(self, stored: torch.Tensor, field: Field) -> torch.Tensor:
        is_exponent = field.role is Role.SCALE and self._old.fields[1].kind == "e8m0"
        numbers = (stored.view(torch.float8_e8m0fnu) if is_exponent else stored).float()
        if not numbers.isfinite().all():
            raise not_finite(self._name)
        return stored.view(field.dtype) if field.kind == "e8m0" else numbers.to(field.dtype)

    def _check_group_order(self) -> None:
        for index in self._group_indices:
            ordinary = torch.arange(index.shape[-1], device=index.device) // max(self._old.cell)
            if index.min() != -1 and (index != ordinary).any():
                raise CheckpointError(
                    f"The g_idx of {self._name} shuffles its groups, but the config does not say so. In config.json, "
                    'set `desc_act` to true, or `actorder` to "group".'
                )


def _holds_codes(new: Encoding, old: Encoding, limits: Limits) -> bool:
    if new.codes.kind != "uint":
        return new.codes.kind == old.codes.kind and not old.field(Role.ZERO)
    if old.codes.kind not in ("int", "uint"):
        return False
    # A code less its zero point needs one more bit.
    loses_zeros = bool(old.field(Role.ZERO)) and not limits.symmetric and not new.field(Role.ZERO)
    return new.codes.bits >= (limits.bits or old.codes.bits) + loses_zeros


def _holds_scales(new: Encoding, old: Encoding) -> bool:
    if not old.is_plain or old.shuffled or not _CARRIED_ROLES.issuperset(field.role for field in old.fields):
        return False
    kind = str(old.fields[1].kind)
    is_wide_enough = new.fields[1].kind in (kind, *_WIDER_SCALES.get(kind, ()))
    return is_wide_enough and bool(new.field(Role.GLOBAL_SCALE)) == bool(old.field(Role.GLOBAL_SCALE))


def _holds_grid(cell: Sequence[int], piece: Piece, width: int) -> bool:
    """Return whether a piece is whole rows, of which each cell lies within one of the source's."""
    weight = piece.sources[0]
    for axis, size in zip(piece.axes[-2:], cell, strict=True):
        if axis is None or axis < len(weight.shape) - 2:
            return False
        indices, old_size = piece.box[axis], weight.encoding.cell[axis - len(weight.shape)]
        is_aligned = old_size % size == 0 and indices.start % size == 0
        if not (is_aligned or old_size >= weight.shape[axis]) or (indices.step > 1 and size > 1):
            return False
    return piece.box[piece.axes[-1] or 0] == piece.place[-1] == range(width)


def _staged_fields(new: Encoding, old: Encoding) -> list[Field]:
    """Return what the core is to copy: the old parts, under their own names, with the new packing and grid."""
    takes_zeros_in = old.field(Role.ZERO) and not new.field(Role.ZERO) and new.codes.bits > old.codes.bits
    codes = _BYTES if takes_zeros_in or new.codes.bits < old.codes.bits else new.codes
    fields = [replace(codes, part=old.codes.part), replace(old.fields[1], cell=new.fields[1].cell)]
    if zero := old.field(Role.ZERO):
        fields.append(replace(_BYTES, role=Role.ZERO, part=zero.part, cell=new.fields[1].cell))
    if global_scale := old.field(Role.GLOBAL_SCALE):
        fields.append(global_scale)
    return fields
