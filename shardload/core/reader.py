"""Making one thread's reads: into its staging buffer, or straight into the destinations."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from shardload.core.batch import READ_FILE, STAGED
from shardload.storage.buffers import memory_at
from shardload.storage.fetching import Fetcher
from shardload.storage.files import File, LocalFile
from shardload.storage.reading import OpenFile, open_for_reads


class LocalReader:
    """It reads local files in C. It keeps the last file open, so it must be closed."""

    def __init__(self, files: Sequence[File], addresses: np.ndarray, readers: int, bounce: torch.Tensor | None) -> None:
        """`addresses` are the destinations'. Direct reads need a `bounce` buffer, which is aligned to a block."""
        self._files = files
        self._addresses = addresses
        self._readers = readers
        self._bounce = bounce
        self._closing = ExitStack()
        self._open: dict[int, OpenFile] = {}

    def read(self, reads: np.ndarray, staged: torch.Tensor | None, private: bool = False) -> None:
        """Make reads that are in storage order. Bytes that are `private` and not cached are read directly."""
        if not len(reads):
            return
        assert staged is not None
        number = reads.item(0, READ_FILE)
        if number != reads.item(-1, READ_FILE):
            for in_file in np.split(reads, np.diff(reads[:, READ_FILE]).nonzero()[0] + 1):
                self.read(in_file, staged, private)
            return
        file = self._open.get(number) or self._switch_to(number)
        try:
            file.read(reads, staged.data_ptr(), self._addresses, self._readers, self._bounce if private else None)
        except (OSError, EOFError):
            with self._closing:  # the file says what went wrong
                raise

    def close(self) -> None:
        """Close the open file, and raise if it changed while it was read."""
        self._open.clear()
        self._closing.close()

    def _switch_to(self, number: int) -> OpenFile:
        self.close()
        file = self._files[number]
        assert isinstance(file, LocalFile)
        self._open[number] = self._closing.enter_context(open_for_reads(file, direct=self._bounce is not None))
        return self._open[number]


class FetchingReader:
    """It reads any kind of file, in Python."""

    def __init__(self, files: Sequence[File], addresses: np.ndarray, fetcher: Fetcher) -> None:
        self._files, self._addresses, self._fetcher = files, addresses, fetcher

    def read(self, reads: np.ndarray, staged: torch.Tensor | None, private: bool = False) -> None:
        """With no `staged`, make only the reads that go straight to a destination."""
        requests = []
        buffer = None if staged is None else staged.numpy().data
        for file, offset, nbytes, destination, target in reads.tolist():
            if destination != STAGED:
                memory = memory_at(int(self._addresses[destination]) + target, nbytes)
                requests.append((self._files[file], offset, memory))
            elif buffer is not None:
                requests.append((self._files[file], offset, buffer[target : target + nbytes]))
        self._fetcher.read(requests)

    def close(self) -> None:
        """It keeps nothing open."""
