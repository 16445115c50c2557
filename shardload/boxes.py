"""Arithmetic on index ranges. No I/O and no tensors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from shardload.errors import LayoutError

Shape = tuple[int, ...]
Box = tuple[range, ...]
"""One range per axis."""
Runs = tuple[range, ...]
"""Step-1 ranges along one axis, laid end to end."""
Region = tuple[Runs, ...]
"""Runs per axis; the tensor is their outer product."""
RegionBounds = tuple[tuple[tuple[int, int], ...], ...]
"""A region with each run as its start and stop. Ranks send this form, and snapshots store it."""


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def share(size: int, parts: int, index: int, unit: int = 1) -> range:
    """Return one of `parts` contiguous shares of `size`, cut on multiples of `unit`. The first may be a unit longer."""
    units, extra = divmod(ceil_div(size, unit), parts)
    start = index * units + min(index, extra)
    stop = start + units + (index < extra)
    return range(min(start * unit, size), min(stop * unit, size))


def runs_of(indices: Iterable[int]) -> Runs:
    return joined(range(index, index + 1) for index in indices)


def joined(ranges: Iterable[range]) -> Runs:
    """Return the same indices in the same order, in as few ranges as possible, and at least one."""
    runs: list[range] = []
    for run in ranges:
        if runs and runs[-1].stop == run.start:
            runs[-1] = range(runs[-1].start, run.stop)
        elif run:
            runs.append(run)
    return tuple(runs) or (range(0),)


def within(indices: range, start: int, stop: int) -> tuple[int, range]:
    """Return the position of the first of `indices` that lies in [start, stop), and all those that do."""
    first = max(0, ceil_div(start - indices.start, indices.step))
    last = max(0, ceil_div(stop - indices.start, indices.step))
    return first, indices[first:last]


def moved(indices: range, distance: int) -> range:
    return range(indices.start + distance, indices.stop + distance, indices.step)


def in_chunks(indices: range, size: int) -> Iterator[tuple[int, int, range]]:
    """Yield each chunk of `size` that has some of `indices`, how many come before it, and its own from its start."""
    if not indices:
        return
    for chunk in range(indices[0] // size, indices[-1] // size + 1):
        start = chunk * size
        skipped, own = within(indices, start, start + size)
        if own:
            yield chunk, skipped, range(own[0] - start, own[-1] + 1 - start, own.step)


def whole(shape: Shape) -> Region:
    return tuple([(range(size),) for size in shape])


def as_region(box: Box) -> Region:
    return tuple([(indices,) for indices in box])


def narrowed(region: Region, axis: int, runs: Runs) -> Region:
    axis %= len(region)
    return (*region[:axis], runs, *region[axis + 1 :])


def region_shape(region: Region) -> Shape:
    return tuple([sum(map(len, runs)) for runs in region])


def places_of(runs: Runs) -> list[range]:
    """Return where each run lies when they are laid end to end."""
    return [range(stop - len(run), stop) for run, stop in zip(runs, accumulate(map(len, runs)), strict=True)]


def located(box: Box, region: Region) -> Box:
    """Return where a box of the whole lies in the region's tensor. On each axis it must be within one run."""
    local = []
    for indices, runs in zip(box, region, strict=True):
        placed = zip(runs, places_of(runs), strict=True)
        shift = next(place.start - run.start for run, place in placed if indices[0] in run and indices[-1] in run)
        local.append(range(indices.start + shift, indices[-1] + 1 + shift, indices.step))
    return tuple(local)


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def contiguous_strides(shape: Shape) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(place: Box, box: Box) -> tuple[Box, Box] | None:
    """Return what two boxes have in common, as positions in the first and in the second. The second has no steps."""
    in_place, in_box = [], []
    for indices, limits in zip(place, box, strict=True):
        skipped, common = within(indices, limits.start, limits.stop)
        if not common:
            return None
        in_place.append(range(skipped, skipped + len(common)))
        in_box.append(moved(common, -limits.start))
    return tuple(in_place), tuple(in_box)


def boxes_of_flat_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the boxes that make up [start, stop) of a flattened tensor, in order."""
    if not shape and start < stop:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        index, skipped = divmod(start, inner)
        if skipped or stop - start < inner:
            end = min(inner, stop - index * inner)
            for box in boxes_of_flat_range(shape[1:], skipped, end):
                yield range(index, index + 1), *box
            start += end - skipped
        else:
            yield range(index, stop // inner), *map(range, shape[1:])
            start = stop // inner * inner


def is_covered_once(shape: Shape, boxes: Iterable[Box]) -> bool:
    """Return whether each element of a tensor is in exactly one of the boxes, none of which is empty."""
    reaching: list[Box] = []
    covered = 0
    for box in sorted(boxes, key=lambda box: [indices.start for indices in box]):
        reaching = [earlier for earlier in reaching if not box or earlier[0].stop > box[0].start]
        is_inside = all(indices[0] >= 0 and indices[-1] < size for indices, size in zip(box, shape, strict=True))
        if not is_inside or any(all(map(_share_an_index, earlier, box)) for earlier in reaching):
            return False
        reaching.append(box)
        covered += volume(box)
    return covered == math.prod(shape)


def _share_an_index(first: range, second: range) -> bool:
    _, between = within(first, second.start, second.stop)
    return any(index in second for index in between[: second.step])


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(indices.start, indices.stop, indices.step) for indices in box])


def as_box(name: str, shape: Shape, slices: Sequence[slice | range] | slice | None) -> Box:
    """Turn a caller's slices into a box, as indexing reads them. Axes that are left out are whole."""
    if slices is None:
        return tuple(map(range, shape))
    given = slices if isinstance(slices, tuple | list) else (slices,)
    if len(given) > len(shape):
        raise LayoutError(f"{name} has shape {shape}, but the box {slices} has {len(given)} axes.")
    box = [range(size) for size in shape]
    for axis, cut in enumerate(given):
        try:
            box[axis] = box[axis][cut.start : cut.stop : cut.step]
        except (AttributeError, TypeError, ValueError):
            box[axis] = range(0, 0, -1)
        if box[axis].step < 1:
            raise LayoutError(f"{name}: a box is a tuple of slices with positive steps, not {slices!r}.")
    return tuple(box)


def bounds_of(region: Region) -> RegionBounds:
    return tuple(tuple((run.start, run.stop) for run in runs) for runs in region)


def region_from(bounds: RegionBounds) -> Region:
    return tuple(tuple(range(*run) for run in runs) for runs in bounds)
