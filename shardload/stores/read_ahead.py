"""Reading ahead in delta files. A load asks each of them for a few kilobytes at a time, mostly in order."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardload.storage.fetching import Fetcher, Read
from shardload.storage.files import File

_GROWTH = 4
_MOST_BYTES = 128 << 10


class _Window(NamedTuple):
    start: int
    stop: int
    data: memoryview


_NO_WINDOW = _Window(-1, -1, memoryview(b""))


class ReadAhead(threading.local):
    """Each thread keeps a window on the files of its last call. It grows only while the reads follow each other."""

    def __init__(self) -> None:
        self._windows: dict[File, _Window] = {}

    def read(self, reads: Sequence[Read], fetcher: Fetcher) -> None:
        windows: dict[File, _Window] = {}
        fills: list[Read] = []
        parts = []
        for file, start, buffer in reads:
            window = windows.get(file) or self._windows.get(file, _NO_WINDOW)
            stop = start + len(buffer)
            if start < window.start or stop > window.stop:
                goes_on = window.start <= start <= window.stop
                ahead = min(_GROWTH * len(window.data), _MOST_BYTES) if goes_on else 0
                end = max(stop, min(start + ahead, file.size))
                window = _Window(start, end, np.empty(end - start, np.uint8).data)
                fills.append((file, start, window.data))
            windows[file] = window
            parts.append((buffer, window.data[start - window.start : stop - window.start]))
        fetcher.read(fills)
        self._windows = windows
        for buffer, part in parts:
            buffer[:] = part
