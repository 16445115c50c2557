"""Telling all ranks what each holds or wants. Replicas say the same, so only the first of them speaks."""

import hashlib
from typing import Any

import msgspec
import torch

from shardload.ranks.communicator import Communicator, Payload
from shardload.storage.header import dtype_name


def gather_once(comm: Communicator, message: Payload, kind: Any) -> list[Payload]:
    """Do as `comm.gather` does. Messages may hold ranges and dtypes, and equal ones are one object in the result."""
    own = msgspec.msgpack.encode(message, enc_hook=_encode)
    digests = comm.gather(hashlib.sha256(own).digest(), bytes)
    is_first_replica = digests.index(digests[comm.rank]) == comm.rank
    texts = comm.gather(own if is_first_replica else b"", bytes)
    decoder = msgspec.msgpack.Decoder(kind, dec_hook=_decode)
    messages = {digest: decoder.decode(text) for digest, text in zip(digests, texts, strict=True) if text}
    return [messages[digest] for digest in digests]


def _encode(value: Any) -> object:
    return (value.start, value.stop, value.step) if isinstance(value, range) else dtype_name(value)


def _decode(kind: type, value: Any) -> object:
    return range(*value) if kind is range else getattr(torch, value)
