"""Device meshes and their subgroups, over the default group or any other."""

import atexit
import time
import uuid
from datetime import timedelta
from functools import cache, partial
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from shardload import devices
from shardload.ranks.communicator import Communicator
from shardload.ranks.groups import subgroup
from shardload.ranks.process import default_group


def mesh_of(comm: Communicator, device: torch.device, **sizes: int) -> DeviceMesh:
    """Return a mesh whose last axis runs over adjacent ranks. A first axis, "replica", takes the ranks that remain."""
    _pause_at_exit()
    ranks = torch.arange(comm.size, dtype=torch.int, device="cpu").view(-1, *sizes.values())
    groups = [
        _own_subgroup(comm, ranks.movedim(axis, -1).reshape(-1, size).tolist(), device)
        for axis, size in enumerate(ranks.shape)
    ]
    members = torch.tensor(dist.get_process_group_ranks(comm.group), dtype=torch.int, device="cpu")
    return DeviceMesh.from_group(groups, device.type, members[ranks], mesh_dim_names=("replica", *sizes))


@cache
def _pause_at_exit() -> None:
    """A model's mesh keeps gloo's threads running after `destroy_process_group`, and torch has no call that joins them.

    One that frees the last collective's tensors while Python shuts down aborts the process, so they get time to finish.
    """
    atexit.register(time.sleep, 0.1)


def _own_subgroup(comm: Communicator, partition: list[list[int]], device: torch.device) -> dist.ProcessGroup:
    """Divide the group into evenly spaced subgroups, unless an earlier call has, and return this rank's."""
    if comm.channel is None or len(partition) == 1:
        return cast(dist.ProcessGroup, comm.group)
    own = next(ranks for ranks in partition if comm.rank in ranks)
    parent, timeout = cast(dist.ProcessGroup, comm.group), comm.channel.timeout
    is_default = parent is default_group()
    description = f"shardload {own[0]}:{own[-1]}/{len(own)}{'' if is_default else f' of {parent.group_name}'}"
    known = [group for group in c10d._world.pg_map if group.group_desc == description]
    # After a failure, or after the user has destroyed a group, only some ranks may have theirs.
    names = comm.gather(known[-1].group_name if known else None, str | None, "a list of process groups")
    if all(names[rank] is not None and names[rank] == names[ranks[0]] for ranks in partition for rank in ranks):
        return known[-1]
    make = partial(_make_all, partition, comm.rank, description, timeout)
    if not is_default:  # torch would need the ranks outside the group too
        name = f"{description} {comm.from_first(lambda: uuid.uuid4().hex, str)}"
        make = partial(subgroup, parent, own, name, description, timeout)
    group = comm.channel.issue("the making of process groups", devices.on_this_stream(device, make))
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
