"""One commit of a model in huggingface_hub's cache, which other libraries read and write too.

`blobs/HASH` holds a file's bytes, `snapshots/COMMIT/NAME` links to them, `refs/BRANCH` names a commit, and `trees/`
has the listing of each commit. huggingface_hub writes the blobs and the links. This file adds what it lacks:

- It shows a file before anyone has checked its SHA-256. So a marker says that a blob is unchecked.
- Its lock makes all processes wait for the same file. So a process first claims a file that no other has.
- It moves a branch before the download. So files are asked for by commit, and the branch is moved afterwards.
"""

import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from shardload.errors import CheckpointError
from shardload.storage.directories import SNAPSHOT_MANIFEST, ListedFile, LocalDirectory, is_inside, sha256_of
from shardload.storage.files import File, LocalFile
from shardload.storage.folder import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    CONFIG,
    MODELOPT_CONFIG,
    PARAMS,
    SINGLE_FILE,
    holds_model,
    index_among,
    indexed_files,
    read_index,
    unindexed_files,
)
from shardload.storage.header import read_headers
from shardload.storage.hub import COMMIT_PATTERN, HubClient, entry_of
from shardload.storage.hub_download import HubDownload
from shardload.storage.jsonfile import read_json_text
from shardload.storage.writer import writing

_HASH = re.compile("[0-9a-f]{40,64}")
_LOCK_SECONDS = 0.05
CacheFolder = str | os.PathLike[str] | None


class _TreeFile(msgspec.Struct):
    size: int
    blob_id: str
    lfs_sha256: str | None = None


class _Tree(msgspec.Struct):
    files: dict[str, _TreeFile]


def _needed_configs(listing: Mapping[str, ListedFile]) -> set[str]:
    return {CONFIG if CONFIG in listing else PARAMS, MODELOPT_CONFIG, SNAPSHOT_MANIFEST} & listing.keys()


