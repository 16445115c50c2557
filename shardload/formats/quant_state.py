"""The tensor of JSON in which bitsandbytes records a 4-bit weight's shape and block size."""

import json
import re

import msgspec

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.formats.method import Positive
from shardload.storage.header import ReadTensor, TensorInfo

_OFFSET = re.compile(rb'(?<="nested_offset":)[^,}]*')


class QuantState(msgspec.Struct):
    blocksize: Positive
    shape: tuple[Positive, ...]
    nested_blocksize: Positive | None = None
    nested_offset: float = 0.0


def read_state(part: TensorInfo) -> QuantState:
    if not isinstance(part, ReadTensor):
        raise CheckpointError(f"No rank holds all of {part.name}, which has its weight's shape. Give one all of it.")
    try:
        return msgspec.json.decode(part.content, type=QuantState)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{part.name} is not bitsandbytes' JSON: {error}. Save the model again.") from None


def without_offset(state: bytes) -> bytes:
    """Return JSON of the same length that is equal for weights with one encoding."""
    return _OFFSET.sub(lambda number: b"0".ljust(len(number[0])), state)


def restated(state: bytes, shape: Shape) -> bytes:
    """Return the JSON for a slice of this shape."""
    document = json.loads(state)
    return state if tuple(document["shape"]) == shape else json.dumps(document | {"shape": shape}).encode()
