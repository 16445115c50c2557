"""Sharing an export out: to ranks, then to files, then to tiles and steps of a bounded size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardload.core.lazy import LazyTensor
from shardload.exporting.plan import Output
from shardload.kernels.quantize import spans_rows

TILE_ELEMENTS = 1 << 25
"""Large, since a tile of a transposed source reads all of its matrix."""
_STEP_ELEMENTS = 1 << 22


class Tile(NamedTuple):
    """Consecutive rows of an output, or of one matrix of a stack."""

    output: Output
    source: LazyTensor
    matrix: int
    top: int
    measures: bool = False
    """Its columns' peaks count towards scales that span the matrix."""
    writes: bool = True


def files_by_rank(outputs: list[Output], ranks: int, file_bytes: int) -> list[dict[str, list[Output]]]:
    """Contiguous shares of about as many elements each. Only a weight that is larger alone makes a file larger."""
    total, done = sum(each.elements for each in outputs) + 1, 0
    files: list[tuple[int, list[Output]]] = []
    filled = 0
    for output in outputs:
        rank, nbytes = (done + output.elements // 2) * ranks // total, sum(each.nbytes for each in output.tensors())
        if not files or files[-1][0] != rank or filled + nbytes > file_bytes:
            files.append((rank, []))
            filled = 0
        files[-1][1].append(output)
        done, filled = done + output.elements, filled + nbytes
    shares: list[dict[str, list[Output]]] = [{} for _ in range(ranks)]
    for number, (rank, members) in enumerate(files, start=1):
        shares[rank][f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"] = (
            members
        )
    return shares


def row_multiple(output: Output) -> int:
    """Rows that split no block, and no word that runs down a column."""
    encoding = output.encoding
    return 1 if spans_rows(encoding) else math.lcm(*(each.cell[0] * each.period(0) for each in encoding.fields))


def steps_of(outputs: list[Output]) -> Iterator[list[Tile]]:
    step: list[Tile] = []
    elements = 0
    for tile in (tile for output in outputs for tile in _tiles(output)):
        step.append(tile)
        elements += math.prod(tile.source.shape)
        if elements >= _STEP_ELEMENTS:
            yield step
            step, elements = [], 0
    if step:
        yield step


def _tiles(output: Output) -> Iterator[Tile]:
    whole, multiple = output.source, row_multiple(output)
    if not whole.shape:
        yield Tile(output, whole, 0, 0)
        return
    stacked = len(whole.shape) == 3 and (output.encoding.quantized or math.prod(whole.shape[1:]) > _STEP_ELEMENTS)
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
