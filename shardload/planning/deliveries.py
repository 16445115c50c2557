"""The tensors that a rank gets, and which boxes of which weights go where in each."""

import math

import msgspec
import torch

from shardload.boxes import Box, Region, Shape, region_boxes, region_shape
from shardload.catalog.weights import Weight


class Move(msgspec.Struct, frozen=True, gc=False):
    """`tensor[index] = weight[box]`, with the last two axes swapped if `transposed`."""

    weight: Weight
    box: Box
    index: tuple[int | slice, ...] = ()
    transposed: bool = False


class Delivery(msgspec.Struct, frozen=True, gc=False):
    shape: Shape
    dtype: torch.dtype
    region: Region
    """It fills the tensor, except for zero rows that pad a vocabulary."""
    moves: tuple[Move, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"Delivery(shape={self.shape}, dtype={self.dtype})"


def deliver(weight: Weight, region: Region, dtype: torch.dtype, padded_shape: Shape | None = None) -> Delivery:
    shape = region_shape(region)
    if padded_shape in (None, shape) and all(len(runs) == 1 for runs in region):
        return Delivery(shape, dtype, region, (Move(weight, tuple([runs[0] for runs in region])),))
    moves = tuple(Move(weight, box, index) for box, index in region_boxes(region))
    return Delivery(padded_shape or shape, dtype, region, moves)
