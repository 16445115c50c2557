"""Making process groups without `init_process_group` or `new_group`, which need every rank of the job."""

import socket
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from shardload import devices
from shardload.errors import LayoutError, listing
from shardload.ranks.addresses import INTERFACE_VARIABLE, LOOPBACK, choose_address, named_interfaces
from shardload.ranks.open_files import make_room_for_sockets

GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"
BACKENDS = {
    "gloo": {"cpu": "gloo", "cuda": "gloo"},
    "nccl": {"cuda": "nccl"},
    GLOO_AND_NCCL: {"cpu": "gloo", "cuda": "nccl"},
}
LONGEST_SECONDS = 1e6


def own_nccl_version() -> str:
    """Return "" if this process cannot use NCCL."""
    return devices.nccl_version() if devices.has_cuda() and dist.is_nccl_available() else ""


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """Return the backend for each type of device. It asks the group, since torch forgets all with the default one."""
    return {device.type: group._get_backend(device).name() for device in group._device_types}


def subgroup(
    parent: dist.ProcessGroup, ranks: list[int], name: str, description: str, seconds: float
) -> dist.ProcessGroup:
    """Return a group of some of the parent's ranks. Only they must call this."""
    kinds = set(backends_of(parent).values())
    backend = "nccl" if "nccl" in kinds else "gloo"
    if kinds == {"gloo", "nccl"}:
        backend = GLOO_AND_NCCL
    group = private_group(parent.get_group_store(), name, ranks.index(parent.rank()), len(ranks), backend, seconds)
    group.set_timeout(dist.constants.default_pg_timeout)  # the call's time-out was only for connecting
    group._set_group_desc(description)
    global_ranks = dist.get_process_group_ranks(parent)
    register(group, backend, [global_ranks[rank] for rank in ranks])
    return group


def private_group(
    store: Any, name: str, rank: int, size: int, backend: str, seconds: float, on_loopback: bool = False
) -> dist.ProcessGroup:
    """Return a group that torch does not keep track of. All of its ranks must call this, with a `name` that is new.

    With `on_loopback`, all ranks are on this host, and gloo listens for no other. Otherwise it listens on the
    interfaces that GLOO_SOCKET_IFNAME names, or else where `choose_address` says.
    """
    makers: dict[str, Callable[..., Any]] = {"gloo": partial(_gloo, on_loopback=on_loopback), "nccl": _nccl}
    store, limit = PrefixStore(name, store), timedelta(seconds=min(seconds, LONGEST_SECONDS))
    group: Any = dist.ProcessGroup(store, rank, size)
    made: dict[str, Any] = {}
    for device, kind in BACKENDS[backend].items():
        if kind not in made:
            made[kind] = makers[kind](PrefixStore(kind, store), rank, size, limit)
        backend_type = getattr(group.BackendType, kind.upper())
        group._set_default_backend(backend_type)
        group._register_backend(torch.device(device), backend_type, made[kind])
    group._set_group_name(name)
    return group  # type: ignore[no-any-return]


def _nccl(store: Any, rank: int, size: int, limit: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = limit
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _gloo(store: Any, rank: int, size: int, limit: timedelta, on_loopback: bool) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = limit
    if on_loopback:
        address, interfaces = LOOPBACK, []
    else:
        _check_interfaces()
        address = choose_address(store, rank, size, limit)
        interfaces = named_interfaces()
    make_room_for_sockets(size * max(1, len(interfaces)), size)
    if interfaces:
        options._devices = [gloo.create_device(interface=name) for name in interfaces]
    else:
        options._devices = [gloo.create_device(hostname=address)]
    options._threads = 2 * len(options._devices)  # as torch has it
    try:
        return gloo(store, rank, size, options)
    except dist.DistError:  # the store's own
        raise
    except RuntimeError as error:
        raise RuntimeError(
            f"{first_line(error)}. This rank listened on {listing(interfaces) or address}. Unless a rank was lost, "
            f"set {INTERFACE_VARIABLE} on each host to an interface that the others can reach, at any port."
        ) from error


def _check_interfaces() -> None:
    present = [name for _, name in socket.if_nameindex()]
    for name in named_interfaces():
        if name.partition(":")[0] not in present:
            raise LayoutError(
                f"{INTERFACE_VARIABLE} names {name!r}, but the interfaces of {socket.gethostname()} are "
                f"{listing(present)}. Name one of them, or unset it."
            )


def first_line(error: BaseException) -> str:
    """Return an error of torch's without its C++ stack, to be part of a sentence."""
    return str(error).partition("\n")[0].rstrip(".")


def register(group: dist.ProcessGroup, backend: str, ranks: Iterable[int]) -> None:
    """Let torch's own functions take the group, with `ranks` as its `src` and `dst`. torch has no public way."""
    c10d: Any = dist.distributed_c10d
    world = c10d._world
    world.pg_map[group], world.pg_names[group] = (backend, group.get_group_store()), group.group_name
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_backend_config[group], world.pg_to_tag[group] = str(c10d.BackendConfig(backend)), None
    c10d._register_process_group(group.group_name, group)
