"""The two ways in which a destination's tensor comes from stored weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardload.boxes import Region, Shape, region_boxes, region_shape
from shardload.catalog.weights import Weight
from shardload.integrations.assembly import Assembly
from shardload.loading.checkpoint import Checkpoint


@dataclass
class Computed:
    """The rare conversion that is no view. Its weights are decoded whole, one parameter at a time."""

    shape: Shape
    weights: list[Weight]
    compute: Callable[[Callable[[Weight], torch.Tensor]], torch.Tensor]

    def weights_in(self, region: Region) -> list[Weight]:
        return self.weights if all(region_shape(region)) else []

    def write(self, checkpoint: Checkpoint, local: torch.Tensor, region: Region) -> int:
        """Returns the bytes read."""
        dtype = local.dtype if local.is_floating_point() else None
        whole = self.compute(lambda weight: checkpoint.read(weight.name, dtype=dtype))
        for box, index in region_boxes(region):
            local[index] = whole[tuple(slice(each.start, each.stop) for each in box)]
        return sum(weight.stored_bytes for weight in self.weights)


Recipe = Assembly | Computed
