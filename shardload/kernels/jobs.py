"""The table that every kernel runs. A job turns one rectangle of a stored matrix into one of a destination.

csrc/kernel.h mirrors these layouts.
"""

import enum

import msgspec
import numpy as np
import torch

from shardload.formats.encoding import MOST_FIELDS, Encoding, Field

STAGING_SLACK = 64
"""Wide loads may run this many bytes past the last staged byte."""


class Op(enum.IntEnum):
    FILL = 0
    """Set each element to `arguments[0]`."""
    COPY = 1
    """Copy elements unchanged. A source cell of more than one element repeats them."""
    DECODE = 2
    """Compute values, and round them to the destination's dtype."""
    REPACK = 3
    """Add codes to the words of the field `into`, which a FILL has cleared. With no source, add its code for zero.

    Integers of another width or sign keep their distance from the middle of their range.
    """
    REGROUP = 4
    """Check a group index, and write a slice of it. `arguments` are its group size, a `Regroup`, and the new size."""


class Regroup(enum.IntEnum):
    KEEP = 0
    """Copy the entries as they are."""
    SLICE = 1
    """Copy the entries, or those of ordinary groups if the index has a -1."""
    RENUMBER = 2
    """Require ordinary groups, and number them from 0."""


class Status(enum.IntEnum):
    OK = 0
    OVERFLOW = 1
    BAD_GROUP_INDEX = 2
    UNEXPECTED_SHUFFLE = 3


class Operation(msgspec.Struct, frozen=True, cache_hash=True):
    """What the jobs of like weights have in common."""

    op: Op
    dtype: torch.dtype
    device: torch.device
    source: Encoding | None = None
    matrix: tuple[int, int] = (1, 1)
    """The source's rows and columns, as they are stored."""
    into: Field | None = None
    arguments: tuple[int, ...] = ()


JOB = np.dtype(
    [
        # These three are positions in the program's lists.
        ("operation", np.int64),
        ("source", np.int64),
        ("destination", np.int64),
        # The destination's matrix starts `offset` bytes into its tensor. Strides are in bytes too.
        ("offset", np.int64),
        ("strides", np.int64, 2),
        # Pairs are (rows, columns). The rectangle goes to `place` in the destination's matrix.
        ("place", np.int64, 2),
        ("first", np.int64, 2),
        ("step", np.int64, 2),
        ("count", np.int64, 2),
        # For each of the source's fields, where its row 0 would be in the staged bytes. Only the needed rows are there.
        ("bases", np.int64, MOST_FIELDS),
        ("scale_offset", np.float64),
    ]
)


class JobFailed(Exception):
    """A kernel found stored values that are wrong. The runner knows the weight, and words the error."""

    def __init__(self, status: int, job: np.void) -> None:
        super().__init__(status)
        self.status = Status(status)
        self.job = job
