"""Writing one rank's files of an export. Weights are read and quantized a few rows at a time, to bound the memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from shardload.boxes import ceil_div
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor
from shardload.core.loader import Loader
from shardload.core.memory import huge_buffer
from shardload.errors import CheckpointError
from shardload.exporting.plan import Output
from shardload.formats.encoding import COLUMNS, ROWS, Role
from shardload.kernels.quantize import quantize, spans_rows
from shardload.storage.header import dtype_name
from shardload.storage.writer import TensorWriter

_CHUNK_ELEMENTS = 1 << 20  # enough to hide Python's cost, and it still stays in cache
_ALIGNMENT = 64
TILE_ELEMENTS = 1 << 25
"""Tiles are large, since each tile of a transposed source reads all of its matrix."""
_BATCH_ELEMENTS = 1 << 22


class Tile(NamedTuple):
    """Consecutive rows of an output, or of one matrix of a stack."""

    output: Output
    source: LazyTensor
    matrix: int
    top: int
    measures: bool = False
    """Its values count towards scales that span all rows of the matrix."""
    writes: bool = True
    """False in a first pass, which only measures."""

    @property
    def elements(self) -> int:
        return math.prod(self.source.shape)


def write_files(
    loader: Loader, folder: Path, files: Mapping[str, list[Output]], search: bool, advance: Callable[[int], None]
) -> dict[str, float]:
    """Write the files, and return each quantized weight's relative error. `advance` is told the elements done."""
    batches = {name: list(_batches_of(outputs)) for name, outputs in files.items()}
    own = sum(map(len, batches.values()))
    most = max(loader.comm.gather(own, int))
    nbytes = max((sum(map(_tile_bytes, batch)) for each in batches.values() for batch in each), default=0)
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(max(1, loader.threads // torch.get_num_threads()), "shardload-quantizer")
        stack.callback(pool.shutdown, cancel_futures=True)
        work = _BatchWriter(loader, pool, torch.frombuffer(huge_buffer(nbytes + _ALIGNMENT), dtype=torch.uint8))
        for name, outputs in files.items():
            with TensorWriter(folder / name, [tensor for each in outputs for tensor in each.tensors()]) as writer:
                for output in (each for each in outputs if each.encoding.padded):
                    writer.write(output.stored_name("weight_shape"), torch.tensor(output.source.shape, device="cpu"))
                for batch in batches[name]:
                    work.run(batch, writer)
                    advance(sum(tile.elements for tile in batch if tile.writes))
    # The others may still need what only this rank holds.
    for _ in range(own, most):
        loader.compile([]).run()
    return {name: math.sqrt(work.errors[name] / size) if size else 0.0 for name, size in work.sizes.items()}


class _BatchWriter:
    """Reads a batch of tiles into one buffer, quantizes them on a pool of threads, and writes them."""

    def __init__(self, loader: Loader, pool: ThreadPoolExecutor, buffer: torch.Tensor) -> None:
        self._loader, self._pool, self._buffer = loader, pool, buffer
        self._peaks = torch.empty(0)
        self.errors: dict[str, float] = {}
        self.sizes: dict[str, float] = {}

    def run(self, batch: list[Tile], writer: TensorWriter) -> None:
        regions = self._buffer[: sum(map(_tile_bytes, batch))].split([_tile_bytes(tile) for tile in batch])
        values = [
            region.view(_dtype_of(tile))[: tile.elements].view(tile.source.shape)
            for tile, region in zip(batch, regions, strict=True)
        ]
        pairs = list(zip(batch, values, strict=True))
        self._loader.compile(Copy(into, tile.source) for tile, into in pairs).run()
        for tile, each in pairs:
            if tile.output.encoding.quantized:
                self._quantize(tile, each, writer)
                continue
            if each.is_floating_point() and not (each.amax().isfinite() and each.amin().isfinite()):
                raise _not_finite(tile)
            rows = tile.output.source.shape[-each.ndim] if each.ndim else 0
            writer.write(tile.output.name, each, (tile.matrix * rows + tile.top) * math.prod(each.shape[1:]))

    def _quantize(self, tile: Tile, values: torch.Tensor, writer: TensorWriter) -> None:
        name, multiple = tile.output.name, _row_multiple(tile.output)
        height = max(1, _CHUNK_ELEMENTS // values.shape[1] // multiple) * multiple
        chunks = values.split(height)
        if tile.measures:
            peaks = [chunk.abs().amax(0) for chunk in chunks] + ([self._peaks] if tile.top else [])
            self._peaks = torch.stack(peaks).amax(0)
            if not self._peaks.isfinite().all():
                raise _not_finite(tile)
        if not tile.writes:
            return
        peaks_of_matrix = self._peaks if spans_rows(tile.output.encoding) else None
        work = partial(_write_chunk, tile, writer, peaks_of_matrix)
        for error, size in self._pool.map(work, chunks, range(tile.top, tile.top + len(values), height)):
            self.errors[name], self.sizes[name] = self.errors.get(name, 0) + error, self.sizes.get(name, 0) + size


def _write_chunk(
    tile: Tile, writer: TensorWriter, peaks: torch.Tensor | None, values: torch.Tensor, top: int
) -> tuple[float, float]:
    output = tile.output
    parts, squared_error, squared_size = quantize(values, output.encoding, output.powers_of_two, peaks)
    if not math.isfinite(squared_error + squared_size):
        raise _not_finite(tile) if not values.isfinite().all() else _too_large(tile, values)
    rows, columns = output.source.shape[-2:]
    for field in output.encoding.fields:
        if peaks is None or field.role is Role.CODES or top == 0:
            first = tile.matrix * field.extent(ROWS, rows) + field.extent(ROWS, top)
            writer.write(output.stored_name(field.part), parts[field.part], first * field.extent(COLUMNS, columns))
    return squared_error, squared_size


def _dtype_of(tile: Tile) -> torch.dtype:
    return torch.float32 if tile.output.encoding.quantized else tile.output.encoding.codes.dtype


def _tile_bytes(tile: Tile) -> int:
    return ceil_div(tile.elements * _dtype_of(tile).itemsize, _ALIGNMENT) * _ALIGNMENT


def _not_finite(tile: Tile) -> CheckpointError:
    return CheckpointError(f"{_named(tile)} has a NaN or an infinity, so nothing is exported. Mend the source.")


def _too_large(tile: Tile, values: torch.Tensor) -> CheckpointError:
    return CheckpointError(
        f"{_named(tile)} has a value of {values.abs().max():g}, which is too large to quantize with "
        f"{dtype_name(tile.output.encoding.fields[1].dtype)} scales. Mend the source, or leave it out with `ignore`."
    )


def _named(tile: Tile) -> str:
    stored = " and ".join(list(dict.fromkeys(weight.name for weight in tile.source.sources))[:2])
    return stored if stored == tile.output.name else f"{stored}, for {tile.output.name},"


def _batches_of(outputs: list[Output]) -> Iterator[list[Tile]]:
    """Group the outputs' tiles, so that many small weights are read at once."""
    batch: list[Tile] = []
    elements = 0
    for tile in (tile for output in outputs for tile in _tiles(output)):
        batch.append(tile)
        elements += tile.elements
        if elements >= _BATCH_ELEMENTS:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch


def _tiles(output: Output) -> Iterator[Tile]:
    """Yield an output's tiles. If its scales span several tiles, each comes twice: to measure, then to write."""
    whole, multiple = output.source, _row_multiple(output)
    if not whole.shape:
        yield Tile(output, whole, 0, 0)
        return
    stacked = len(whole.shape) == 3 and (output.encoding.quantized or math.prod(whole.shape[1:]) > _BATCH_ELEMENTS)
    for index, matrix in enumerate(whole.unbind() if stacked else [whole]):
        rows, row_elements = matrix.shape[0], max(1, math.prod(matrix.shape[1:]))
        height = max(1, TILE_ELEMENTS // row_elements // multiple) * multiple
        tiles = [
            Tile(output, matrix.take(0, range(rows)[top : top + height]), index, top) for top in range(0, rows, height)
        ]
        if not spans_rows(output.encoding):
            yield from tiles
        elif len(tiles) == 1:
            yield tiles[0]._replace(measures=True)
        else:
            yield from (tile._replace(measures=True, writes=False) for tile in tiles)
            yield from tiles


def _row_multiple(output: Output) -> int:
    """Return the fewest rows that split no block, and no word that runs down a column."""
    encoding = output.encoding
    return 1 if spans_rows(encoding) else math.lcm(*(each.cell[0] * each.period(0) for each in encoding.fields))
