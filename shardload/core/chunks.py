"""Cutting jobs into *chunks*: the whole stored rows that some jobs on one matrix need, so that none is read twice.

An *address* here is an offset into all files laid end to end, and never into memory.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardload.arrays import divided_up, merge_intervals, positions_within
from shardload.formats.encoding import COLUMNS, MOST_FIELDS, ROWS, WHOLE, Encoding, Role, unquantized
from shardload.kernels.jobs import Operation

_ROW_MULTIPLE = 128  # chunks of such heights split no block, and no word that runs down a column


class Chunks(NamedTuple):
    """The chunks, in storage order. Each array has a row for each chunk and a column for each field."""

    bases: np.ndarray
    """The address of the field's row 0."""
    starts: np.ndarray
    """The address of the first byte that the chunk needs."""
    heights: np.ndarray
    pitches: np.ndarray
    """The bytes of a stored row."""

    @property
    def sizes(self) -> np.ndarray:
        sizes: np.ndarray = self.heights * self.pitches
        return sizes


class _FieldRows(NamedTuple):
    """How a field's stored rows follow from the weight's rows."""

    cell: int
    """How many of the weight's rows share a value."""
    stored_rows: int
    values: int
    """This many values down a column take `stored_rows` rows."""
    row_bytes: int


class _Chunking(NamedTuple):
    """How the jobs of one operation are cut into chunks."""

    axis: int
    height: int
    fields: tuple[_FieldRows, ...]


def cut_into_chunks(
    jobs: np.ndarray, operations: list[Operation], chunk_bytes: int
) -> tuple[np.ndarray, np.ndarray, Chunks]:
    """Cut the jobs where their chunks end. Return the new jobs, each one's chunk, and the chunks."""
    chunkings: dict[_Chunking, int] = {}
    numbers = [
        chunkings.setdefault(_chunking(operation.source, operation.matrix, chunk_bytes), len(chunkings))
        for operation in operations
    ]
    chunking_of = np.array(numbers, np.int64)[jobs["operation"]]
    axis = np.array([chunking.axis for chunking in chunkings], np.int64)[chunking_of]
    height = np.array([chunking.height for chunking in chunkings], np.int64)[chunking_of]
    field_rows = np.array([chunking.fields for chunking in chunkings], np.int64)
    field_rows = field_rows.reshape(-1, MOST_FIELDS, len(_FieldRows._fields))

    # A span is a run of one matrix's rows that jobs need without a gap. Its chunks count from its first row.
    along_axis = (np.arange(len(jobs)), axis)
    first, step, count = jobs["first"][along_axis], jobs["step"][along_axis], jobs["count"][along_axis]
    last = first + (count - 1) * step
    span_of, span_leaders, span_stops = merge_intervals(first, last + 1, chunking_of, jobs["bases"][:, 0])
    span_start = first[span_leaders][span_of]

    # Each job is repeated for each chunk of its span that it reaches. `parent` is the job that a repeat comes from.
    first_chunk = (first - span_start) // height
    chunk_counts = (last - span_start) // height + 1 - first_chunk
    parent = np.arange(len(jobs)).repeat(chunk_counts)
    top = span_start[parent] + (first_chunk[parent] + positions_within(chunk_counts)) * height[parent]
    bottom = np.minimum(top + height[parent], span_stops[span_of[parent]])

    # A repeat keeps its parent's rows from `begin` to `end`. A job with a long step has none in some chunks.
    begin = np.clip(divided_up(top - first[parent], step[parent]), 0, count[parent])
    end = np.clip(divided_up(bottom - first[parent], step[parent]), 0, count[parent])
    has_rows = begin < end
    parent, top, bottom, begin, end = (column[has_rows] for column in (parent, top, bottom, begin, end))
    jobs = jobs.take(parent)
    along_axis = (np.arange(len(parent)), axis[parent])
    jobs["first"][along_axis] += begin * step[parent]
    jobs["place"][along_axis] += begin
    jobs["count"][along_axis] = end - begin

    # Spans are in the order of their matrices' addresses, so this is storage order.
    chunk_of, leaders, _ = merge_intervals(top, top, span_of[parent])
    cell, stored_rows, values, row_bytes = field_rows[chunking_of[parent[leaders]]].transpose(2, 0, 1)
    first_row = top[leaders, None] // cell * stored_rows // values
    stop_row = divided_up(divided_up(bottom[leaders, None], cell) * stored_rows, values)
    bases = jobs["bases"][leaders]
    return jobs, chunk_of, Chunks(bases, bases + first_row * row_bytes, stop_row - first_row, row_bytes)


@lru_cache(maxsize=1024)
def _chunking(encoding: Encoding | None, matrix: tuple[int, int], chunk_bytes: int) -> _Chunking:
    fields = [_FieldRows(WHOLE, 0, 1, 1)] * MOST_FIELDS
    if encoding is None:
        return _Chunking(ROWS, WHOLE, tuple(fields))
    if matrix[ROWS] == 1 and encoding == unquantized(encoding.codes.dtype):
        # A single row is cut along its columns, as if each element were a row.
        itemsize = encoding.codes.dtype.itemsize
        fields[0] = _FieldRows(1, 1, 1, itemsize)
        return _Chunking(COLUMNS, max(1, chunk_bytes // itemsize), tuple(fields))

    fixed_bytes = 0
    bytes_per_row = 0.0
    for field_index, stored in enumerate(encoding.fields):
        rows = stored.extent(ROWS, matrix[ROWS])
        row_bytes = stored.row_bytes(matrix[COLUMNS])
        cell = stored.cell[ROWS]
        is_needed_whole = cell == WHOLE or (encoding.indexed_axis == ROWS and stored.role is not Role.CODES)
        if is_needed_whole:
            fields[field_index] = _FieldRows(WHOLE, rows, 1, row_bytes)
            fixed_bytes += rows * row_bytes
            continue
        period = stored.period(ROWS)
        fields[field_index] = _FieldRows(cell, stored.extent(ROWS, period * cell), period, row_bytes)
        bytes_per_row += rows * row_bytes / matrix[ROWS]
        if rows != matrix[ROWS]:  # a chunk may start and end inside a cell
            fixed_bytes += 2 * row_bytes

    height = WHOLE
    if bytes_per_row:
        # What every chunk needs whole is read again for each, so it must not dwarf the chunk.
        room = max(chunk_bytes - fixed_bytes, fixed_bytes)
        height = max(1, math.floor(room / bytes_per_row))
    if _ROW_MULTIPLE <= height < matrix[ROWS]:
        height -= height % _ROW_MULTIPLE
    return _Chunking(ROWS, height, tuple(fields))
