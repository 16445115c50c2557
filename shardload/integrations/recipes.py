"""The two ways in which a destination's tensor comes from stored weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardload.boxes import Region, Shape, region_boxes, region_shape
from shardload.catalog.weights import Weight
from shardload.integrations.assembly import Assembly
from shardload.loading.checkpoint import Checkpoint

_COMPARED_BYTES = 16 << 20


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


def have_same_values(checkpoint: Checkpoint, first: Weight, second: Weight) -> bool:
    """Reads both, a few rows at a time, until they differ."""
    if first is second or first.shape != second.shape:
        return first is second
    rows = max(1, _COMPARED_BYTES // max(1, 4 * torch.Size(first.shape[1:]).numel()))
    boxes = [[slice(top, top + rows)] for top in range(0, first.shape[0], rows)] if first.shape else [[]]
    return all(
        torch.equal(*(checkpoint.read(each.name, box, dtype=torch.float32) for each in (first, second)))
        for box in boxes
    )
