"""Device meshes over the default group, and sums across ranks that autograd can follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardload.ranks.communicator import Communicator
from shardload.ranks.subgroups import own_subgroup

_PEERS = ContextVar[Communicator]("comm")


@contextmanager
def meshes_among(comm: Communicator) -> Iterator[None]:
    """Let `mesh_of` make its groups as part of this call, whose group is the default one."""
    token = _PEERS.set(comm)
    try:
        yield
    finally:
        _PEERS.reset(token)


def mesh_of(device: torch.device, **sizes: int) -> DeviceMesh:
    """Return a mesh whose last axis runs over adjacent ranks. A first axis, "replica", takes the ranks that remain."""
    comm = _PEERS.get()
    ranks = torch.arange(comm.size, dtype=torch.int, device="cpu").view(-1, *sizes.values())
    groups = [
        own_subgroup(comm, ranks.movedim(axis, -1).reshape(-1, size).tolist(), device)
        for axis, size in enumerate(ranks.shape)
    ]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replica", *sizes))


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
