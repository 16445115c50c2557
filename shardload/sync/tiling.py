"""The geometry of a sync: how an output is cut into bands, and each band into the fragments that senders hold.

The axes of a quantized output are those that the quantizer works on, with the groups along the last.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from shardload.boxes import Box, Shape, ceil_div, within
from shardload.formats.encoding import COLUMNS, GRID_ROLES, ROWS, WHOLE, Encoding, Field, Role
from shardload.formats.method import Limits
from shardload.quantize.quantize import with_row_groups

Axes = tuple[int | None, ...]
"""For each axis of a place, the axis of the source's box that runs along it, if any."""
RankSet = tuple[int, ...]
CALIBRATED_ROLES = (Role.GROUP_INDEX, Role.CHANNEL_SCALE)
"""These fields come from the destination's checkpoint, and never change."""


class Form(msgspec.Struct, frozen=True, cache_hash=True, array_like=True):
    """What like outputs have in common. An output is a quantized weight, or a box of an unquantized one."""

    shape: Shape
    encoding: Encoding
    pieces: tuple[tuple[Box, Box, Axes], ...]
    """For each of the output's source weights, a box of it and its place in the output."""
    limits: Limits = Limits()
    powers_of_two: bool = False


class Boxes(list[Box]):
    @cached_property
    def _ends(self) -> np.ndarray:
        ends = [[(each.start, -each[-1]) for each in box] for box in self]
        return np.array(ends, np.int64).reshape(len(self), -1)

    def near(self, box: Box) -> list[int]:
        """Return the positions of the boxes whose bounds meet those of `box`."""
        limits = [limit for each in box for limit in (each[-1], -each.start)]
        return np.flatnonzero((self._ends <= limits).all(1)).tolist()


class Placement:
    """Boxes that cover a source weight without overlap, and the ranks that hold each."""

    def __init__(self, boxes: Boxes, replicas: list[RankSet]) -> None:
        self.boxes, self.replicas = boxes, replicas


class Patch(NamedTuple):
    """A box of one of an output's sources that each of some ranks holds, and its place in the output."""

    replicas: RankSet
    source: int
    box: Box
    place: Box
    axes: Axes


class Span(NamedTuple):
    """The elements of one stored part that serve some box."""

    field: Field
    box: Box

    @property
    def nbytes(self) -> int:
        return volume(self.box) * self.field.dtype.itemsize


class Fragment(NamedTuple):
    """What one message brings of a band. Its spans count from the corner of the band's hull."""

    replicas: RankSet
    box: Box
    spans: tuple[Span, ...]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.spans)


class Band(NamedTuple):
    """As much of a wanted box as travels in one step."""

    hull: Box
    whole: Fragment
    """All of the band, as one receiver passes it to another."""
    fragments: list[Fragment]
    shares_words: bool
    """Fragments have codes in the same words. Each leaves the others' bits zero, and the receiver joins them."""


