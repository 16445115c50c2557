"""How the ranks of a call find rank 0: through one key in the group's store, which rank 0 then deletes.

Calls are matched by being made at the same time. A key that a killed job left is overwritten, and until then leads to
no server that knows its greeting. Rank 0 listens on loopback, and further only once a rank asks, by the same key.
"""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
from torch._C._distributed_c10d import Store

from shardload.ranks.addresses import (
    LOOPBACK,
    hosts_of,
    interface_addresses,
    listener_at,
    named_address,
    resolved,
    route_to_store,
)
from shardload.ranks.background import Background
from shardload.ranks.tcp_store import peek
from shardload.ranks.wire import GRACE_SECONDS, SECRET_BYTES, keep_alive

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_KEY = "shardload/rank 0"
_OUT_OF_REACH = "out of reach"
_CONNECT_SECONDS = 5.0
_WATCH_SECONDS = 0.01
_LONGEST_POLL_SECONDS = 0.05


class Listener(msgspec.Struct):
    """Where rank 0 listens. It opens a connection with `greeting`, and a rank answers with `password`."""

    hosts: list[str]
    port: int
    is_local: bool = False
    """It listens only for the ranks of its own host, so far."""
    greeting: bytes = msgspec.field(default_factory=lambda: os.urandom(SECRET_BYTES))
    password: bytes = msgspec.field(default_factory=lambda: os.urandom(SECRET_BYTES))


def listen_locally(backlog: int) -> tuple[socket.socket, Listener]:
    listener = listener_at(LOOPBACK, 0, backlog)
    return listener, Listener([LOOPBACK], listener.getsockname()[1], is_local=True)


def listen_widely(backlog: int, local: Listener) -> tuple[socket.socket, Listener]:
    """Listen on gloo's interface, if one is chosen. Otherwise listen on all, as a TCP store does, and name no host."""
    host = named_address() or ""
    listener = listener_at(host, 0, backlog)
    hosts = [host] if host else []
    port = listener.getsockname()[1]
    return listener, msgspec.structs.replace(local, hosts=hosts, port=port, is_local=False)


class Advertisement:
    """Keeps rank 0's `address` in the store until it is withdrawn."""

    def __init__(self, store: Store, address: Listener) -> None:
        self.address = address
        self._is_out_of_reach = False
        self._withdrawn = threading.Event()
        self._thread = Background("store", lambda: self._keep(store))
        self._thread.start()

    async def is_out_of_reach(self) -> bool:
        """Return True once a rank says that it cannot reach the address, or False once that is withdrawn."""
        while self._thread.running and not self._is_out_of_reach:
            await asyncio.sleep(_WATCH_SECONDS)
        return self._is_out_of_reach

    async def watch(self) -> None:
        """Raise the store's error, if it has one before the address is withdrawn."""
        await self._thread.ended()
        self._thread.result()

    async def withdraw(self) -> None:
        self._withdrawn.set()
        await self._thread.ended(GRACE_SECONDS)

    def _keep(self, store: Store) -> None:
        posted = self.address
        record = _record_of(posted, store)
        store.set(_KEY, record)
        while not self._withdrawn.wait(_WATCH_SECONDS):
            if posted is not self.address:
                posted = self.address
                record = _record_of(posted, store)
            found = peek(store, _KEY).decode()
            if found == _OUT_OF_REACH and posted.is_local:
                self._is_out_of_reach = True
            elif found != record:  # an earlier call that a frozen store held up may also have deleted it
                store.set(_KEY, record)
        store.delete_key(_KEY)


class FirstRankSearch:
    """A rank's search for rank 0. `obstacle` says what has held it up, for the message after a time-out."""

    def __init__(self, store: Store, rank: int) -> None:
        self._store, self._rank = store, rank
        self.obstacle = ""

    async def connect(self) -> Connection:
        pause = 1e-3
        while True:
            address = await self._in_background(self._read_address)
            if address and (connection := await join(address, self._rank)):
                return connection
            if address and address.is_local:
                await self._in_background(partial(self._ask_for_more, address))
            if address:
                self.obstacle = (
                    f" Nothing answered on its port {address.port} at {', '.join(address.hosts)}; "
                    "GLOO_SOCKET_IFNAME chooses the network interface."
                )
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)

    async def _in_background(self, use_store: Callable[[], Listener | None]) -> Listener | None:
        reading = Background("store", use_store)
        reading.start()
        try:
            await reading.ended(1.0)
            self.obstacle = " The group's store does not answer." if reading.running else self.obstacle
            await reading.ended()
        finally:
            await reading.ended(GRACE_SECONDS)
        return reading.result()

    def _ask_for_more(self, address: Listener) -> None:
        self._store.compare_set(_KEY, _record_of(address, self._store), _OUT_OF_REACH)

    def _read_address(self) -> Listener | None:
        record = peek(self._store, _KEY).decode()
        if not record or record == _OUT_OF_REACH:
            return None
        address = msgspec.json.decode(record, type=Listener)
        if address.is_local:
            return address
        # Rank 0 often hosts the store, and may know itself only by a loopback address.
        return msgspec.structs.replace(address, hosts=resolved([*address.hosts, *hosts_of(self._store)]))


async def join(address: Listener, rank: int) -> Connection | None:
    """Connect to the first of rank 0's hosts that greets as it should. Return None if none admits this rank."""
    attempts = [asyncio.create_task(_greeted(host, address)) for host in address.hosts]
    connection = None
    try:
        with suppress(EOFError, OSError):
            for attempt in asyncio.as_completed(attempts):
                if greeted := await attempt:
                    reader, writer = greeted
                    keep_alive(writer)
                    writer.write(address.password + rank.to_bytes(4))
                    await reader.readexactly(1)
                    connection = greeted
                    break
    finally:
        for task in attempts:
            if not task.cancel() and not task.cancelled() and (other := task.result()) and other is not connection:
                other[1].transport.abort()
    return connection


async def _greeted(host: str, address: Listener) -> Connection | None:
    """Connect, and wait for rank 0's greeting. Nothing is sent first, since another server may have the port."""
    with suppress(EOFError, OSError):
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(host, address.port)
            greeting = None
            try:
                greeting = await reader.readexactly(SECRET_BYTES)
            finally:
                if greeting != address.greeting:
                    writer.transport.abort()
            return (reader, writer) if greeting == address.greeting else None
    return None


def _record_of(address: Listener, store: Store) -> str:
    hosts = address.hosts or _own_hosts(store)
    return msgspec.json.encode(msgspec.structs.replace(address, hosts=hosts)).decode()


def _own_hosts(store: Store) -> list[str]:
    """Return all by which another host may know this one."""
    route = route_to_store(store)
    addresses = [route] if route else interface_addresses()
    return [*addresses, socket.gethostname()]
