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
from shardload.core.tiles import batches, row_ranges
from shardload.errors import CheckpointError
from shardload.formats.encoding import ROWS, WHOLE
from shardload.quantize.carrying import Carry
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
        return CheckpointError(f"{self.name} has a NaN or an infinity, so nothing is exported. Fix the source.")


class LoadedTile(NamedTuple):
    tile: Tile
    values: torch.Tensor
    """They last until the next batch is read."""
    reference: dict[str, torch.Tensor]
    """The parts of the reference's matrix, other than its codes, as they are stored."""
    carry: Carry | None = None
    """It takes the place of the values, which are then not read."""


def read_tiles(loader: Loader, outputs: Iterable[Output]) -> Iterator[list[LoadedTile]]:
    """Yield the outputs' tiles in order, several small ones at a time. Every rank must iterate to the end."""
    tiles = (tile for output in outputs for tile in _tiles(output))
    own_batches = list(batches(tiles, lambda tile: tile.elements, _BATCH_ELEMENTS))
    most_batches = max(loader.comm.gather(len(own_batches), int))
    nbytes = max((sum(map(_tile_bytes, batch)) for batch in own_batches), default=0) + _ALIGNMENT
    device = _device_of(own_batches[0] if own_batches else [])
    if device.type == "cpu":
        buffer = torch.frombuffer(huge_buffer(nbytes), dtype=torch.uint8)
    else:
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=device)
    for batch in own_batches:
        loaded, copies = [], []
        start = 0
        for tile in batch:
            memory = buffer[start : start + tile.elements * tile.dtype.itemsize]
            start += _tile_bytes(tile)
            values = memory.view(tile.dtype).view(tile.source.shape)
            carry = Carry(tile.source, tile.output.encoding, device) if tile.output.is_carried else None
            copies += carry.copies if carry else [Copy(values, tile.source)]
            reference = {}
            for part, stored in _reference_parts(tile).items():
                reference[part] = torch.empty(stored.shape, dtype=stored.sources[0].codes.dtype, device=device)
                copies.append(Copy(reference[part], stored))
            loaded.append(LoadedTile(tile, values, reference, carry))
        loader.compile(copies).run()
        yield loaded
    # The others may still need what only this rank holds.
    for _ in range(len(own_batches), most_batches):
        loader.compile([]).run()


def row_multiple(output: Output) -> int:
    """Return the fewest rows that split no block, and no word that runs down a column."""
    fields = with_row_groups(output.encoding).fields if output.encoding.quantized else ()
    return math.lcm(*(field.cell[ROWS] * field.period(ROWS) for field in fields if field.cell[ROWS] != WHOLE))


def _tiles(output: Output) -> Iterator[Tile]:
    whole, encoding = output.source, output.encoding
    multiple = row_multiple(output)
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
        for rows in row_ranges(matrix.shape, TILE_ELEMENTS, multiple):
            yield Tile(output, matrix.take(0, rows), index, rows.start, matrix.shape[0])


def _tile_bytes(tile: Tile) -> int:
    return ceil_div(tile.elements * tile.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def _reference_parts(tile: Tile) -> dict[str, LazyTensor]:
    if (weight := tile.output.reference) is None:
        return {}
    parts = {}
    chunks, _, _ = weight.encoding.matrices(*weight.shape[-2:])
    expert, chunk = divmod(tile.matrix, chunks)
    for field in weight.encoding.fields[1:]:
        part = lazy(unchanged(weight.parts[field.part]))
        if "e" in field.axes:
            part = part.take(0, range(expert, expert + 1))
        if chunks > 1:
            part = part.chunk(chunks, field.axes.index("r"))[chunk]
        parts[field.part] = part
    return parts


def _device_of(tiles: Sequence[Tile]) -> torch.device:
    """Return the GPU that holds this rank's source tensors, if one does. They are then quantized where they are."""
    for tile in tiles:
        file = tile.source.sources[0].codes.file
        held = file.local if isinstance(file, ScatteredFile) else file
        if isinstance(held, TensorFile) and held.tensor.is_cuda:
            return held.tensor.device
    return torch.device("cpu")
