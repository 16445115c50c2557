"""Keeping the disk busy while a cold load is still being planned."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Self

from shardload.boxes import share
from shardload.ranks.process import default_rank, local_size
from shardload.storage import reading
from shardload.storage.files import File, LocalFile

_THREADS = 2
_PIECE_BYTES = 16 << 20  # a thread must win the GIL from the planner between pieces, so they are long
_MOST_OF_ITS_PART = 4  # at most a quarter, so that most bytes are still read directly
_SAMPLE_BYTES = 64 << 10


class HeadStart:
    """From entering until `stop`, it brings the first of a checkpoint's bytes into the page cache, if they are cold.

    No rank knows yet which bytes it needs. But if all `ranks` of a layout are on this host, it will need every byte.
    So each begins on a part of its own.
    """

    def __init__(self, files: Iterable[File], ranks: int = 1) -> None:
        self._files = [file for file in files if isinstance(file, LocalFile)]
        self._is_of_use = reading.CAN_READ and ranks <= local_size()
        rank = default_rank() if ranks > 1 and self._is_of_use else None
        self._part = share(sum(file.size for file in self._files), ranks, (rank or 0) % ranks)
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        piece_count = len(self._part) // (_MOST_OF_ITS_PART * _THREADS * _PIECE_BYTES)
        if self._is_of_use and piece_count and self._is_cold():
            for number in range(_THREADS):
                start = self._part.start + len(self._part) * number // _THREADS
                pieces = self._pieces(start, start + piece_count * _PIECE_BYTES)
                thread = threading.Thread(target=self._fetch, args=(pieces,), name="shardload-head-start", daemon=True)
                thread.start()
                self._threads.append(thread)
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()

    def stop(self) -> None:
        """Begin no further piece. This does not wait."""
        self._stopped.set()

    def _is_cold(self) -> bool:
        """The sample is near the part's end, which no earlier head start has reached. A far file may be exchanged."""
        start = self._part.stop - _PIECE_BYTES
        file, offset, length = next(self._pieces(start, start + _SAMPLE_BYTES))
        return reading.any_is_cold(file, [(offset, length)]) and file.is_cached and not file.distant

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[LocalFile, int, int]]:
        """Yield the (file, offset, length) of a range of all files, laid end to end."""
        for file in self._files:
            end = min(stop, file.size)
            for offset in range(max(0, start), end, _PIECE_BYTES):
                yield file, offset, min(_PIECE_BYTES, end - offset)
            start, stop = start - file.size, stop - file.size

    def _fetch(self, pieces: Iterator[tuple[LocalFile, int, int]]) -> None:
        """Sending a file to nowhere copies nothing, and fills the cache faster than a hint does."""
        with suppress(OSError), open(os.devnull, "wb") as nowhere:  # the load itself reports faults
            for file, offset, length in pieces:
                if self._stopped.is_set():
                    return
                with open(file.path, "rb", buffering=0) as opened:
                    os.sendfile(nowhere.fileno(), opened.fileno(), offset, length)
