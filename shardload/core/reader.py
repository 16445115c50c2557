"""Making one thread's reads: into its staging buffer, or straight into the destinations."""

import ctypes
import resource
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby, islice
from operator import itemgetter

import numpy as np
import torch

from shardload.core.batch import READ_FILE, STAGED, Batch
from shardload.kernels import native
from shardload.storage.fetching import Fetcher
from shardload.storage.files import File, LocalFile

_BATCHES_AHEAD = 8  # the disk fetches these while the thread decodes


class Reader:
    """One thread's reader. It keeps the last file open, so it must be closed."""

    def __init__(self, files: Sequence[File], addresses: np.ndarray, fetcher: Fetcher, c_threads: int) -> None:
        """`addresses` are the destinations'. Local files are read in C on `c_threads` threads, or with 0 in Python."""
        self._files, self._addresses, self._fetcher, self._c_threads = files, addresses, fetcher, c_threads
        self._opened = ExitStack()
        self._open_file = self._descriptor = -1
        self._blocks_read_before = _blocks_read()
        self._announced = 0
        """One more than the number of waiting batches that the system knows of, or 0 before the first read."""

    def read(self, batch: Batch, staged: torch.Tensor | None) -> None:
        """Make the batch's reads. With no `staged`, make only those that go straight to a destination."""
        numbers = batch.reads[:, READ_FILE]
        if self._c_threads and staged is not None:
            files = set(numbers.tolist())
            for number in files:
                self._read_in_c(batch.reads[numbers == number] if len(files) > 1 else batch.reads, staged)
            return
        reads = []
        buffer = None if staged is None else staged.numpy().data
        for file, offset, nbytes, destination, target in batch.reads.tolist():
            if destination != STAGED:
                memory = (ctypes.c_char * nbytes).from_address(int(self._addresses[destination]) + target)
                reads.append((self._files[file], offset, memoryview(memory).cast("B")))
            elif buffer is not None:
                reads.append((self._files[file], offset, buffer[target : target + nbytes]))
        self._fetcher.read(reads)

    def announce(self, waiting: deque[Batch]) -> None:
        """Tell the system of the next batches. Call this before each read.

        Hints slow a warm load by a few percent, so after the first few they go on only if the files prove cold.
        """
        is_first = not self._announced
        self._announced = max(1, self._announced - 1)
        if len(waiting) > _BATCHES_AHEAD and (is_first or _blocks_read() > self._blocks_read_before):
            for batch in list(islice(waiting, self._announced - 1, _BATCHES_AHEAD)):
                for file, reads in groupby(batch.reads.tolist(), itemgetter(READ_FILE)):
                    self._files[file].expect_reads((offset, nbytes) for _, offset, nbytes, _, _ in reads)
            self._announced = _BATCHES_AHEAD + 1

    def close(self) -> None:
        """Close the open file, and raise if it changed while it was read."""
        self._opened.close()

    def _read_in_c(self, reads: np.ndarray, staged: torch.Tensor) -> None:
        number = reads[0, READ_FILE]
        if number != self._open_file:
            self.close()
            file = self._files[number]
            assert isinstance(file, LocalFile)
            self._descriptor = self._opened.enter_context(file.opened())
            self._open_file = number
        try:
            native.read(self._descriptor, reads, staged, self._addresses, self._c_threads)
        except (OSError, EOFError):
            with self._opened:  # the file says what went wrong
                raise


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
