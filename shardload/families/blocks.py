"""A block is a set of weights that are cut together. It checks a layout, and gives each rank's regions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from shardload.boxes import Region, Runs, Shape, ceil_div, joined, narrowed, share, whole
from shardload.errors import LayoutError, listing
from shardload.families.config import ModelConfig
from shardload.families.cuts import Column, Row, Units
from shardload.families.names import Kind
from shardload.families.table import IN_OUT_INTERLEAVED, OUT_IN, Q

if TYPE_CHECKING:
    from shardload.checkpoint.weights import Weight
    from shardload.sharding.layout import Layout, Position

_MOST_SUGGESTED = 1024


class Block:
    """Weights that are whole on every rank of their stage, such as a norm's or a router's."""

    def __init__(self, name: str, weights: list[Weight]) -> None:
        self.name, self.weights = name, weights

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for blocks that differ only in their layer."""
        settings = (getattr(self, name, None) for name in ("style", "count", "declared_stacking", "expert_map"))
        return type(self), *settings, *(each.signature for each in self.weights)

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
        if (rows := self._padded_rows(weight, layout, position)) is None:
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


class Attention(Block):
    """Attention, or another mixer, which is cut between heads as the family's row says."""

    def __init__(self, name: str, weights: list[Weight], model: ModelConfig) -> None:
        super().__init__(name, weights)
        self.model = model

    @staticmethod
    def understands(weights: list[Weight]) -> bool:
        # Linear attention often has the usual projections, but they are useless without their convolution and decay.
        linear = any("conv1d" in each.name or "A_log" in each.name for each in weights if not each.role.module)
        return not linear and _can_cut(weights, ("q_proj", "q_b_proj"), ("k_proj", "kv_b_proj"), ("o_proj",))

    def check(self, layout: Layout) -> None:
        if layout.tp == 1 or not self._axes:
            return
        weights = [weight for weight in self.weights if weight.name in self._axes]
        used = [Q] if weights[0].role.kind is Kind.ATTENTION else []
        used += (units for weight in weights for units in weight.role.cut.sections)
        counts = {units: self._number(units.count) for units in used}
        check_heads(layout.tp, counts)
        # A wrong head count in the config would otherwise move cuts into the middle of heads.
        if not all(map(self._adds_up, weights)) or self._head_sizes_differ():
            shapes = ", ".join(f"{module} {weight.shape}" for module, weight in self.matrices.items())
            raise LayoutError(
                f"{self.name} ({shapes}) is not made of {_counted(counts)}, as the config says. Mend the config, or "
                f"keep it whole with rules={{{self.name!r}: 'replicate'}}."
            )

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        if layout.tp == 1 or weight.name not in self._axes:
            return whole(weight.shape)
        runs, start = [], 0
        for count, size in self._sections(weight):
            parts = min(count, layout.tp)  # with fewer heads than ranks, adjacent ranks hold the same one
            own = share(count, parts, position.tp * parts // layout.tp)
            runs.append(range(start + own.start * size, start + own.stop * size))
            start += count * size
        return narrowed(whole(weight.shape), self._axes[weight.name], joined(runs))

    def uncovered(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.role.module]

    @cached_property
    def matrices(self) -> dict[str, Weight]:
        """The weight of each projection that is cut, by module."""
        return {
            weight.role.module: weight
            for weight in self.weights
            if isinstance(weight.role.cut, Column | Row) and weight.role.leaf == "weight" and len(weight.shape) == 2
        }

    @cached_property
    def _axes(self) -> dict[str, int]:
        axes = ((weight.name, weight.role.cut.axis(weight, self)) for weight in self.weights if weight.shape)
        return {name: axis for name, axis in axes if axis is not None}

    def _sections(self, weight: Weight) -> list[tuple[int, int]]:
        """Return how many units each section of the weight's cut has, and their size."""
        sections = weight.role.cut.sections
        if len(sections) > 1:
            return [(self._number(units.count), self._number(units.size)) for units in sections]
        count = self._number(sections[0].count)
        return [(count, weight.shape[self._axes[weight.name]] // count)]

    def _number(self, key: str | int) -> int:
        number = self.model.implied_size(key) if isinstance(key, str) else key
        if number is None:
            key = self.model.family.keys.get(str(key), key)
            raise LayoutError(f"To cut {self.name} between heads, config.json needs {key}.")
        return number

    def _adds_up(self, weight: Weight) -> bool:
        return 0 < sum(count * size for count, size in self._sections(weight)) == weight.shape[self._axes[weight.name]]

    def _head_sizes_differ(self) -> bool:
        """Query heads must be as wide as key heads, or twice that with a gate. `o_proj` must take the value heads."""
        sizes = {module: self._sections(weight)[0][1] for module, weight in self.matrices.items()}
        q, k, v, o = (sizes.get(f"{each}_proj") for each in "qkvo")
        return bool((v and o and v != o) or (q and k and q != k and not q == 2 * k == 2 * (o or k)))


class MLP(Block):
    """A dense MLP, a shared expert, one routed expert, or a stack of them.

    Gate, up and down are cut at the same points of its width, also when they are fused, interleaved or stacked.
    """

    def __init__(self, name: str, weights: list[Weight], stacking: str = OUT_IN) -> None:
        super().__init__(name, weights)
        self.stacking, self._interleaved = stacking, stacking == IN_OUT_INTERLEAVED

    @staticmethod
    def understands(weights: list[Weight]) -> bool:
        return _can_cut(weights, ("up", "gate_up"), ("down",))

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
        """The smallest step along the width that splits no group or block of any projection."""
        step = 1
        for weight in self.weights:
            if (axis := self.width_axis(weight)) is not None:
                unit = weight.group_size(axis)
                pairs = self._interleaved and weight.role.module == "gate_up"
                step = math.lcm(step, unit // math.gcd(unit, 2) if pairs else unit)
        return step

    def _unit(self, layout: Layout) -> int:
        return self.group if layout.align == "group" else layout.align


def is_projection(weight: Weight) -> bool:
    """Return whether a weight of an MLP is the matrix or the bias of gate, up or down."""
    return bool(weight.role.module) and weight.role.leaf in ("weight", "bias") and bool(weight.shape)


def check_heads(tp: int, counts: Mapping[Units, int]) -> None:
    def suits(size: int) -> bool:
        return all(count % size == 0 or (units.repeat and size % count == 0) for units, count in counts.items())

    if not suits(tp):
        sizes = filter(suits, range(1, min(max(counts.values()), max(tp, _MOST_SUGGESTED)) + 1))
        needs = dict.fromkeys(f"divide {'or be a multiple of ' if units.repeat else ''}the {units}" for units in counts)
        raise LayoutError(
            f"tp={tp} does not suit {_counted(counts)}: it must {', and '.join(needs)}. tp can be {listing(sizes, 16)}."
        )


def check_width(name: str, width: int, unit: int, option: str, parts: int) -> None:
    if ceil_div(width, unit) < parts:
        raise LayoutError(
            f"{name} is {width} wide, which is {ceil_div(width, unit)} pieces of {unit}: too few for "
            f"{option}={parts}. Lower {option}{' or align' if unit > 1 else ''}."
        )


def _can_cut(weights: list[Weight], *needed: tuple[str, ...]) -> bool:
    """Return whether a block has no unknown matrix, or else has a module from each tuple in `needed`.

    Cutting only the known half of an unknown block would give ranks parts that do not fit together.
    """
    for weight in weights:
        if not weight.role.module and len(weight.shape) > 1:
            return all(any(each.role.module in modules for each in weights) for modules in needed)
    return True


def _counted(counts: Mapping[Units, int]) -> str:
    return " and ".join(dict.fromkeys(f"{count} {units}" for units, count in counts.items()))
