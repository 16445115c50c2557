"""Gate, up and down share their cuts, also when they are fused, interleaved or stacked."""

import math
from dataclasses import dataclass
from functools import cached_property

from shardload.boxes import Region, Runs, ceil_div, joined, narrowed, share, whole
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.families.table import IN_OUT_INTERLEAVED, OUT_IN
from shardload.planning.blocks import Block, grid_unit
from shardload.planning.layout import Layout, Position


def is_projection(weight: Weight) -> bool:
    """A weight or a bias of gate, up or down."""
    return bool(weight.role.module) and weight.role.leaf in ("weight", "bias") and bool(weight.shape)


def is_known_mlp(weights: list[Weight]) -> bool:
    """Cutting only the familiar half of an unfamiliar MLP would give ranks parts that do not meet."""
    modules = {weight.role.module for weight in weights}
    complete = "down" in modules and bool(modules & {"up", "gate_up"})
    return complete or not any(len(weight.shape) > 1 and not weight.role.module for weight in weights)


def check_width(name: str, width: int, unit: int, option: str, parts: int) -> None:
    if ceil_div(width, unit) < parts:
        raise LayoutError(
            f"{name} is {width} wide, which is {ceil_div(width, unit)} pieces of {unit}: too few for "
            f"{option}={parts}. Lower {option}{' or align' if unit > 1 else ''}."
        )


@dataclass
class MLP(Block):
    """A dense MLP, a shared expert, one routed expert, or a stack of them."""

    stacking: str = OUT_IN

    def check(self, layout: Layout) -> None:
        if layout.tp > 1 and any(map(is_projection, self.weights)):
            check_width(self.name, self.width, self._unit(layout), "tp", layout.tp)

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        if layout.tp == 1 or not is_projection(weight):
            return whole(weight.shape)
        return self.region_for(weight, share(self.width, layout.tp, position.tp, self._unit(layout)))

    def uncovered(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.role.module]

    def region_for(self, weight: Weight, cut: range) -> Region:
        """The part of a weight that serves `cut` of the MLP's width."""
        axis = self.width_axis(weight)
        if axis is None:
            return whole(weight.shape)
        runs: Runs = (cut,)
        if weight.role.module == "gate_up":
            runs = (range(2 * cut.start, 2 * cut.stop),) if self._interleaved else joined(self.halves(cut))
        return narrowed(whole(weight.shape), axis, runs)

    def halves(self, cut: range) -> tuple[range, range]:
        """Where a fused projection stores `cut` of the gate, and of up."""
        if self._interleaved:
            return range(2 * cut.start, 2 * cut.stop, 2), range(2 * cut.start + 1, 2 * cut.stop, 2)
        return cut, range(self.width + cut.start, self.width + cut.stop)

    def width_axis(self, weight: Weight) -> int | None:
        """Counted from the end. The bias of down has none: it is added once, after the reduction."""
        down = weight.role.module == "down"
        if not is_projection(weight) or (down and weight.role.leaf == "bias"):
            return None
        if len(weight.shape) == 1 or weight.role.leaf == "bias":
            return -1
        outputs, inputs = (-2, -1) if self.stacking == OUT_IN else (-1, -2)
        return inputs if down else outputs

    @cached_property
    def width(self) -> int:
        widths = {
            weight.shape[axis] / (2 if weight.role.module == "gate_up" else 1): weight
            for weight in self.weights
            if (axis := self.width_axis(weight)) is not None
        }
        if len(widths) != 1 or not next(iter(widths)).is_integer():
            shapes = " and ".join(f"{weight.name} is {weight.shape}" for weight in widths.values())
            raise LayoutError(
                f"{self.name} cannot be cut or stacked, because its projections have no common width: "
                f"{shapes}. Check the checkpoint, or load it with a layout that leaves them whole."
            )
        return int(next(iter(widths)))

    @cached_property
    def group(self) -> int:
        """The least step along the width that splits no group or block of any projection."""
        step = 1
        for weight in self.weights:
            if (axis := self.width_axis(weight)) is not None:
                unit = grid_unit(weight, axis)
                pairs = self._interleaved and weight.role.module == "gate_up"
                step = math.lcm(step, unit // math.gcd(unit, 2) if pairs else unit)
        return step

    @property
    def _interleaved(self) -> bool:
        return self.stacking == IN_OUT_INTERLEAVED

    def _unit(self, layout: Layout) -> int:
        return self.group if layout.align == "group" else layout.align
