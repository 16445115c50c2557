"""A block is a set of weights that are cut together. It checks a layout, and gives each rank's regions."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import cached_property

from shardload.boxes import Region, Runs, Shape, ceil_div, joined, narrowed, share, whole
from shardload.checkpoint.weight import Weight
from shardload.errors import LayoutError
from shardload.families.cuts import Apart, Partner, Stack
from shardload.families.family import INTERLEAVED, OUT_IN, OUTPUTS_FIRST
from shardload.families.names import is_activation_scale
from shardload.sharding.layout import Layout, Position


class Block:
    """Weights that are whole on every rank of their stage, such as a norm's or a router's."""

    def __init__(self, name: str, weights: list[Weight]) -> None:
        self.name = name
        self.weights = weights

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for blocks that differ only in their layer."""
        return type(self), *self._settings(), *(weight.signature for weight in self.weights)

    def _settings(self) -> tuple[object, ...]:
        """Return all that its cuts depend on, besides its weights."""
        return ()

    @property
    def is_understood(self) -> bool:
        """Whether it is known what each weight needs. Cutting only some would give ranks parts that do not fit."""
        return True

    def check(self, layout: Layout) -> None:
        """Raise a LayoutError if any rank of the layout cannot have its share."""

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        return whole(weight.shape)

    def shares(self, layout: Layout, position: Position) -> Iterator[tuple[Weight, Region]]:
        """Yield each weight that a rank holds, with its region."""
        for weight in self.weights:
            yield weight, self.region(weight, layout, position)

    def all_shares(self, layout: Layout) -> Iterator[tuple[Weight, Region]]:
        """Yield every way in which any rank cuts the last two axes of these weights."""
        for rank in range(layout.tp):
            yield from self.shares(layout, layout.position(rank))

    def uncovered(self) -> list[Weight]:
        """Return the weights that stay whole only because nothing says how to cut them."""
        return []

    def padded_shape(self, weight: Weight, layout: Layout, position: Position) -> Shape | None:
        """Return the shape of a rank's tensor if it may be larger than its region, else None."""
        return None


class Unknown(Block):
    def uncovered(self) -> list[Weight]:
        return self.weights


class Vocabulary(Block):
    """The embedding or the head, which is cut by rows."""

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        rows = self._padded_rows(weight, layout, position)
        if rows is None:
            return whole(weight.shape)
        real = weight.shape[0]
        return narrowed(whole(weight.shape), 0, (range(min(rows.start, real), min(rows.stop, real)),))

    def padded_shape(self, weight: Weight, layout: Layout, position: Position) -> Shape | None:
        rows = self._padded_rows(weight, layout, position)
        return None if rows is None else (len(rows), *weight.shape[1:])

    def _padded_rows(self, weight: Weight, layout: Layout, position: Position) -> range | None:
        if weight.role.leaf not in ("weight", "bias") or not weight.shape:
            return None
        multiple = layout.vocab_multiple or 1
        return share(ceil_div(weight.shape[0], multiple) * multiple, layout.tp, position.tp)


