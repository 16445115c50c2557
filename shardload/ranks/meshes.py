"""Device meshes and their subgroups over the default group, and sums across ranks that autograd can follow."""

import time
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from shardload.ranks.communicator import Communicator
from shardload.ranks.process import on_this_stream


def mesh_of(comm: Communicator, device: torch.device, **sizes: int) -> DeviceMesh:
    """Return a mesh whose last axis runs over adjacent ranks. A first axis, "replica", takes the ranks that remain."""
    ranks = torch.arange(comm.size, dtype=torch.int, device="cpu").view(-1, *sizes.values())
    groups = [
        _own_subgroup(comm, ranks.movedim(axis, -1).reshape(-1, size).tolist(), device)
        for axis, size in enumerate(ranks.shape)
    ]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replica", *sizes))


def _own_subgroup(comm: Communicator, partition: list[list[int]], device: torch.device) -> dist.ProcessGroup:
    """Divide the default group into evenly spaced subgroups, unless an earlier call has, and return this rank's."""
    if comm.channel is None or len(partition) == 1:
        return cast(dist.ProcessGroup, comm.group)
    own = next(ranks for ranks in partition if comm.rank in ranks)
    description = f"shardload {own[0]}:{own[-1]}/{len(own)}"
    known = [group for group in c10d._world.pg_map if group.group_desc == description]
    # After a failure, or after the user has destroyed a group, only some ranks may have theirs.
    names = comm.gather(known[-1].group_name if known else None, str | None, "a list of process groups")
    if all(names[rank] is not None and names[rank] == names[ranks[0]] for ranks in partition for rank in ranks):
        return known[-1]
    make = partial(_make_all, partition, comm.rank, description, comm.channel.timeout)
    group = comm.channel.issue("the making of process groups", on_this_stream(device, make))
    comm.channel.meet("the use of new process groups")
    return group


def _make_all(partition: list[list[int]], rank: int, description: str, timeout: float) -> dist.ProcessGroup:
    """Make every subgroup, and only then raise any error, since the other ranks wait within `new_group`.

    torch names groups by counting them. The count must come out the same on every rank, or no later group connects.
    """
    usual = c10d._get_default_timeout(dist.get_backend())
    seconds = min(timeout, usual.total_seconds())
    errors: list[BaseException] = []
    for number, ranks in enumerate(partition, start=c10d._world.group_count):
        started = time.monotonic()
        for _ in range(2):
            try:
                dist.new_group(ranks, timedelta(seconds=seconds), group_desc=description)
                break
            except BaseException as error:
                errors.append(error)
                if _named(number) or time.monotonic() - started >= seconds:
                    break
                c10d._world.group_count = number
        c10d._world.group_count = number + 1
        if rank in ranks and (own := _named(number)):
            own.set_timeout(usual)  # the call's time-out was only for connecting
    if errors:
        raise errors[0]
    return cast(dist.ProcessGroup, own)


def _named(number: int) -> "dist.ProcessGroup | None":
    return next((group for group, name in c10d._world.pg_names.items() if name == str(number)), None)


class FanOut(torch.autograd.Function):
    """Passes on inputs that every rank has. Each does part of the work on them, so their gradients are summed."""

    @staticmethod
    def forward(context: Any, group: dist.ProcessGroup, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.group = group
        return tuple(each.view_as(each) for each in inputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(_summed(each, context.group) for each in gradients)


class FanIn(torch.autograd.Function):
    """Sums the ranks' partial results. Every rank then computes the same loss, so the gradient passes unchanged."""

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
