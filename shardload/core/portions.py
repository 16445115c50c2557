"""Sharing out the reading of some stored rows among the ranks that can read them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from shardload.arrays import divided_up, interval_of
from shardload.boxes import Region, Shape, ceil_div, region_shape
from shardload.core.needs import ADDRESS, HEIGHT, PITCH, Ranks
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile

PORTION = np.dtype(
    [(name, np.int64) for name in ("reader", "piece", "top", "height", "left", "width", "copy", "offset", "pitch")]
)
"""The rectangle of a piece that one rank reads. The last three say where it lies in that rank's copy of the file."""


class SharedFile(NamedTuple):
    """One copy of a file, and the ranks that can read it."""

    file: File
    owners: Ranks
    regions: dict[Region, Ranks]
    """For a tensor that no rank has whole."""

    @property
    def readable(self) -> File:
        """What a rank reads its portions from."""
        return self.file.local if isinstance(self.file, ScatteredFile) else self.file


class Copies:
    """The copies of all files, end to end in one address space."""

    def __init__(self, copies: Sequence[SharedFile]) -> None:
        self.listed = copies
        extents = [copy.file.size + 1 for copy in copies[:-1]]
        self.starts = np.array(list(accumulate(extents, initial=0)), np.int64)

    def numbers_at(self, addresses: np.ndarray) -> np.ndarray:
        return interval_of(addresses, self.starts)

    def portions(self, pieces: np.ndarray, readers: Mapping[Ranks, Ranks], share_bytes: int, turn: int) -> np.ndarray:
        """Divide pieces, which are one field's rows of a chunk. The portions are in the order of their readers.

        `readers` has the ranks that may read for each set of holders. Each `turn` takes the next ones, and enough of
        them that none reads much more than `share_bytes`.
        """
        numbers = self.numbers_at(pieces[:, ADDRESS])
        offsets = pieces[:, ADDRESS] - self.starts[numbers]
        whole: dict[Ranks, list[int]] = {}
        scattered = []
        for piece, number in enumerate(numbers.tolist()):
            file, owners, regions = self.listed[number]
            if owners or not isinstance(file, ScatteredFile):
                whole.setdefault(owners, []).append(piece)
                continue
            extent = int(offsets[piece]), int(pieces[piece, HEIGHT]), int(pieces[piece, PITCH])
            for region, holders in regions.items():
                for *rectangle, offset, pitch in _held_rectangles(file, region, *extent):
                    (reader,) = _in_turn(readers[holders], 1, turn)
                    scattered.append((reader, piece, *rectangle, number, offset, pitch))
        tables = [np.array(scattered, PORTION)]
        for owners, members in whole.items():
            total = int((pieces[members, HEIGHT] * pieces[members, PITCH]).sum())
            chosen = _in_turn(readers[owners], ceil_div(total, share_bytes), turn)
            table = _equal_shares(pieces, np.array(members), chosen)
            table["copy"] = numbers[table["piece"]]
            table["offset"] = offsets[table["piece"]] + table["top"] * table["pitch"]
            tables.append(table)
        portions = np.concatenate(tables)
        return portions[np.lexsort((portions["piece"], portions["reader"]))]


def _equal_shares(pieces: np.ndarray, members: np.ndarray, readers: Ranks) -> np.ndarray:
    """Lay some pieces end to end, and give each reader the rows that begin in its share of their bytes."""
    heights, pitches = pieces[members, HEIGHT], pieces[members, PITCH]
    stops = (heights * pitches).cumsum()
    bounds = stops[-1] * np.arange(len(readers) + 1) // len(readers)
    rows_before = divided_up(bounds[:, None] - (stops - heights * pitches), pitches).clip(0, heights)
    own_heights = np.diff(rows_before, axis=0)
    shares, positions = own_heights.nonzero()
    table = np.zeros(len(shares), PORTION)
    table["reader"] = np.array(readers)[shares]
    table["piece"] = members[positions]
    table["top"] = rows_before[shares, positions]
    table["height"] = own_heights[shares, positions]
    table["width"] = table["pitch"] = pitches[positions]
    return table


def _held_rectangles(
    file: ScatteredFile, region: Region, offset: int, height: int, pitch: int
) -> Iterator[tuple[int, int, int, int, int, int]]:
    """Yield the top, height, left and width of what a region has of some rows, with its own offset and pitch."""
    shape = file.shape
    size = file.size // math.prod(file.shape)
    row_axes = [axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) * size == pitch]
    if not row_axes or offset % pitch:  # the rows are none of the tensor's own, so each goes by itself
        for row in range(height):
            first = (offset + row * pitch) // size
            for start, stop in _flat_runs(shape, region, first, first + pitch // size):
                width = (stop - start) * size
                yield row, 1, (start - first) * size, width, file.bytes_before(region, start * size), width
        return
    axis = row_axes[0]
    first = offset // pitch
    own_pitch = math.prod(region_shape(region[axis:])) * size
    row_runs = _flat_runs(shape[:axis], region[:axis], first, first + height)
    for (top, bottom), (left, right) in product(row_runs, _flat_runs(shape[axis:], region[axis:], 0, pitch // size)):
        own_offset = file.bytes_before(region, top * pitch + left * size)
        yield top - first, bottom - top, left * size, (right - left) * size, own_offset, own_pitch


def _flat_runs(shape: Shape, region: Region, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield the runs of a region's elements that lie in [start, stop) of the flattened whole."""
    if not shape:
        yield 0, 1
        return
    inner = math.prod(shape[1:])
    has_all_inner = region_shape(region[1:]) == shape[1:]
    for run in region[0]:
        first, last = max(start, run.start * inner), min(stop, run.stop * inner)
        if first >= last:
            continue
        if has_all_inner:
            yield first, last
            continue
        for base in range(first // inner * inner, last, inner):
            for left, right in _flat_runs(shape[1:], region[1:], max(0, first - base), min(inner, last - base)):
                yield base + left, base + right


def _in_turn(ranks: Ranks, count: int, turn: int) -> Ranks:
    """Return `count` of the ranks, in rank order. Each turn takes the next ones."""
    if count >= len(ranks):
        return ranks
    first = turn * count % len(ranks)
    wrapped = max(0, first + count - len(ranks))
    return (*ranks[:wrapped], *ranks[first : first + count])
