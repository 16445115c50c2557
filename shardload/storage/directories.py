"""Where a checkpoint's files are. This is the local kind, and what the Hub's and the object stores' share with it."""

import hashlib
import os
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec

from shardload.errors import CheckpointError
from shardload.storage.fetching import REQUEST_BYTES, read_ranges
from shardload.storage.files import File, LocalFile
from shardload.storage.switching import is_present
from shardload.storage.writer import writing

FOREIGN_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".gguf")
SNAPSHOT_MANIFEST = "shardload-snapshot.json"
_WEIGHT_SUFFIXES = (*FOREIGN_SUFFIXES, ".safetensors", ".index.json", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot")
_SIDE_FOLDERS = ("additional_chat_templates",)
_CHUNK_BYTES = 8 * REQUEST_BYTES


class Access(NamedTuple):
    """What it takes to reach a remote source."""

    revision: str | None = None
    token: str | bool | None = None
    storage_options: Mapping[str, Any] | None = None


class Entry(msgspec.Struct, array_like=True):
    """A remote file, as the one rank that asked found it."""

    size: int
    version: str
    sha256: str | None = None


class Directory(ABC):
    location: str
    """For people: it holds no secret."""
    chosen: str | None = None
    """The one file that the source named, if it named no folder."""

    @abstractmethod
    def entries(self) -> list[str]:
        """The names at the top."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def file(self, name: str) -> File:
        """Raises with the likely cause if there is none."""

    def path_of(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def side_files(self) -> list[File]:
        """The configs, the tokenizer, any code, and all else that is no weight."""
        names = (name for name in self._side_candidates() if not name.endswith(_WEIGHT_SUFFIXES))
        return [self.file(name) for name in names if is_inside(name)]

    @cached_property
    def local_folder(self) -> Path:
        """A folder with the side files, for libraries that read only those."""
        folder = temporary_folder(self)
        for file in self.side_files():
            copy_file(file, folder)
        return folder

    def _side_candidates(self) -> Iterable[str]:
        return self.entries()


class LocalDirectory(Directory):
    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Path(os.path.expanduser(source)).absolute()
        is_file = os.path.lexists(path) and not os.path.isdir(path)
        self.root, self.chosen = (path.parent, path.name) if is_file else (path, None)
        self.location = str(self.root)

    def entries(self) -> list[str]:
        try:
            # Hidden files are never weights; macOS leaves `._model.safetensors` on foreign disks.
            return sorted(name for name in os.listdir(self.root) if not name.startswith(".") and self.has(name))
        except FileNotFoundError:
            return []  # other nodes may have the folder
        except OSError as error:
            raise CheckpointError(f"{self.root} cannot be listed: {error.strerror}.") from None

    def has(self, name: str) -> bool:
        return is_present(self.root / name)

    def file(self, name: str) -> File:
        return LocalFile(self.root / name, name)

    @cached_property
    def local_folder(self) -> Path:
        return self.root

    def _side_candidates(self) -> Iterable[str]:
        nested = (str(path.relative_to(self.root)) for each in _SIDE_FOLDERS for path in self.root.glob(f"{each}/*"))
        return [name for name in (*self.entries(), *nested) if (self.root / name).is_file()]


class RemoteDirectory(Directory):
    """One rank asks the server, and gives what it learnt to the others as `listing`."""

    def __init__(self, location: str, chosen: str | None = None) -> None:
        self.location, self.chosen = location, chosen
        self.listing: dict[str, Entry] = {}

    @abstractmethod
    def look_up(self, names: Iterable[str] | None = None) -> dict[str, Entry]:
        """Those of `names` that exist, or with None all that can be found."""

    @abstractmethod
    def _file(self, name: str, entry: Entry) -> File: ...

    def entries(self) -> list[str]:
        return sorted(name for name in self.listing if "/" not in name and not name.startswith("."))

    def has(self, name: str) -> bool:
        return name in self.listing

    def file(self, name: str) -> File:
        if name not in self.listing:
            raise CheckpointError(f"{self.path_of(name)} is missing. Check the address, or upload the file again.")
        return self._file(name, self.listing[name])

    def _side_candidates(self) -> Iterable[str]:
        return [*self.entries(), *(name for name in self.listing if name.rpartition("/")[0] in _SIDE_FOLDERS)]


def is_inside(name: str) -> bool:
    """Judged by the name alone, since the files of a Hub cache are links that lead outside."""
    return not (name.startswith("/") or ".." in PurePosixPath(name.replace("\\", "/")).parts or "\0" in name)


def temporary_folder(owner: object) -> Path:
    """It lasts as long as `owner`."""
    folder = tempfile.mkdtemp(prefix="shardload-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def chunks_of(file: File) -> Iterator[bytes]:
    for start in range(0, file.size, _CHUNK_BYTES):
        yield from read_ranges([(file, start, min(_CHUNK_BYTES, file.size - start))])


def copy_file(file: File, folder: Path) -> None:
    with writing(path := folder / file.name):
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as copy:
            copy.writelines(chunks_of(file))


def sha256_of(file: File) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(file):
        digest.update(chunk)
    return digest.hexdigest()
