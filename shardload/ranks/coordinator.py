"""Rank 0's server for one call. It alone decides whether a meeting goes ahead, and tells every rank the same."""

import asyncio
import hmac
import socket
from contextlib import suppress

from torch._C._distributed_c10d import Store

from shardload.errors import listing
from shardload.ranks import wire
from shardload.ranks.rendezvous import Advertisement, listen_locally, listen_widely
from shardload.ranks.wire import GRACE_SECONDS, SECRET_BYTES, Arrive, Failed, Go, Issued, Tally, TimedOut


class Coordinator:
    """Serves every rank, rank 0 included. It runs on the event loop of rank 0's channel."""

    def __init__(self, store: Store, size: int) -> None:
        self._size = size
        self._listener, self.address = listen_locally(size)
        self.advertisement = Advertisement(store, self.address)
        self.total = 0
        self._expected = set(range(size))
        self._connected: dict[int, asyncio.StreamWriter] = {}
        self._arrivals: dict[int, Arrive] = {}
        self._issued: set[int] = set()
        self._failure: Failed | None = None
        self._handlers: set[asyncio.Task[None]] = set()
        self._servers: list[asyncio.Server] = []
        self._deserted = asyncio.Event()

    async def start(self) -> None:
        await self._serve_on(self._listener)

    async def watch(self) -> None:
        """Listen for other hosts too if a rank needs that. Raise the store's error, if it has one."""
        if await self.advertisement.is_out_of_reach():
            listener, self.advertisement.address = listen_widely(self._size, self.address)
            await self._serve_on(listener)
        await self.advertisement.watch()

    async def close(self) -> None:
        """Give the other ranks a moment to hear the last verdict, even those that are only now connecting."""
        self._note_if_deserted()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._deserted.wait(), GRACE_SECONDS)
        for server in self._servers:
            server.close()

    async def _serve_on(self, listener: socket.socket) -> None:
        self._servers.append(await asyncio.start_server(self._accept, sock=listener, backlog=max(self._size, 128)))

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        handler = asyncio.create_task(self._serve(reader, writer))
        handler.add_done_callback(lambda _: writer.transport.abort())
        self._handlers.add(handler)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            wire.keep_alive(writer)
            writer.write(self.address.greeting)
            password, rank = await reader.readexactly(SECRET_BYTES), int.from_bytes(await reader.readexactly(4))
        except (EOFError, OSError):
            return
        if not hmac.compare_digest(password, self.address.password) or rank not in self._expected:
            return
        self._expected.remove(rank)
        self._connected[rank] = writer
        writer.write(b"\1")
        if self._failure:
            wire.send(self._failure, writer)
        elif not self._expected:
            await self.advertisement.withdraw()  # before this rank's arrival is read, and so before the call proceeds
        while message := await wire.receive(reader):
            self._handle(rank, message)
        del self._connected[rank]
        self._fail(wire.lost(rank))
        self._note_if_deserted()

    def _handle(self, rank: int, message: wire.ControlMessage) -> None:
        match message:
            case Arrive():
                self._arrivals[rank] = message
                if len(self._arrivals) == self._size:
                    # First read all that has come: a rank may have given up while this process was stopped.
                    asyncio.get_running_loop().call_soon(self._decide)
            case Issued():
                self._issued.add(rank)
            case TimedOut(seconds):
                self._expected.clear()  # a rank that comes now belongs to the next call
                self._fail(self._blame(rank, seconds))
            case Failed():
                self._fail(message)
            case Tally(amount):
                self.total += amount

    def _decide(self) -> None:
        arrivals = [self._arrivals.pop(rank) for rank in range(self._size)]
        self._issued.clear()
        for rank, arrival in enumerate(arrivals):
            if arrival.step != arrivals[0].step:
                return self._fail(
                    Failed(
                        f"Ranks 0 and {rank} are not making the same call: rank 0 is at {arrivals[0].step}, and rank "
                        f"{rank} at {arrival.step}. Every rank must make the same calls in the same order.",
                        rank,
                    )
                )
        if not self._failure:
            wire.send(Go([arrival.payload for arrival in arrivals]), *self._connected.values())

    def _blame(self, waiting: int, seconds: float) -> Failed:
        """Name the late ranks. The one that waits is at a meeting, or in the collective that followed the last."""
        present = self._arrivals.keys() | (set() if waiting in self._arrivals else self._issued)
        missing = [rank for rank in range(self._size) if rank not in present]
        if missing and waiting not in missing:
            return Failed(wire.late(listing(missing), seconds), missing[0])
        return Failed(
            f"A collective did not finish within {seconds:g} s on rank {waiting}. A rank may have stopped; if the "
            "network is only slow, raise `timeout`."
        )

    def _fail(self, failure: Failed) -> None:
        """Tell all ranks of the first failure only, since the later ones follow from it."""
        if not self._failure:
            self._failure = failure
            wire.send(failure, *self._connected.values())

    def _note_if_deserted(self) -> None:
        if not self._connected and not self._expected:
            self._deserted.set()
