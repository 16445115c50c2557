"""Destinations that take a part's codes as they are, and store them again on other boundaries."""

import threading
from collections.abc import Callable

import torch
from torch.nn import functional

from shardload.boxes import ceil_div
from shardload.errors import LayoutError
from shardload.formats.encoding import COLUMNS, ROWS, Field
from shardload.kernels import faults
from shardload.kernels.reference import stored_rows
from shardload.kernels.repack import pack, unpack
from shardload.planning.parts import Packed, PartCut
from shardload.planning.schedule import Band, Piece

Sink = Callable[[torch.Tensor, Band, Piece], None]
"""It is given the staged bytes, on the CPU, with each piece of a raw weight."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# Two pieces may meet inside a word.
_SHARED_WORDS = threading.Lock()


def blank(cut: PartCut, into: torch.Tensor) -> None:
    """Make every value of `into`, which has the cut's `matrices`, zero."""
    field = cut.field
    if field is None or field.packed_axis is None or not into.numel():
        into.view(_INTEGERS[into.element_size()]).zero_()
        return
    line = [1, 1]
    line[field.packed_axis] = cut.values[1 + field.packed_axis]
    into.copy_(pack(field, torch.full(line, field.offset, dtype=torch.uint8, device="cpu")))


def repacker(field: Field, cut: PartCut, into: torch.Tensor, start: tuple[int, ...]) -> Sink:
    """A sink for one move of the cut, whose first value goes to `start`."""
    into = into.view(_INTEGERS[into.element_size()])

    def take(staged: torch.Tensor, band: Band, piece: Piece) -> None:
        matrix, *corner = (outer + inner for outer, inner in zip(start, piece.start, strict=True))
        _store(field, into[matrix], cut.values[1:], corner, _codes(staged, band, piece))

    return take


def regrouper(packed: Packed, into: torch.Tensor) -> Sink:
    """A sink for a whole group index, which checks it and keeps the entries of the packed region."""
    source, encoding = packed.source, packed.encoding
    axis = -1 if (encoding.indexed_axis == COLUMNS) != encoding.transposed else -2
    size, cell, new_cell = source.shape[axis], source.encoding.cell[axis], encoding.cell[axis]

    def take(staged: torch.Tensor, band: Band, piece: Piece) -> None:
        groups, ordinary = _codes(staged, band, piece)[0], torch.arange(size, device="cpu") // cell
        if groups.min() < -1 or groups.max() > ordinary[-1]:
            raise faults.bad_group_index(source)
        if (packed.region[axis], new_cell) != ((range(size),), cell):
            groups = ordinary if groups.min() == -1 else groups
            if encoding.shuffled:
                groups = torch.cat([groups[run.start : run.stop] for run in packed.region[axis]])
            elif (groups == ordinary).all():
                groups = torch.arange(packed.shape[axis], device="cpu") // new_cell
            else:
                raise LayoutError(
                    f"The g_idx of {source.name} shuffles its groups, but the config does not say so, and its packed "
                    "cuts were planned for ordinary groups. Set desc_act or actorder, or leave out packed."
                )
        into.copy_(groups.view(into.shape))

    return take


def _codes(staged: torch.Tensor, band: Band, piece: Piece) -> torch.Tensor:
    """For each element of the piece, the bits of the value that serves it."""
    field, window = band.weight.encoding.codes, band.windows[0]
    codes = stored_rows(staged, field, window, band.matrix)
    codes, firsts = codes.view(_INTEGERS[codes.element_size()]), [window.first_row, 0]
    wanted = (piece.rows, piece.columns)
    if (axis := field.packed_axis) is not None:
        period, cell = field.period(axis), field.cell[axis]
        first_value = wanted[axis][0] // cell // period * period
        skipped = field.words(first_value) - firsts[axis]
        # A band may start in the middle of a period, whose earlier values are not wanted.
        codes = functional.pad(codes, (0, 0, -skipped, 0)) if axis == ROWS else codes[:, skipped:]
        count = min(field.words(wanted[axis][-1] // cell + 1 - first_value), codes.shape[axis])
        codes, firsts[axis] = unpack(field, codes.narrow(axis, 0, count)), first_value
    for axis, (indices, cell, first) in enumerate(zip(wanted, field.cell, firsts, strict=True)):
        if indices.step == cell:
            codes = codes.narrow(axis, indices.start // cell - first, len(indices))
        else:
            codes = codes.index_select(axis, torch.tensor(indices, device="cpu") // cell - first)
    return codes


def _store(field: Field, into: torch.Tensor, values: tuple[int, ...], corner: list[int], codes: torch.Tensor) -> None:
    axis = field.packed_axis
    for each in (ROWS, COLUMNS):
        into = into if each == axis else into.narrow(each, corner[each], codes.shape[each])
    if axis is None:
        into.copy_(codes)
        return
    period, start, stop = field.period(axis), corner[axis], corner[axis] + codes.shape[axis]
    low, high = start // period * period, min(ceil_div(stop, period) * period, values[axis])
    words = into.narrow(axis, field.words(low), field.words(high - low))
    if (low, high) == (start, stop):
        words.copy_(pack(field, codes))
        return
    with _SHARED_WORDS:
        merged = unpack(field, words.cpu()).narrow(axis, 0, high - low)
        merged.narrow(axis, start - low, stop - start).copy_(codes)
        words.copy_(pack(field, merged))