class CachedCommit(LocalDirectory):
    """The files of a commit that the cache has, which may be none."""

    def __init__(self, repository: str, commit: str, cache: CacheFolder = None) -> None:
        self.commit = commit
        self._model = _folder_of(repository, cache)
        super().__init__(self._model / "snapshots" / commit)
        self._locks = self._model.parent / ".locks" / self._model.name
        # Ours has another name, since huggingface_hub refuses offline a commit that lacks any file that its own
        # lists, even weights in another format.
        self._trees = [self._model / "trees" / f"{commit}{suffix}" for suffix in (".shardload.json", ".json")]

    @classmethod
    def named(cls, repository: str, revision: str, cache: CacheFolder = None) -> "CachedCommit | None":
        """Return the commit that a revision named when it was last cached. A commit may be given by its start."""
        if re.fullmatch("[0-9a-f]{7,39}", revision):
            commits = [path.name for path in _folder_of(repository, cache).glob(f"snapshots/{revision}*")]
            revision = commits[0] if len(commits) == 1 else revision
        if not re.fullmatch(COMMIT_PATTERN, revision):
            with suppress(OSError, ValueError):
                revision = (_folder_of(repository, cache) / "refs" / revision).read_text().strip()
        return cls(repository, revision, cache) if re.fullmatch(COMMIT_PATTERN, revision) else None

    def file(self, name: str) -> File:
        """Return a file. Its version is its blob's hash, so that the copies of all nodes count as one."""
        file = super().file(name)
        with suppress(OSError):
            if _HASH.fullmatch(blob := (self.root / name).readlink().name):
                file.version = blob
        return file

    def holds(self, name: str, entry: ListedFile) -> bool:
        """Return whether a file is here, and sound. One that an interrupted download left unchecked is checked now."""
        return _has_size(self.root / name, entry.size) and self._wrong_sum(name, entry.sha256) is None

    def is_older(self, names: Iterable[str], others: Iterable[str]) -> bool:
        return False  # the times are those of the downloads

    def saved_listing(self) -> dict[str, ListedFile] | None:
        """Return the Hub's listing of the commit, if one was saved."""
        for path in self._trees:
            with suppress(OSError, msgspec.DecodeError):
                files = msgspec.json.decode(path.read_bytes(), type=_Tree).files
                return {name: entry_of(file.size, file.blob_id, file.lfs_sha256) for name, file in files.items()}
        return None

    def listed_names(self) -> Iterable[str]:
        return self.saved_listing() or ()

    def own_listing(self) -> dict[str, ListedFile]:
        """Return a listing of just the files that are here."""
        files = (self.file(str(path.relative_to(self.root))) for path in self.root.rglob("*") if path.is_file())
        return {file.name: ListedFile(file.size, file.version) for file in files}

    def weight_files(self, listing: Mapping[str, ListedFile]) -> list[str]:
        """Return the names of the files that a load reads tensors from. Any index must be cached."""
        names = [name for name in listing if "/" not in name and not name.startswith(".")]
        adapter = [ADAPTER_CONFIG, ADAPTER_FILE]
        return self._model_files(names) + (adapter if set(adapter).issubset(names) else [])

    def _model_files(self, names: list[str]) -> list[str]:
        if (index := index_among(self.location, names)) is None:
            return unindexed_files(self.location, names)
        path = self.path_of(index)
        _, files = read_index(path, self._text_of(index))
        return indexed_files(files, names)

    def is_full(self, listing: Mapping[str, ListedFile] | None = None) -> bool:
        """Return whether the configs and all the weights are here."""
        try:
            listing = listing or self.saved_listing()
            if not listing:
                return self._looks_full()
            needed = [*self.weight_files(listing), *_needed_configs(listing)]
        except CheckpointError:
            return False
        return all(name in listing and self.holds(name, listing[name]) for name in needed)

    def download(self, client: HubClient, files: Iterable[File], check: Callable[[], None]) -> None:
        """Cache the files. Processes that share the cache share the work: each takes a file that none has claimed."""
        waiting = deque(files)
        while waiting:
            check()
            file = waiting.popleft()
            if not (is_inside(file.name) and _HASH.fullmatch(file.version)):
                raise CheckpointError(f"The Hub lists {file.path} with a name or hash that cannot be cached.")
            with writing(self.root / file.name), ExitStack() as stack:
                self._locks.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(WeakFileLock(self._locks / f"{file.version}.claim", timeout=_LOCK_SECONDS))
                except TimeoutError:
                    waiting.append(file)
                else:
                    self._download_claimed(client, file, check)

    def save_listing(self, listing: Mapping[str, ListedFile]) -> None:
        files = {name: _TreeFile(file.size, file.version, file.sha256) for name, file in listing.items()}
        _write_atomically(self._trees[0], msgspec.json.encode(_Tree(files)))

    def save_ref(self, revision: str) -> None:
        """Make a branch or tag name this commit offline, for every library. Only a full commit may be named."""
        if revision != self.commit:
            _write_atomically(self._model / "refs" / revision, self.commit.encode())

    def _looks_full(self) -> bool:
        """Judge without a listing. Then only an index or the usual names can show that no weight is missing."""
        listing = self.own_listing()
        adapter = {ADAPTER_CONFIG, ADAPTER_FILE}
        if CONFIG not in listing and not holds_model(list(listing)):
            return listing.keys() >= adapter
        names = [name for name in self.weight_files(listing) if name not in adapter]
        indexed = index_among(self.location, self.entries()) is not None
        usual = names == [SINGLE_FILE] or all("-of-" in name for name in names)
        if not (indexed or usual) or not listing.keys() >= {CONFIG, *names}:
            return False
        if MODELOPT_CONFIG in listing or b'"quantization_config"' in self._text_of(CONFIG):
            return True
        # transformers caches a Model Optimizer checkpoint without the config that explains its scales.
        return not any(b'weight_scale"' in header for header in read_headers(list(map(self.file, names))))

    def _text_of(self, name: str) -> bytes:
        return read_json_text(LocalFile(self.root / name))

    def _download_claimed(self, client: HubClient, file: File, check: Callable[[], None]) -> None:
        link = self.root / file.name
        blob = self._model / "blobs" / file.version
        if self.holds(file.name, ListedFile(file.size, file.version, file.sha256)):
            return  # another process has downloaded it meanwhile
        is_damaged = link.exists() or (blob.exists() and not _has_size(blob, file.size))
        if file.sha256 and (is_damaged or not blob.exists()):
            self._unchecked_marker(file.sha256).touch()
        HubDownload(client, self.commit, file, self._model.parent, force=is_damaged).run(check)
        if not _has_size(link, file.size):
            fault = f"did not arrive with the {file.size:,} bytes that the Hub lists"
        elif wrong_sum := self._wrong_sum(file.name, file.sha256, check):
            fault = f"arrived with the SHA-256 {wrong_sum}, and the Hub lists {file.sha256}"
        else:
            return
        self._discard(link, blob)
        raise CheckpointError(f"{file.path} {fault}. It was not cached. Check any proxy or mirror, and try again.")

    def _unchecked_marker(self, sha256: str) -> Path:
        return self._locks / f"{sha256}.unchecked"

    def _wrong_sum(self, name: str, expected: str | None, check: Callable[[], None] = lambda: None) -> str | None:
        """Return a file's SHA-256 if it is wrong. Only an unchecked file is read, and a sound one loses its marker."""
        if expected is None or not _HASH.fullmatch(expected) or not os.path.exists(self._unchecked_marker(expected)):
            return None
        actual = sha256_of(self.file(name), check)
        if actual != expected:
            return actual
        with suppress(OSError):  # the cache may be read-only
            self._unchecked_marker(expected).unlink()
        return None

    def _discard(self, link: Path, blob: Path) -> None:
        """Remove a file. Its blob may be a link too, into the store that the cache's models share."""
        content = link.resolve()
        link.unlink(missing_ok=True)
        blob.unlink(missing_ok=True)
        if content.is_relative_to(self._model.parent.resolve()):
            content.unlink(missing_ok=True)


def _folder_of(repository: str, cache: CacheFolder) -> Path:
    return Path(os.path.expanduser(cache or constants.HF_HUB_CACHE), f"models--{repository.replace('/', '--')}")


def _has_size(path: Path, size: int) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) == size


def _write_atomically(path: Path, data: bytes) -> None:
    """Leave a file alone if it has these bytes already, since the cache may be read-only."""
    with writing(path):
        if path.is_file() and path.read_bytes() == data:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