class MLP(Block):
    """A dense MLP, a shared expert, one routed expert, or a stack of them.

    Gate, up and down are cut at the same points of its width, also when they are fused, interleaved or stacked.
    """

    def __init__(self, name: str, weights: list[Weight], stacking: str = OUT_IN) -> None:
        super().__init__(name, weights)
        self.stacking = stacking
        self._interleaved = stacking in INTERLEAVED

    @property
    def is_understood(self) -> bool:
        return not self.unknown_weights

    @cached_property
    def unknown_weights(self) -> list[Weight]:
        """The weights that may depend on the width, in a way that is not known."""
        projections = list(filter(is_projection, self.weights))
        widths = {weight.shape[axis] for weight in projections if (axis := self.width_axis(weight)) is not None}
        sizes = {size for weight in projections for size in weight.shape}
        unknown = []
        for weight in self.weights:
            cut = weight.role.cut
            is_known = is_projection(weight) or cut is Apart or isinstance(cut, Stack)
            if not is_known and self.width_axis(weight) is None and not is_independent_of_cut(weight, widths, sizes):
                unknown.append(weight)
        return unknown

    def check(self, layout: Layout) -> None:
        if layout.tp > 1 and any(map(is_projection, self.weights)):
            check_width(self.name, self.width, self._unit(layout), "tp", layout.tp)

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        if layout.tp == 1 or self.width_axis(weight) is None:
            return whole(weight.shape)
        return self.region_for(weight, share(self.width, layout.tp, position.tp, self._unit(layout)))

    def uncovered(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.role.module and self.width_axis(weight) is None]

    def region_for(self, weight: Weight, cut: range) -> Region:
        """Return the part of a weight that belongs to `cut` of the MLP's width."""
        axis = self.width_axis(weight)
        if axis is None:
            return whole(weight.shape)
        runs: Runs = (cut,)
        if weight.role.module == "gate_up":
            runs = (range(2 * cut.start, 2 * cut.stop),) if self._interleaved else joined(self.halves(cut))
        return narrowed(whole(weight.shape), axis, runs)

    def halves(self, cut: range) -> tuple[range, range]:
        """Return where a fused projection stores `cut` of the gate, and where it stores `cut` of up."""
        if self._interleaved:
            return range(2 * cut.start, 2 * cut.stop, 2), range(2 * cut.start + 1, 2 * cut.stop, 2)
        return cut, range(self.width + cut.start, self.width + cut.stop)

    def width_axis(self, weight: Weight) -> int | None:
        """Return the axis that runs along the width, counted from the end. The bias of down has none."""
        if not is_projection(weight):
            return -1 if self._spans_width(weight) else None
        down = weight.role.module == "down"
        if down and weight.role.leaf == "bias":
            return None
        if len(weight.shape) == 1 or weight.role.leaf == "bias":
            return -1
        outputs, inputs = (-2, -1) if self.stacking in OUTPUTS_FIRST else (-1, -2)
        return inputs if down else outputs

    @cached_property
    def width(self) -> int:
        widths: dict[float, Weight] = {}
        for weight in self.weights:
            axis = self.width_axis(weight)
            if axis is not None:
                projections = 2 if weight.role.module == "gate_up" else 1
                widths[weight.shape[axis] / projections] = weight
        if len(widths) != 1 or not min(widths).is_integer():
            shapes = " and ".join(f"{weight.name} is {weight.shape}" for weight in widths.values())
            raise LayoutError(
                f"{self.name} cannot be cut or stacked, because its projections have no common width: "
                f"{shapes}. Check the checkpoint, or load it with a layout that leaves them whole."
            )
        return int(min(widths))

    @cached_property
    def group(self) -> int:
        """The smallest step along the width that splits no group or block of any projection."""
        step = 1
        for weight in self.weights:
            if (axis := self.width_axis(weight)) is not None:
                unit = weight.group_size(axis)
                pairs = self._interleaved and weight.role.module == "gate_up"
                step = math.lcm(step, unit // math.gcd(unit, 2) if pairs else unit)
        return step

    def _spans_width(self, weight: Weight) -> bool:
        """Return whether a weight is a known vector, such as a norm, with an entry for each input of down."""
        if not isinstance(weight.role.cut, Partner):
            return False
        downs = [other for other in self.weights if other.role.module == "down" and len(other.shape) == 2]
        return any(down.shape[1:] == weight.shape for down in downs)

    def _unit(self, layout: Layout) -> int:
        return self.group if layout.align == "group" else layout.align


def is_projection(weight: Weight) -> bool:
    """Return whether a weight of an MLP is the matrix or the bias of gate, up or down."""
    return bool(weight.role.module) and weight.role.leaf in ("weight", "bias") and bool(weight.shape)


def is_independent_of_cut(weight: Weight, cut_sizes: Collection[int], sizes: Collection[int]) -> bool:
    """Return whether an unknown weight's shape shows that its block's cut does not concern it.

    `sizes` are those of all axes of the block's projections, and `cut_sizes` those of what is cut.
    """
    if math.prod(weight.shape) <= 1 or weight.name.endswith("._extra_state"):
        return True
    is_elementwise = len(weight.shape) == 1 and weight.shape[0] in sizes
    return (is_elementwise or is_activation_scale(weight.name)) and not any(size in cut_sizes for size in weight.shape)


def check_width(name: str, width: int, unit: int, option: str, parts: int) -> None:
    if ceil_div(width, unit) < parts:
        raise LayoutError(
            f"{name} is {width} wide, which is {ceil_div(width, unit)} pieces of {unit}: too few for "
            f"{option}={parts}. Lower {option}{' or align' if unit > 1 else ''}."
        )
