"""Process groups that owe nothing to the default group: one that joins separate jobs, or a private one."""

import time
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore

from shardload.errors import LayoutError, RankError, as_count, listing
from shardload.ranks.background import Background
from shardload.ranks.collectives import backends_of
from shardload.ranks.communicator import Timeout, bad_timeout, seconds_in

_BOTH = "cpu:gloo,cuda:nccl"
_BACKENDS = {"gloo": {"cpu": "gloo", "cuda": "gloo"}, "nccl": {"cuda": "nccl"}, _BOTH: {"cpu": "gloo", "cuda": "nccl"}}
_LONGEST_SECONDS, _POLL_SECONDS = 1e6, 0.01


class _Hello(msgspec.Struct):
    world_size: int
    backend: str | None
    has_gpu: bool
    key: str
    """Where the rank waits for its answer. It is new each time, so an address can be used again."""


class _Answer(msgspec.Struct):
    name: str
    backend: str
    fault: str = ""


def join_group(
    address: str, rank: int, world_size: int, *, backend: str | None = None, timeout: Timeout = None
) -> dist.ProcessGroup:
    """Connect processes of different jobs in one group. It neither needs nor touches the default group.

    Args:
        address: "tcp://host:port". Rank 0 listens there, so it must run on that host.
        rank: This process's number in the new group.
        world_size: How many processes call this.
        backend: "gloo", "nccl" or "cpu:gloo,cuda:nccl". By default the last if every rank has a GPU, else gloo.
        timeout: How long, in seconds, the other ranks are waited for.
    """
    rank, size = as_count("`rank`", rank, least=0), as_count("`world_size`", world_size)
    (host, port), seconds = _host_and_port(address), seconds_in(timeout)
    if seconds is None:
        raise bad_timeout(timeout)
    if rank >= size:
        raise LayoutError(f"`rank` is {rank}, but a group of {size} has the ranks 0 to {size - 1}.")
    if backend is not None and (str(backend) not in _BACKENDS or ("nccl" in backend and not _has_gpu())):
        usable = _BACKENDS if _has_gpu() else ["gloo"]
        raise LayoutError(f"`backend` must be {listing(map(repr, usable))} or None here, not {backend!r}.")
    limit, deadline = timedelta(seconds=min(seconds, _LONGEST_SECONDS)), time.monotonic() + seconds
    hello = _Hello(size, backend, _has_gpu(), uuid.uuid4().hex)
    try:
        # torch waits for ever on a port where some other server listens and says nothing.
        connect = partial(TCPStore, host, port, None, rank == 0, limit, wait_for_workers=False, multi_tenant=True)
        (connecting := Background("store", connect)).start()
        connecting.wait(limit.total_seconds())
        if connecting.running:
            raise RuntimeError(f"No store answered within {seconds:g} s.")
        store = connecting.result()
        answer = _greet(store, rank, hello, deadline) if rank else _admit(store, hello, deadline)
        if answer.fault:
            raise RankError(f"The group at {address} did not form: {answer.fault}")
        group = private_group(store, answer.name, rank, size, answer.backend, seconds)
    except RuntimeError as error:
        raise RankError(
            f"Rank {rank} could not join the group at {address}: {str(error).splitlines()[0]} Rank 0 must run on that "
            "host, with the port free."
        ) from error
    group.set_timeout(max(limit, dist.constants.default_pg_timeout))  # a short limit was only for connecting
    _register(group, answer.backend, range(size))
    return group


def subgroup(
    parent: dist.ProcessGroup, ranks: list[int], name: str, description: str, seconds: float
) -> dist.ProcessGroup:
    """Return a group of some of the parent's ranks. Only they must call this."""
    kinds = set(backends_of(parent).values())
    backend = _BOTH if kinds == {"gloo", "nccl"} else "nccl" if "nccl" in kinds else "gloo"
    group = private_group(parent.get_group_store(), name, ranks.index(parent.rank()), len(ranks), backend, seconds)
    group.set_timeout(dist.constants.default_pg_timeout)  # the call's time-out was only for connecting
    group._set_group_desc(description)
    _register(group, backend, map(dist.get_process_group_ranks(parent).__getitem__, ranks))
    return group


