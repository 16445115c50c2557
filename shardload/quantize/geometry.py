"""An output weight's shape and encoding, and which ranks hold which of its values.

Boxes count an output weight's values. A quantized weight has the quantizer's axes, with its groups along the last.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import msgspec
import torch

from shardload.boxes import Box, Shape, ceil_div, shape_of, volume, within
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Encoding, Role
from shardload.formats.method import Limits
from shardload.kernels.grids import Cell
from shardload.quantize.axes import with_row_groups
from shardload.quantize.box_math import Axes, BoxIndex, bounding_box, clip_with_place
from shardload.quantize.calibration import sent_fields
from shardload.quantize.source_layout import RankSet, ShardMap, SourceLayout
from shardload.quantize.tuning import band_rows

_FEW_SHARDS = 4  # fewer are quicker to scan than to look up
PieceBoxes = tuple[Box, Box, Axes]
"""The box that is taken of a source weight, and that box's place in an output weight."""


class Treatment(enum.IntEnum):
    """How an output weight's parts come from the source."""

    CAST = 0
    ROUNDED = 1
    PASSED = 2
    """The source has the same encoding, so its parts are sent unchanged."""
    CARRIED = 3
    """The source's codes and scales are repacked."""


class WeightSpec(msgspec.Struct, frozen=True, cache_hash=True, array_like=True):
    """An output weight without its names. The same weight of every layer has one spec."""

    shape: Shape
    encoding: Encoding
    pieces: tuple[PieceBoxes, ...]
    """There is one for each of its source weights."""
    treatment: Treatment = Treatment.CAST
    limits: Limits = Limits()
    powers_of_two: bool = False
    has_reference: bool = False
    may_be_tuned: bool = False
    source_dtype: torch.dtype = torch.float32


def spec_of_box(source_box: Box, encoding: Encoding) -> WeightSpec:
    """Return the spec of an unquantized weight that is just one box of a source weight."""
    shape = shape_of(source_box)
    place, axes = tuple(map(range, shape)), tuple(range(len(shape)))
    return WeightSpec(shape, encoding, pieces=((source_box, place, axes),))


class SourceShard(NamedTuple):
    """A box of a source weight that some ranks hold whole, and its place in an output weight."""

    holders: RankSet
    source_index: int
    """Which of the output weight's sources it is from."""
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


