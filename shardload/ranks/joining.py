"""`join_group`: one process group of separate jobs."""

import errno
import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from shardload import devices
from shardload.allow import Allow, allowing, refuse
from shardload.errors import LayoutError, RankError, as_count, listing
from shardload.ranks.admission import KEY_VARIABLE, Candidate, admit_ranks, claim_rank
from shardload.ranks.background import Background
from shardload.ranks.communicator import Timeout, bad_timeout, seconds_in
from shardload.ranks.groups import BACKENDS, GLOO_AND_NCCL, LONGEST_SECONDS, private_group, register
from shardload.ranks.rendezvous import LOOPBACK, listener_at
from shardload.ranks.wire import GRACE_SECONDS

_KNOCK_SECONDS = 0.1
_hosted: set[tuple[str, int]] = set()
"""Where this process has listened. An earlier group's store may still be there, and then serves the next too."""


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
        backend: "gloo", "nccl" or "cpu:gloo,cuda:nccl". By default the last if every rank has a GPU, else gloo.
        timeout: How long, in seconds, the other ranks are waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    rank, size = as_count("`rank`", rank, least=0), as_count("`world_size`", world_size)
    (host, port), seconds = _host_and_port(address), seconds_in(timeout)
    if seconds is None:
        raise bad_timeout(timeout)
    if rank >= size:
        raise LayoutError(f"`rank` is {rank}, but a group of {size} has the ranks 0 to {size - 1}.")
    if backend is not None and (str(backend) not in BACKENDS or ("nccl" in backend and not _has_gpu())):
        usable = BACKENDS if _has_gpu() else ["gloo"]
        raise LayoutError(f"`backend` must be {listing(map(repr, usable))} or None here, not {backend!r}.")
    on_loopback = _is_number(host) and ipaddress.ip_address(host).is_loopback
    with allowing(allow):
        secret = _checked_key(key, address, on_loopback)
    seconds = min(seconds, LONGEST_SECONDS)
    own, deadline = Candidate(rank, size, backend, _has_gpu()), time.monotonic() + seconds
    try:
        if rank:
            store = _connect(host, port, seconds)
            admission = claim_rank(store, secret, own, deadline)
        else:
            store = _host(host, port, seconds, partial(_contest, host, port, secret, own))
            admission = admit_ranks(store, secret, own, deadline, on_loopback)
        if admission.fault:
            raise RankError(f"The group at {address} did not form: {admission.fault}")
        backend = admission.backend or (GLOO_AND_NCCL if admission.all_have_gpus else "gloo")
        group = private_group(store, admission.name, rank, size, backend, seconds, admission.on_loopback)
    except (RuntimeError, OSError) as error:
        raise RankError(
            f"Rank {rank} could not join the group at {address}: {str(error).splitlines()[0].rstrip('.')}. Rank 0 must "
            "run on that host, with the port free. If the address only forwards to it, give rank 0 the host 0.0.0.0."
        ) from error
    # A short limit was only for connecting.
    group.set_timeout(max(timedelta(seconds=seconds), dist.constants.default_pg_timeout))
    register(group, backend, range(size))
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


def _host(host: str, port: int, seconds: float, contest: Callable[[], None]) -> TCPStore:
    """Start the store. A name may mean another address to each rank, so for a name it listens on all."""
    limit = timedelta(seconds=seconds)
    start = partial(TCPStore, host, port, None, True, limit, wait_for_workers=False, multi_tenant=True)
    try:
        listener = listener_at(host if _is_number(host) else "", port, socket.SOMAXCONN)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        if (host, port) in _hosted:
            return _within(seconds, start)
        contest()
        raise
    _hosted.add((host, port))
    return _within(seconds, partial(start, master_listen_fd=listener.detach()))


def _contest(host: str, port: int, key: bytes, own: Candidate) -> None:
    """Tell a rank 0 that waits at this address with the same key that it has a twin, whose ranks may come to it."""
    with suppress(RuntimeError, OSError):
        claim_rank(_connect(host, port, GRACE_SECONDS), key, own, time.monotonic() + GRACE_SECONDS)


def _connect(host: str, port: int, seconds: float) -> TCPStore:
    """Wait for the port to open, since torch's own attempts come up to a minute apart."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((host, port), seconds).close()
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_KNOCK_SECONDS)
    return _within(seconds, partial(TCPStore, host, port, None, False, timedelta(seconds=seconds)))


def _within(seconds: float, make_store: Callable[[], TCPStore]) -> TCPStore:
    """torch waits for ever on a port where some other server listens and says nothing."""
    connecting = Background("store", make_store)
    connecting.start()
    connecting.wait(seconds)
    if connecting.running:
        raise RuntimeError(f"No store answered within {seconds:g} s.")
    return connecting.result()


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


def _has_gpu() -> bool:
    return devices.has_cuda() and dist.is_nccl_available()
