"""Weights of a live model that are no one tensor: packed experts, adapted weights, and those in several slices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch

from shardload.boxes import (
    Box,
    Region,
    Shape,
    as_slices,
    is_covered_once,
    located,
    overlap,
    region_shape,
    runs_of,
    shape_of,
)
from shardload.checkpoint.adapters import Factors, factors_of
from shardload.errors import LayoutError
from shardload.ranks.dtensors import local_region, local_tensor
from shardload.ranks.local_slices import LocalSlice
from shardload.storage.memory import ComputedFile


@dataclass
class ComputedWeight:
    """This rank's `region` of a weight. Boxes count from the region's start."""

    shape: Shape
    dtype: torch.dtype
    region: Region
    base: Callable[[Box], torch.Tensor]
    """Returns a new tensor with a box's values, before any adapter."""
    layers: Sequence[Any] = ()
    """The LoRA layers that adapt it."""
    factors: list[Factors] = field(default_factory=list)
    is_base_merged: bool = False
    """`base` has adapters in it already, in float32."""

    @property
    def is_merged(self) -> bool:
        return self.is_base_merged or bool(self.layers)

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "ComputedWeight":
        """Where a stack's slots repeat experts or are out of order, the result has each expert once, in order."""
        irregular = getattr(tensor, "irregular", None)
        region = irregular.owned_region if irregular else local_region(name, tensor)

        def base(box: Box) -> torch.Tensor:
            first, *others = as_slices(box)
            values = local_tensor(tensor)[(slice(None), *others)]
            return values[list(irregular.owned[first])] if irregular else values[first].clone()

        return cls(tuple(tensor.shape), tensor.dtype, region, base)

    @classmethod
    def of_slices(cls, slices: Sequence[LocalSlice], tensors: Mapping[str, torch.Tensor]) -> "ComputedWeight":
        """Return the weight that some slices of `tensors` make up. A sum is float32, to be rounded only once."""
        name, shape, _, holder, view, added = slices[0]
        if view is None:
            return cls.of(name, tensors[holder])
        holders = [tensors[local_slice.holder] for local_slice in slices]
        dtype = torch.promote_types(holders[0].dtype, torch.float32) if added else holders[0].dtype
        region, places = _joined(tuple([local_slice.region for local_slice in slices]))
        if places is None or len({local_slice.shape for local_slice in slices}) > 1:
            raise LayoutError(f"This rank's parts of {name} overlap, or do not fit together. Pass each chunk once.")

        def base(box: Box) -> torch.Tensor:
            bounds = tuple([range(indices.start, indices[-1] + 1) for indices in box])
            values = torch.empty(shape_of(bounds), dtype=dtype, device=holders[0].device)
            for local_slice, tensor, place in zip(slices, holders, places, strict=True):
                if common := overlap(place, bounds):
                    values[as_slices(common[1])] = local_slice.values(tensor)[as_slices(common[0])]
            values = values[tuple([slice(None, None, indices.step) for indices in box])]
            return values + added if added else values

        return cls(shape, dtype, region, base)

    def gather_adapters(self) -> None:
        """Take the adapters' current values. The ranks that share an adapter must all call this."""
        self.factors = [factors.cut(self.region) for layer in self.layers for factors in factors_of(layer)]

    def values(self, box: Box, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return a box with its adapters, as peft merges them. In a wider `dtype`, the sums are not rounded."""
        values = self.base(box).to(dtype or self.dtype)
        for factors in self.factors:
            factors.add_to(values, box, self.dtype)
        return values

    def file(self, name: str) -> ComputedFile:
        return ComputedFile(name, region_shape(self.region), self.dtype, self.values)


@lru_cache(maxsize=256)
def _joined(regions: tuple[Region, ...]) -> tuple[Region, list[Box] | None]:
    """Return the region that some boxes span, and each one's place in it unless they fail to fill it exactly."""
    boxes = [tuple([runs[0] for runs in region]) for region in regions]
    spanned = tuple([runs_of(sorted(set().union(*ranges))) for ranges in zip(*boxes, strict=True)])
    if any(indices.step > 1 and len(spanned[axis]) > 1 for box in boxes for axis, indices in enumerate(box)):
        return spanned, None
    places = [located(box, spanned) for box in boxes]
    return spanned, places if is_covered_once(region_shape(spanned), places) else None


class MergedFile(ComputedFile):
    """A stored weight with a saved adapter in it. The quantizer reads `weight`, which can give the unrounded sums."""

    def __init__(self, name: str, weight: ComputedWeight) -> None:
        super().__init__(name, weight.shape, weight.dtype, weight.values)
        self.weight = weight
