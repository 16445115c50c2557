"""Routed experts that follow each other down the rows of each matrix, as DBRX's do."""

from __future__ import annotations

from collections.abc import Iterator

from shardload.boxes import Region, joined, narrowed, whole
from shardload.checkpoint.expert_counts import is_stacked
from shardload.checkpoint.weight import Weight
from shardload.families.family import FLAT
from shardload.sharding.blocks import MLP
from shardload.sharding.experts import ExpertRun, Experts
from shardload.sharding.layout import Layout, Position


class FlatExperts(Experts):
    """Each matrix is (experts x width, hidden), so down is stored transposed."""

    def runs(self, layout: Layout, position: Position) -> Iterator[ExpertRun]:
        (width,) = self.widths
        cut = self.cut(width, layout, position)
        starts = [slot * width for slot in self.slots(layout, position)]
        rows = joined(range(start + cut.start, start + cut.stop) for start in starts)
        for weight in self.weights:
            region = narrowed(whole(weight.shape), 0, rows) if is_stacked(weight) else whole(weight.shape)
            yield ExpertRun([weight], [region], self._table.experts_like(weight))

    def all_shares(self, layout: Layout) -> Iterator[tuple[Weight, Region]]:
        for rank in range(layout.ep * layout.etp):
            yield from self.shares(layout, layout.position(rank))

    def _stacked(self, members: list[Weight]) -> MLP:
        return _FlatMLP(self.name, members, self.count)


class _FlatMLP(MLP):
    def __init__(self, name: str, weights: list[Weight], count: int) -> None:
        super().__init__(name, weights, FLAT)
        self.width //= count

    def width_axis(self, weight: Weight) -> int | None:
        return -2
