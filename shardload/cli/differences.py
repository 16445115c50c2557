"""How far paired weights are apart. Each thread decodes a few tiles of both at a time, so memory is bounded."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardload.boxes import as_region, ceil_div
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor
from shardload.core.loader import run_copies
from shardload.core.memory import huge_buffer
from shardload.core.progress import Advance, Meter
from shardload.core.tiles import batches, bounded_tiles
from shardload.families.config import FLOAT_DTYPES
from shardload.kernels import native
from shardload.ranks.process import thread_share
from shardload.sharding.pairing import ComparedPair, ComparedWeight

_BATCH_BYTES = 32 << 20  # of each checkpoint, for each thread; smaller batches cost more in compiling
_CHUNK_VALUES = 1 << 17  # this bounds the temporaries of plain torch
_MOST_THREADS = 8  # more would only queue for the GIL
_ALIGNMENT = 64
_LEAST_SAFE = 1e-15  # the squares of smaller numbers may underflow in float32


@dataclass
class Difference:
    """Sums over the values of one weight, or of many."""

    squared_error: float = 0.0
    squared_norm: float = 0.0
    """That of the first checkpoint's values."""
    largest: float = 0.0
    non_finite: int = 0
    """The places where either has a NaN or an infinity, and the other does not have the same."""
    shared_non_finite: int = 0

    def add(self, other: "Difference") -> None:
        self.squared_error += other.squared_error
        self.squared_norm += other.squared_norm
        self.largest = max(self.largest, other.largest)
        self.non_finite += other.non_finite
        self.shared_non_finite += other.shared_non_finite

    @property
    def error(self) -> float:
        """The norm of the difference over the norm of the first. It is 0 only if all values are equal."""
        if self.non_finite or (self.largest and not 0 < self.squared_norm < math.inf):
            return math.inf
        if not self.largest:
            return 0.0
        return max(math.sqrt(self.squared_error / self.squared_norm), math.ulp(0.0))


class _ComparedRows(NamedTuple):
    pair: int
    sides: tuple[LazyTensor, ...]
    dtypes: tuple[torch.dtype, ...]

    @property
    def values(self) -> int:
        return math.prod(self.sides[0].shape)

    @property
    def room(self) -> int:
        return ceil_div(self.values * max(dtype.itemsize for dtype in self.dtypes), _ALIGNMENT) * _ALIGNMENT


def measure(pairs: Sequence[ComparedPair], meter: Meter) -> list[Difference]:
    """Return the difference of each pair, whose shapes must be equal."""
    values = sum(math.prod(in_a.values.shape) for in_a, _ in pairs)
    stored_bytes = sum(math.prod(side.values.shape) * _stored_bytes_a_value(side) for pair in pairs for side in pair)
    with meter.counting(values, "Comparing", stored_bytes / max(values, 1)) as advance:
        return _measure_on_threads(pairs, advance)


def _measure_on_threads(pairs: Sequence[ComparedPair], advance: Advance) -> list[Difference]:
    differences = [Difference() for _ in pairs]
    threads = min(thread_share(), _MOST_THREADS)
    pending: deque[tuple[list[_ComparedRows], Future[list[Difference]]]] = deque()
    comparer = _Comparer()

    def collect(most_pending: int) -> None:
        while len(pending) > most_pending:
            tiles, future = pending.popleft()
            for tile, difference in zip(tiles, future.result(), strict=True):
                differences[tile.pair].add(difference)
            advance(sum(tile.values for tile in tiles))

    in_storage_order = sorted(range(len(pairs)), key=lambda number: _place_of(pairs[number][0].stored))
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # the pool fills the cores
        pool = ThreadPoolExecutor(threads, "shardload-comparer")
        stack.callback(pool.shutdown, cancel_futures=True)
        all_tiles = (tile for number in in_storage_order for tile in _tiles(number, pairs[number]))
        for tiles in batches(all_tiles, lambda tile: tile.room, _BATCH_BYTES):
            pending.append((tiles, pool.submit(comparer.compare, tiles)))
            collect(2 * threads)
        collect(0)
    return differences


