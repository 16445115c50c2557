"""How a requested box is split into slabs, and each slab into the fragments that its senders hold.

Boxes count a requested weight's values. A quantized weight has the quantizer's axes, with its groups along the last.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import msgspec

from shardload.boxes import Box, Shape, ceil_div, within
from shardload.formats.encoding import COLUMNS, GRID_ROLES, ROWS, WHOLE, Encoding, Field, Role
from shardload.formats.method import Limits
from shardload.quantize.quantize import groups_run_down, with_row_groups
from shardload.sync.box_math import Axes, BoxIndex, bounding_box, clip_with_place, relative, volume
from shardload.sync.source_layout import RankSet, ShardMap

CALIBRATED_ROLES = (Role.GROUP_INDEX, Role.CHANNEL_SCALE)
"""These fields come from the destination's checkpoint, and never change."""
_FEW_SHARDS = 4  # fewer are quicker to scan than to look up


class WeightSpec(msgspec.Struct, frozen=True, cache_hash=True, array_like=True):
    """A requested weight without its names. The same weight of every layer has one spec."""

    shape: Shape
    encoding: Encoding
    pieces: tuple[tuple[Box, Box, Axes], ...]
    """For each of its source weights, the box that is taken and that box's place in the requested weight."""
    limits: Limits = Limits()
    powers_of_two: bool = False


class SourceShard(NamedTuple):
    """A box of a source weight that some ranks hold whole, and its place in a requested weight."""

    holders: RankSet
    source_index: int
    """Which of the requested weight's sources it is from."""
    box: Box
    place: Box
    axes: Axes

    def clipped(self, limits: Box) -> "SourceShard | None":
        """Return the part whose place is within `limits`, or None if there is none."""
        axes = self.axes
        inverse_axes = tuple([axes.index(axis) if axis in axes else None for axis in range(len(self.box))])
        clipped = clip_with_place(self.place, self.box, inverse_axes, limits)
        if clipped is None:
            return None
        place, box = clipped
        return SourceShard(self.holders, self.source_index, box, place, axes)


class PartSlice(NamedTuple):
    """The elements of one stored part, such as the codes or the scales, that a box of values needs."""

    field: Field
    box: Box
    """It counts stored elements, from the corner of the aligned box."""

    @property
    def nbytes(self) -> int:
        return volume(self.box) * self.field.dtype.itemsize


class Fragment(NamedTuple):
    """The share of a slab that comes from one sender, who may be any of `holders`."""

    holders: RankSet
    box: Box
    slices: tuple[PartSlice, ...]

    @property
    def nbytes(self) -> int:
        return sum([part_slice.nbytes for part_slice in self.slices])

    @property
    def parts(self) -> list[str]:
        return [part_slice.field.part for part_slice in self.slices]


class Slab(NamedTuple):
    """Consecutive rows of a requested box, few enough to travel in one step."""

    aligned_box: Box
    whole: Fragment
    """All of the slab, as one receiver relays it to another."""
    fragments: list[Fragment]
    shares_words: bool
    """Fragments have codes in the same words. Each leaves the others' bits zero, and the receiver ORs them."""


