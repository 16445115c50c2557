"""Cutting large tensors into tiles, and grouping small things into batches, so that work fits a budget of memory."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from shardload.boxes import Box, Shape

Member = TypeVar("Member")


def row_tiles(shape: Shape, max_elements: int) -> list[Box]:
    """Return boxes of whole rows. Each has at most `max_elements` elements, or else one row. A scalar's tile is `()`.

    `boxes.as_slices` and `boxes.as_region` turn a tile into what indexing and `LazyTensor.region` take.
    """
    if not shape:
        return [()]
    other_axes = tuple(map(range, shape[1:]))
    return [(rows, *other_axes) for rows in _row_ranges(shape, max_elements)]


def bounded_tiles(shape: Shape, max_elements: int) -> Iterator[Box]:
    """Yield tiles as `row_tiles` does, but cut a row that is over the budget along the later axes too."""
    if math.prod(shape) <= max_elements or not shape:
        yield tuple(map(range, shape))
        return
    for rows in _row_ranges(shape, max_elements):
        for other_axes in bounded_tiles(shape[1:], max_elements):
            yield (rows, *other_axes)


def _row_ranges(shape: Shape, max_elements: int) -> list[range]:
    rows = range(shape[0])
    row_elements = max(1, math.prod(shape[1:]))
    height = max(1, max_elements // row_elements)
    return [rows[top : top + height] for top in rows[::height]]


def batches(
    members: Iterable[Member],
    size: Callable[[Member], int],
    limit: int,
    key: Callable[[Member], Hashable] | None = None,
) -> Iterator[list[Member]]:
    """Yield the members in order, in lists whose sizes add up to at most `limit`.

    No list is empty, and a member that is over the limit gets a list of its own. With `key`, a new list also starts
    wherever the key changes.
    """
    batch: list[Member] = []
    total = 0
    for member in members:
        member_size = size(member)
        if batch and (total + member_size > limit or (key is not None and key(member) != key(batch[0]))):
            yield batch
            batch = []
            total = 0
        batch.append(member)
        total += member_size
    if batch:
        yield batch
