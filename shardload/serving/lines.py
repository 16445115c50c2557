"""What a trainer's rank 0 and a server's worker say to each other during one update.

The trainer sends the server an `Invitation`, over HTTP. Each worker then dials the trainer and says `Hello`. It carries
out each `Order`, and answers with an `Outcome`, until the trainer hangs up. A trainer that dies hangs up too.
"""

import socket
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, TypeVar

import msgspec

from shardload.ranks.wire import watch_peer

_LONGEST_MESSAGE_BYTES = 16 << 20

Spoken = TypeVar("Spoken", bound=msgspec.Struct)


class Invitation(msgspec.Struct):
    host: str
    port: int
    token: str
    """It shows that a caller was invited."""
    seconds: float
    """How long a worker waits for an order."""
    release: str
    """The trainer's version of shardload. Two releases may work out different schedules."""


class Hello(msgspec.Struct):
    token: str
    worker: int
    workers: int
    sync: str
    """The name of the sync that the worker still has, if any."""
    config: dict[str, Any]
    """That of the served model, without its quantization."""


class Terms(msgspec.Struct):
    """What all ranks of a sync must pass alike."""

    seconds: float
    strict: bool
    allow: list[str]
    globs: list[str] | None
    """The trainer's `select`, unless that is a function. A source need not have what it leaves out."""
    path: str | None
    """The source, if it is a stored checkpoint."""


class Meeting(msgspec.Struct):
    """The ranks of a new sync meet in a store at this port of the trainer's rank 0."""

    port: int
    size: int
    terms: Terms


class Order(msgspec.Struct):
    """Run the sync of this name. With a `meeting`, build it first."""

    sync: str
    rank: int
    meeting: Meeting | None


class Outcome(msgspec.Struct):
    error: str = ""
    is_echo: bool = False
    """The error only tells of another rank's."""


class Line:
    """One end of the connection between the two. It raises OSError once the other has hung up, or its host has gone."""

    def __init__(self, connection: socket.socket) -> None:
        watch_peer(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._reader = connection, connection.makefile("rb")

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: msgspec.Struct) -> None:
        self._connection.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self, kind: type[Spoken], seconds: float) -> Spoken:
        self._connection.settimeout(seconds)
        text = self._reader.readline(_LONGEST_MESSAGE_BYTES)
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError:
            raise ConnectionError("the connection ended") from None

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket open
        self._reader.close()
        self._connection.close()


@cache
def own_release() -> str:
    return metadata.version("shardload")
