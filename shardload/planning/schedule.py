"""From boxes of weights to byte ranges: the one slicer, for every format.

Boxes of one matrix whose rows meet share a *band* of whole stored rows, so that nothing is read twice.
Bands are gathered, in storage order, into *batches* that fit one staging buffer and take few reads.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import msgspec

from shardload.boxes import Box, Shape, union, within
from shardload.catalog.weights import Weight
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Encoding, Role
from shardload.storage.files import File

BATCH_BYTES = 2 << 20
"""Large enough to hide the cost of a read, and small enough to stay in cache until it is decoded."""
_ROW_MULTIPLE = 128  # bands of such heights split no block and no word that runs down a column


class Request(NamedTuple):
    weight: Weight
    box: Box
    foldable: bool
    """The destination lets its trailing axes be viewed as one."""


class Piece(msgspec.Struct, gc=False):
    """A rectangle of a band, in the stored orientation, and where it starts in its destination."""

    request: int
    rows: range
    columns: range
    start: tuple[int, ...]


class Window(msgspec.Struct, gc=False):
    """Consecutive stored rows of one field."""

    file: File
    offset: int
    nbytes: int
    first_row: int
    staged_at: int = 0


class Band(msgspec.Struct, gc=False):
    weight: Weight
    matrix: tuple[int, int]
    windows: list[Window]
    """One for each field of the weight's encoding."""
    pieces: list[Piece]


class Batch(msgspec.Struct, gc=False):
    bands: list[Band]
    reads: list[Window]
    nbytes: int


def as_matrices(request: Request) -> tuple[Shape, Box]:
    """The weight's shape and the box with at least two axes, in the order in which they are stored."""
    weight, box, foldable = request
    shape = weight.shape
    if weight.encoding.transposed:
        return weight.encoding.oriented(shape), (*box[:-2], box[-1], box[-2])
    if len(shape) < 2:
        return (1, *(shape or (1,))), (range(1), *(box or (range(1),)))
    if len(shape) > 2 and foldable and weight.encoding.plain and tuple(map(len, box[1:])) == shape[1:]:
        # A convolution's kernel would otherwise be thousands of tiny matrices.
        return (shape[0], math.prod(shape[1:])), (box[0], range(math.prod(shape[1:])))
    return shape, box


def schedule(requests: Sequence[Request], batch_bytes: int = BATCH_BYTES) -> list[Batch]:
    return list(batches_of(bands_of(requests, batch_bytes), batch_bytes))


def bands_of(requests: Sequence[Request], batch_bytes: int) -> list[Band]:
    """In storage order."""
    matrices: dict[tuple[str, int, Shape, int], list[Piece]] = {}
    for number, request in enumerate(requests):
        shape, box = as_matrices(request)
        if not all(box):
            continue
        weight = request.weight
        for leading in product(*map(enumerate, box[:-2])):
            matrix = 0
            start: tuple[int, ...] = (0, 0)
            for size, (at, index) in zip(shape, leading, strict=False) if leading else ():
                matrix, start = matrix * size + index, (*start[:-2], at, 0, 0)
            key = (weight.name, weight.codes.offset, shape, matrix)
            matrices.setdefault(key, []).append(Piece(number, box[-2], box[-1], start))
    bands = [
        band
        for (_, _, shape, matrix), pieces in matrices.items()
        for band in _bands(requests[pieces[0].request].weight, (shape[-2], shape[-1]), matrix, pieces, batch_bytes)
    ]
    bands.sort(key=lambda band: (band.windows[0].file.name, band.windows[0].offset))
    return bands


class _Geometry(NamedTuple):
    """How one field of one matrix lies in its stored tensor."""

    rows: int
    row_bytes: int
    matrix_bytes: int
    """0 if all matrices of a stack share the field."""
    needed_whole: bool


