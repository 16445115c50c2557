"""The files of a checkpoint, as they were when it was opened. None holds a descriptor, so none needs closing."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from operator import attrgetter
from pathlib import Path

from shardload.errors import CheckpointError

_NETWORK_FILE_SYSTEMS = (
    *("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "afs"),
    *(f"fuse.{name}" for name in ("gcsfuse", "s3fs", "mountpoint-s3", "blobfuse", "juicefs", "glusterfs", "ceph")),
)
_attributes = attrgetter("st_mode", "st_nlink", "st_uid", "st_gid")


class File:
    """A file of a checkpoint. This base class stands for one that only other ranks can see; subclasses can be read."""

    visible = False
    is_remote = False
    """Reading it takes requests to a server, whose keys it holds."""
    header_crc = 0
    """A checksum of its safetensors header, once that has been read."""
    fingerprint: bytes | None = None
    """A checksum of samples of its tensors, once it has been compared with another node's copy."""

    def __init__(self, name: str, path: str, size: int, version: str = "", sha256: str | None = None) -> None:
        self.name = name
        """The path within the checkpoint, which is the same on every rank."""
        self.path, self.size, self.sha256 = path, size, sha256
        self.version = version
        """Files of one size and version have the same bytes. Equal copies on disks or web servers differ in version."""

    @property
    def distant(self) -> bool:
        """Whether reading it crosses a network."""
        return False

    @property
    def is_cached(self) -> bool:
        """Whether what one process has read of it is then in its host's memory for the others."""
        return False

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset."""
        raise CheckpointError(
            f"This rank does not have all of {self.path}. Pass `group`, so that the ranks that do can send it, and "
            "leave `exchange` at auto."
        )

    def expect_reads(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Hint that each (offset, count) will be read soon."""

    def stamp(self) -> str:
        """Return a text that is equal only for the same bytes. It follows later changes to local files and tensors."""
        return self.sha256 or f"{self.path} {self.version}"

    def changed(self, size: int) -> CheckpointError:
        return CheckpointError(
            f"{self.path} has changed since the checkpoint was opened (it had {self.size} bytes and has {size}). "
            "Wait until it is fully written, then open the checkpoint again."
        )


class LocalFile(File):
    visible = True

    def __init__(self, path: Path, name: str | None = None) -> None:
        try:
            status = path.stat()
        except FileNotFoundError:
            cause = "is a broken symbolic link" if path.is_symlink() else "is missing"
            raise CheckpointError(f"{path} {cause}. Download or copy the checkpoint again.") from None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file.")
        super().__init__(name or path.name, str(path), status.st_size, _version_of(status))
        self._status = status
        self.modified_ns = status.st_mtime_ns

    @property
    def distant(self) -> bool:
        return file_system_of(self._status.st_dev).startswith(_NETWORK_FILE_SYSTEMS)

    @property
    def is_cached(self) -> bool:
        return not file_system_of(self._status.st_dev).startswith("fuse")  # it may drop a file's pages at each open

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset. A mapping would crash the process if the file shrank."""
        with self.opened() as descriptor:
            for offset, buffer in requests:
                _fill(descriptor, offset, buffer)

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Yield a descriptor to read from. Raise afterwards if the file has changed, or a read hit its end."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                complete = False
                with suppress(EOFError):
                    yield file.fileno()
                    complete = True
                status = os.fstat(file.fileno())
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be read: {error.strerror}.") from None
        if not complete or not _has_same_bytes(self._status, status):
            raise self.changed(status.st_size)

    def expect_reads(self, ranges: Iterable[tuple[int, int]]) -> None:
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), open(self.path, "rb", buffering=0) as file:  # the read itself reports faults
                for offset, count in ranges:
                    os.posix_fadvise(file.fileno(), offset, count, os.POSIX_FADV_WILLNEED)

    def stamp(self) -> str:
        try:
            return self.sha256 or f"{self.version} {_version_of(os.stat(self.path))}"
        except OSError:
            return f"{self.path} {self.version} gone"


def _version_of(status: os.stat_result) -> str:
    """Return a local file's version. Copying can keep the modification time, but not the change time."""
    return f"{status.st_ino}/{status.st_mtime_ns}/{status.st_ctime_ns}"


def _has_same_bytes(before: os.stat_result, now: os.stat_result) -> bool:
    """Images and archives fix the modification time, so the change time counts too, unless chmod or a link moved it."""
    if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
        return False
    if before.st_ctime_ns == now.st_ctime_ns:
        return True
    return before.st_ino == now.st_ino and _attributes(before) != _attributes(now)


def _fill(descriptor: int, offset: int, buffer: memoryview) -> None:
    while len(buffer):
        count = os.preadv(descriptor, [buffer], offset)
        if count == 0:
            raise EOFError
        buffer, offset = buffer[count:], offset + count


@cache
def file_system_of(device: int, mounts: Path = Path("/proc/self/mountinfo")) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    lines = mounts.read_text(errors="replace").splitlines() if mounts.exists() else []
    for line in lines:
        if line.split()[2] == number:
            return line.partition(" - ")[2].split()[0]
    return ""


def local_paths(files: Iterable[File]) -> tuple[str, ...]:
    """Return the paths of the files that are on a disk, and of their folders."""
    paths = [file.path for file in files if isinstance(file, LocalFile)]
    return (*dict.fromkeys(map(os.path.dirname, paths)), *paths)
