"""How a requested box is split into slabs, and each slab into the fragments that its senders hold."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shardload.boxes import Box, volume
from shardload.formats.encoding import COLUMNS, GRID_ROLES, ROWS, Encoding, Field, Role
from shardload.quantize.axes import groups_run_down
from shardload.quantize.box_math import bounding_box, relative
from shardload.quantize.geometry import WeightGeometry
from shardload.quantize.source_layout import RankSet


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


def slab_of(geometry: WeightGeometry, box: Box, parts: Sequence[str]) -> Slab:
    """Return the slab that brings these parts of one of the boxes from `split`."""
    aligned = geometry.aligned(box)
    places_by_holders: dict[RankSet, list[Box]] = {}
    for shard in geometry.shards_in(box):
        places_by_holders.setdefault(shard.holders, []).append(shard.place)
    fragments = []
    has_partial_words = False
    for holders, places in places_by_holders.items():
        for place in _merged(geometry, places):
            bounds = bounding_box([place]) if geometry.is_quantized else place
            fragments.append(Fragment(holders, bounds, part_slices(geometry, aligned, bounds, parts)))
            has_partial_words |= bounds != place or _splits_words(geometry, place, box)
    whole = Fragment((), box, part_slices(geometry, aligned, box, parts))
    return Slab(aligned, whole, fragments, shares_words=has_partial_words and len(fragments) > 1)


def part_slices(geometry: WeightGeometry, aligned: Box, box: Box, parts: Sequence[str]) -> tuple[PartSlice, ...]:
    """Return the slice of each part that `box` needs, counted from the corner of the aligned box around it."""
    inner = relative(box, aligned)
    if not geometry.is_quantized:
        return (PartSlice(geometry.encoding.codes, inner),)
    return _quantized_slices(geometry.encoding, inner[-2:], len(aligned[-1]), tuple(parts))


def aligned_slices(geometry: WeightGeometry, slab: Slab) -> tuple[PartSlice, ...]:
    """Return the parts of a slab's whole aligned box."""
    return part_slices(geometry, slab.aligned_box, slab.aligned_box, slab.whole.parts)


def assembly_bytes_of(geometry: WeightGeometry, slab: Slab) -> int:
    """Return the bytes in which a receiver assembles a quantized slab, or 0 if it arrives just as it is stored."""
    if not geometry.is_quantized:
        return 0
    slices = aligned_slices(geometry, slab)
    if len(slab.fragments) == 1 and slab.whole.slices == slices and not groups_run_down(geometry.spec.encoding):
        return 0
    return sum([part_slice.nbytes for part_slice in slices])


def _merged(geometry: WeightGeometry, places: list[Box]) -> list[Box]:
    """Return one sender's places as one box if they fill it, so that it quantizes them together."""
    if geometry.is_quantized:
        bounds = bounding_box(places)
        if sum(map(volume, places)) == volume(bounds):
            return [bounds]
    return places


def _splits_words(geometry: WeightGeometry, place: Box, slab_box: Box) -> bool:
    """Return whether `place` begins or ends inside a packed word, other than at the slab's own edge."""
    codes = geometry.encoding.codes
    axis = codes.packed_axis
    if axis is None:
        return False
    own, outer = place[axis - 2], slab_box[axis - 2]
    inner_edges = {own.start, own.stop} - {outer.start, outer.stop}
    return any(edge % codes.period(axis) for edge in inner_edges)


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
