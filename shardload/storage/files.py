"""Byte ranges of a local file."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

import msgspec

from shardload.errors import CheckpointError


class File(msgspec.Struct, frozen=True, order=True, cache_hash=True):
    """A file as it was when the checkpoint was opened. It holds no descriptor, so it needs no closing."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> "File":
        try:
            status = path.stat()
        except FileNotFoundError:
            cause = "is a broken symbolic link" if path.is_symlink() else "is missing"
            raise CheckpointError(f"{path} {cause}. Download or copy the checkpoint again.") from None
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file.")
        return cls(str(path), status.st_size, status.st_mtime_ns)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into([(offset, memoryview(buffer))])
        return bytes(buffer)

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset. Reads rather than maps: a shrinking file must not be a crash."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                complete = all(_fill(descriptor, offset, buffer) for offset, buffer in requests)
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be read: {error.strerror}.") from None
        if not complete or (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise CheckpointError(
                f"{self.path} has changed since the checkpoint was opened (it had {self.size} bytes and "
                f"has {status.st_size}). Wait until it is fully written, then open the checkpoint again."
            )


def _fill(descriptor: int, offset: int, buffer: memoryview) -> bool:
    while len(buffer):
        count = os.preadv(descriptor, [buffer], offset)
        if count == 0:
            return False
        buffer, offset = buffer[count:], offset + count
    return True
