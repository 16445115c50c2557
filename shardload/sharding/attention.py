"""Attention and other mixers, which are cut between heads as the family's row says."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from shardload.boxes import Region, joined, narrowed, share, whole
from shardload.checkpoint.weight import Weight
from shardload.errors import LayoutError, listing
from shardload.families.config import ModelConfig
from shardload.families.cuts import (
    BlockDiagonal,
    Column,
    Convolution,
    Norm,
    PaddedColumn,
    Partner,
    Q,
    Row,
    Scale,
    Units,
    Whole,
)
from shardload.families.names import Kind
from shardload.sharding.blocks import Block, check_width, is_independent_of_cut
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

    def _settings(self) -> tuple[object, ...]:
        return (self.model,)

    @property
    def is_understood(self) -> bool:
        if not self._unknown_weights:
            return True
        matrices = self.matrices.values()
        counts = {self._stated_count(units) or 0 for matrix in matrices for units in matrix.role.cut.sections}
        cut_sizes = counts | {matrix.shape[self._axes[matrix.name]] for matrix in matrices}
        sizes = {size for matrix in matrices for size in matrix.shape}
        head_size = self.model.implied_size("head_dim")

        def is_norm_of_one_head(weight: Weight) -> bool:
            is_norm = "norm" in weight.name.removeprefix(self.name)
            return is_norm and weight.shape == (head_size,) and head_size not in counts

        return all(
            is_independent_of_cut(weight, cut_sizes, sizes) or is_norm_of_one_head(weight)
            for weight in self._unknown_weights
        )

    @property
    def is_fused(self) -> bool:
        """Whether one of its weights joins several projections."""
        return any(weight.role.cut.is_fused for weight in self.weights)

    def check(self, layout: Layout) -> None:
        if layout.tp == 1 or not self._axes:
            return
        try:
            counts = self._head_counts()
            check_heads(layout.tp, counts)
            fits_config = self.fits_config
        except LayoutError as error:
            raise LayoutError(f"{error} {self._how_to_keep_whole()}".strip()) from None
        # A wrong head count in the config would otherwise move cuts into the middle of heads.
        if not fits_config:
            raise self._misfit(counts)
        for width in self._widths:
            check_width(self.name, width, self._unit(layout), "tp", layout.tp)

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        region = whole(weight.shape)
        if layout.tp == 1 or weight.name not in self._axes:
            return region
        sections = self._sections[weight.name]
        shares = [self._share(section, layout, position) for section in sections]
        chunks = self._chunks(weight)
        runs = []
        start = 0
        for chunk in range(chunks):
            for (_, number, size), own_units in zip(sections, shares, strict=True):
                count = number // chunks
                first = max(own_units.start - chunk * count, 0)
                last = min(own_units.stop - chunk * count, count)
                if first < last:
                    runs.append(range(start + first * size, start + last * size))
                start += count * size
        if isinstance(weight.role.cut, BlockDiagonal) and len(weight.shape) == 2:
            ranks_per_group = layout.tp // sections[0].number
            if ranks_per_group:
                inputs = share(weight.shape[1], ranks_per_group, position.tp % ranks_per_group)
                region = narrowed(region, 1, (inputs,))
        return narrowed(region, self._axes[weight.name], joined(runs))

    def uncovered(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.role.module and weight.name not in self._axes]

    @cached_property
    def matrices(self) -> dict[str, Weight]:
        """The weight of each projection that is cut, by module."""
        return {
            weight.role.module: weight
            for weight in self.weights
            if isinstance(weight.role.cut, Column | Row) and weight.role.leaf == "weight" and len(weight.shape) == 2
        }

    @property
    def fits_config(self) -> bool:
        """Whether the weights have the numbers and sizes of heads that the config states."""
        sizes_from_tensors: dict[Units, int] = {}
        for sections in self._sections.values():
            for units, _, size in sections:
                if units.size is None and sizes_from_tensors.setdefault(units, size) != size:
                    return False
        return len(self._widths) <= 1 and all(map(self._adds_up, self._cut_weights)) and not self._head_sizes_differ()

    def _head_counts(self) -> dict[Units, int]:
        """Return the number of each kind of head that the block is cut between."""
        heads = [units for weight in self._cut_weights for units in weight.role.cut.sections if units.count]
        if self.weights[0].role.kind is Kind.ATTENTION:
            queries = next((units for units in heads if units.uneven), Q)
            heads.insert(0, queries)
        return {units: self._number(units.count) for units in heads}

    def _how_to_keep_whole(self) -> str:
        if self.is_fused:
            return "Or pass cut_all=False (--no-cut-all), which keeps blocks with fused weights whole."
        if self.model.is_listed and self.weights[0].role.kind is Kind.ATTENTION:
            return ""
        pattern = re.sub(r"\.\d+\.", ".*.", self.name, count=1)
        return f"Or keep these blocks whole with rules={{{pattern!r}: 'replicate'}}."

    def _misfit(self, counts: Mapping[Units, int]) -> LayoutError:
        shapes = ", ".join(f"{module} {weight.shape}" for module, weight in self.matrices.items())
        fault = "has no common width. Check the checkpoint"
        if counts:
            cause = "" if self.model.known else "Its family may lay out heads in a way that shardload does not know. "
            fault = f"is not made of {_counted(counts)}, as the config says. {cause}Fix the config"
        return LayoutError(
            f"{self.name} ({shapes}) {fault}, or keep it whole with rules={{{self.name!r}: 'replicate'}}."
        )

    def _axis_of(self, weight: Weight) -> int | None:
        """Return the axis that holds the sections of a weight's cut, or None to keep the weight whole."""
        cut, leaf, shape = weight.role.cut, weight.role.leaf, weight.shape
        match cut:
            case Column():
                # The axes of a projection that is not a matrix are unknown.
                has_known_axes = len(shape) == 2 or not weight.role.module.endswith("_proj")
                if leaf == "bias" or (leaf == "weight" and has_known_axes):
                    return cut.axis % len(shape)
            case Row():
                if leaf == "weight" and len(shape) == max(2, cut.axis + 1):
                    return cut.axis
            case Norm():
                heads = cut.sections[0]
                projection = self.matrices.get(cut.after)
                width = projection.shape[0] if projection else self._fused_width(heads)
                has_row_per_head = len(shape) == 2 and shape[0] == self._stated_count(heads)
                if shape[0] == width or has_row_per_head:
                    return 0
            case Scale():
                if 1 < shape[0] == self._stated_count(cut.sections[0]):
                    return 0
            case Partner():
                outputs = [matrix.shape[1] for matrix in self.matrices.values() if isinstance(matrix.role.cut, Row)]
                if shape[0] in (self._stated_count(cut.sections[0]), *outputs) and leaf in ("weight", "bias"):
                    return 0
        return None

    def _is_described(self, weight: Weight) -> bool:
        """Return whether the family's row says what to do with a weight, which may be to keep it whole."""
        role = weight.role
        if role.cut is Whole:
            return bool(role.module)
        if isinstance(role.cut, Row) and role.leaf == "bias":
            return True
        if isinstance(role.cut, Column | Row | Convolution | Partner):
            return weight.name in self._axes
        return True

    def _stated_count(self, units: Units) -> int | None:
        return self.model.implied_size(units.count) if units.count else None

    def _fused_width(self, heads: Units) -> int | None:
        """Return the size of these heads' section of a fused projection, if the block has one."""
        cuts = [matrix.role.cut for matrix in self.matrices.values()]
        has_section = any(len(cut.sections) > 1 and heads in cut.sections for cut in cuts)
        count = self._stated_count(heads)
        size = self.model.implied_size(str(heads.size))
        return count * size if has_section and count and size else None

    @cached_property
    def _unknown_weights(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.shape and not self._is_described(weight)]

    @cached_property
    def _axes(self) -> dict[str, int]:
        """The axis of each weight that is cut, by name."""
        axes = {weight.name: self._axis_of(weight) for weight in self.weights if weight.shape}
        return {name: axis for name, axis in axes.items() if axis is not None}

    @cached_property
    def _cut_weights(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.name in self._axes]

    @cached_property
    def _sections(self) -> dict[str, list[Section]]:
        return {weight.name: self._sections_of(weight) for weight in self._cut_weights}

    @cached_property
    def _widths(self) -> set[int]:
        """The numbers of channels, of which a sound block has at most one."""
        sections = chain.from_iterable(self._sections.values())
        return {section.number for section in sections if section.units.count is None}

    def _sections_of(self, weight: Weight) -> list[Section]:
        kinds = weight.role.cut.sections
        length = weight.shape[self._axes[weight.name]]
        if self._is_padded(weight):
            return [Section(kinds[0], self._number(kinds[0].count), 1)]
        if kinds[0].count is None:
            sizes = [self._number(units.size) for units in kinds]
            channels = length // sum(sizes)
            return [Section(units, channels, size) for units, size in zip(kinds, sizes, strict=True)]
        sections = []
        for units in kinds:
            number = self._number(units.count)
            size = self._number(units.size) if units.size and len(kinds) > 1 else 0
            sections.append(Section(units, number, size))
        # The units whose size the config does not give share the rest of the axis equally.
        rest = length - sum(section.number * section.size for section in sections)
        unsized = sum(section.number for section in sections if not section.size)
        return [section if section.size else section._replace(size=rest // unsized) for section in sections]

    def _is_padded(self, weight: Weight) -> bool:
        """A vector that is as long as the heads' outputs has an entry for each of those instead."""
        cut, length = weight.role.cut, weight.shape[self._axes[weight.name]]
        if not isinstance(cut, PaddedColumn) or length <= self._number(cut.sections[0].count):
            return False
        return "v_proj" not in self.matrices or length != self.matrices["v_proj"].shape[0]

    def _chunks(self, weight: Weight) -> int:
        by = weight.role.cut.by
        return self._number(by.count) if by else 1

    def _share(self, section: Section, layout: Layout, position: Position) -> range:
        if section.units.count is None:
            return share(section.number, layout.tp, position.tp, self._unit(layout))
        parts = min(section.number, layout.tp)  # with fewer heads than ranks, adjacent ranks hold the same one
        return share(section.number, parts, position.tp * parts // layout.tp)

    def _unit(self, layout: Layout) -> int:
        if layout.align != "group":
            return layout.align
        return math.lcm(*(weight.group_size(self._axes[weight.name]) for weight in self._cut_weights))

    def _number(self, key: str | int | None) -> int:
        number = self.model.implied_size(key) if isinstance(key, str) else key
        if number is None:
            raise LayoutError(f"To cut {self.name} between heads, config.json needs {self.model.spelling(str(key))}.")
        return number

    def _adds_up(self, weight: Weight) -> bool:
        if self._is_padded(weight):
            return True
        sections = self._sections[weight.name]
        chunks = self._chunks(weight)
        is_sound = all(size > 0 and number > 0 and number % chunks == 0 for _, number, size in sections)
        length = sum(number * size for _, number, size in sections)
        return is_sound and length == weight.shape[self._axes[weight.name]]

    def _head_sizes_differ(self) -> bool:
        """Query heads must be as wide as key heads, or twice that with a gate. `o_proj` must take the value heads."""
        sections = {module: self._sections[weight.name][0] for module, weight in self.matrices.items()}
        sizes = {module: section.size for module, section in sections.items() if section.units.size == "head_dim"}
        query, key, value, output = map(sizes.get, ("q_proj", "k_proj", "v_proj", "o_proj"))
        # If this layer has fewer heads than the config says, only their size shows it.
        stated = self.model.implied_size("head_dim") if self.model.is_listed else self.model.size("head_dim")
        if key and stated and key < stated:
            return True
        if value and output and value != output:
            return True
        if not query or not key or query == key:
            return False
        is_gated = query == 2 * key and key == (output or key)
        return not is_gated


def check_heads(tp: int, counts: Mapping[Units, int]) -> None:
    """Refuse a `tp` that would cut inside a head."""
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
