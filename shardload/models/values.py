"""What fills one entry of a destination: a view of stored weights, or something that is computed from them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardload.boxes import Region, Shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor
from shardload.ranks.dtensors import region_of_tensor


@dataclass
class Computed:
    """The result of a conversion that is more than a view. Its weights are decoded whole, one parameter at a time."""

    shape: Shape
    sources: list[Weight]
    compute: Callable[[Callable[[Weight], torch.Tensor]], torch.Tensor]

    def write(self, checkpoint: Checkpoint, local: torch.Tensor, region: Region) -> int:
        """Write a region of the result into `local`, and return the bytes read."""
        dtype = local.dtype if local.is_floating_point() else None
        whole = self.compute(lambda weight: checkpoint.read(weight.name, dtype=dtype))
        local.copy_(region_of_tensor(whole, region))
        return sum(weight.stored_bytes for weight in self.sources)


Value = LazyTensor | Computed
