"""How `staging_bytes` limits a slab and a step, and which steps still have room."""

from typing import NamedTuple

import numpy as np

from shardload.quantize.geometry import WeightGeometry

GPU_STAGING_BYTES = 512 << 20  # a GPU needs large tiles to hide its launches
SENT, RECEIVED, RELAYED = range(3)
"""A rank has `step_bytes` for each of these directions in each step."""
Usage = dict[tuple[int, int, int], int]
"""The bytes that one slab takes, by direction, rank, and the number of steps after the slab's first."""


class Budget(NamedTuple):
    """How `staging_bytes` is divided.

    Two steps are under way at once, and each may send, receive and relay a tenth of it. The rest is for the tiles of
    the threads that quantize.
    """

    total: int

    @property
    def step_bytes(self) -> int:
        return max(1, self.total // 10)

    @property
    def tile_elements(self) -> int:
        """The most values that are quantized at once. Each thread needs up to 12 bytes for each."""
        return max(1, self.total // 64)

    def slab_elements(self, geometry: WeightGeometry) -> int:
        if geometry.is_quantized:
            return self.tile_elements
        return max(1, self.step_bytes // 2 // geometry.encoding.codes.dtype.itemsize)


class StepLedger:
    """The bytes that are reserved so far. It has a row for each step, and a column for each direction and rank."""

    def __init__(self, world_size: int, step_bytes: int) -> None:
        self._world_size = world_size
        self._step_bytes = step_bytes
        self._reserved = np.zeros((64, 3 * world_size), np.int64)
        self._first_free = np.zeros(3 * world_size, np.int64)
        """For each column, the step at which the search for room begins."""

    def reserve(self, usage: Usage, count: int) -> list[int]:
        """Reserve the earliest room for `count` slabs that each have this usage. Return the first step of each."""
        directions, ranks, delays = np.array(list(usage)).T
        columns = directions * self._world_size + ranks
        # A slab that is too large has a step to itself.
        sizes = np.array(list(usage.values())).clip(1, self._step_bytes)
        start = max(0, (self._first_free[columns] - delays).max())
        window = count + 4
        steps: list[int] = []
        while len(steps) < count:
            candidates = np.arange(start, start + window)
            while candidates[-1] + delays.max() >= len(self._reserved):
                self._reserved = np.concatenate([self._reserved, np.zeros_like(self._reserved)])
            entries = candidates[:, None] + delays, columns
            slabs_that_fit = ((self._step_bytes - self._reserved[entries]) // sizes).min(1)
            placed_so_far = slabs_that_fit.cumsum().clip(max=count - len(steps))
            placed = np.diff(placed_so_far, prepend=0)
            self._reserved[entries] += placed[:, None] * sizes
            steps += candidates.repeat(placed).tolist()
            start += window
            window *= 2
        # Only the busiest columns were filled up to here. The others may still take other slabs earlier.
        busiest = sizes == sizes.max()
        self._first_free[columns[busiest]] = steps[-1] + delays[busiest]
        return steps
