"""The scales and zero points that a destination was loaded with: from its checkpoint's files, or as it holds them."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from shardload.boxes import ceil_div
from shardload.core.quantized import QuantizedTensor
from shardload.core.tiles import batches
from shardload.errors import CheckpointError
from shardload.formats.encoding import GRID_ROLES, Field, Role
from shardload.quantize.axes import with_row_groups
from shardload.quantize.references import BATCH_BYTES, FileRange, fields_with, matrix_numbers
from shardload.storage.fetching import read_ranges
from shardload.storage.header import StoredTensor
from shardload.sync.requested_weight import Sink

_ROLES = (*GRID_ROLES, Role.GLOBAL_SCALE)
_AS_LOADED: WeakKeyDictionary[torch.UntypedStorage, dict[object, torch.Tensor]] = WeakKeyDictionary()
"""Copies of the parts that a destination held before its first sync, so that a later sync gives the same bits."""


class GridAccess(NamedTuple):
    """How one rank can get at a weight's reference."""

    checksum: int | None = None
    """Of the files' bytes, if it can read them. Destinations of different checkpoints differ in it."""
    is_elsewhere: bool = False
    """Other ranks read the files for it."""
    is_held: bool = False
    """Its destination holds the scales of its own boxes."""


class HeldGrids(NamedTuple):
    """The grids of the boxes of `weight` that some packed sinks hold."""

    weight: QuantizedTensor
    sinks: Sequence[Sink]

    def ranges(self, matrix: int, roles: Sequence[Role]) -> list[FileRange]:
        return []

    def numbers(self, matrix: int, roles: Sequence[Role], contents: Iterator[bytes]) -> list[torch.Tensor]:
        encoding, numbers = self.weight.encoding, []
        for field in fields_with(encoding, roles):
            cell = encoding.oriented(field.cell)
            grid = torch.zeros(*map(ceil_div, self.weight.shape[-2:], cell), dtype=torch.float32, device="cpu")
            for sink in self.sinks:
                if len(self.weight.shape) == 2 or matrix in sink.piece.box[0]:
                    _fill(grid, cell, sink, field.role, matrix)
            numbers.append(grid.T if with_row_groups(encoding).transposed else grid)
        return numbers


def access_to(weights: Mapping[int, QuantizedTensor], sinks: Mapping[int, list[Sink]]) -> dict[int, GridAccess]:
    """Return how this rank gets at each of some references. Both arguments have the same keys."""
    visible, elsewhere = {}, set()
    for index, weight in weights.items():
        parts = [weight.parts[field.part] for field in fields_with(weight.encoding, _ROLES)]
        if all(isinstance(part, StoredTensor) for part in parts):
            if all(part.file.visible for part in parts):
                visible[index] = parts
            else:
                elsewhere.add(index)
    checksums = dict(_checksums(visible))
    access = {}
    for index, weight in weights.items():
        if index in checksums:
            access[index] = GridAccess(checksums[index])
        else:
            is_held = all(_holds_grid(sink, weight) for sink in sinks[index])
            access[index] = GridAccess(None, index in elsewhere, is_held)
    return access


def _checksums(parts: Mapping[int, list[StoredTensor]]) -> Iterator[tuple[int, int]]:
    for batch in batches(parts, lambda index: sum(part.nbytes for part in parts[index]), BATCH_BYTES):
        ranges = [(part.file, part.offset, part.nbytes) for index in batch for part in parts[index]]
        try:
            contents = iter(read_ranges(ranges))
        except CheckpointError:  # the files have been deleted or replaced since the load
            continue
        for index in batch:
            yield index, zlib.crc32(b"".join([next(contents) for _ in parts[index]]))


def _holds_grid(sink: Sink, weight: QuantizedTensor) -> bool:
    dst = sink.dst
    if not isinstance(dst, QuantizedTensor) or weight.encoding.shuffled or None in sink.piece.axes[-2:]:
        return False
    held_roles = {field.role for field in dst.encoding.fields if field.part in dst.parts}
    return held_roles >= {field.role for field in fields_with(weight.encoding, _ROLES)}


def _fill(grid: torch.Tensor, cell: tuple[int, ...], sink: Sink, role: Role, matrix: int) -> None:
    """Put what a sink holds of one matrix's field into `grid`, which has the weight's own axes."""
    dst, piece = sink
    field: Field = dst.encoding.field(role)
    part = _as_loaded(dst.parts[field.part])
    if "e" in field.axes:
        part = part[piece.place[0][0 if piece.axes[0] is None else piece.box[0].index(matrix)]]
    held = matrix_numbers(dst, field, part)
    if with_row_groups(dst.encoding).transposed:
        held = held.T
    held_rows, held_columns = map(_cell_indices, piece.place[-2:], dst.encoding.oriented(field.cell))
    rows, columns = map(_cell_indices, piece.box[-2:], cell)
    is_turned = piece.axes[-1] != len(piece.box) - 1
    if is_turned:
        held, held_rows, held_columns = held.T, held_columns, held_rows
    down, across = _first_of_each(rows), _first_of_each(columns)
    grid[rows[down, None], columns[across]] = held[held_rows[down, None], held_columns[across]]


def _cell_indices(indices: range, size: int) -> torch.Tensor:
    return torch.arange(indices.start, indices.stop, indices.step, device="cpu") // size


def _first_of_each(cells: torch.Tensor) -> torch.Tensor:
    """Return the position at which each run of equal numbers begins."""
    return cells.diff(prepend=cells[:1] - 1).nonzero()[:, 0]


def _as_loaded(part: torch.Tensor) -> torch.Tensor:
    copies = _AS_LOADED.setdefault(part.untyped_storage(), {})
    key = part.storage_offset(), part.shape, part.stride(), part.dtype
    if key not in copies:
        copies[key] = part.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copies[key]
