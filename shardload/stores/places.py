"""Where a store's files are: the base class, and a folder. A file is written once, and never changed."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from shardload.errors import CheckpointError
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File, LocalFile
from shardload.storage.trees import remove_tree, sync
from shardload.storage.writer import write_file, writing
from shardload.stores.manifest import MOST_MANIFEST_BYTES, UnsoundStore, wrong_size


class StorePlace(ABC):
    location: str
    """Its name in messages, which holds no secret."""

    def path_of(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    @abstractmethod
    def file(self, name: str, size: int) -> File:
        """Return a file that should have this size. If it has not, this or its first read raises."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[bytes]:
        """Return some small files."""

    @abstractmethod
    def entries(self, folder: str = "", after: str = "") -> list[str]:
        """Return the names of a folder's files and folders. With `after`, some or all before it may be left out."""

    @abstractmethod
    def write(self, name: str, data: memoryview) -> None:
        """Write a file, so that it outlasts a crash."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Make a file appear whole, unless one of that name exists. Return whether it did."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete those of the files that exist, in this order."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None: ...

    def missing(self, name: str) -> UnsoundStore:
        return UnsoundStore(
            f"{self.path_of(name)} is missing. If the publisher's `keep` has deleted it, use a newer version. If not, "
            "restore it from a copy, and see that every rank reaches the store."
        )


class FolderPlace(StorePlace):
    def __init__(self, path: str) -> None:
        self._root = Path(os.path.expanduser(path)).absolute()
        self.location = str(self._root)

    def file(self, name: str, size: int) -> File:
        file = self._existing(name)
        if file.size != size:
            raise wrong_size(file.path, file.size, size)
        return file

    def read(self, names: Sequence[str]) -> list[bytes]:
        return read_ranges((file, 0, min(file.size, MOST_MANIFEST_BYTES)) for file in map(self._existing, names))

    def entries(self, folder: str = "", after: str = "") -> list[str]:
        try:
            return [name for name in os.listdir(self._root / folder) if not name.startswith(".")]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CheckpointError(f"{self._root / folder} cannot be listed: {error.strerror}.") from None

    def write(self, name: str, data: memoryview) -> None:
        with writing(path := self._root / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, data)
            sync(path, *(folder for folder in path.parents if folder.is_relative_to(self._root)))

    def create(self, name: str, data: bytes) -> bool:
        """A link fails if its name exists, also over NFS."""
        path = self._root / name
        draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
        try:
            self.write(str(draft.relative_to(self._root)), memoryview(data))
            with writing(path):
                try:
                    os.link(draft, path)
                except FileExistsError:
                    return False
                sync(path.parent)
            return True
        finally:
            with suppress(OSError):
                draft.unlink()

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with writing(path := self._root / name):
                path.unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        with writing(path := self._root / folder):
            remove_tree(path)

    def _existing(self, name: str) -> LocalFile:
        if not os.path.lexists(self._root / name):
            raise self.missing(name)
        return LocalFile(self._root / name, name)
