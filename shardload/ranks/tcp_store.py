"""Hosting, reaching and reading the store of torch's at which ranks meet."""

import errno
import socket
import time
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from shardload.errors import RankError
from shardload.ranks.addresses import LOOPBACK, listener_at
from shardload.ranks.groups import LONGEST_SECONDS, first_line
from shardload.ranks.wire import GRACE_SECONDS

ALL_INTERFACES = ""
_ABSENT = "absent"
_CONNECT_SECONDS = 30.0
_KNOCK_SECONDS = 1.0
_hosted: set[tuple[str, int]] = set()
"""Where this process has listened. An earlier group's store may still be there, and then serves the next too."""
_ON_THAT_HOST = "Rank 0 must run on that host. If the address only forwards to it, give rank 0 the host 0.0.0.0."


@dataclass(frozen=True)
class StoreAddress:
    """Where a store is."""

    host: str
    port: int
    listens_at: str | None = None
    """If this process hosts the store, a numeric address or `ALL_INTERFACES`."""

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"

    def open(self, seconds: float) -> TCPStore:
        """Return a new connection. On a port where another server says nothing, this never ends."""
        limit = timedelta(seconds=seconds)
        if self.listens_at is None:
            # torch's own attempts come up to a minute apart, and do not say what was wrong.
            socket.create_connection((self.host, self.port), GRACE_SECONDS).close()
            return TCPStore(self.host, self.port, None, False, limit)
        descriptor = self._listen(self.listens_at)
        return TCPStore(self.host, self.port, None, True, limit, False, multi_tenant=True, master_listen_fd=descriptor)

    def explain(self, error: Exception) -> str:
        """Return the cause of an error of `open` or of the store, with advice."""
        if self.listens_at is not None:
            if is_port_taken(error):
                return "another program has its port. End that, or give every rank a port that is free."
            advice = _ON_THAT_HOST if getattr(error, "errno", None) == errno.EADDRNOTAVAIL else ""
            return f"rank 0 could not listen there: {first_line(error)}. {advice}".strip()
        if isinstance(error, ConnectionRefusedError):
            return (
                "rank 0 did not join in time: nothing listens there. See that it runs on that host, with the same "
                "address. If it is only slow, raise `timeout`."
            )
        if isinstance(error, socket.gaierror):
            return f"{socket.gethostname()} cannot look up that name: {first_line(error)}. Check it, or give a number."
        if isinstance(error, OSError):
            return (
                f"{socket.gethostname()} cannot reach that host: {first_line(error)}. Check the address, the network "
                "and any firewall."
            )
        return f"rank 0 was lost, and did not come back in time: {first_line(error)}."

    def explain_silence(self) -> str:
        if self.listens_at is not None:
            return f"rank 0 does not reach itself there. {_ON_THAT_HOST}"
        return "no store answers there. Rank 0 may be stopped or cut off, or another program may have the port."

    def _listen(self, address: str) -> int | None:
        """Return a listening socket's descriptor, or None if torch should look for a store of this process."""
        try:
            listener = listener_at(address, self.port, socket.SOMAXCONN)
        except OSError as error:
            # Where it finds none, torch listens on all interfaces.
            if is_port_taken(error) and (address == ALL_INTERFACES or (address, self.port) in _hosted):
                return None
            raise
        _hosted.add((address, self.port))
        return listener.detach()


class HostedStore:
    """A store at a free port. Closing it ends the wait of every rank that has yet to meet the others there."""

    def __init__(self, listens_at: str) -> None:
        listener = listener_at(listens_at, 0, socket.SOMAXCONN)
        self.port: int = listener.getsockname()[1]
        limit = timedelta(seconds=_CONNECT_SECONDS)
        self._store: TCPStore | None = TCPStore(
            listens_at or LOOPBACK, self.port, None, True, limit, False, master_listen_fd=listener.detach()
        )

    def close(self) -> None:
        self._store = None


def group_in(address: StoreAddress, rank: int, size: int, seconds: float) -> dist.ProcessGroup:
    """Return a group for shardload's own calls, which need only its store. With no backend, it waits for nobody."""
    store = None
    deadline = time.monotonic() + _CONNECT_SECONDS
    while store is None:
        try:
            store = address.open(_KNOCK_SECONDS)  # torch keeps trying for that long if the store closes just now
        except (RuntimeError, OSError) as error:
            may_be_slow = isinstance(error, RuntimeError | TimeoutError)
            if not may_be_slow or time.monotonic() > deadline:
                raise RankError(f"Rank {rank} cannot reach the store at {address}: {first_line(error)}.") from error
    store.set_timeout(timedelta(seconds=min(seconds, LONGEST_SECONDS)))
    return dist.ProcessGroup(store, rank, size)


def peek(store: Store, key: str) -> bytes:
    """Return a key's value, which is empty if it has none. `get` would block the store's client until it has one."""
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return b"" if value == _ABSENT.encode() else value


def is_port_taken(error: Exception) -> bool:
    return "address already in use" in str(error).lower()  # torch's error has no number
