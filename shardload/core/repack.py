"""The jobs for a piece that stays packed. Whole words are copied, and codes are repacked only where a cut needs it."""

import math
from collections.abc import Sequence
from itertools import groupby, takewhile
from operator import eq
from typing import Any

from msgspec.structs import replace

from shardload.boxes import Box, Shape, ceil_div, in_chunks, moved, shape_of
from shardload.core.lazy import Piece
from shardload.core.quantized import QuantizedTensor
from shardload.core.templates import BoxAddress, Template, strides_of
from shardload.errors import LayoutError
from shardload.formats.encoding import COLUMNS, GRID_ROLES, ROWS, WHOLE, Encoding, Field, Role, unquantized
from shardload.formats.quant_state import restated
from shardload.formats.slicing import is_indivisible
from shardload.kernels.jobs import Op, Operation, Regroup
from shardload.kernels.repack import empty_word


def packed_template(template: Template, dst: QuantizedTensor, piece: Piece) -> None:
    """Add the jobs for each part of `dst`. The piece must split none of its groups or blocks, nor be transposed."""
    copied_whole = is_indivisible(dst.encoding, dst.shape)
    fields = {field.part: field for field in dst.encoding.fields if not (copied_whole or field.entries)}
    is_first_piece = not any(indices.start for indices in piece.place[-len(piece.box) :])
    for number, (part, tensor) in enumerate(dst.parts.items()):
        if part in fields:
            for chunk in _by_chunk(piece):
                _PackedField(template, dst, chunk, number, fields[part]).add_jobs()
        elif piece.sources and is_first_piece:
            _add_other_part(template, dst, piece, number, part, tensor)


def _by_chunk(piece: Piece) -> list[Piece]:
    """Split a piece where the source's scales restart."""
    chunk_rows = piece.sources[0].encoding.chunk_rows if piece.sources else 0
    if not chunk_rows:
        return [piece]
    *stack, rows, columns = piece.box
    *stack_place, row_place, column_place = piece.place
    pieces = []
    for _, skipped, own in in_chunks(rows, chunk_rows):
        span = slice(skipped, skipped + len(own))
        box = (*stack, rows[span], columns)
        place = (*stack_place, row_place[span], column_place)
        pieces.append(replace(piece, box=box, place=place))
    return pieces


def _add_other_part(
    template: Template, dst: QuantizedTensor, piece: Piece, number: int, part: str, tensor: Any
) -> None:
    """Add the slice's own `weight_shape`, or its own JSON, or a whole copy of a part."""
    stack = len(dst.shape) - len(piece.box)
    strides = strides_of(tensor)
    across_sources = strides[0] if stack else 0
    shape = tuple(tensor.shape[stack:])
    if shape[1:] == (1,):
        shape, strides = shape[:1], strides[:-1]

    # The first `shape` elements are copied from the source, and `written` follows them.
    written: Sequence[int] = ()
    flat = piece.sources[0].encoding.flat
    if part == "weight_shape":
        written, shape = dst.shape[stack:], (0,)
    elif flat and part == flat.state_part:
        state = restated(flat.state, dst.shape[stack:]).ljust(shape[0])
        common_length = sum(takewhile(bool, map(eq, flat.state, state)))
        written, shape = state[common_length:], (common_length,)

    if all(shape):
        box = tuple(map(range, shape))
        view = BoxAddress(number, tensor, (*piece.place[:stack], *box), strides, across_sources)
        del view.strides[:stack]
        template.add_elements(part, tensor.dtype, shape, box, view)
    start = sum(shape)
    for value, run in groupby(written):
        length = len(list(run))
        place = (*piece.place[:stack], range(start, start + length))
        template.add_fill(value, (length,), BoxAddress(number, tensor, place, strides, across_sources))
        start += length


