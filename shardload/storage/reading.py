"""Reading local files in C: through the page cache, or with direct reads, which pass it by."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shardload.storage.files import LocalFile

try:
    from shardload.storage import _native

    CAN_READ = hasattr(_native, "is_cold")
except ImportError:
    CAN_READ = False

BLOCK_BYTES = 4096
"""A direct read needs no copy if its memory and its offset are equal modulo this. Some disks ask for less."""
_NO_DIRECT_READS = (-1, BLOCK_BYTES, BLOCK_BYTES)


class OpenFile:
    """A local file, as one thread reads it."""

    def __init__(self, descriptor: int, direct: tuple[int, int, int] = _NO_DIRECT_READS) -> None:
        """`direct` has a descriptor for direct reads, and the alignments of their offsets and of their memory."""
        self._descriptor, self._direct = descriptor, direct

    def read(
        self, reads: np.ndarray, staging: int, addresses: np.ndarray, readers: int, bounce: torch.Tensor | None = None
    ) -> None:
        """Make a table of reads on `readers` threads, in one call that does not hold the GIL.

        With a `bounce` buffer, bytes that are not cached are read directly. Raise EOFError if the file is too short.
        """
        if bounce is None:
            _native.read(self._descriptor, reads, staging, addresses, readers)
        else:
            direct = (self._direct, bounce.data_ptr(), bounce.numel())
            _native.read(self._descriptor, reads, staging, addresses, readers, *direct)


@contextmanager
def open_for_reads(file: LocalFile, direct: bool) -> Iterator[OpenFile]:
    """Yield the open file, and raise afterwards if it has changed. Its file system may refuse `direct` reads."""
    with file.opened() as descriptor:
        direct_descriptor = _open_direct(file, descriptor) if direct else None
        if direct_descriptor is None:
            yield OpenFile(descriptor)
            return
        try:
            alignment = _native.direct_alignment(direct_descriptor)
            yield OpenFile(descriptor, (direct_descriptor, *alignment) if alignment else _NO_DIRECT_READS)
        finally:
            os.close(direct_descriptor)


def any_is_cold(file: LocalFile, ranges: Iterable[tuple[int, int]]) -> bool:
    """Return whether some (offset, length) of the file is known to be missing from the page cache."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
    except OSError:  # the read itself reports faults
        return False
    try:
        return any(_native.is_cold(descriptor, offset, length) for offset, length in ranges)
    finally:
        os.close(descriptor)


def _open_direct(file: LocalFile, descriptor: int) -> int | None:
    """Open the file of `descriptor` again, for direct reads. A FUSE daemon needs readahead, and so gets none."""
    if not hasattr(os, "O_DIRECT") or not file.is_cached:
        return None
    try:
        direct = os.open(file.path, os.O_RDONLY | os.O_DIRECT)
    except OSError:
        return None
    if os.path.sameopenfile(descriptor, direct):
        return direct
    os.close(direct)  # another file has just taken its name
    return None
