"""Narrowing chunks to the columns that their jobs need, before their bytes cross a bus or a network.

A *window* is a run of one chunk's columns that begins on a whole cell and a whole word of every field. With its rows
laid end to end, it is a stored matrix of its own, which the kernels read like any other.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shardload.arrays import divided_up, merge_intervals
from shardload.core.chunks import Chunks
from shardload.formats.encoding import COLUMNS, MOST_FIELDS, ROWS, WHOLE
from shardload.kernels.jobs import Op, Operation


class Windows(NamedTuple):
    """The windows, in the order of their chunks."""

    chunks: np.ndarray
    lefts: np.ndarray
    widths: np.ndarray
    """This and `lefts` count the weight's columns."""
    skipped: np.ndarray
    kept: np.ndarray
    """This and `skipped` count the bytes of a stored row, and have a column for each field."""

    def sizes(self, chunks: Chunks) -> np.ndarray:
        """Return the bytes of each window and field."""
        sizes: np.ndarray = chunks.heights[self.chunks] * self.kept
        return sizes


class _ColumnUnit(NamedTuple):
    """Where an operation's matrix can be cut."""

    columns: int
    """A window begins at a multiple of this."""
    matrix_width: int
    field_bytes: tuple[int, ...] = (0,) * MOST_FIELDS
    """The bytes of that many columns, or 0 for a field of which every window needs whole rows."""


def find_windows(
    jobs: np.ndarray, operations: list[Operation], chunk_of: np.ndarray, chunks: Chunks
) -> tuple[Windows, np.ndarray]:
    """Return the windows that hold the jobs' columns, and each job's window."""
    units: dict[_ColumnUnit, int] = {}
    numbers = [units.setdefault(_column_unit(operation), len(units)) for operation in operations]
    unit_of = np.array(numbers, np.int64)[jobs["operation"]]
    unit_table = np.array([(unit.columns, unit.matrix_width, *unit.field_bytes) for unit in units], np.int64)
    unit_table = unit_table.reshape(-1, 2 + MOST_FIELDS)

    first, step, count = (jobs[name][:, COLUMNS] for name in ("first", "step", "count"))
    starts = first // unit_table[unit_of, 0]
    stops = divided_up(first + (count - 1) * step + 1, unit_table[unit_of, 0])
    window_of, leaders, stops = merge_intervals(starts, stops, unit_of, chunk_of)
    starts, own_units = starts[leaders], unit_table[unit_of[leaders]]
    columns, matrix_widths, field_bytes = own_units[:, 0], own_units[:, 1], own_units[:, 2:]

    lefts = starts * columns
    widths = np.minimum(stops * columns, matrix_widths) - lefts
    pitches = chunks.pitches[chunk_of[leaders]]
    skipped = starts[:, None] * field_bytes
    kept = np.where(field_bytes, np.minimum(stops[:, None] * field_bytes, pitches) - skipped, pitches)
    return Windows(chunk_of[leaders], lefts, widths, skipped, kept), window_of


def narrow_jobs(
    jobs: np.ndarray,
    operations: list[Operation],
    chunks: Chunks,
    windows: Windows,
    window_of: np.ndarray,
    at: np.ndarray,
) -> None:
    """Make the jobs read their windows, whose fields are staged `at` these bytes. This adds to `operations`."""
    first_rows = (chunks.starts - chunks.bases) // chunks.pitches
    jobs["bases"] = (at - first_rows[windows.chunks] * windows.kept)[window_of]
    jobs["first"][:, COLUMNS] -= windows.lefts[window_of]
    count = len(operations)
    variants, variant_of = np.unique(windows.widths[window_of] * count + jobs["operation"], return_inverse=True)
    numbers = {operation: number for number, operation in enumerate(operations)}
    narrowed = []
    for variant in variants.tolist():
        width, number = divmod(variant, count)
        operation = replace(operations[number], matrix=(operations[number].matrix[ROWS], width))
        narrowed.append(numbers.setdefault(operation, len(numbers)))
    operations[:] = numbers
    jobs["operation"] = np.array(narrowed, np.int64)[variant_of]


@lru_cache(maxsize=1024)
def _column_unit(operation: Operation) -> _ColumnUnit:
    source, (height, width) = operation.source, operation.matrix
    # A single row is read only where it is needed. A group index, or a flat matrix, ties a column to all the others.
    if source is None or height == 1 or operation.op is Op.REGROUP or source.indexed_axis == COLUMNS or source.flat:
        return _ColumnUnit(WHOLE, width)
    is_cut = [field.cell[COLUMNS] != WHOLE for field in source.fields]
    periods = [field.cell[COLUMNS] * field.period(COLUMNS) for field in source.fields if field.cell[COLUMNS] != WHOLE]
    columns = math.lcm(*periods)
    field_bytes = [field.row_bytes(columns) * cut for field, cut in zip(source.fields, is_cut, strict=True)]
    return _ColumnUnit(columns, width, (*field_bytes, *[0] * (MOST_FIELDS - len(field_bytes))))