class _PackedField:
    """One field of the destination. Everything here has three axes, in stored order: stack, rows and columns."""

    def __init__(self, template: Template, dst: QuantizedTensor, piece: Piece, number: int, field: Field) -> None:
        self._template = template
        self._number = number
        self._field = field
        self._encoding = dst.encoding
        self._tensor = dst.parts[field.part]
        self._source = piece.sources[0] if piece.sources else None
        self._shape = _three_axes(dst.encoding, dst.shape, 1)
        self._whole = _three_axes(dst.encoding, self._source.shape if self._source else dst.shape, 1)
        self._place = _three_axes(dst.encoding, piece.place, range(1))
        self._box = _three_axes(dst.encoding, piece.box, range(1))
        self._extents, self._strides = _stored_axes(dst, field)
        # Where scales restart, the rows count from the start of the piece's chunk.
        self._chunk = self._source_chunk = 0
        self._source_chunks = 1
        if self._source and (size := self._source.encoding.chunk_rows):
            self._source_chunks = self._whole[1] // size
            self._chunk, self._shape, self._place = _in_chunk(self._shape, self._place, dst.encoding.chunk_rows)
            self._source_chunk, self._whole, self._box = _in_chunk(self._whole, self._box, size)

    def add_jobs(self) -> None:
        field = self._field
        indexed_axis = self._encoding.indexed_axis
        if "e" not in field.axes and self._place[0].start:
            return  # the whole stack shares this field, and its first piece brings it
        if field.role is Role.GROUP_INDEX and indexed_axis is not None:
            return self._add_group_index(1 + indexed_axis)
        # The piece brings each value whose first element it has. Both boxes count the destination's values.
        place = [self._place[0], range(0), range(0)]
        box = [self._box[0], range(0), range(0)]
        for axis, cell in enumerate(field.cell, start=1):
            place[axis] = range(ceil_div(self._place[axis].start, cell), ceil_div(self._place[axis].stop, cell))
            first = (self._box[axis].start + place[axis].start * cell - self._place[axis].start) // cell
            box[axis] = range(first, first + len(place[axis]))
            if self._encoding.shuffled and field.role in GRID_ROLES and axis - 1 == indexed_axis:
                place[axis] = box[axis] = range(0 if self._place[axis].start else self._extents[axis])
        if "e" not in field.axes:
            place[0] = box[0] = range(1)
        if not all(place):
            return None
        has_values = self._source is not None and self._source.encoding.field(field.role) is not None
        return self._add_values(place, box) if has_values else self._add_zeros(place)

    def _add_values(self, place: list[range], box: list[range]) -> None:
        assert self._source is not None
        new = self._field
        old = self._source.encoding.field(self._field.role)
        assert old is not None
        # On a finer grid, each of the source's values serves several of the destination's.
        repeat = (old.cell[ROWS] // new.cell[ROWS], old.cell[COLUMNS] // new.cell[COLUMNS])
        box[0] = box[0] if "e" in old.axes else range(1)
        sizes = [self._whole[0], *(ceil_div(self._whole[1 + axis], old.cell[axis]) for axis in (ROWS, COLUMNS))]
        place[1] = moved(place[1], self._chunk * self._values(ROWS))
        box[1] = moved(box[1], self._source_chunk * sizes[1] * repeat[ROWS])
        sizes[1] *= self._source_chunks
        if (axis := new.packed_axis) is not None:
            start = box[1 + axis].start
            into = place[1 + axis]
            at_both_ends = (box[1 + axis].stop, into.stop) == (sizes[1 + axis], self._values(axis))
            cuts = (start, into.start, 0 if at_both_ends else into.stop)
            splits_words = any(cut % new.period(axis) for cut in cuts)
            if splits_words or repeat[axis] > 1 or _packing(old) != _packing(new):
                return self._add_codes(place, box, _alone(old, repeat), sizes)
            sizes[1 + axis] = new.words(sizes[1 + axis])
            box[1 + axis] = _words(new, box[1 + axis])
            place[1 + axis] = _words(new, into)
        view = self._view(place)
        if repeat == (1, 1):
            return self._template.add_elements(new.part, new.dtype, tuple(sizes), tuple(box), view)
        source = _alone(unquantized(new.dtype).codes, repeat)
        operation = Operation(Op.COPY, view.dtype, view.device, source, _finer(sizes, repeat))
        return self._template.add(operation, view, tuple(box), tuple(sizes), [new.part])

    def _add_zeros(self, place: list[range]) -> None:
        if self._field.packed_axis is not None:
            return self._add_codes(place, place, None, [1, 1, 1])
        return self._template.add_fill(0, shape_of(tuple(place)), self._view(place))

    def _add_codes(self, place: list[range], box: list[range], source: Encoding | None, sizes: list[int]) -> None:
        """Clear the words that the values fall in, and then add the codes, since other pieces may share a word."""
        field = self._field
        assert field.packed_axis is not None
        words = list(place)
        words[1 + field.packed_axis] = _words(field, place[1 + field.packed_axis])
        self._template.add_fill(empty_word(field), (len(box[0]), *map(len, words[1:])), self._view(words))
        view = self._view([place[0], range(1), range(1)])
        matrix = _finer(sizes, source.codes.cell if source else (1, 1))
        operation = Operation(Op.REPACK, view.dtype, view.device, source, matrix, field)
        corner = (place[1].start, place[2].start)
        self._template.add(operation, view, tuple(box), tuple(sizes), [field.part] if source else [], corner)

    def _add_group_index(self, axis: int) -> None:
        other_axis = 3 - axis
        if self._source is None or self._place[other_axis].start:
            return
        length = self._whole[axis]
        size = self._source.encoding.fields[1].cell[axis - 1]
        new_size = self._encoding.fields[1].cell[axis - 1]
        mode = Regroup.SLICE if self._encoding.shuffled else Regroup.RENUMBER
        if (len(self._box[axis]), self._shape[axis], new_size) == (length, length, size):
            mode = Regroup.KEEP
        stack = self._place[0] if "e" in self._field.axes else range(1)
        view = self._view([stack, range(1), range(1)])
        view.strides = [0, view.strides[axis]]
        # Every entry decides what the others mean, so the whole index is read.
        source = _alone(unquantized(view.dtype).codes, (WHOLE, 1))
        operation = Operation(Op.REGROUP, view.dtype, view.device, source, (1, length), None, (size, mode, new_size))
        corner = (0, self._place[axis].start)
        self._template.add(operation, view, (range(1), self._box[axis]), (), [self._field.part], corner)

    def _values(self, axis: int) -> int:
        """Return how many values the destination's field has along ROWS or COLUMNS."""
        return ceil_div(self._shape[1 + axis], self._field.cell[axis])

    def _view(self, place: list[range]) -> BoxAddress:
        return BoxAddress(self._number, self._tensor, tuple(place), self._strides, self._strides[0])


def _three_axes(encoding: Encoding, axes: tuple[Any, ...], first: Any) -> tuple[Any, ...]:
    """Return a shape or a box in stored order. A single matrix gets `first` for its stack axis."""
    return (first, *encoding.oriented(axes))[-3:]


def _in_chunk(shape: Shape, box: Box, size: int) -> tuple[int, Shape, Box]:
    """Return the chunk of `size` rows that a box starts in, the chunk's shape, and the box within it."""
    chunk = box[1].start // size
    return chunk, (shape[0], size, shape[2]), (box[0], moved(box[1], -chunk * size), box[2])


def _stored_axes(dst: QuantizedTensor, field: Field) -> tuple[Shape, list[int]]:
    """Return a part's sizes and strides along the stack, the rows and the columns."""
    tensor = dst.parts[field.part]
    letters = field.axes.replace("b", "bc").replace("e", "e" * (len(dst.shape) - 2))
    sizes = dict(zip(letters, tensor.shape, strict=True))
    strides = dict(zip(letters, strides_of(tensor), strict=True))
    if "f" in sizes:
        width = field.extent(COLUMNS, dst.shape[-1])
        sizes |= {"r": dst.shape[-2], "c": width}
        strides |= {"r": width * strides["f"], "c": strides["f"]}
    if sizes.get("b", 1) > 1 and strides["b"] != strides["c"] * sizes["c"] and math.prod(tensor.shape):
        raise LayoutError(
            f"The destination of the {field.part} of {dst.name} has strides {tuple(strides.values())}, and its last "
            "two axes must be contiguous."
        )
    return tuple(sizes.get(letter, 1) for letter in "erc"), [strides.get(letter, 0) for letter in "erc"]


def _packing(field: Field) -> object:
    """Return a key that is equal for fields that hold the same values in the same words."""
    return field.dtype, field.kind, field.bits, field.packed_axis, field.word_aligned, field.interleaved, field.less_one


def _alone(field: Field, cell: tuple[int, int]) -> Encoding:
    """Return an encoding whose codes are this field's values, each repeated over a `cell`."""
    return Encoding("part", (replace(field, role=Role.CODES, cell=cell),))


def _finer(sizes: list[int], repeat: tuple[int, int]) -> tuple[int, int]:
    return sizes[1] * repeat[ROWS], sizes[2] * repeat[COLUMNS]


def _words(field: Field, values: range) -> range:
    return range(field.first_word(values.start), field.words(values.stop))