def private_group(store: Any, name: str, rank: int, size: int, backend: str, seconds: float) -> dist.ProcessGroup:
    """Return a group that torch does not keep track of. All of its ranks must call this, with a `name` that is new."""
    store, limit = PrefixStore(name, store), timedelta(seconds=min(seconds, _LONGEST_SECONDS))
    group: Any = dist.ProcessGroup(store, rank, size)
    made: dict[str, Any] = {}
    for device, kind in _BACKENDS[backend].items():
        if kind not in made:
            made[kind] = _MAKERS[kind](PrefixStore(kind, store), rank, size, limit)
        group._set_default_backend(getattr(group.BackendType, kind.upper()))
        group._register_backend(torch.device(device), getattr(group.BackendType, kind.upper()), made[kind])
    group._set_group_name(name)
    return group  # type: ignore[no-any-return]


def _nccl(store: Any, rank: int, size: int, limit: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = limit
    return dist.ProcessGroupNCCL(store, rank, size, options)


_MAKERS: dict[str, Callable[..., Any]] = {"gloo": lambda *args: dist.ProcessGroupGloo(*args), "nccl": _nccl}


def _greet(store: TCPStore, rank: int, hello: _Hello, deadline: float) -> _Answer:
    store.set(f"hello {rank}", msgspec.json.encode(hello).decode())
    while not store.check([hello.key]):
        if time.monotonic() > deadline:
            store.delete_key(f"hello {rank}")
            return _Answer("", "", f"rank {rank} got no answer in time. Each rank needs its own number below the size.")
        time.sleep(_POLL_SECONDS)
    answer = msgspec.json.decode(store.get(hello.key), type=_Answer)
    store.delete_key(hello.key)
    return answer


def _admit(store: TCPStore, own: _Hello, deadline: float) -> _Answer:
    """Wait for the other ranks, and give them all the same answer."""
    hellos: dict[int, _Hello] = {}
    while absent := [rank for rank in range(1, own.world_size) if rank not in hellos]:
        if time.monotonic() > deadline:
            break
        for rank in (each for each in absent if store.check([f"hello {each}"])):
            hellos[rank] = msgspec.json.decode(store.get(f"hello {rank}"), type=_Hello)
            store.delete_key(f"hello {rank}")
        time.sleep(_POLL_SECONDS)
    faults = [
        f"rank {rank} gave {what}={getattr(each, what)!r}, and rank 0 gave {getattr(own, what)!r}."
        for rank, each in hellos.items()
        for what in ("world_size", "backend")
        if getattr(each, what) != getattr(own, what)
    ]
    faults += [f"rank {listing(absent)} did not join in time. If it is only slow, raise `timeout`."] * bool(absent)
    backend = own.backend or (_BOTH if all(each.has_gpu for each in (own, *hellos.values())) else "gloo")
    answer, keys = _Answer(f"shardload {own.key}", backend, "".join(faults[:1])), [x.key for x in hellos.values()]
    for key in keys:
        store.set(key, msgspec.json.encode(answer).decode())
    # After a fault the store ends with this call, so the others get a moment to read of it.
    deadline = time.monotonic() + 1
    while answer.fault and any(store.check([key]) for key in keys) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return answer


def _register(group: dist.ProcessGroup, backend: str, ranks: Iterable[int]) -> None:
    """Let torch's own functions take the group, with `ranks` as its `src` and `dst`. torch has no public way."""
    c10d: Any = dist.distributed_c10d
    world = c10d._world
    world.pg_map[group], world.pg_names[group] = (backend, group.get_group_store()), group.group_name
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_backend_config[group], world.pg_to_tag[group] = str(c10d.BackendConfig(backend)), None
    c10d._register_process_group(group.group_name, group)


def _host_and_port(address: object) -> tuple[str, int]:
    try:
        parts = urlsplit(str(address))
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise LayoutError(f"`address` must be like 'tcp://host:29600', not {address!r}.")


def _has_gpu() -> bool:
    return torch.cuda.is_available() and dist.is_nccl_available()
