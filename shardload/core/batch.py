"""The unit of a program's work: some reads, and the jobs that decode their bytes."""

from typing import NamedTuple

import numpy as np

STAGED = -1
"""The destination of a read that goes to the staging buffer."""
READ_FILE, READ_OFFSET, READ_LENGTH, READ_DESTINATION, READ_TARGET = range(5)
"""The columns of `Batch.reads`. The target is the byte of the destination at which the read lands."""


class Batch(NamedTuple):
    reads: np.ndarray
    """One row for each read, in storage order. Files and destinations are positions in the program's lists."""
    jobs: np.ndarray
    staged_bytes: int
    """The jobs read only this start of the buffer."""
    cuts: np.ndarray | None = None
    """These rectangles copy the needed columns into it, from `uncut_bytes` of whole rows that follow it."""
    uncut_bytes: int = 0
