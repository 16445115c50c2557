"""One commit of a model in huggingface_hub's cache, which other libraries read and write too.

`blobs/HASH` holds a file's bytes, `snapshots/COMMIT/NAME` links to them, `refs/BRANCH` names a commit, and `trees/`
has the listing of each commit.
"""

import hashlib
import os
import re
import socket
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from huggingface_hub import constants, file_download
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from shardload.errors import CheckpointError
from shardload.storage.directories import SNAPSHOT_MANIFEST, ListedFile, LocalDirectory, is_inside
from shardload.storage.fetching import Fetcher, read_ranges
from shardload.storage.files import File, LocalFile
from shardload.storage.folder import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    CONFIG,
    MODELOPT_CONFIG,
    PARAMS,
    SINGLE_FILE,
    index_among,
    indexed_files,
    read_index,
    unindexed_files,
)
from shardload.storage.header import read_headers
from shardload.storage.hub import COMMIT_PATTERN, entry_of
from shardload.storage.jsonfile import json_range, parse_json_object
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
        self.commit, self._model = commit, _folder_of(repository, cache)
        super().__init__(self._model / "snapshots" / commit)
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
        return _has_size(self.root / name, entry.size)

    def saved_listing(self) -> dict[str, ListedFile] | None:
        """Return the Hub's listing of the commit, if one was saved."""
        for path in self._trees:
            with suppress(OSError, msgspec.DecodeError):
                files = msgspec.json.decode(path.read_bytes(), type=_Tree).files
                return {name: entry_of(each.size, each.blob_id, each.lfs_sha256) for name, each in files.items()}
        return None

    def own_listing(self) -> dict[str, ListedFile]:
        """Return a listing of just the files that are here."""
        files = (self.file(str(path.relative_to(self.root))) for path in self.root.rglob("*") if path.is_file())
        return {each.name: ListedFile(each.size, each.version) for each in files}

    def weight_files(self, listing: Mapping[str, ListedFile]) -> list[str]:
        """Return the names of the files that a load reads tensors from. Any index must be cached."""
        names = [name for name in listing if "/" not in name and not name.startswith(".")]
        adapter = [ADAPTER_CONFIG, ADAPTER_FILE]
        return self._model_files(names) + (adapter if set(adapter).issubset(names) else [])

    def _model_files(self, names: list[str]) -> list[str]:
        if (index := index_among(self.location, names)) is None:
            return unindexed_files(self.location, names)
        path = self.path_of(index)
        return indexed_files(read_index(path, parse_json_object(path, self._text_of(index))), names)

    def is_full(self, listing: Mapping[str, ListedFile] | None = None) -> bool:
        """Return whether the configs and all the weights are here."""
        try:
            if not (listing := listing or self.saved_listing()):
                return self._looks_full()
            needed = [*self.weight_files(listing), *(_needed_configs(listing))]
        except CheckpointError:
            return False
        return all(name in listing and self.holds(name, listing[name]) for name in needed)

    def download(self, files: Iterable[File], check: Callable[[], None]) -> None:
        """Cache the files. Processes that share the cache share the work: each takes a file that none has locked."""
        waiting = deque(files)
        with Fetcher(check) as fetcher:
            while waiting:
                check()
                file = waiting.popleft()
                if not (is_inside(file.name) and _HASH.fullmatch(file.version)):
                    raise CheckpointError(f"The Hub lists {file.path} with a name or hash that cannot be cached.")
                with writing(self.root / file.name):
                    if not self._download_unless_locked(file, fetcher):
                        waiting.append(file)

    def save_listing(self, listing: Mapping[str, ListedFile]) -> None:
        files = {name: _TreeFile(each.size, each.version, each.sha256) for name, each in listing.items()}
        _write_atomically(self._trees[0], msgspec.json.encode(_Tree(files)))

    def save_ref(self, revision: str) -> None:
        """Make a branch or tag name this commit offline, for every library. Only a full commit may be named."""
        if revision != self.commit:
            _write_atomically(self._model / "refs" / revision, self.commit.encode())

    def _looks_full(self) -> bool:
        """Judge without a listing. Then only an index or the usual names can show that no weight is missing."""
        listing = self.own_listing()
        names = self.weight_files(listing)
        indexed = index_among(self.location, self.entries()) is not None
        usual = names == [SINGLE_FILE] or all("-of-" in name for name in names)
        if not (indexed or usual) or not listing.keys() >= {CONFIG, *names}:
            return False
        if MODELOPT_CONFIG in listing or b'"quantization_config"' in self._text_of(CONFIG):
            return True
        # transformers caches a Model Optimizer checkpoint without the config that explains its scales.
        return not any(b'weight_scale"' in header for header in read_headers(list(map(self.file, names))))

    def _text_of(self, name: str) -> bytes:
        return read_ranges([json_range(LocalFile(self.root / name))])[0]

    def _download_unless_locked(self, file: File, fetcher: Fetcher) -> bool:
        link, blob = self.root / file.name, self._model / "blobs" / file.version
        lock = self._model.parent / ".locks" / self._model.name / f"{file.version}.lock"
        if _has_size(link, file.size):
            return True
        for path in (link, blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(WeakFileLock(lock, timeout=_LOCK_SECONDS))
            except TimeoutError:
                return False
            if _has_size(link, file.size):
                return True
            # A later download on this host writes over what a killed one left.
            partial = blob.with_name(f"{blob.name}.{socket.gethostname()}.incomplete")
            stack.callback(partial.unlink, missing_ok=True)
            partial.unlink(missing_ok=True)
            if not file_download.are_symlinks_supported(self._model.parent):
                _download(file, partial, fetcher)
            else:
                if not _has_size(blob, file.size):
                    _download(file, partial, fetcher)
                    partial.replace(blob)
                partial.symlink_to(os.path.relpath(blob, link.parent))
            partial.replace(link)
        return True


def _folder_of(repository: str, cache: CacheFolder) -> Path:
    return Path(os.path.expanduser(cache or constants.HF_HUB_CACHE), f"models--{repository.replace('/', '--')}")


def _has_size(path: Path, size: int) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) == size


def _download(file: File, path: Path, fetcher: Fetcher) -> None:
    digest = hashlib.sha256()
    with path.open("wb") as copy:
        for chunk in fetcher.chunks(file):
            digest.update(chunk)
            copy.write(chunk)
        copy.flush()
        os.fsync(copy.fileno())
    if file.sha256 not in (None, digest.hexdigest()):
        raise CheckpointError(
            f"{file.path} arrived with the SHA-256 {digest.hexdigest()}, and the Hub lists {file.sha256}. It was not "
            "cached. Check any proxy or mirror, and try again."
        )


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
