"""Where a checkpoint's files are: local folders, and the base class for the Hub and for object stores."""

import hashlib
import os
import re
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec

from shardload.errors import CheckpointError
from shardload.storage.fetching import Fetcher
from shardload.storage.files import File, LocalFile
from shardload.storage.writer import writing

FOREIGN_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".gguf")
SNAPSHOT_MANIFEST = "shardload-snapshot.json"
STORE_MARKER = "shardload-store.json"
URL = re.compile(r"[A-Za-z][A-Za-z0-9+]*://")
FOLDER_FILES = ("config.json", "params.json", "adapter_config.json")
"""The path of one of these stands for its folder."""
SWITCH = ".shardload-switch"
SIDE_FOLDERS = ("additional_chat_templates",)
_NO_ACCESS = "Check the permissions of the folders that lead to it."
_WEIGHT_SUFFIXES = (
    *FOREIGN_SUFFIXES,
    *(".safetensors", ".index.json", ".distcp", ".metadata", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot"),
)


class Access(NamedTuple):
    """The caller's options for reaching and opening a source."""

    revision: str | None = None
    token: str | bool | None = None
    storage_options: Mapping[str, Any] | None = None
    cache: bool = False
    config: Any = None
    """It takes the place of the source's own."""
    spare_config: Any = None
    """It is used only if the source has none."""
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    subfolder: str | None = None

    def check(self) -> None:
        """Refuse arguments of the wrong kind. Their values are not shown, since they may be secrets."""
        kinds: dict[str, tuple[Any, str]] = {
            "revision": (str | None, "a branch, tag or commit, as a string, or a store's version, such as '17'"),
            "token": (str | bool | None, "a string, True or False"),
            "storage_options": (Mapping | None, "a dict"),
            "cache": (bool, "True or False"),
            "cache_dir": (str | os.PathLike | None, "a path"),
            "local_files_only": (bool | None, "True or False"),
            "subfolder": (str | None, "a string"),
        }
        for name, (kind, wanted) in kinds.items():
            given = getattr(self, name)
            if not isinstance(given, kind):
                raise CheckpointError(f"`{name}` must be {wanted}, not a {type(given).__name__}.")
        if self.revision and not (self.revision.isprintable() and is_inside(self.revision)):
            raise CheckpointError(f"`revision` must be a branch, tag or commit, and {self.revision!r} cannot be one.")
        if not all(isinstance(key, str) for key in self.storage_options or ()):
            raise CheckpointError("The keys of `storage_options` must be strings.")


class SignedAddress(NamedTuple):
    """Where a server has said that a file's bytes are. The URL may be signed, so it belongs in no message."""

    url: str
    takes_token: bool


class ListedFile(msgspec.Struct, array_like=True):
    """A remote file's line in a listing."""

    size: int
    version: str
    sha256: str | None = None


class Directory(ABC):
    location: str
    """The folder's name in messages. It holds no secret."""
    chosen: str | None = None
    """The one file that the source named, if it named no folder."""
    is_models_own = True
    """Whether it was given as the model's folder. The folder of a file that was named may hold anything."""
    version: int | None = None
    """Its number, if it is a version of a store."""
    _side_folder: Path | None = None

    @abstractmethod
    def entries(self) -> list[str]:
        """Return the names at the top level."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def file(self, name: str) -> File:
        """Return a file, or raise with the likely cause of its absence."""

    def path_of(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def is_older(self, names: Iterable[str], others: Iterable[str]) -> bool:
        """Return whether some files are known to have been written before all of the others."""
        return False

    def listed_names(self) -> Iterable[str]:
        """Return the files that the Hub lists for this model, if that is known. A cache may lack some of them."""
        return ()

    def side_files(self, check: Callable[[], None] = lambda: None) -> list[File]:
        """Return the configs, the tokenizer, any code, and all else that is no weight. `check` may end a wait."""
        return list(map(self.file, self._side_names()))

    def side_folder(self, check: Callable[[], None] = lambda: None) -> Path:
        """Return a local folder with the side files, for libraries that read only those."""
        self._side_folder = self._side_folder or self._gather_side_files(check)
        return self._side_folder

    def _gather_side_files(self, check: Callable[[], None]) -> Path:
        folder = temporary_folder(self)
        for file in self.side_files(check):
            copy_file(file, folder, check)
        return folder

    def _side_names(self) -> list[str]:
        """A copy of a store's marker would make a store of the folder that gets it."""
        left_out = (*_WEIGHT_SUFFIXES, STORE_MARKER)
        return [name for name in self._side_candidates() if not name.endswith(left_out) and is_inside(name)]

    @abstractmethod
    def _side_candidates(self) -> Iterable[str]: ...


class LocalDirectory(Directory):
    def __init__(self, source: str | os.PathLike[str]) -> None:
        try:
            path = Path(os.path.expanduser(source)).absolute()
        except FileNotFoundError:
            raise CheckpointError(
                f"The source {source} is a relative path, and the working folder has been deleted. Give a full path."
            ) from None
        is_file = os.path.lexists(path) and not os.path.isdir(path)
        self.root = path.parent if is_file else path
        self.chosen = path.name if is_file and path.name not in FOLDER_FILES else None
        self.location = str(self.root)
        self.is_models_own = not is_file

    def entries(self) -> list[str]:
        return [name for name in _listed(self.root) if self.has(name)]

    def has(self, name: str) -> bool:
        """Return whether a file exists. A broken link counts, unless an overwrite left it for an absent file."""
        path = self.root / name
        return os.path.exists(path) or (not is_switched(path) and os.path.lexists(path))

    def file(self, name: str) -> File:
        return LocalFile(self.root / name, name)

    def is_older(self, names: Iterable[str], others: Iterable[str]) -> bool:
        times, other_times = self._times(names), self._times(others)
        return bool(times and other_times) and max(times) < min(other_times)

    def _times(self, names: Iterable[str]) -> list[int]:
        return [LocalFile(self.root / name).modified_ns for name in names if self.has(name)]

    def _gather_side_files(self, check: Callable[[], None]) -> Path:
        return self.root

    def _side_candidates(self) -> Iterable[str]:
        nested = [f"{folder}/{name}" for folder in SIDE_FOLDERS for name in _listed(self.root / folder)]
        return [name for name in (*self.entries(), *nested) if _is_file(self.root / name)]


class RemoteDirectory(Directory):
    """A folder on a server. One rank asks for its `listing`, and gives that to the others."""

    def __init__(self, location: str, chosen: str | None = None) -> None:
        self.location = location
        self.chosen = chosen
        self.is_models_own = chosen is None
        self.listing: dict[str, ListedFile] = {}
        self.addresses: dict[str, SignedAddress] = {}
        """The signed addresses that this rank knows, which serve the other ranks too."""

    @abstractmethod
    def look_up(self, names: Iterable[str] | None, check: Callable[[], None]) -> dict[str, ListedFile]:
        """Return those of `names` that exist, or with None all that can be found."""

    @abstractmethod
    def _file(self, name: str, entry: ListedFile) -> File: ...

    def entries(self) -> list[str]:
        return sorted(name for name in self.listing if "/" not in name and not name.startswith("."))

    def has(self, name: str) -> bool:
        return name in self.listing

    def file(self, name: str) -> File:
        if name not in self.listing:
            raise CheckpointError(f"{self.path_of(name)} is missing. Check the address, or upload the file again.")
        return self._file(name, self.listing[name])

    def _side_candidates(self) -> Iterable[str]:
        return [*self.entries(), *(name for name in self.listing if name.rpartition("/")[0] in SIDE_FOLDERS)]


def _listed(folder: Path) -> list[str]:
    try:
        # Hidden files are never weights; macOS leaves `._model.safetensors` on foreign disks.
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []  # other nodes may have the folder
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be listed: {error.strerror}. {_NO_ACCESS}") from None


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. {_NO_ACCESS}") from None


def is_inside(name: str) -> bool:
    """Return whether a name stays in its folder. Links are not followed, since a Hub cache's lead outside."""
    return not (name.startswith("/") or ".." in PurePosixPath(name.replace("\\", "/")).parts or "\0" in name)


def is_switched(path: Path) -> bool:
    """Return whether `path` is one of the links that `switching.py` makes during an overwrite."""
    try:
        return f"{SWITCH}/current/" in os.readlink(path)
    except (OSError, ValueError):
        return False


def temporary_folder(owner: object) -> Path:
    """Return a new folder that lasts as long as `owner`."""
    folder = tempfile.mkdtemp(prefix="shardload-")
    weakref.finalize(owner, _remove_folder, folder, os.getpid())
    return Path(folder)


def _remove_folder(folder: str, process: int) -> None:
    if process == os.getpid():  # a forked child must leave its parent's folder
        shutil.rmtree(folder, ignore_errors=True)


def copy_file(file: File, folder: Path, check: Callable[[], None] = lambda: None) -> None:
    with writing(path := folder / file.name), Fetcher(check) as fetcher:
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as copy:
            copy.writelines(fetcher.chunks(file))


def sha256_of(file: File, check: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    with Fetcher(check) as fetcher:
        for chunk in fetcher.chunks(file):
            digest.update(chunk)
    return digest.hexdigest()
