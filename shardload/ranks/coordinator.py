"""Rank 0's server for one call. It alone decides whether a meeting goes ahead, and tells every rank the same."""

import asyncio
import hmac
import socket
from contextlib import suppress
from dataclasses import dataclass, field

from torch._C._distributed_c10d import Store

from shardload.errors import LayoutError
from shardload.ranks import wire
from shardload.ranks.open_files import make_room_for_sockets
from shardload.ranks.rendezvous import Advertisement, listen_locally, listen_widely
from shardload.ranks.wire import GRACE_SECONDS, SECRET_BYTES, Arrive, Failed, Go, Ping, Pong, Tally, TimedOut


@dataclass
class _Inquiry:
    """The search for who has kept the rank `waiting` for `seconds`."""

    waiting: int
    seconds: float
    suspects: list[int]
    """The other ranks that were not at a meeting."""
    silent: set[int]
    """Those that are connected, and have not answered yet."""
    excused: set[int] = field(default_factory=set)
    """Those that are waiting too."""

    def verdict(self) -> Failed:
        if self.silent:
            return wire.silent(sorted(self.silent), self.seconds)
        if late := [rank for rank in self.suspects if rank not in self.excused]:
            return wire.late(late, self.seconds)
        return Failed(
            f"Rank {self.waiting} has waited {self.seconds:g} s for messages, though every rank answers. If the "
            "network is only slow, raise `timeout`."
        )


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
        self._at_rest = False
        self._inquiry: _Inquiry | None = None
        self._failure: Failed | None = None
        self._refusal: Failed | None = None
        """If there is no room for all ranks' sockets, each is told so as it connects, and rank 0 last."""
        self._handlers: set[asyncio.Task[None]] = set()
        self._servers: list[asyncio.Server] = []
        self._deserted = asyncio.Event()

    async def start(self) -> None:
        try:
            make_room_for_sockets(self._size, self._size)
        except LayoutError as error:
            self._refusal = Failed(f"Rank 0 failed: {error}", 0)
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
            password = await reader.readexactly(SECRET_BYTES)
            rank = int.from_bytes(await reader.readexactly(4))
        except (EOFError, OSError):
            return
        if not hmac.compare_digest(password, self.address.password) or rank not in self._expected:
            return
        self._expected.remove(rank)
        self._connected[rank] = writer
        writer.write(b"\1")
        if self._failure:
            wire.send(self._failure, writer)
        elif self._refusal and not self._expected:
            self._fail(self._refusal)
        elif self._refusal and rank:
            wire.send(self._refusal, writer)
        elif not self._expected:
            await self.advertisement.withdraw()  # before this rank's arrival is read, and so before the call proceeds
        is_heard = rank == 0 or self._refusal is None
        while message := await wire.receive(reader):
            if is_heard:
                self._handle(rank, message)
        del self._connected[rank]
        if is_heard:
            self._fail(wire.lost(rank, reader))
        self._note_if_deserted()

    def _handle(self, rank: int, message: wire.ControlMessage) -> None:
        match message:
            case Arrive():
                self._arrivals[rank] = message
                if len(self._arrivals) == self._size:
                    # First read all that has come: a rank may have given up while this process was stopped.
                    asyncio.get_running_loop().call_soon(self._decide)
            case TimedOut(seconds) if self._inquiry is None:
                self._expected.clear()  # a rank that comes now belongs to the next call
                self._inquire(rank, seconds)
            case Ping():
                wire.send(Pong(), self._connected[rank])
            case Pong(is_waiting) if self._inquiry is not None:
                self._inquiry.silent.discard(rank)
                if is_waiting:
                    self._inquiry.excused.add(rank)
                if not self._inquiry.silent:
                    self._fail(self._inquiry.verdict())
            case Failed():
                self._fail(message)
            case Tally(amount):
                self.total += amount

    def _decide(self) -> None:
        arrivals = [self._arrivals.pop(rank) for rank in range(self._size)]
        for rank, arrival in enumerate(arrivals):
            if arrival.step != arrivals[0].step:
                return self._fail(wire.out_of_step(rank, arrival.step, arrivals[0].step))
        if self._failure or self._inquiry:
            return
        if self._at_rest != (arrivals[0].step in wire.REST_STEPS):
            self._at_rest = not self._at_rest
            for writer in self._connected.values():
                wire.keep_alive(writer, self._at_rest)
        wire.send(Go([arrival.payload for arrival in arrivals]), *self._connected.values())

    def _inquire(self, waiting: int, seconds: float) -> None:
        """Ask the ranks that are not at a meeting what they are doing. A stopped one does not answer."""
        suspects = [rank for rank in range(self._size) if rank != waiting and rank not in self._arrivals]
        self._inquiry = inquiry = _Inquiry(waiting, seconds, suspects, self._connected.keys() & suspects)
        wire.send(Ping(), *(self._connected[rank] for rank in inquiry.silent))
        delay = wire.ANSWER_SECONDS if inquiry.silent else 0
        asyncio.get_running_loop().call_later(delay, lambda: self._fail(inquiry.verdict()))

    def _fail(self, failure: Failed) -> None:
        """Tell all ranks of the first failure only, since the later ones follow from it."""
        if not self._failure:
            self._failure = failure
            wire.send(failure, *self._connected.values())

    def _note_if_deserted(self) -> None:
        if not self._connected and not self._expected:
            self._deserted.set()
