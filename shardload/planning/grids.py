"""Whether packed weights can be cut where a layout cuts them, and the finer grids on which they can."""

import math
from collections.abc import Iterable

from shardload.boxes import Region
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.formats.encoding import WHOLE, Encoding, Grids


def cuts_inside_cells(weight: Weight, region: Region) -> list[tuple[int, int]]:
    """Each cut that splits a group or a block, as its axis (-2 or -1) and its index."""
    encoding = weight.encoding
    # Shuffled groups are scattered along their axis, so every rank gets all of them.
    if not encoding.quantized or encoding.shuffled:
        return []
    return [
        (axis, index)
        for axis, cell in zip((-2, -1), encoding.cell, strict=True)
        for run in region[axis]
        for index in (run.start, run.stop)
        if run and cell != WHOLE and index % cell and index != weight.shape[axis]
    ]


def split_cell(weight: Weight, cut: tuple[int, int], ways_out: Iterable[str]) -> LayoutError:
    axis, index = cut
    return LayoutError(
        f"{weight.name} {weight.shape} would be cut at {index} along axis {len(weight.shape) + axis}, inside a "
        f"{'group' if 1 in weight.encoding.cell else 'block'} of {weight.encoding.cell[axis]} that shares a scale "
        f"({weight.format}), so it cannot stay packed. Use {', or '.join(ways_out)}."
    )


def finer_grids(cuts: Iterable[tuple[Weight, tuple[int, int]]]) -> Grids:
    """One grid for all weights that have the same, so that one config still describes them."""
    grids: dict[tuple[int, int], tuple[int, int]] = {}
    for weight, (axis, index) in cuts:
        cell = weight.encoding.cell
        sizes = list(grids.get(cell, cell))
        sizes[axis] = math.gcd(sizes[axis], index)
        # Kernels for square blocks take one size.
        grids[cell] = (sizes[axis],) * 2 if cell[0] == cell[1] else (sizes[0], sizes[1])
    return grids


def cell_on(grids: Grids, encoding: Encoding) -> tuple[int, int]:
    return encoding.cell if encoding.fixed_grid or encoding.shuffled else grids.get(encoding.cell, encoding.cell)
