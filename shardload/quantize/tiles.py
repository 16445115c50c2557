"""Reading an export's weights a few rows at a time, to bound the memory, with the reference's parts beside them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardload.boxes import ceil_div
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, lazy
from shardload.core.loader import Loader
from shardload.core.memory import huge_buffer
from shardload.core.quantized import unchanged
from shardload.errors import CheckpointError
from shardload.formats.encoding import ROWS, WHOLE
from shardload.quantize.output import Output
from shardload.quantize.quantize import with_row_groups
from shardload.storage.memory import ScatteredFile, TensorFile

TILE_ELEMENTS = 1 << 24
"""Tiles are large, since each tile of a transposed source reads all of its matrix."""
_BATCH_ELEMENTS = 1 << 23
_ALIGNMENT = 64


class Tile(NamedTuple):
    """Consecutive rows of an output, or of one of its matrices or chunks, as the quantizer works on them."""

    output: Output
    source: LazyTensor
    matrix: int
    top: int
    rows: int
    """Of the whole matrix."""

    @property
    def elements(self) -> int:
        return math.prod(self.source.shape)

    @property
    def dtype(self) -> torch.dtype:
        if not self.output.encoding.quantized:
            return self.output.encoding.codes.dtype
        return torch.bfloat16 if self.output.source_dtype == torch.bfloat16 else torch.float32

    @property
    def name(self) -> str:
        """What errors call it."""
        stored = " and ".join(list(dict.fromkeys(weight.name for weight in self.source.sources))[:2])
        return stored if stored == self.output.name else f"{stored}, for {self.output.name},"

    def not_finite(self) -> CheckpointError:
        return CheckpointError(f"{self.name} has a NaN or an infinity, so nothing is exported. Mend the source.")


class LoadedTile(NamedTuple):
    tile: Tile
    values: torch.Tensor
    """They last until the next batch is read."""
    reference: dict[str, torch.Tensor]
    """The parts of the reference's matrix, other than its codes, as they are stored."""


def read_tiles(loader: Loader, outputs: Iterable[Output]) -> Iterator[list[LoadedTile]]:
    """Yield the outputs' tiles in order, several small ones at a time. Every rank must iterate to the end."""
    batches = list(_batches(tile for output in outputs for tile in _tiles(output)))
    most = max(loader.comm.gather(len(batches), int))
    nbytes = max((sum(map(_tile_bytes, batch)) for batch in batches), default=0) + _ALIGNMENT
    if (device := _device_of(batches)).type == "cpu":
        buffer = torch.frombuffer(huge_buffer(nbytes), dtype=torch.uint8)
    else:
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=device)
    for batch in batches:
        loaded, copies, start = [], list[Copy](), 0
        for tile in batch:
            values = (
                buffer[start : start + tile.elements * tile.dtype.itemsize].view(tile.dtype).view(tile.source.shape)
            )
            parts = _reference_parts(tile)
            tensors = {
                part: torch.empty(each.shape, dtype=each.sources[0].codes.dtype, device=device)
                for part, each in parts.items()
            }
            copies += Copy(values, tile.source), *map(Copy, tensors.values(), parts.values())
            loaded.append(LoadedTile(tile, values, tensors))
            start += _tile_bytes(tile)
        loader.compile(copies).run()
        yield loaded
    # The others may still need what only this rank holds.
    for _ in range(len(batches), most):
        loader.compile([]).run()


def row_multiple(output: Output) -> int:
    """Return the fewest rows that split no block, and no word that runs down a column."""
    fields = with_row_groups(output.encoding).fields if output.encoding.quantized else ()
    return math.lcm(*(each.cell[ROWS] * each.period(ROWS) for each in fields if each.cell[ROWS] != WHOLE))


def _tiles(output: Output) -> Iterator[Tile]:
    whole, multiple, encoding = output.source, row_multiple(output), output.encoding
    if not whole.shape:
        yield Tile(output, whole, 0, 0, 0)
        return
    if encoding.quantized and with_row_groups(encoding).transposed:
        whole = whole.transpose(-1, -2)
    stacked = len(whole.shape) == 3 and (encoding.quantized or math.prod(whole.shape[1:]) > _BATCH_ELEMENTS)
    matrices = whole.unbind() if stacked else [whole]
    if encoding.chunk_rows:
        matrices = [chunk for matrix in matrices for chunk in matrix.split(encoding.chunk_rows)]
    for index, matrix in enumerate(matrices):
        rows, row_elements = matrix.shape[0], max(1, math.prod(matrix.shape[1:]))
        height = max(1, TILE_ELEMENTS // row_elements // multiple) * multiple
        for top in range(0, rows, height):
            yield Tile(output, matrix.take(0, range(rows)[top : top + height]), index, top, rows)


def _batches(tiles: Iterable[Tile]) -> Iterator[list[Tile]]:
    batch: list[Tile] = []
    elements = 0
    for tile in tiles:
        batch.append(tile)
        elements += tile.elements
        if elements >= _BATCH_ELEMENTS:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch


def _tile_bytes(tile: Tile) -> int:
    return ceil_div(tile.elements * tile.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def _reference_parts(tile: Tile) -> dict[str, LazyTensor]:
    if (weight := tile.output.reference) is None:
        return {}
    parts, (chunks, _, _) = {}, weight.encoding.matrices(*weight.shape[-2:])
    expert, chunk = divmod(tile.matrix, chunks)
    for field in weight.encoding.fields[1:]:
        part = lazy(unchanged(weight.parts[field.part]))
        part = part.take(0, range(expert, expert + 1)) if "e" in field.axes else part
        parts[field.part] = part.chunk(chunks, field.axes.index("r"))[chunk] if chunks > 1 else part
    return parts


def _device_of(batches: Sequence[Sequence[Tile]]) -> torch.device:
    """Return the GPU that holds this rank's source tensors, if one does. They are then quantized where they are."""
    files = (tile.source.sources[0].codes.file for batch in batches[:1] for tile in batch)
    held = (each.local if isinstance(each, ScatteredFile) else each for each in files)
    return next(
        (each.tensor.device for each in held if isinstance(each, TensorFile) and each.tensor.is_cuda),
        torch.device("cpu"),
    )
