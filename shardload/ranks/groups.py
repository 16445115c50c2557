"""Making process groups without `init_process_group` or `new_group`, which need every rank of the job."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from shardload.ranks.rendezvous import LOOPBACK

GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"
BACKENDS = {
    "gloo": {"cpu": "gloo", "cuda": "gloo"},
    "nccl": {"cuda": "nccl"},
    GLOO_AND_NCCL: {"cpu": "gloo", "cuda": "nccl"},
}
LONGEST_SECONDS = 1e6


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """Return the backend for each type of device. It asks the group, since torch forgets all with the default one."""
    return {device.type: group._get_backend(device).name() for device in group._device_types}


def subgroup(
    parent: dist.ProcessGroup, ranks: list[int], name: str, description: str, seconds: float
) -> dist.ProcessGroup:
    """Return a group of some of the parent's ranks. Only they must call this."""
    kinds = set(backends_of(parent).values())
    backend = GLOO_AND_NCCL if kinds == {"gloo", "nccl"} else "nccl" if "nccl" in kinds else "gloo"
    group = private_group(parent.get_group_store(), name, ranks.index(parent.rank()), len(ranks), backend, seconds)
    group.set_timeout(dist.constants.default_pg_timeout)  # the call's time-out was only for connecting
    group._set_group_desc(description)
    register(group, backend, map(dist.get_process_group_ranks(parent).__getitem__, ranks))
    return group


def private_group(
    store: Any, name: str, rank: int, size: int, backend: str, seconds: float, on_loopback: bool = False
) -> dist.ProcessGroup:
    """Return a group that torch does not keep track of. All of its ranks must call this, with a `name` that is new.

    With `on_loopback`, all ranks are on this host, and gloo listens for no other.
    """
    makers: dict[str, Callable[..., Any]] = {"gloo": _local_gloo if on_loopback else dist.ProcessGroupGloo}
    makers["nccl"] = _nccl
    store, limit = PrefixStore(name, store), timedelta(seconds=min(seconds, LONGEST_SECONDS))
    group: Any = dist.ProcessGroup(store, rank, size)
    made: dict[str, Any] = {}
    for device, kind in BACKENDS[backend].items():
        if kind not in made:
            made[kind] = makers[kind](PrefixStore(kind, store), rank, size, limit)
        group._set_default_backend(getattr(group.BackendType, kind.upper()))
        group._register_backend(torch.device(device), getattr(group.BackendType, kind.upper()), made[kind])
    group._set_group_name(name)
    return group  # type: ignore[no-any-return]


def _nccl(store: Any, rank: int, size: int, limit: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = limit
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _local_gloo(store: Any, rank: int, size: int, limit: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], limit
    return gloo(store, rank, size, options)


def register(group: dist.ProcessGroup, backend: str, ranks: Iterable[int]) -> None:
    """Let torch's own functions take the group, with `ranks` as its `src` and `dst`. torch has no public way."""
    c10d: Any = dist.distributed_c10d
    world = c10d._world
    world.pg_map[group], world.pg_names[group] = (backend, group.get_group_store()), group.group_name
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_backend_config[group], world.pg_to_tag[group] = str(c10d.BackendConfig(backend)), None
    c10d._register_process_group(group.group_name, group)
