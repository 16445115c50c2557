"""A region of a weight that stays packed: the stored tensors that hold it, and where their values come from."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from shardload.boxes import Box, Region, Runs, Shape, ceil_div, places_of, region_shape
from shardload.catalog.authority import is_complete_copy
from shardload.catalog.weights import Weight, stored_as_weight
from shardload.errors import LayoutError
from shardload.formats.encoding import (
    COLUMNS,
    GRID_ROLES,
    ROWS,
    WHOLE,
    Encoding,
    Field,
    Role,
    densely_packed,
    raw_codes,
    stored_shape,
)
from shardload.planning.deliveries import Move


class PartCut(msgspec.Struct, frozen=True, gc=False):
    """One stored tensor of a `Packed`.

    Its moves see it as `matrices`. Those from a raw weight are repacked, and their `index` counts values. The
    others copy whole words, and count those.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    matrices: Shape
    moves: tuple[Move, ...] = ()
    field: Field | None = None
    values: Shape = ()
    """Like `matrices`, but counting values where that counts words."""
    blank: bool = False
    """The moves leave some bits unwritten."""


class Packed(msgspec.Struct, frozen=True, gc=False):
    source: Weight
    encoding: Encoding
    region: Region
    shape: Shape
    """The region's, or more where a vocabulary is padded."""
    parts: dict[str, PartCut]


class _Outline(NamedTuple):
    """What all like weights share of a `PartCut`."""

    shape: Shape
    matrices: Shape
    values: Shape
    source_shape: Shape
    source_encoding: Encoding | None
    """None if whole words are copied."""
    boxes: list[tuple[Box, tuple[slice, ...]]]
    blank: bool


def cut_packed(
    weight: Weight, region: Region, cell: tuple[int, int] | None = None, padded_shape: Shape | None = None
) -> Packed:
    """The region must split none of the cells, which are the weight's own unless `cell` gives finer ones."""
    encoding, shape = densely_packed(weight.encoding, cell), padded_shape or region_shape(region)
    zero = encoding.field(Role.ZERO)
    if shape != region_shape(region) and zero is not None and encoding.cell[ROWS] != 1:
        raise LayoutError(
            f"{weight.name} shares zero points between rows, so it cannot stay packed and be padded with zero rows. "
            "Leave out vocab_multiple."
        )
    parts = {}
    outlines = _outlines(weight.encoding, weight.shape, encoding, region, shape)
    for field, each in zip(encoding.fields, outlines, strict=True):
        stored = weight.parts[field.part]
        source = stored_as_weight(stored, weight.role, each.source_shape)
        if each.source_encoding is not None:
            source = replace(source, name=f"{stored.name}, raw", encoding=each.source_encoding)
        moves = tuple([Move(source, box, index) for box, index in each.boxes])
        parts[field.part] = PartCut(
            stored.name, each.shape, stored.dtype, each.matrices, moves, field, each.values, each.blank
        )
    if encoding.padded or len(weight.parts) > len(parts):
        parts |= _other_parts(weight, len(shape))
    return Packed(weight, encoding, region, shape, parts)


def _other_parts(weight: Weight, axes: int) -> dict[str, PartCut]:
    """The local `weight_shape`, which has no moves, and whole copies of the parts that no value depends on."""
    parts = {}
    copy = weight.parts.get("weight_shape")
    if copy is not None or weight.encoding.padded:
        name = weight.codes.name.removesuffix(weight.encoding.codes.part) + "weight_shape"
        dtype = copy.dtype if copy and is_complete_copy(copy.dtype, copy.shape, axes) else torch.int64
        parts["weight_shape"] = PartCut(copy.name if copy else name, (axes,), dtype, (axes,))
    for part in weight.encoding.unused if weight.encoding.quantized else ():
        if part != "weight_shape" and (stored := weight.parts.get(part)):
            flat = (math.prod(stored.shape),)
            move = Move(stored_as_weight(stored, weight.role, flat), (range(flat[0]),))
            parts[part] = PartCut(stored.name, stored.shape, stored.dtype, flat, (move,))
    return parts


@lru_cache(maxsize=1024)
def _outlines(source: Encoding, whole: Shape, target: Encoding, region: Region, shape: Shape) -> list[_Outline]:
    whole, shape = ((1, *source.oriented(each))[-3:] for each in (whole, shape))
    stored_region = ((range(1),), *((*region[:-2], region[-1], region[-2]) if source.transposed else region))[-3:]
    outlines = []
    for old, new in zip(source.fields, target.fields, strict=True):
        runs, sizes = list(stored_region), list(shape)
        if "e" not in old.axes:
            runs[0], sizes[0] = (range(1),), 1
        if source.shuffled and old.role in GRID_ROLES and (axis := source.indexed_axis) is not None:
            runs[1 + axis], sizes[1 + axis] = (range(whole[1 + axis]),), whole[1 + axis]
        outlines.append(_outline(old, new, (whole[0] if "e" in old.axes else 1, *whole[1:]), runs, tuple(sizes)))
    return outlines


def _outline(old: Field, new: Field, whole: Shape, runs: list[Runs], sizes: Shape) -> _Outline:
    """Everything here has three axes, in stored order."""
    values = (sizes[0], *(ceil_div(sizes[1 + axis], new.cell[axis]) for axis in (ROWS, COLUMNS)))
    # One element of the weight for each value that is wanted.
    picks = [runs[0], *(_picks(runs[1 + axis], new.cell[axis]) for axis in (ROWS, COLUMNS))]
    padded = region_shape(tuple(picks)) != values
    rows, columns = [_whole_words(old, axis, picks[1 + axis], whole[1 + axis], padded) for axis in (ROWS, COLUMNS)]
    source_encoding: Encoding | None = raw_codes(old)
    if old.role is Role.GROUP_INDEX:
        # All of it decides what any entry means.
        whole = (1, 1, math.prod(_matrices(old, whole)))
        picks, source_encoding = [(range(size),) for size in whole], raw_codes(replace(old, cell=(1, 1)))
    elif old == new and rows is not None and columns is not None:
        whole, picks, source_encoding = _matrices(old, whole), [runs[0], rows, columns], None
    boxes = list(zip(product(*picks), product(*map(places_of, picks)), strict=True))
    blank = padded or (source_encoding is not None and new.packed_axis is not None)
    return _Outline(stored_shape(new, sizes), _matrices(new, sizes), values, whole, source_encoding, boxes, blank)


def _matrices(field: Field, sizes: Shape) -> Shape:
    return sizes[0], field.extent(ROWS, sizes[1]), field.extent(COLUMNS, sizes[2])


def _picks(runs: Runs, cell: int) -> Runs:
    if cell == WHOLE:
        return (range(0, min(1, sum(map(len, runs))), WHOLE),)
    return tuple(run[::cell] for run in runs)


def _whole_words(field: Field, axis: int, picks: Runs, size: int, padded: bool) -> Runs | None:
    """The stored words that hold exactly these values, if there are such."""
    cell, period = field.cell[axis], field.period(axis)
    words = []
    for number, run in enumerate(picks, start=1):
        first, stop = run.start // cell, run.start // cell + len(run)
        ends_both = number == len(picks) and stop == ceil_div(size, cell) and not padded
        if first % period or (stop % period and not ends_both):
            return None
        words.append(range(field.words(first), field.words(stop)) if axis == field.packed_axis else range(first, stop))
    return tuple(words)
