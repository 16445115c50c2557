"""What each rank of a layout would read and hold, without planning a thousand like layers a thousand times."""

from collections.abc import Hashable
from typing import NamedTuple

from shardload.families.blocks import Block
from shardload.families.experts import Experts
from shardload.planning.layout import Position
from shardload.planning.plan import Form, plan_position
from shardload.planning.spec import ShardingSpec


class Cost(NamedTuple):
    bytes_read: int
    bytes_resident: int


class Costs:
    def __init__(self, spec: ShardingSpec, form: Form) -> None:
        self._spec, self._form = spec, form
        kinds: dict[Hashable, int] = {}
        self._kinds = [[kinds.setdefault(_kind_of(block), len(kinds)) for block in stage] for stage in spec.stages]
        self._known: dict[tuple[int, Hashable], Cost] = {}

    def of(self, position: Position) -> Cost:
        costs = []
        for block, kind in zip(self._spec.stages[position.pp], self._kinds[position.pp], strict=True):
            key = (kind, (position.ep, position.etp) if isinstance(block, Experts) else position.tp)
            if key not in self._known:
                plan = plan_position(self._spec, position, self._form, [block])
                self._known[key] = Cost(plan.bytes_read, plan.bytes_resident)
            costs.append(self._known[key])
        return Cost(sum(each.bytes_read for each in costs), sum(each.bytes_resident for each in costs))


def _kind_of(block: Block) -> Hashable:
    """Equal for blocks that differ only in their layer."""
    weights = tuple(
        (each.name[len(block.name) :], each.shape, each.encoding, len(each.parts)) for each in block.weights
    )
    settings = tuple(getattr(block, name, None) for name in ("style", "declared_stacking", "expert_map"))
    return type(block).__name__, block.weights[0].role.kind, weights, settings
