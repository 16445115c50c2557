"""The two ways in which a destination's tensor comes from stored weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardload.boxes import Region, Shape
from shardload.catalog.weights import Weight
from shardload.core.lazy import LazyTensor
from shardload.loading.checkpoint import Checkpoint


@dataclass
class Computed:
    """The rare conversion that is no view. Its weights are decoded whole, one parameter at a time."""

    shape: Shape
    sources: list[Weight]
    compute: Callable[[Callable[[Weight], torch.Tensor]], torch.Tensor]

    def write(self, checkpoint: Checkpoint, local: torch.Tensor, region: Region) -> int:
        """Returns the bytes read."""
        dtype = local.dtype if local.is_floating_point() else None
        whole = self.compute(lambda weight: checkpoint.read(weight.name, dtype=dtype))
        for axis, runs in enumerate(region):
            whole = torch.cat([whole.narrow(axis, run.start, len(run)) for run in runs], axis)
        local.copy_(whole)
        return sum(weight.stored_bytes for weight in self.sources)


Recipe = LazyTensor | Computed
