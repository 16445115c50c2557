"""Arithmetic on the boxes that are written or sent. A box has one range for each axis, and a range may have a step."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from shardload.boxes import Box, shape_of, within

Axes = tuple[int | None, ...]
"""How a box is laid in a place. For each axis of the place, it names the box's axis that runs along it, if any."""


class BoxIndex:
    """A list of boxes that can be searched by position."""

    def __init__(self, boxes: list[Box]) -> None:
        self.boxes = boxes

    def near(self, box: Box) -> list[int]:
        """Return the indices of the boxes whose bounding boxes overlap that of `box`."""
        limits: list[int] = []
        for indices in box:
            limits += indices[-1], -indices.start
        return np.flatnonzero((self._corners <= limits).all(1)).tolist()

    @cached_property
    def _corners(self) -> np.ndarray:
        """Each box's first and last index on each axis. The last is negated, so that one comparison tests both."""
        corners = [(indices.start, -indices[-1]) for box in self.boxes for indices in box]
        return np.array(corners, np.int64).reshape(len(self.boxes), -1)


def bounding_box(boxes: Sequence[Box]) -> Box:
    """Return the smallest box without steps that contains all of `boxes`."""
    bounds = []
    for ranges in zip(*boxes, strict=True):
        first = min([indices.start for indices in ranges])
        last = max([indices[-1] for indices in ranges])
        bounds.append(range(first, last + 1))
    return tuple(bounds)


def relative(box: Box, outer: Box) -> Box:
    """Return `box` as counted from the corner of `outer`."""
    shifted = []
    for indices, origin in zip(box, outer, strict=True):
        shifted.append(range(indices.start - origin.start, indices[-1] + 1 - origin.start, indices.step))
    return tuple(shifted)


def intersection(box: Box, limits: Box) -> Box | None:
    """Return the part of `box` that is within `limits`, or None if there is none."""
    common = tuple([within(indices, limit.start, limit.stop)[1] for indices, limit in zip(box, limits, strict=True)])
    return common if all(common) else None


def clip_with_place(box: Box, place: Box, axes: Axes, limits: Box) -> tuple[Box, Box] | None:
    """Return the part of `box` that is within `limits` and the matching part of its place, or None if there is none."""
    clipped_box, skipped = [], []
    for indices, limit in zip(box, limits, strict=True):
        count_before, kept = within(indices, limit.start, limit.stop)
        if not kept:
            return None
        clipped_box.append(kept)
        skipped.append(count_before)
    clipped_place = []
    for indices, axis in zip(place, axes, strict=True):
        if axis is None:
            clipped_place.append(indices)
        else:
            clipped_place.append(indices[skipped[axis] :][: len(clipped_box[axis])])
    return tuple(clipped_box), tuple(clipped_place)


def with_source_axes(tensor: torch.Tensor, box: Box, axes: Axes) -> torch.Tensor:
    """Return a view, with the shape of `box`, of a tensor that has the shape of the box's place."""
    stride_of_axis = dict(zip(axes, tensor.stride(), strict=True))
    strides = [stride_of_axis.get(axis, 1) for axis in range(len(box))]
    return tensor.as_strided(shape_of(box), strides)
