"""The messages of the control channel, and their framing."""

import asyncio
import socket

import msgspec

GRACE_SECONDS = 3.0
"""How long a rank waits for an answer that needs no work, such as the receipt for a failure."""
SECRET_BYTES = 16
# The kernel answers these probes, so a busy or stopped process stays alive and a vanished host is lost after 10 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 10_000}


class Arrive(msgspec.Struct, tag=0, array_like=True):
    """The sender waits at a meeting. `payload` is for all ranks."""

    step: str
    payload: bytes


class Go(msgspec.Struct, tag=1, array_like=True):
    """Every rank has arrived, with these payloads."""

    payloads: list[bytes]


class Issued(msgspec.Struct, tag=2, array_like=True):
    """The sender has issued the collective that followed the last meeting."""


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


ControlMessage = Arrive | Go | Issued | TimedOut | Failed | Tally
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
        message: ControlMessage = _DECODER.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
    except (EOFError, OSError):
        return None
    return message


def keep_alive(writer: asyncio.StreamWriter) -> None:
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEPALIVE.keys() & vars(socket).keys():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])


def lost(rank: int) -> Failed:
    return Failed(
        f"Rank {rank} was lost: its connection ended. It may have been killed, for instance for lack of memory.", rank
    )


def late(ranks: str, seconds: float) -> str:
    return (
        f"Rank {ranks} did not arrive within {seconds:g} s. Every rank of the group must make the same call; if it "
        "is only slow, raise `timeout`."
    )
