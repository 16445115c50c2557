"""Each rank's bytes under many layouts. Each share of each kind of block is planned only once."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import chain

from shardload.sharding.blocks import Block
from shardload.sharding.experts import Experts
from shardload.sharding.layout import Layout, Position
from shardload.sharding.plan import LoadOptions, Plan
from shardload.sharding.planner import plan_position
from shardload.sharding.spec import ShardingSpec
from shardload.sharding.unsplit import check_split


class Sizer:
    """Sizes the layouts that differ from that of `spec` only in tp, ep, etp and pp."""

    def __init__(self, spec: ShardingSpec, options: LoadOptions) -> None:
        self.spec = spec
        self._options = options
        self._kinds: dict[Hashable, Block] = {}
        self._firsts = {block: self._kinds.setdefault(block.signature, block) for block in chain(*spec.stages)}
        """For each block, the first that is like it."""
        self._stages: dict[int, list[Counter[Block]]] = {}
        self._splits_experts = spec.layout.ep > 1
        self._uniform = {block for block in self._kinds.values() if isinstance(block, Experts) and _is_uniform(block)}
        self._plans: dict[Hashable, Plan] = {}

    def held(self, layout: Layout, ranks: range) -> Iterator[int]:
        """Yield the bytes that each of these ranks holds. Raise a LayoutError if the layout does not suit."""
        return (sum(count * plan.bytes_resident for plan, count in plans) for plans in self._shares(layout, ranks))

    def read(self, layout: Layout, ranks: range) -> Iterator[int]:
        return (sum(count * plan.bytes_read for plan, count in plans) for plans in self._shares(layout, ranks))

    def replicated(self) -> list[str]:
        return sorted({weight.name for block in self._firsts for weight in block.uncovered()})

    def _shares(self, layout: Layout, ranks: range) -> Iterator[list[tuple[Plan, int]]]:
        spec = self._resized(layout)
        grids = tuple(spec.grids(self._options.regrid).items()) if self._options.packed else ()
        for position in map(layout.position, ranks):
            counts = self._stages[layout.pp][position.pp]
            yield [(self._plan(spec, block, position, grids), count) for block, count in counts.items()]

    def _resized(self, layout: Layout) -> ShardingSpec:
        """Return the spec for a layout, with one block of each kind. `_stages` counts how many each stage has."""
        spec = self.spec.without_blocks(layout)
        if layout.pp not in self._stages:
            self._stages[layout.pp] = [Counter() for _ in range(layout.pp)]
            for block, first in self._firsts.items():
                for stage in spec.stages_of(block.weights[0].role):
                    self._stages[layout.pp][stage][first] += 1
        spec.stages = [list(counts) for counts in self._stages[layout.pp]]
        for block in self._kinds.values():
            block.check(layout)
        if layout.ep > 1 and not self._splits_experts:
            check_split(self._firsts, spec.checkpoint.model_config)
            self._splits_experts = True
        return spec

    def _plan(self, spec: ShardingSpec, block: Block, position: Position, grids: Hashable) -> Plan:
        layout = spec.layout
        share: Hashable = layout.tp, position.tp
        if isinstance(block, Experts):
            slots = block.slots(layout, position)
            share = layout.etp, position.etp, len(slots) if block in self._uniform else slots
        key = (block, share, grids)
        if key not in self._plans:
            self._plans[key] = plan_position(spec, position, self._options, [block])
        return self._plans[key]


def _is_uniform(experts: Experts) -> bool:
    """Return whether a rank's bytes depend only on how many of the experts it has."""
    return experts.are_alike and experts.expert_map is None