class Tiling:
    """The geometry of the outputs that have one form, and whose sources are placed alike."""

    def __init__(self, form: Form, placements: Sequence[Placement]) -> None:
        self.form, self.is_quantized = form, form.encoding.quantized
        self.encoding = with_row_groups(form.encoding) if self.is_quantized else form.encoding
        self.fields = tuple(each for each in self.encoding.fields if each.role not in CALIBRATED_ROLES)
        self._units = [1] * len(form.shape)
        for axis in (ROWS, COLUMNS) if self.is_quantized else ():
            sizes = (each.cell[axis] * each.period(axis) for each in self.fields if each.cell[axis] != WHOLE)
            self._units[axis - 2] = math.lcm(*sizes)
        if self.fields != self.encoding.fields:
            self._units[-1] = WHOLE
        self.patches = []
        for source, ((box, place, axes), placement) in enumerate(zip(form.pieces, placements, strict=True)):
            for at in placement.boxes.near(box):
                if found := cut_by_box(box, place, axes, placement.boxes[at]):
                    self.patches.append(Patch(placement.replicas[at], source, *found, axes))
        self._places = Boxes(each.place for each in self.patches)

    def hull(self, box: Box) -> Box:
        """Return the smallest box around this one that splits no group, block or word. A whole row's scale is split."""
        return tuple(
            range(each.start // unit * unit, min(ceil_div(each[-1] + 1, unit) * unit, size))
            for each, unit, size in zip(box, self._units, self.form.shape, strict=True)
        )

    def patches_in(self, box: Box) -> list[Patch]:
        near = self.patches if len(self.patches) < 4 else map(self.patches.__getitem__, self._places.near(box))
        cuts = ((each, _cut_by_place(each, box)) for each in near)
        return [Patch(each.replicas, each.source, *found, each.axes) for each, found in cuts if found]

    def tiles(self, box: Box, elements: int) -> Iterator[Box]:
        """Cut a box into ones whose hulls have at most this many elements, or one row of groups or blocks."""
        hull = self.hull(box)
        if not box:
            return iter([()])
        fitting = (axis for axis in range(len(box)) if volume(hull[axis + 1 :]) <= elements)
        axis = len(box) - 2 if self.is_quantized else next(fitting)
        height = max(1, elements // volume(hull[axis + 1 :]) // self._units[axis]) * self._units[axis]
        rows = [within(box[axis], top, top + height)[1] for top in hull[axis][::height]]
        single = ([range(at, at + 1) for at in each] for each in box[:axis])
        return product(*single, rows, *([each] for each in box[axis + 1 :]))

    def band(self, box: Box, parts: Sequence[str]) -> Band:
        hull, held = self.hull(box), dict[RankSet, list[Box]]()
        for patch in self.patches_in(box):
            held.setdefault(patch.replicas, []).append(patch.place)
        fragments, is_ragged = [], False
        for replicas, places in held.items():
            is_solid = self.is_quantized and sum(map(volume, places)) == volume(bounds(places))
            for place in [bounds(places)] if is_solid else places:
                around = bounds([place])
                fragments.append(Fragment(replicas, around, self.spans(hull, around, parts)))
                is_ragged |= around != place or self._splits_words(place, box)
        return Band(hull, Fragment((), box, self.spans(hull, box, parts)), fragments, is_ragged and len(fragments) > 1)

    def spans(self, hull: Box, box: Box, parts: Sequence[str]) -> tuple[Span, ...]:
        inner = relative(box, hull)
        if not self.is_quantized:
            return (Span(self.encoding.codes, inner),)
        return _spans(self.encoding, inner[-2:], len(hull[-1]), tuple(parts))

    def _splits_words(self, place: Box, band: Box) -> bool:
        codes = self.encoding.codes
        if (axis := codes.packed_axis) is None:
            return False
        inner = {place[axis - 2].start, place[axis - 2].stop} - {band[axis - 2].start, band[axis - 2].stop}
        return any(edge % codes.period(axis) for edge in inner)


@lru_cache(maxsize=4096)
def _spans(encoding: Encoding, box: Box, width: int, parts: tuple[str, ...]) -> tuple[Span, ...]:
    spans = []
    for field in (each for each in encoding.fields if each.part in parts):
        # Under a group index, any column may be in any group.
        served = (box[0], range(width)) if encoding.field(Role.GROUP_INDEX) and field.role in GRID_ROLES else box
        starts = [each.start // cell for each, cell in zip(served, field.cell, strict=True)]
        if (axis := field.packed_axis) is not None:
            starts[axis] = field.first_word(starts[axis])
        spans.append(Span(field, tuple(range(starts[x], field.extent(x, served[x].stop)) for x in (ROWS, COLUMNS))))
    return tuple(spans)


def cut_by_box(box: Box, place: Box, axes: Axes, limits: Box) -> tuple[Box, Box] | None:
    """Return as much of a box as is within `limits`, and where that lies in its place. Return None if nothing is."""
    kept = [within(each, limit.start, limit.stop) for each, limit in zip(box, limits, strict=True)]
    if not all(each for _, each in kept):
        return None
    pairs = zip(place, axes, strict=True)
    inner = (each if axis is None else each[kept[axis][0] :][: len(kept[axis][1])] for each, axis in pairs)
    return tuple([each for _, each in kept]), tuple(inner)


def _cut_by_place(patch: Patch, limits: Box) -> tuple[Box, Box] | None:
    dims = tuple(patch.axes.index(axis) if axis in patch.axes else None for axis in range(len(patch.box)))
    found = cut_by_box(patch.place, patch.box, dims, limits)
    return found and (found[1], found[0])


def with_source_axes(tensor: torch.Tensor, box: Box, axes: Axes) -> torch.Tensor:
    """Return a view, with the shape of `box`, of a tensor that has the shape of the box's place."""
    strides = dict(zip(axes, tensor.stride(), strict=True))
    return tensor.as_strided([len(each) for each in box], [strides.get(axis, 1) for axis in range(len(box))])


def bounds(boxes: Sequence[Box]) -> Box:
    return tuple([range(min(x.start for x in axis), max(x[-1] for x in axis) + 1) for axis in zip(*boxes, strict=True)])


def relative(box: Box, around: Box) -> Box:
    return tuple([range(x.start - at.start, x[-1] + 1 - at.start, x.step) for x, at in zip(box, around, strict=True)])


def volume(box: Box) -> int:
    return math.prod(map(len, box))