class WeightGeometry:
    """It serves all requested weights that have one spec, and whose sources are sharded alike."""

    def __init__(self, spec: WeightSpec, shard_maps: Sequence[ShardMap]) -> None:
        self.spec = spec
        self.is_quantized = spec.encoding.quantized
        self.encoding = with_row_groups(spec.encoding) if self.is_quantized else spec.encoding
        """The encoding on the quantizer's axes. The spec has the stored one."""
        self._sent_fields = tuple(field for field in self.encoding.fields if field.role not in CALIBRATED_ROLES)
        self._alignment = self._find_alignment()
        self.shards = _source_shards(spec, shard_maps)
        self._shard_places = BoxIndex([shard.place for shard in self.shards])

    @property
    def scale_cell(self) -> tuple[int, int]:
        """The rows and columns of values that share one scale."""
        return self._sent_fields[1].cell

    def aligned(self, box: Box) -> Box:
        """Return the smallest box around `box` that splits no group, block or word. It may split a row's one scale."""
        aligned = []
        for indices, unit, size in zip(box, self._alignment, self.spec.shape, strict=True):
            start = indices.start // unit * unit
            stop = ceil_div(indices[-1] + 1, unit) * unit
            aligned.append(range(start, min(stop, size)))
        return tuple(aligned)

    def shards_in(self, box: Box) -> list[SourceShard]:
        """Return the source shards that overlap `box`, clipped to it."""
        candidates = self.shards
        if len(candidates) >= _FEW_SHARDS:
            candidates = [self.shards[index] for index in self._shard_places.near(box)]
        clipped = [shard.clipped(box) for shard in candidates]
        return [shard for shard in clipped if shard is not None]

    def split(self, box: Box, max_elements: int) -> Iterator[Box]:
        """Split a box into ones that have at most `max_elements` when aligned, or one row of groups or blocks."""
        if not box:
            return iter([()])
        aligned = self.aligned(box)
        if self.is_quantized:
            axis = len(box) - 2
        else:
            axis = 0
            while volume(aligned[axis + 1 :]) > max_elements:
                axis += 1
        # The axes before `axis` are taken one index at a time, and those after it whole.
        unit = self._alignment[axis]
        height = max(1, max_elements // volume(aligned[axis + 1 :]) // unit) * unit
        choices = []
        for indices in box[:axis]:
            choices.append([range(index, index + 1) for index in indices])
        choices.append([within(box[axis], top, top + height)[1] for top in aligned[axis][::height]])
        choices += [[indices] for indices in box[axis + 1 :]]
        return product(*choices)

    def slab(self, box: Box, parts: Sequence[str]) -> Slab:
        """Return the slab that brings these parts of one of the boxes from `split`."""
        aligned = self.aligned(box)
        places_by_holders: dict[RankSet, list[Box]] = {}
        for shard in self.shards_in(box):
            places_by_holders.setdefault(shard.holders, []).append(shard.place)
        fragments = []
        has_partial_words = False
        for holders, places in places_by_holders.items():
            for place in self._merged(places):
                bounds = bounding_box([place])
                fragments.append(Fragment(holders, bounds, self.slices(aligned, bounds, parts)))
                has_partial_words |= bounds != place or self._splits_words(place, box)
        whole = Fragment((), box, self.slices(aligned, box, parts))
        return Slab(aligned, whole, fragments, shares_words=has_partial_words and len(fragments) > 1)

    def slices(self, aligned: Box, box: Box, parts: Sequence[str]) -> tuple[PartSlice, ...]:
        """Return the slice of each part that `box` needs, counted from the corner of the aligned box around it."""
        inner = relative(box, aligned)
        if not self.is_quantized:
            return (PartSlice(self.encoding.codes, inner),)
        return _quantized_slices(self.encoding, inner[-2:], len(aligned[-1]), tuple(parts))

    def aligned_slices(self, slab: Slab) -> tuple[PartSlice, ...]:
        """Return the parts of a slab's whole aligned box."""
        return self.slices(slab.aligned_box, slab.aligned_box, slab.whole.parts)

    def assembly_bytes(self, slab: Slab) -> int:
        """Return the bytes in which a receiver assembles a quantized slab, or 0 if it arrives just as it is stored."""
        if not self.is_quantized:
            return 0
        slices = self.aligned_slices(slab)
        if len(slab.fragments) == 1 and slab.whole.slices == slices and not groups_run_down(self.spec.encoding):
            return 0
        return sum([part_slice.nbytes for part_slice in slices])

    def _find_alignment(self) -> list[int]:
        """Return, for each axis, the fewest values that split no group, block or word."""
        alignment = [1] * len(self.spec.shape)
        if self.is_quantized:
            for axis in (ROWS, COLUMNS):
                fields = [field for field in self._sent_fields if field.cell[axis] != WHOLE]
                alignment[axis - 2] = math.lcm(*[field.cell[axis] * field.period(axis) for field in fields])
        if self._sent_fields != self.encoding.fields:
            alignment[-1] = WHOLE  # a group index and channel scales describe whole rows
        return alignment

    def _merged(self, places: list[Box]) -> list[Box]:
        """Return one sender's places as one box if they fill it, so that it quantizes them together."""
        if self.is_quantized:
            bounds = bounding_box(places)
            if sum(map(volume, places)) == volume(bounds):
                return [bounds]
        return places

    def _splits_words(self, place: Box, slab_box: Box) -> bool:
        """Return whether `place` begins or ends inside a packed word, other than at the slab's own edge."""
        codes = self.encoding.codes
        axis = codes.packed_axis
        if axis is None:
            return False
        own, outer = place[axis - 2], slab_box[axis - 2]
        inner_edges = {own.start, own.stop} - {outer.start, outer.stop}
        return any(edge % codes.period(axis) for edge in inner_edges)


def _source_shards(spec: WeightSpec, shard_maps: Sequence[ShardMap]) -> list[SourceShard]:
    shards = []
    for source_index, (box, place, axes) in enumerate(spec.pieces):
        shard_map = shard_maps[source_index]
        for index in shard_map.index.near(box):
            if clipped := clip_with_place(box, place, axes, shard_map.index.boxes[index]):
                shards.append(SourceShard(shard_map.holders[index], source_index, *clipped, axes))
    return shards


@lru_cache(maxsize=4096)
def _quantized_slices(encoding: Encoding, box: Box, width: int, parts: tuple[str, ...]) -> tuple[PartSlice, ...]:
    slices = []
    for field in encoding.fields:
        if field.part not in parts:
            continue
        values = box
        if field.role in GRID_ROLES and encoding.field(Role.GROUP_INDEX):
            values = box[0], range(width)  # under a group index, any column may be in any group
        stored = []
        for axis in (ROWS, COLUMNS):
            start = values[axis].start // field.cell[axis]
            if axis == field.packed_axis:
                start = field.first_word(start)
            stored.append(range(start, field.extent(axis, values[axis].stop)))
        slices.append(PartSlice(field, tuple(stored)))
    return tuple(slices)
