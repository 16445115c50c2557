"""Device meshes over the default group, and sums across ranks that autograd can follow."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def mesh_of(device: torch.device, **sizes: int) -> DeviceMesh:
    """The last axis runs over adjacent ranks. A first axis, "replica", takes up the ranks that remain."""
    replicas = dist.get_world_size() // torch.Size(sizes.values()).numel()
    return init_device_mesh(device.type, (replicas, *sizes.values()), mesh_dim_names=("replica", *sizes))


class FanOut(torch.autograd.Function):
    """Every rank has the same inputs and does part of the work on them, so their gradients add up."""

    @staticmethod
    def forward(context: Any, group: dist.ProcessGroup, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.group = group
        return tuple(each.view_as(each) for each in inputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(_summed(each, context.group) for each in gradients)


class FanIn(torch.autograd.Function):
    """The sum of all ranks' partial results. Every rank then computes the same loss from it."""

    @staticmethod
    def forward(context: Any, group: dist.ProcessGroup, partial: torch.Tensor) -> torch.Tensor:
        return _summed(partial, group)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


def _summed(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