class WeightGeometry:
    """It serves all output weights that have one spec, and whose sources are sharded alike."""

    def __init__(self, spec: WeightSpec, shard_maps: Sequence[ShardMap]) -> None:
        self.spec = spec
        self.whole = tuple(map(range, spec.shape))
        self.is_quantized = spec.encoding.quantized
        self.encoding = with_row_groups(spec.encoding) if self.is_quantized else spec.encoding
        """The encoding on the quantizer's axes. The spec has the stored one."""
        self.sent_fields = tuple(sent_fields(self.encoding))
        self._alignment = self._find_alignment()
        self.shards = _source_shards(spec, shard_maps)
        self._shard_places = BoxIndex([shard.place for shard in self.shards])
        self._indices_by_rank: dict[int, list[int]] = {}
        self._held_only_by: dict[RankSet, bool] = {}

    @property
    def scale_cell(self) -> Cell:
        """The rows and columns of values that share one scale."""
        return self.sent_fields[1].cell

    @property
    def matrix_count(self) -> int:
        return len(self.matrices(self.whole))

    @property
    def tensor_scale_count(self) -> int:
        """How many of a scale for a whole tensor it has. The matrices of a stack may share one."""
        field = self.encoding.field(Role.GLOBAL_SCALE) or self.encoding.fields[1]
        return self.matrix_count if "e" in field.axes else 1

    @cached_property
    def band_height(self) -> int:
        """The fewest rows that split no band, block or word."""
        return math.lcm(self._alignment[-2], band_rows(self.spec.shape[-1]))

    @cached_property
    def holder_sets(self) -> set[RankSet]:
        return {shard.holders for shard in self.shards}

    @cached_property
    def whole_holders(self) -> frozenset[int]:
        """The ranks that hold all of it."""
        first, *others = self.holder_sets
        return frozenset(first).intersection(*others)

    @cached_property
    def held_boxes(self) -> dict[int, Box]:
        """The `held_box` of every rank that holds any of it."""
        places: dict[int, list[Box]] = {}
        for shard in self.shards:
            for rank in shard.holders:
                places.setdefault(rank, []).append(shard.place)
        return {rank: self.aligned(bounding_box(own)) for rank, own in places.items()}

    def held_box(self, rank: int) -> Box | None:
        """Return the aligned box around all that a rank holds, if it holds anything."""
        shards = self.shards_of(rank)
        return self.aligned(bounding_box([shard.place for shard in shards])) if shards else None

    def is_held_only_by(self, ranks: RankSet) -> bool:
        if ranks not in self._held_only_by:
            self._held_only_by[ranks] = set().union(*self.holder_sets) <= set(ranks)
        return self._held_only_by[ranks]

    def shards_of(self, rank: int) -> list[SourceShard]:
        return [self.shards[index] for index in self.shard_indices_of(rank)]

    def shard_indices_of(self, rank: int) -> list[int]:
        if rank not in self._indices_by_rank:
            self._indices_by_rank[rank] = [index for index, shard in enumerate(self.shards) if rank in shard.holders]
        return self._indices_by_rank[rank]

    def shard_indices_near(self, box: Box) -> Sequence[int]:
        """Return the indices of the shards that may overlap `box`."""
        return range(len(self.shards)) if len(self.shards) < _FEW_SHARDS else self._shard_places.near(box)

    def shards_in(self, box: Box) -> list[SourceShard]:
        """Return the source shards that overlap `box`, clipped to it."""
        clipped = [self.shards[index].clipped(box) for index in self.shard_indices_near(box)]
        return [shard for shard in clipped if shard is not None]

    def matrices(self, box: Box) -> range:
        """Return the matrices of a stack that a box lies in."""
        return box[0] if len(box) > 2 else range(1)

    def cells(self, aligned: Box, cell: Cell | None = None) -> Box:
        """Return the rows and columns of the scales that an aligned box has, or of cells of another shape."""
        axes = zip(aligned[-2:], cell or self.scale_cell, strict=True)
        return tuple([range(indices.start // size, ceil_div(indices.stop, size)) for indices, size in axes])

    def aligned(self, box: Box) -> Box:
        """Return the smallest box around `box` that splits no group, block or word. It may split a row's one scale."""
        return tuple(map(_rounded_out, box, self._alignment, self.spec.shape))

    def whole_rows(self, box: Box) -> Box:
        return *box[:-1], self.whole[-1]

    def bands(self, box: Box) -> Box:
        """Return the whole rows around a box, from and to a multiple of `band_height`."""
        return *box[:-2], _rounded_out(box[-2], self.band_height, self.spec.shape[-2]), self.whole[-1]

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
        first = aligned[axis].start
        if self.is_quantized and height >= self.band_height:  # whole bands need no measures from other tiles
            height -= height % self.band_height
            first -= first % self.band_height
        choices = []
        for indices in box[:axis]:
            choices.append([range(index, index + 1) for index in indices])
        choices.append([within(box[axis], top, top + height)[1] for top in range(first, aligned[axis].stop, height)])
        choices += [[indices] for indices in box[axis + 1 :]]
        return filter(all, product(*choices))

    def _find_alignment(self) -> list[int]:
        """Return, for each axis, the fewest values that split no group, block or word."""
        alignment = [1] * len(self.spec.shape)
        if self.is_quantized:
            for axis in (ROWS, COLUMNS):
                fields = [field for field in self.sent_fields if field.cell[axis] != WHOLE]
                alignment[axis - 2] = math.lcm(*[field.cell[axis] * field.period(axis) for field in fields])
        if self.sent_fields != self.encoding.fields:
            alignment[-1] = WHOLE  # a group index and channel scales describe whole rows
        return alignment


class Geometries:
    """Gives like weights the same geometry, so that they are planned once."""

    def __init__(self, layout: SourceLayout) -> None:
        self._layout = layout
        self._geometries: dict[object, WeightGeometry] = {}

    def geometry(self, spec: WeightSpec, source_ids: Sequence[int]) -> WeightGeometry:
        shard_maps = tuple(map(self._layout.shard_map, source_ids))
        geometry = self._geometries.get((spec, shard_maps))
        if geometry is None:
            geometry = self._geometries[spec, shard_maps] = WeightGeometry(spec, shard_maps)
        return geometry


def _rounded_out(indices: range, unit: int, size: int) -> range:
    return range(indices.start // unit * unit, min(ceil_div(indices[-1] + 1, unit) * unit, size))


def _source_shards(spec: WeightSpec, shard_maps: Sequence[ShardMap]) -> list[SourceShard]:
    shards = []
    for source_index, (box, place, axes) in enumerate(spec.pieces):
        shard_map = shard_maps[source_index]
        for index in shard_map.index.near(box):
            if clipped := clip_with_place(box, place, axes, shard_map.index.boxes[index]):
                shards.append(SourceShard(shard_map.holders[index], source_index, *clipped, axes))
    return shards
