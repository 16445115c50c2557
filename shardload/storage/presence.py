"""How processes that know nothing of each other find that they are loading one checkpoint at the same time."""

import fcntl
import os
import struct
from contextlib import suppress

_LOCK = struct.Struct("hhqqi0q")  # Linux's flock64: type, whence, start, length and process


class Presence:
    """A read lock on a folder. It blocks nobody, since no folder can be locked for writing, and only this host sees it.

    It must be closed. Where there are no such locks, no other process is ever found.
    """

    def __init__(self, folder: str) -> None:
        self._descriptor: int | None = None
        self._has_met_others = False
        if hasattr(fcntl, "F_OFD_SETLK"):
            with suppress(OSError):
                self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK)

    def has_met_others(self) -> bool:
        """Return whether another reader is present, or was at an earlier call. Any thread may call this."""
        if self._descriptor is not None and not self._has_met_others:
            with suppress(OSError):
                self._has_met_others |= self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK
        return self._has_met_others

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK)  # a forked child would keep the lock
            os.close(self._descriptor)
            self._descriptor = None

    def _lock(self, command: int, kind: int) -> int:
        """Return the kind of lock that the system answers with."""
        assert self._descriptor is not None
        answer = fcntl.fcntl(self._descriptor, command, _LOCK.pack(kind, os.SEEK_SET, 0, 1, 0))
        return int(_LOCK.unpack(answer)[0])
