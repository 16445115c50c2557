"""Device meshes and their subgroups, over the default group or any other."""

import atexit
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from shardload import devices
from shardload.ranks.communicator import Communicator
from shardload.ranks.groups import subgroup
from shardload.ranks.process import default_group
from shardload.sharding.layout import Layout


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


def dense_mesh(comm: Communicator, device: torch.device, layout: Layout) -> DeviceMesh:
    """Return the mesh of all weights but the routed experts, with the axes that transformers expects."""
    return mesh_of(comm, device, pp=layout.pp, fsdp=layout.world_size // layout.pp // layout.tp, tp=layout.tp)


def expert_mesh(comm: Communicator, device: torch.device, layout: Layout) -> DeviceMesh:
    """Return the mesh whose axis "ep" has the ranks that hold one copy of the experts."""
    return mesh_of(comm, device, ep=layout.ep * layout.etp)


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
    make = partial(_split_default_group, own, description, timeout)
    if not is_default:  # torch would need the ranks outside the group too
        name = f"{description} {comm.from_first(lambda: uuid.uuid4().hex, str)}"
        make = partial(subgroup, parent, own, name, description, timeout)
    group = comm.channel.issue("the making of process groups", devices.on_this_stream(device, make))
    comm.channel.meet("the use of new process groups")
    return group


def _split_default_group(own: list[int], description: str, timeout: float) -> dist.ProcessGroup:
    """Return a group of the ranks `own`. Every rank of the job calls this once, each with the ranks of its own group.

    `new_group` would need a call for each subgroup, and with `device_id=` each call is a split that all ranks join.
    """
    world, backend = cast(dist.ProcessGroup, default_group()), dist.get_backend()
    name: Any = f"{c10d._world.group_count}_{own[0]}"
    c10d._world.group_count += 1  # even if this rank then fails, or no later group would connect
    usual = c10d._get_default_timeout(backend)
    limit = timedelta(seconds=min(timeout, usual.total_seconds()))
    arguments = len(own), own.index(world.rank()), own, backend, c10d._get_default_store(), name
    options: dict[str, Any] = {"timeout": limit, "device_id": world.bound_device_id, "group_desc": description}
    started = time.monotonic()
    try:
        c10d._new_process_group_helper(*arguments, **options)
    except Exception:
        # The other ranks wait for this one, and until their time-out they could not use their store.
        if _named(name) is None and time.monotonic() - started < limit.total_seconds():
            with suppress(Exception):
                c10d._new_process_group_helper(*arguments, **options)
        raise
    finally:
        if (group := _named(name)) is not None:
            c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(own)}
            group.set_timeout(usual)  # the call's time-out was only for connecting
    return cast(dist.ProcessGroup, group)


def _named(name: str) -> "dist.ProcessGroup | None":
    return next((group for group, known in c10d._world.pg_names.items() if known == name), None)
