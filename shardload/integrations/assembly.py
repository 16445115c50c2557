"""A parameter described as boxes of stored weights, so that stacking, fusing and transposing copy nothing."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from shardload.boxes import Box, Region, Shape, ceil_div, region_boxes, within
from shardload.catalog.weights import Weight
from shardload.errors import CheckpointError, listing
from shardload.loading.fills import Fill


class Segment(msgspec.Struct, frozen=True, gc=False):
    """A box of a weight, and where it lies in an assembly."""

    weight: Weight
    source: Box
    place: Box
    axes: tuple[int | None, ...]
    """For each axis of the assembly, the weight's axis that runs along it. None for one added by stacking."""


class Assembly:
    """It answers to the few tensor operations that are views, so that transformers' converters can run on it."""

    def __init__(self, shape: Shape, segments: list[Segment]) -> None:
        self.shape, self.segments = shape, segments

    @classmethod
    def of(cls, weight: Weight) -> "Assembly":
        box = tuple(map(range, weight.shape))
        return cls(weight.shape, [Segment(weight, box, box, tuple(range(len(box))))])

    @property
    def weights(self) -> list[Weight]:
        return [segment.weight for segment in self.segments]

    def contiguous(self) -> "Assembly":
        return self

    def transpose(self, dim0: int, dim1: int) -> "Assembly":
        def swapped(items: tuple[Any, ...]) -> tuple[Any, ...]:
            return _with(_with(items, dim0, items[dim1]), dim1, items[dim0])

        segments = [replace(each, place=swapped(each.place), axes=swapped(each.axes)) for each in self.segments]
        return Assembly(swapped(self.shape), segments)

    def take(self, dim: int, indices: range) -> "Assembly":
        if indices == range(self.shape[dim]):
            return self
        segments = []
        for segment in self.segments:
            place, axis = segment.place[dim], segment.axes[dim]
            if indices.step == 1:
                first, kept = within(place, indices.start, indices.stop)
                place, picks = _moved(kept, -indices.start), slice(first, first + len(kept))
            elif place.step == 1:
                first, kept = within(indices, place.start, place.stop)
                picks = slice(kept.start - place.start, kept.stop - place.start, kept.step)
                place = range(first, first + len(kept))
            else:
                raise TypeError("every nth of every mth index is not kept as a view")
            if kept:
                source = segment.source if axis is None else _with(segment.source, axis, segment.source[axis][picks])
                segments.append(Segment(segment.weight, source, _with(segment.place, dim, place), segment.axes))
        return Assembly(_with(self.shape, dim, len(indices)), segments)

    def select(self, index: int) -> "Assembly":
        """`self[index]`."""
        taken = self.take(0, range(index, index + 1)).segments
        return Assembly(self.shape[1:], [replace(each, place=each.place[1:], axes=each.axes[1:]) for each in taken])

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple["Assembly", ...]:
        length = self.shape[dim]
        stops = [*range(sizes, length, sizes), length] if isinstance(sizes, int) else list(accumulate(sizes))
        if stops[-1] != length:
            raise CheckpointError(f"{self} cannot be split into {sizes} along axis {dim}, as the model asks.")
        return tuple(self.take(dim, range(start, stop)) for start, stop in zip([0, *stops], stops, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Assembly", ...]:
        return self.split(ceil_div(self.shape[dim], chunks), dim)

    def fills(self, local: torch.Tensor, region: Region) -> Iterator[Fill]:
        """What fills `local`, which holds `region` of this assembly."""
        for segment, index in self._segments_in(region):
            yield Fill(segment.weight, segment.source, _view_for(segment, local, index))

    def weights_in(self, region: Region) -> list[Weight]:
        return [segment.weight for segment, _ in self._segments_in(region)]

    def _segments_in(self, region: Region) -> Iterator[tuple[Segment, tuple[slice, ...]]]:
        for box, index in region_boxes(region):
            if all(box):
                part = self
                for dim, indices in enumerate(box):
                    part = part.take(dim, indices)
                yield from ((segment, index) for segment in part.segments)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        view = _VIEWS.get(function)
        return NotImplemented if view is None else view(*args, **(kwargs or {}))

    def __repr__(self) -> str:
        return f"{listing(dict.fromkeys(weight.name for weight in self.weights), 2)} {self.shape}"


def cat(parts: Sequence[Assembly], dim: int = 0) -> Assembly:
    _check_alike(parts, lambda part: _with(part.shape, dim, 0))
    segments: list[Segment] = []
    start = 0
    for part in parts:
        segments += (
            replace(each, place=_with(each.place, dim, _moved(each.place[dim], start))) for each in part.segments
        )
        start += part.shape[dim]
    return Assembly(_with(parts[0].shape, dim, start), segments)


def stack(parts: Sequence[Assembly], dim: int = 0) -> Assembly:
    _check_alike(parts, lambda part: part.shape)
    dim %= len(parts[0].shape) + 1

    def widened(items: tuple[Any, ...], item: Any) -> tuple[Any, ...]:
        return (*items[:dim], item, *items[dim:])

    segments = [
        Segment(each.weight, each.source, widened(each.place, range(index, index + 1)), widened(each.axes, None))
        for index, part in enumerate(parts)
        for each in part.segments
    ]
    return Assembly(widened(parts[0].shape, len(parts)), segments)


def interleave(parts: Sequence[Assembly], dim: int) -> Assembly:
    _check_alike(parts, lambda part: part.shape)
    count, segments = len(parts), []
    for turn, part in enumerate(parts):
        for each in part.segments:
            old = each.place[dim]
            place = range(old[0] * count + turn, old[-1] * count + turn + 1, old.step * count)
            segments.append(replace(each, place=_with(each.place, dim, place)))
    return Assembly(_with(parts[0].shape, dim, count * parts[0].shape[dim]), segments)


_VIEWS: dict[Any, Callable[..., Any]] = {
    torch.cat: cat,
    torch.stack: stack,
    torch.chunk: Assembly.chunk,
    torch.split: Assembly.split,
    torch.transpose: Assembly.transpose,
}


def _check_alike(parts: Sequence[Assembly], key: Callable[[Assembly], Shape]) -> None:
    for part in parts:
        if key(part) != key(parts[0]):
            raise CheckpointError(f"The model joins {parts[0]} with {part}, but their shapes do not allow it.")


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    index %= len(items)
    return (*items[:index], item, *items[index + 1 :])


def _moved(indices: range, distance: int) -> range:
    return range(indices.start + distance, indices.stop + distance, indices.step)


def _view_for(segment: Segment, local: torch.Tensor, index: tuple[slice, ...]) -> torch.Tensor:
    """The segment's place in `local[index]`, with the weight's axes in the weight's order."""
    strides, offset = [0] * len(segment.source), local.storage_offset()
    for stride, outer, place, axis in zip(local.stride(), index, segment.place, segment.axes, strict=True):
        offset += (outer.start + place.start) * stride
        if axis is not None:
            strides[axis] = stride * place.step
    return local.as_strided(tuple(map(len, segment.source)), strides, offset)