@lru_cache(maxsize=1024)
def _geometry(encoding: Encoding, matrix: tuple[int, int], batch_bytes: int) -> tuple[list[_Geometry], int]:
    """Each field's geometry, and how many rows of the weight fit a batch."""
    group_index = encoding.field(Role.GROUP_INDEX)
    rows_shuffled = group_index is not None and group_index.cell[ROWS] == 1
    fields, fixed_bytes, bytes_per_row = [], 0, 0.0
    for field in encoding.fields:
        rows, row_bytes = (
            field.extent(ROWS, matrix[0]),
            field.extent(COLUMNS, matrix[1]) * field.dtype.itemsize,
        )
        needed_whole = field.cell[ROWS] == WHOLE or (rows_shuffled and field.role is not Role.CODES)
        shared = encoding.quantized and "e" not in field.axes
        fields.append(_Geometry(rows, row_bytes, 0 if shared else rows * row_bytes, needed_whole))
        if needed_whole:
            fixed_bytes += rows * row_bytes
        else:
            bytes_per_row += rows * row_bytes / matrix[0]
            fixed_bytes += 2 * row_bytes if rows != matrix[0] else 0  # a band may start and end mid-cell
    # What every band needs whole is read again for each, so it must not dwarf the band.
    height = max(1, int(max(batch_bytes - fixed_bytes, fixed_bytes) / bytes_per_row)) if bytes_per_row else matrix[0]
    return fields, height if height >= matrix[0] else height // _ROW_MULTIPLE * _ROW_MULTIPLE or height


def _bands(
    weight: Weight, matrix: tuple[int, int], index: int, pieces: list[Piece], batch_bytes: int
) -> Iterator[Band]:
    encoding = weight.encoding
    geometry, height = _geometry(encoding, matrix, batch_bytes)
    spans = [(piece.rows[0], piece.rows[-1] + 1) for piece in pieces]
    for start, stop in union(spans) if len(spans) > 1 else spans:
        for top in range(start, stop, height):
            bottom = min(top + height, stop)
            inside = pieces if spans == [(top, bottom)] else _clipped(pieces, top, bottom)
            if not inside:
                continue
            windows = []
            for field, (rows, row_bytes, matrix_bytes, needed_whole) in zip(encoding.fields, geometry, strict=True):
                first, last = (0, rows) if needed_whole or bottom - top == matrix[0] else field.stored_rows(top, bottom)
                part = weight.parts[field.part]
                offset = part.offset + index * matrix_bytes + first * row_bytes
                windows.append(Window(part.file, offset, (last - first) * row_bytes, first))
            if bottom - top == 1 and encoding.plain:
                yield from _row_bands(weight, windows[0], inside, batch_bytes)
            else:
                yield Band(weight, matrix, windows, inside)


def _clipped(pieces: list[Piece], top: int, bottom: int) -> list[Piece]:
    clipped = []
    for piece in pieces:
        skipped, rows = within(piece.rows, top, bottom)
        if rows:
            clipped.append(Piece(piece.request, rows, piece.columns, (*piece.start[:-2], skipped, 0)))
    return clipped


def _row_bands(weight: Weight, row: Window, pieces: list[Piece], batch_bytes: int) -> Iterator[Band]:
    """A single row may be a whole huge tensor, so each needed stretch of it becomes a matrix of its own."""
    size = weight.codes.dtype.itemsize
    width = max(1, batch_bytes // size)
    for start, stop in union([(piece.columns[0], piece.columns[-1] + 1) for piece in pieces]):
        for left in range(start, stop, width):
            right, inside = min(left + width, stop), []
            for piece in pieces:
                skipped, columns = within(piece.columns, left, right)
                if columns:
                    local = range(columns.start - left, columns.stop - left, columns.step)
                    inside.append(Piece(piece.request, range(1), local, (*piece.start[:-1], skipped)))
            if inside:
                window = Window(row.file, row.offset + left * size, (right - left) * size, 0)
                yield Band(weight, (1, right - left), [window], inside)


def batches_of(bands: list[Band], batch_bytes: int) -> Iterator[Batch]:
    gathered: list[Band] = []
    total = 0
    for band in bands:
        nbytes = sum([window.nbytes for window in band.windows])
        if gathered and total + nbytes > batch_bytes:
            yield batch_of(gathered)
            gathered, total = [], 0
        gathered.append(band)
        total += nbytes
    if gathered:
        yield batch_of(gathered)


def batch_of(bands: list[Band]) -> Batch:
    reads = merged([window for band in bands for window in band.windows])
    return Batch(bands, reads, reads[-1].staged_at + reads[-1].nbytes)


def merged(windows: list[Window]) -> list[Window]:
    """Stages the windows. Those that touch become one read. No gap is bridged: it would be another rank's bytes."""
    reads: list[Window] = []
    staged = 0
    for window in sorted(windows, key=attrgetter("file.name", "offset")):
        if not reads or reads[-1].file is not window.file or window.offset > reads[-1].offset + reads[-1].nbytes:
            reads.append(Window(window.file, window.offset, 0, 0, staged))
        read = reads[-1]
        window.staged_at = read.staged_at + window.offset - read.offset
        read.nbytes = max(read.nbytes, window.offset + window.nbytes - read.offset)
        staged = read.staged_at + read.nbytes
    return reads
