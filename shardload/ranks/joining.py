"""`join_group`: one process group of separate jobs."""

import ipaddress
import os
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from shardload.allow import Allow, allowing, refuse
from shardload.errors import LayoutError, as_count, listing
from shardload.ranks.addresses import LOOPBACK
from shardload.ranks.communicator import Timeout, as_seconds
from shardload.ranks.forming import form_group
from shardload.ranks.groups import BACKENDS, LONGEST_SECONDS, own_nccl_version, private_group, register
from shardload.ranks.mailbox import KEY_VARIABLE, Admission, Candidate
from shardload.ranks.tcp_store import ALL_INTERFACES, StoreAddress


def join_group(
    address: str,
    rank: int,
    world_size: int,
    *,
    key: str | None = None,
    backend: str | None = None,
    timeout: Timeout = None,
    allow: Allow = (),
) -> dist.ProcessGroup:
    """Connect processes of different jobs in one group. It neither needs nor touches the default group.

    Args:
        address: "tcp://host:port". Rank 0 listens there, so it must run on that host.
        rank: This process's number in the new group.
        world_size: How many processes call this.
        key: A secret that all ranks state, by default SHARDLOAD_JOIN_KEY. Only a loopback address needs none.
        backend: "gloo", "nccl" or "cpu:gloo,cuda:nccl". By default the last if every rank has a GPU and the same
            version of NCCL, else gloo.
        timeout: How long, in seconds, the other ranks are waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    rank, size = as_count("`rank`", rank, least=0), as_count("`world_size`", world_size)
    (host, port), seconds = _host_and_port(address), as_seconds(timeout)
    if rank >= size:
        raise LayoutError(f"`rank` is {rank}, but a group of {size} has the ranks 0 to {size - 1}.")
    nccl_version = own_nccl_version()
    if backend is not None and (str(backend) not in BACKENDS or ("nccl" in backend and not nccl_version)):
        usable = BACKENDS if nccl_version else ["gloo"]
        raise LayoutError(f"`backend` must be {listing(map(repr, usable))} or None here, not {backend!r}.")
    on_loopback = _is_number(host) and ipaddress.ip_address(host).is_loopback
    with allowing(allow):
        secret = _checked_key(key, address, on_loopback)
    seconds = min(seconds, LONGEST_SECONDS)
    listens_at = host if _is_number(host) else ALL_INTERFACES  # a name may mean another address to each rank
    store_address = StoreAddress(host, port, None if rank else listens_at)

    def connect(store: Store, admission: Admission) -> dist.ProcessGroup:
        return private_group(store, admission.name, rank, size, admission.backend, seconds, admission.on_loopback)

    own = Candidate(rank, size, backend, nccl_version)
    group, admission = form_group(store_address, secret, own, seconds, connect, on_loopback)
    # A short limit was only for connecting.
    group.set_timeout(max(timedelta(seconds=seconds), dist.constants.default_pg_timeout))
    register(group, admission.backend, range(size))
    return group


def _checked_key(key: object, address: str, on_loopback: bool) -> bytes:
    if key is None:
        key = os.environ.get(KEY_VARIABLE, "")
    if not isinstance(key, str):
        raise LayoutError(f"`key` must be a string, and is of type {type(key).__name__}.")
    if not key and not on_loopback:
        message = (
            f"Other hosts can reach {address}, so the group needs a key. Give all of its ranks one secret, as `key` "
            f"or in {KEY_VARIABLE}."
        )
        refuse("keyless_group", LayoutError(message))
    return key.encode(errors="backslashreplace")


def _host_and_port(address: object) -> tuple[str, int]:
    try:
        parts = urlsplit(str(address))
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return LOOPBACK if parts.hostname == "localhost" else parts.hostname, parts.port
    except ValueError:
        pass
    raise LayoutError(f"`address` must be like 'tcp://host:29600', not {address!r}.")


def _is_number(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
