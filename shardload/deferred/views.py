"""From a strided view of a contiguous tensor to a box of it."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from shardload.boxes import Box, Shape, contiguous_strides, moved


class StridedView(NamedTuple):
    """Some elements of a contiguous tensor, as `as_strided` describes them."""

    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def start(self) -> int:
        """Its offset in bytes."""
        return self.offset * self.dtype.itemsize

    def moved(self, nbytes: int) -> "StridedView | None":
        """Return the view that begins so many bytes later, or None if that is within an element."""
        dtype, offset, shape, strides = self
        elements, rest = divmod(nbytes, dtype.itemsize)
        return None if rest else StridedView(dtype, offset + elements, shape, strides)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this view of a contiguous tensor that starts its storage."""
        return whole.view(-1).view(self.dtype).as_strided(self.shape, self.strides, self.offset)


class ViewedBox(NamedTuple):
    box: Box
    dims: tuple[int | None, ...]
    """For each axis of the box, the view's axis that runs along it. None where the box has one index."""

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor of the view's shape with the box's axes."""
        strides = [1 if dim is None else tensor.stride(dim) for dim in self.dims]
        return tensor.as_strided([len(indices) for indices in self.box], strides)


class StoredBox(NamedTuple):
    """A box of some bytes of a stored tensor, which are taken for a tensor of this `shape`."""

    start: int
    nbytes: int
    shape: Shape
    cut: ViewedBox


@lru_cache(maxsize=4096)
def whole_view(dtype: torch.dtype, shape: Shape) -> StridedView:
    return StridedView(dtype, 0, shape, contiguous_strides(shape))


@lru_cache(maxsize=4096)
def cut_of(view: StridedView, whole: Shape) -> ViewedBox | None:
    """Return the box that a view takes from a tensor of the shape `whole`, or None if it is no box."""
    units = whole_view(view.dtype, whole).strides
    starts = [view.offset // unit % size for unit, size in zip(units, whole, strict=True)]
    box = [range(start, start + 1) for start in starts]
    dims: list[int | None] = [None] * len(whole)
    for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if size == 1:
            continue
        axis = next((axis for axis, unit in enumerate(units) if unit <= stride and whole[axis] > 1), None)
        if axis is None or dims[axis] is not None or stride % units[axis]:
            return None
        step = stride // units[axis]
        box[axis] = range(starts[axis], starts[axis] + (size - 1) * step + 1, step)
        dims[axis] = dim
        if box[axis].stop > whole[axis]:
            return None
    return ViewedBox(tuple(box), tuple(dims))


@lru_cache(maxsize=4096)
def stored_box(view: StridedView, dtype: torch.dtype, shape: Shape) -> StoredBox | None:
    """Return a view of a stored tensor as a box of some of its bytes, or None if it is no box of any.

    Only the matrices that the view reaches count, so that all experts of a stack compile as one. They stay whole, since
    the share that a rank takes of each tells whether other ranks need its bytes.
    """
    size = view.dtype.itemsize
    if size == dtype.itemsize and len(shape) > 1 and (cut := cut_of(view, shape)):
        reached = cut.box[0] if len(shape) > 2 else range(shape[0])
        unit = math.prod(shape[1:]) * size
        count = reached.stop - reached.start
        cut = ViewedBox((moved(cut.box[0], -reached.start), *cut.box[1:]), cut.dims)
        return StoredBox(reached.start * unit, count * unit, (count, *shape[1:]), cut)
    # The view has reshaped the tensor, so the rows that it reaches stand for a tensor of their own.
    rows, row = _natural_shape(view.shape, view.strides)
    within = view.offset % row
    start = (view.offset - within) * size
    nbytes = rows[0] * row * size
    cut = cut_of(view._replace(offset=within), rows)
    fits = start + nbytes <= math.prod(shape) * dtype.itemsize
    return StoredBox(start, nbytes, rows, cut) if cut and fits else None


def _natural_shape(shape: Shape, strides: tuple[int, ...]) -> tuple[Shape, int]:
    """Return the smallest contiguous tensor of which a view may be a box, and the elements in one of its rows."""
    axes = sorted(((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1), reverse=True)
    if not axes or axes[-1][0] == 0:
        return (1,), 1
    row, rows = axes[0]
    inner = [stride for stride, _ in axes[1:-1]]
    sizes = [outer // unit for outer, unit in zip([row, *inner], [*inner, 1], strict=True)] if row > 1 else []
    return (rows, *sizes), math.prod(sizes)


def through(view: StridedView, base: StridedView) -> StridedView | None:
    """Given a view of a contiguous copy of `base`, return the same elements as a view of what `base` views."""
    if view.dtype != base.dtype or (cut := cut_of(view, base.shape)) is None:
        return None
    axes = list(zip(cut.box, cut.dims, base.strides, strict=True))
    strides = {dim: indices.step * stride for indices, dim, stride in axes}
    offset = base.offset + sum(indices.start * stride for indices, _, stride in axes)
    return StridedView(view.dtype, offset, view.shape, tuple(strides.get(dim, 1) for dim in range(len(view.shape))))
