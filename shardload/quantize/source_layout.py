"""Which ranks hold which boxes of each source weight."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise, product

import numpy as np

from shardload.boxes import Region, Runs, Shape
from shardload.checkpoint.weight import Weight
from shardload.errors import LayoutError
from shardload.quantize.box_math import BoxIndex
from shardload.quantize.source_reader import SourceReader
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once

RankSet = tuple[int, ...]


class ShardMap:
    """The shards of a source weight: boxes that cover it without overlap, and the ranks that hold each."""

    def __init__(self, index: BoxIndex, holders: list[RankSet]) -> None:
        self.index = index
        self.holders = holders


class SourceLayout:
    """Every rank must create it. Each tells the others which region of each weight it holds."""

    def __init__(self, comm: Communicator, weights: Iterable[Weight], reader: SourceReader) -> None:
        self.weights = list(weights)
        self.weight_ids = {weight.name: weight_id for weight_id, weight in enumerate(self.weights)}
        """Messages name a source weight by its position in `weights`."""
        # Many weights have the same region, so a rank sends its distinct regions and an index for each weight.
        regions: dict[Region | None, int] = {}
        region_ids = [regions.setdefault(reader.held_region(weight), len(regions)) for weight in self.weights]
        message = list(regions), np.array(region_ids, np.int32).tobytes()
        messages = gather_once(comm, message, tuple[list[Region | None], bytes])
        self._regions_by_rank = [distinct for distinct, _ in messages]
        self._region_ids = np.stack([np.frombuffer(ids, np.int32) for _, ids in messages], 1)
        """It has a row for each weight, and a column for each rank."""
        self._shard_maps: dict[tuple[Shape, bytes], ShardMap] = {}
        self._shard_maps_by_id: dict[int, ShardMap] = {}

    def shard_map(self, weight_id: int) -> ShardMap:
        """Return who holds what of a weight. Weights that are held alike share the result."""
        if weight_id in self._shard_maps_by_id:
            return self._shard_maps_by_id[weight_id]
        weight = self.weights[weight_id]
        region_ids = self._region_ids[weight_id]
        key = weight.shape, region_ids.tobytes()
        if key not in self._shard_maps:
            ranks = zip(self._regions_by_rank, region_ids.tolist(), strict=True)
            self._shard_maps[key] = _shard_map(weight, [regions[region_id] for regions, region_id in ranks])
        return self._shard_maps_by_id.setdefault(weight_id, self._shard_maps[key])


def _shard_map(weight: Weight, region_by_rank: list[Region | None]) -> ShardMap:
    """Cut a weight into a grid at the edges of all ranks' regions, so that a rank holds all of a box or none of it."""
    ranks_by_region: dict[Region, list[int]] = {}
    for rank, region in enumerate(region_by_rank):
        if region is not None and all(any(runs) for runs in region):
            ranks_by_region.setdefault(region, []).append(rank)

    edges_by_axis, intervals_by_axis = [], []
    for axis, size in enumerate(weight.shape):
        edges = {0, size}
        for region in ranks_by_region:
            for run in region[axis]:
                edges.update((run.start, run.stop))
        edges_by_axis.append(sorted(edges))
        intervals_by_axis.append([range(start, stop) for start, stop in pairwise(edges_by_axis[-1])])

    grid = product(*[range(len(intervals)) for intervals in intervals_by_axis])
    holders_at: dict[tuple[int, ...], list[int]] = {position: [] for position in grid}
    for region, ranks in ranks_by_region.items():
        for position in product(*map(_intervals_covered, region, edges_by_axis)):
            holders_at[position] += ranks

    boxes = list(product(*intervals_by_axis))
    for box, ranks in zip(boxes, holders_at.values(), strict=True):
        if not ranks:
            bounds = [(indices.start, indices.stop) for indices in box]
            raise LayoutError(
                f"No rank of the group holds {bounds} of {weight.name}. Pass a `group` with all ranks that hold a "
                "part of it. A quantized weight must be whole on one of them."
            )
    return ShardMap(BoxIndex(boxes), [tuple(sorted(ranks)) for ranks in holders_at.values()])


def _intervals_covered(runs: Runs, edges: list[int]) -> list[int]:
    """Return the indices of the intervals between `edges` that `runs` cover."""
    covered: list[int] = []
    for run in runs:
        covered += range(bisect_left(edges, run.start), bisect_left(edges, run.stop))
    return covered
