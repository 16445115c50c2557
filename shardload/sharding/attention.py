"""Attention and other mixers, which are cut between heads as the family's row says."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from shardload.boxes import Region, joined, narrowed, share, whole
from shardload.checkpoint.weight import Weight
from shardload.errors import LayoutError, listing
from shardload.families.config import ModelConfig
from shardload.families.cuts import Apart, BlockDiagonal, Column, PaddedColumn, Q, Row, Units, Whole
from shardload.families.names import Kind
from shardload.sharding.blocks import Block, check_width, is_bystander
from shardload.sharding.layout import Layout, Position

_MOST_SUGGESTED = 1024


class Section(NamedTuple):
    units: Units
    number: int
    size: int


class Attention(Block):
    def __init__(self, name: str, weights: list[Weight], model: ModelConfig) -> None:
        """`model` has the sizes of this block's own layer."""
        super().__init__(name, weights)
        self.model = model

    @property
    def is_understood(self) -> bool:
        if not self._strangers:
            return True
        lengths = {(axis == self._axes[x.name], n) for x in self.matrices.values() for axis, n in enumerate(x.shape)}
        counts = {self.stated_count(units) or 0 for each in self.matrices.values() for units in each.role.cut.sections}
        cut = {length for is_cut, length in lengths if is_cut} | counts
        head = self.model.implied_size("head_dim")
        return all(
            is_bystander(each, cut, {length for _, length in lengths})
            or (each.shape == (head,) and head not in counts and "norm" in each.name.removeprefix(self.name))
            for each in self._strangers
        )

    def check(self, layout: Layout) -> None:
        if layout.tp == 1 or not self._axes:
            return
        used = [units for weight in self._cut for units in weight.role.cut.sections if units.count]
        if self.weights[0].role.kind is Kind.ATTENTION:
            used.insert(0, next((units for units in used if units.uneven), Q))
        counts = {units: self._number(units.count) for units in used}
        check_heads(layout.tp, counts)
        # A wrong head count in the config would otherwise move cuts into the middle of heads.
        if not self.fits_config:
            shapes = ", ".join(f"{module} {weight.shape}" for module, weight in self.matrices.items())
            cause = "" if self.model.known else "Its family may lay out heads in a way that shardload does not know. "
            fault = f"is not made of {_counted(counts)}, as the config says. {cause}Mend the config"
            raise LayoutError(
                f"{self.name} ({shapes}) {fault if counts else 'has no common width. Check the checkpoint'}, or "
                f"keep it whole with rules={{{self.name!r}: 'replicate'}}."
            )
        for width in self._widths:
            check_width(self.name, width, self._unit(layout), "tp", layout.tp)

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        region, cut = whole(weight.shape), weight.role.cut
        if layout.tp == 1 or weight.name not in self._axes:
            return region
        sections, chunks = self._sections[weight.name], self._chunks(weight)
        shares = [self._share(each, layout, position) for each in sections]
        runs, start = [], 0
        for chunk in range(chunks):
            for (_, number, size), own in zip(sections, shares, strict=True):
                count = number // chunks
                first, last = max(own.start - chunk * count, 0), min(own.stop - chunk * count, count)
                runs += [range(start + first * size, start + last * size)] if first < last else []
                start += count * size
        if isinstance(cut, BlockDiagonal) and len(weight.shape) == 2 and (sharers := layout.tp // sections[0].number):
            region = narrowed(region, 1, (share(weight.shape[1], sharers, position.tp % sharers),))
        return narrowed(region, self._axes[weight.name], joined(runs))

    def uncovered(self) -> list[Weight]:
        return [each for each in self.weights if not each.role.module and each.name not in self._axes]

    @cached_property
    def matrices(self) -> dict[str, Weight]:
        """The weight of each projection that is cut, by module."""
        return {
            weight.role.module: weight
            for weight in self.weights
            if isinstance(weight.role.cut, Column | Row) and weight.role.leaf == "weight" and len(weight.shape) == 2
        }

    def stated_count(self, units: Units) -> int | None:
        return self.model.implied_size(units.count) if units.count else None

    def fused_width(self, heads: Units) -> int | None:
        """Return the size of these heads' section of a fused projection, if the block has one."""
        is_fused = any(len(own := each.role.cut.sections) > 1 and heads in own for each in self.matrices.values())
        count, size = self.stated_count(heads), self.model.implied_size(str(heads.size))
        return count * size if is_fused and count and size else None

    @property
    def fits_config(self) -> bool:
        sections = [each for own in self._sections.values() for each in own]
        found = {(each.units, each.size) for each in sections if each.units.size is None}
        agree = len(found) == len(dict(found)) and len(self._widths) <= 1
        return agree and all(map(self._adds_up, self._cut)) and not self._head_sizes_differ()

    @cached_property
    def _strangers(self) -> list[Weight]:
        """The weights for which the row has no cut."""
        return [
            weight
            for weight in self.weights
            if weight.shape and (role := weight.role).cut is not Apart
            if (role.cut is Whole and not role.module) or not role.cut.covers(weight, self)
        ]

    @cached_property
    def _axes(self) -> dict[str, int]:
        axes = ((weight.name, weight.role.cut.axis(weight, self)) for weight in self.weights if weight.shape)
        return {name: axis for name, axis in axes if axis is not None}

    @cached_property
    def _cut(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.name in self._axes]

    @cached_property
    def _sections(self) -> dict[str, list[Section]]:
        return {weight.name: self._sections_of(weight) for weight in self._cut}

    @cached_property
    def _widths(self) -> set[int]:
        """The numbers of channels, of which a sound block has at most one."""
        return {each.number for own in self._sections.values() for each in own if each.units.count is None}

    def _sections_of(self, weight: Weight) -> list[Section]:
        units, length = weight.role.cut.sections, weight.shape[self._axes[weight.name]]
        if self._is_padded(weight):
            return [Section(units[0], self._number(units[0].count), 1)]
        if units[0].count is None:
            sizes = [self._number(each.size) for each in units]
            return [Section(each, length // sum(sizes), size) for each, size in zip(units, sizes, strict=True)]
        stated = [
            Section(each, self._number(each.count), self._number(each.size) if each.size and units[1:] else 0)
            for each in units
        ]
        rest = length - sum(each.number * each.size for each in stated)
        sharers = sum(each.number for each in stated if not each.size)
        return [each if each.size else each._replace(size=rest // sharers) for each in stated]

    def _is_padded(self, weight: Weight) -> bool:
        """A vector that is as long as the heads' outputs has an entry for each of those instead."""
        cut, length = weight.role.cut, weight.shape[self._axes[weight.name]]
        if not isinstance(cut, PaddedColumn) or length <= self._number(cut.sections[0].count):
            return False
        return "v_proj" not in self.matrices or length != self.matrices["v_proj"].shape[0]

    def _chunks(self, weight: Weight) -> int:
        return self._number(by.count) if (by := weight.role.cut.by) else 1

    def _share(self, section: Section, layout: Layout, position: Position) -> range:
        if section.units.count is None:
            return share(section.number, layout.tp, position.tp, self._unit(layout))
        parts = min(section.number, layout.tp)  # with fewer heads than ranks, adjacent ranks hold the same one
        return share(section.number, parts, position.tp * parts // layout.tp)

    def _unit(self, layout: Layout) -> int:
        if layout.align != "group":
            return layout.align
        return math.lcm(*(weight.group_size(self._axes[weight.name]) for weight in self._cut))

    def _number(self, key: str | int | None) -> int:
        number = self.model.implied_size(key) if isinstance(key, str) else key
        if number is None:
            raise LayoutError(f"To cut {self.name} between heads, config.json needs {self.model.spelling(str(key))}.")
        return number

    def _adds_up(self, weight: Weight) -> bool:
        if self._is_padded(weight):
            return True
        sections, chunks = self._sections[weight.name], self._chunks(weight)
        is_sound = all(each.size > 0 and each.number > 0 and each.number % chunks == 0 for each in sections)
        return is_sound and sum(each.number * each.size for each in sections) == weight.shape[self._axes[weight.name]]

    def _head_sizes_differ(self) -> bool:
        """Query heads must be as wide as key heads, or twice that with a gate. `o_proj` must take the value heads."""
        sections = {module: self._sections[weight.name][0] for module, weight in self.matrices.items()}
        sizes = {module: each.size for module, each in sections.items() if each.units.size == "head_dim"}
        q, k, v, o = (sizes.get(f"{each}_proj") for each in "qkvo")
        # If this layer has fewer heads than the config says, only their size shows it.
        head = (self.model.implied_size if self.model.is_listed else self.model.size)("head_dim")
        is_narrow = k and head and k < head
        return bool(is_narrow or (v and o and v != o) or (q and k and q != k and not q == 2 * k == 2 * (o or k)))


def check_heads(tp: int, counts: Mapping[Units, int]) -> None:
    is_uneven = all(units.uneven or count == 1 for units, count in counts.items())

    def suits(size: int) -> bool:
        return all(
            count % size == 0 or (units.repeat and size % count == 0) or (is_uneven and size < count)
            for units, count in counts.items()
        )

    if not suits(tp):
        sizes = filter(suits, range(1, min(max(counts.values()), max(tp, _MOST_SUGGESTED)) + 1))
        needs = dict.fromkeys(f"divide {'or be a multiple of ' if units.repeat else ''}the {units}" for units in counts)
        raise LayoutError(
            f"tp={tp} does not suit {_counted(counts)}: it must {', and '.join(needs)}. tp can be {listing(sizes, 16)}."
        )


def _counted(counts: Mapping[Units, int]) -> str:
    return " and ".join(dict.fromkeys(f"{count} {units}" for units, count in counts.items()))
