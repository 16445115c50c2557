"""The messages of the control channel, and their framing."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from shardload.errors import listing

GRACE_SECONDS = 3.0
"""How long a rank waits for an answer that needs no work, such as the receipt for a failure."""
SECRET_BYTES = 16
ANSWER_SECONDS = 2.0
"""How long the coordinator waits for a `Pong`."""
RESTING, WAKING = "the start of a rest", "the end of a rest"
REST_STEPS = (RESTING, WAKING)
"""From a meeting at one of these steps until the next, the network may be down."""
# The kernel answers these probes, so a busy or stopped process stays alive and a vanished host is lost after 10 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 8, "TCP_USER_TIMEOUT": 10_000}
# At rest, the probes go on but may stay unanswered, as long as the kernel allows. They find a host that has restarted.
_KEEPALIVE_AT_REST = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 127, "TCP_USER_TIMEOUT": 2**31 - 1}


class Arrive(msgspec.Struct, tag=0, array_like=True):
    """The sender waits at a meeting. `payload` is for all ranks."""

    step: str
    payload: bytes


class Go(msgspec.Struct, tag=1, array_like=True):
    """Every rank has arrived, with these payloads."""

    payloads: list[bytes]


class TimedOut(msgspec.Struct, tag=3, array_like=True):
    """The sender has waited this long, and asks who is missing."""

    seconds: float


class Failed(msgspec.Struct, tag=4, array_like=True):
    """The call has failed. `rank` is at fault, if that is known."""

    message: str
    rank: int | None = None


class Tally(msgspec.Struct, tag=5, array_like=True):
    """The sender adds to rank 0's count."""

    amount: int


class Ping(msgspec.Struct, tag=6, array_like=True):
    """The sender asks whether the receiver's process still runs."""


class Pong(msgspec.Struct, tag=2, array_like=True):
    """The answer to a `Ping`. With `is_waiting`, the sender is itself waiting for other ranks' messages."""

    is_waiting: bool = False


ControlMessage = Arrive | Go | TimedOut | Failed | Tally | Ping | Pong
_DECODER = msgspec.msgpack.Decoder(ControlMessage)


def send(message: ControlMessage, *writers: asyncio.StreamWriter) -> None:
    data = msgspec.msgpack.encode(message)
    frame = len(data).to_bytes(4) + data
    for writer in writers:
        if not writer.is_closing():
            writer.write(frame)


async def receive(reader: asyncio.StreamReader) -> ControlMessage | None:
    """Return the next message, or None once the connection has ended."""
    try:
        length = int.from_bytes(await reader.readexactly(4))
        message: ControlMessage = _DECODER.decode(await reader.readexactly(length))
    except (EOFError, OSError):
        return None
    return message


def keep_alive(writer: asyncio.StreamWriter, at_rest: bool = False) -> None:
    watch_peer(writer.get_extra_info("socket"), at_rest)


def watch_peer(connection: socket.socket, at_rest: bool = False) -> None:
    """Have the kernel end the connection if the host at its other end has gone."""
    options = _KEEPALIVE_AT_REST if at_rest else _KEEPALIVE
    with suppress(OSError):  # the connection has ended, as its reader will find
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in options.keys() & vars(socket).keys():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])


def lost(rank: int, reader: asyncio.StreamReader) -> Failed:
    """Say why the connection to a rank has ended."""
    if isinstance(reader.exception(), ConnectionError | None):
        cause = "its connection ended. It may have been killed, for instance for lack of memory."
    else:
        cause = "its host stopped answering. That host, or the network between the two, is down."
    return Failed(f"Rank {rank} was lost: {cause}", rank)


def out_of_step(rank: int, step: str, first_step: str) -> Failed:
    return Failed(
        f"Ranks 0 and {rank} are not making the same call: rank 0 is at {first_step}, and rank {rank} at {step}. "
        "Every rank must make the same calls in the same order.",
        rank,
    )


def late(ranks: Sequence[int], seconds: float) -> Failed:
    return Failed(
        f"Rank {listing(ranks)} did not arrive within {seconds:g} s. Every rank of the group must make the same call; "
        "if it is only slow, raise `timeout`.",
        ranks[0],
    )


def silent(ranks: Sequence[int], seconds: float | None = None) -> Failed:
    waited = "" if seconds is None else f"did not arrive within {seconds:g} s, and "
    return Failed(
        f"Rank {listing(ranks)} {waited}does not answer. Its process is stopped or holds the GIL, or its host is cut "
        "off. If that will pass, raise `timeout`.",
        ranks[0],
    )