def _place_of(weight: Weight) -> tuple[str, int]:
    return weight.codes.file.name, weight.codes.offset


def _tiles(number: int, pair: ComparedPair) -> Iterator[_ComparedRows]:
    dtypes = _dtype_of(pair[0].stored, pair[1].stored), _dtype_of(pair[1].stored, pair[0].stored)
    sides = tuple(side.values for side in pair)
    # A cut along the stored columns would read all rows for every tile.
    if len(sides[0].shape) > 1 and _has_swapped_axes(max(pair, key=_stored_bytes_a_value)):
        sides = tuple(side.transpose(-2, -1) for side in sides)
    most = _BATCH_BYTES // max(dtype.itemsize for dtype in dtypes)
    if math.prod(sides[0].shape) > most:
        for box in bounded_tiles(sides[0].shape, most):
            yield _ComparedRows(number, tuple(side.region(as_region(box)) for side in sides), dtypes)
    elif all(sides[0].shape):
        yield _ComparedRows(number, sides, dtypes)


def _dtype_of(weight: Weight, other: Weight) -> torch.dtype:
    """A quantized weight is rounded as the other is stored, so that it equals an unquantized copy of itself."""
    if not weight.encoding.quantized:
        return weight.encoding.codes.dtype
    stored = other.encoding.codes.dtype
    return stored if not other.encoding.quantized and stored in FLOAT_DTYPES.values() else torch.float32


def _stored_bytes_a_value(side: ComparedWeight) -> float:
    return side.stored.stored_bytes / max(1, math.prod(side.stored.shape))


def _has_swapped_axes(side: ComparedWeight) -> bool:
    """Return whether the rows of the values are the columns in the file."""
    swapped = any(piece.axes[-2] == len(side.stored.shape) - 1 for piece in side.values.pieces)
    return swapped != side.stored.encoding.transposed


class _Comparer(threading.local):
    """Each thread has buffers of its own."""

    def __init__(self) -> None:
        self._buffers = [torch.frombuffer(huge_buffer(_BATCH_BYTES), dtype=torch.uint8) for _ in range(2)]

    def compare(self, tiles: list[_ComparedRows]) -> list[Difference]:
        decoded, copies, start = [], [], 0
        for tile in tiles:
            flat_sides = []
            for buffer, dtype, side in zip(self._buffers, tile.dtypes, tile.sides, strict=True):
                flat = buffer[start : start + tile.room].view(dtype)[: tile.values]
                copies.append(Copy(flat.view(side.shape), side))
                flat_sides.append(flat)
            decoded.append(flat_sides)
            start += tile.room
        run_copies(copies, threads=1)
        return [_difference(*sides) for sides in decoded]


def _difference(a: torch.Tensor, b: torch.Tensor) -> Difference:
    """The C kernel's sums count only if float32 could hold the squares of the values."""
    if sums := native.compare(a, b):
        error, norm, largest = sums
        if math.isfinite(error + norm) and (largest == 0 or min(largest, math.sqrt(norm)) > _LEAST_SAFE):
            return Difference(error, norm, largest)
    difference = Difference()
    for chunks in zip(a.split(_CHUNK_VALUES), b.split(_CHUNK_VALUES), strict=True):
        difference.add(_carefully(*chunks))
    return difference


def _carefully(a: torch.Tensor, b: torch.Tensor) -> Difference:
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    first, second = a.to(wide), b.to(wide)
    finite = first.isfinite() & second.isfinite()
    shared = int((~finite & ((first == second) | (first.isnan() & second.isnan()))).sum())
    change = (second - first).abs().where(finite, 0)
    if not (a.is_floating_point() or a.is_complex()) and a.dtype == b.dtype:
        change = change.maximum((a != b).double())  # float64 may round two large integers alike
    error = change.square().sum().item()
    norm = first.abs().where(finite, 0).square().sum().item()
    return Difference(error, norm, change.max().item(), int((~finite).sum()) - shared, shared)
