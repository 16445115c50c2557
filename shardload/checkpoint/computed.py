"""Weights of a live model that are no tensor as they stand: packed experts, and weights with LoRA adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardload.boxes import Box, Region, Shape, as_slices, region_shape
from shardload.checkpoint.adapters import Factors, factors_of
from shardload.ranks.dtensors import local_region, local_tensor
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


class MergedFile(ComputedFile):
    """A stored weight with a saved adapter in it. The quantizer reads `weight`, which can give the unrounded sums."""

    def __init__(self, name: str, weight: ComputedWeight) -> None:
        super().__init__(name, weight.shape, weight.dtype, weight.values)
        self.weight = weight
