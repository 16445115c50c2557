"""How a layout divides the stacks of a transformers experts module, as regions and as a DTensor's placements."""

from functools import cached_property
from typing import Any

from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardload.boxes import Region
from shardload.ranks.dtensors import placed_region
from shardload.sharding.experts import Experts
from shardload.sharding.layout import Layout, Position
from shardload.sharding.stacking import stack_region
from shardload.training.region_dtensor import Irregular


class ExpertCuts:
    def __init__(self, original: Any, experts: Experts, layout: Layout) -> None:
        self.count, self.layout = experts.count, layout
        self._shapes = {name: tuple(parameter.shape) for name, parameter in original.named_parameters()}
        self.is_in_out: bool = getattr(original, "is_transposed", True)
        self._is_interleaved = not getattr(original, "is_concatenated", True)
        self._width = self._shapes["down_proj"][1 if self.is_in_out else 2]
        self.placed = [experts.slots(layout, Position(ep=index)) for index in range(layout.ep)]
        """The expert in each slot of each EP rank."""
        self._cuts = [experts.cut(self._width, layout, Position(etp=index)) for index in range(layout.etp)]

    @cached_property
    def has_even_slots(self) -> bool:
        """Whether each EP rank has an equal run of the experts, in order."""
        in_order = [expert for slots in self.placed for expert in slots] == list(range(self.count))
        return in_order and len(set(map(len, self.placed))) == 1

    def region(self, name: str, position: Position) -> Region:
        cut, slots = self._cuts[position.etp], self.placed[position.ep]
        return stack_region(name, self._shapes[name], slots, self._width, cut, self.is_in_out, self._is_interleaved)

    def placements(self, name: str) -> list[Placement]:
        """Return one for each of `ep` and `etp` that is above 1."""
        is_down = name.startswith("down")
        axis = 1 if name.endswith("bias") or is_down == self.is_in_out else 2
        across: Placement = Shard(axis)
        if name == "down_proj_bias":
            across = Replicate()
        elif name.startswith("gate_up") and not self._is_interleaved:
            across = _StridedShard(axis, split_factor=2)
        return [placement for placement, size in ((Shard(0), self.layout.ep), (across, self.layout.etp)) if size > 1]

    def irregular(self, name: str, position: Position) -> Irregular | None:
        """Return None if the placements give every rank its region."""
        if self.has_even_slots and self._is_cut_as_placed(name):
            return None
        slots = self.placed[position.ep]
        before = {expert for earlier in self.placed[: position.ep] for expert in earlier}
        owned = tuple(slots.index(expert) for expert in sorted(set(slots) - before))
        return Irregular(self.region(name, position), owned, sum(map(len, self.placed)) > self.count)

    def _is_cut_as_placed(self, name: str) -> bool:
        """Return whether the placement for `etp` gives each rank its part of an expert."""
        etp, across = self.layout.etp, self.placements(name)[-1:]
        if etp == 1:
            return True
        placed = [placed_region(self._shapes[name], across, [etp], [index])[1:] for index in range(etp)]
        return placed == [self.region(name, Position(etp=index))[1:] for index in range(etp)]
