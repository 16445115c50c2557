"""A model on the Hugging Face Hub, at one commit. Files in the local cache are read there, and the rest by range."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from shardload.errors import CheckpointError, warn, without_secrets
from shardload.storage.directories import (
    FOREIGN_SUFFIXES,
    Access,
    Directory,
    ListedFile,
    LocalDirectory,
    RemoteDirectory,
)
from shardload.storage.files import File
from shardload.storage.folder import INDEX_SUFFIX
from shardload.storage.hub import HubClient, HubFile, NoSuchRevision
from shardload.storage.hub_cache import CachedCommit


class Pin(NamedTuple):
    """The commit that a revision names, and its files. One rank finds them out for all."""

    commit: str
    listing: dict[str, ListedFile]
    state: Literal["listed", "unlisted", "unreachable"]
    """Whether the Hub gave the listing, was not asked for it, or failed. In the last two, only the cache counts."""


def pin_revision(repository: str, access: Access, check: Callable[[], None]) -> Pin:
    """Find the commit that the revision names. If the Hub fails, a full cache stands in at once."""
    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise CheckpointError(f"{repository} does not exist as a folder here, and is no Hub id: {error}") from None
    client = HubClient(repository, access.token)
    revision = access.revision or constants.DEFAULT_REVISION
    cached = CachedCommit.named(repository, revision, access.cache_dir)
    full = cached is not None and cached.is_full()
    offline = _offline_setting(access)
    try:
        if offline:
            raise CheckpointError(
                f"{repository} does not exist as a folder here, and {offline} is set; offline, it must be in the "
                f"local cache, which has {'only part' if cached and cached.entries() else 'nothing'} of revision "
                f"{revision!r}. Check the name, or open it once online with cache=True."
            )
        if cached is None or cached.commit != revision:
            cached = CachedCommit(repository, client.commit_of(revision, check, retry=not full), access.cache_dir)
            full = cached.is_full()
        elif full and not access.cache and not cached.saved_listing():
            return Pin(cached.commit, cached.own_listing(), "unlisted")
        listing = cached.saved_listing() or client.listing_of(cached.commit, check, retry=not full)
        return Pin(cached.commit, listing, "listed")
    except CheckpointError as error:
        if cached is None or not full or isinstance(error, NoSuchRevision):
            raise
        if not offline:
            warn(f"Using the cached commit {cached.commit[:12]}. {error}", stacklevel=2)
        return Pin(cached.commit, {}, "unreachable")


def _offline_setting(access: Access) -> str | None:
    """Return the name of the setting that forbids asking the Hub, if one does."""
    if constants.is_offline_mode():
        return "HF_HUB_OFFLINE"
    return "`local_files_only`" if access.local_files_only else None


def open_pinned(repository: str, pin: Pin, access: Access, check: Callable[[], None]) -> Directory:
    """Return this rank's view of the commit, after downloading it if `access.cache` says so."""
    cached = CachedCommit(repository, pin.commit, access.cache_dir)
    if pin.state == "unreachable":
        return cached
    directory = HubDirectory(HubClient(repository, access.token), cached, pin)
    revision = access.revision or constants.DEFAULT_REVISION
    if access.cache:
        cached.save_listing(pin.listing)  # first, so that an interrupted download never looks full
        directory.download(check)
        cached.save_ref(revision)
        return cached
    if pin.state == "listed" and cached.is_full(pin.listing) and not directory.uncached_side_files():
        with suppress(CheckpointError):  # the cache may be read-only
            cached.save_ref(revision)
    return directory


def open_subfolder(repository: str, access: Access) -> Directory:
    """Return a model that is in a subfolder of its repository. It is always read from the cache."""
    options = {key: getattr(access, key) for key in ("revision", "token", "cache_dir", "local_files_only")}
    others = [f"*{suffix}" for suffix in FOREIGN_SUFFIXES]
    try:
        root = snapshot_download(repository, allow_patterns=f"{access.subfolder}/*", ignore_patterns=others, **options)
    except Exception as error:
        reason = without_secrets(str(error), [access.token])
        raise CheckpointError(f"The subfolder {access.subfolder} of {repository} cannot be had: {reason}") from None
    return LocalDirectory(Path(root, str(access.subfolder)))


class HubDirectory(RemoteDirectory):
    def __init__(self, client: HubClient, cached: CachedCommit, pin: Pin) -> None:
        super().__init__(f"{client.repository}@{pin.commit[:12]}")
        self._client = client
        self._cached = cached
        self._listed = pin.state == "listed"
        self.listing = pin.listing
        self.addresses = client.addresses

    def look_up(self, names: Iterable[str] | None, check: Callable[[], None]) -> dict[str, ListedFile]:
        return {}  # the pin's listing has every file that a load needs

    def download(self, check: Callable[[], None]) -> None:
        """Cache the side files and the weights that a load reads, but no weights in other formats."""
        cached = self._cached
        indexes = [name for name in self.entries() if name.endswith(INDEX_SUFFIX)]
        cached.download(self._client, self._uncached([*indexes, *self.uncached_side_files()]), check)
        cached.download(self._client, self._uncached(cached.weight_files(self.listing)), check)

    def listed_names(self) -> Iterable[str]:
        return self.listing

    def uncached_side_files(self) -> list[str]:
        return [file.name for file in self._uncached(self._side_names())]

    def _uncached(self, names: Iterable[str]) -> list[File]:
        return [file for file in map(self.file, names) if isinstance(file, HubFile)]

    def _file(self, name: str, entry: ListedFile) -> File:
        if not self._cached.holds(name, entry):
            return HubFile(self._client, self._cached.commit, name, self.path_of(name), entry)
        file = self._cached.file(name)
        file.sha256 = entry.sha256
        return file

    def side_files(self, check: Callable[[], None] = lambda: None) -> list[File]:
        """Return the side files. If the weights are cached and the Hub fails, those in the cache must do."""
        full = self._cached.is_full(self.listing)
        if not self._listed or (full and self.uncached_side_files()):
            try:
                self.listing, self._listed = self._client.listing_of(self._cached.commit, check, retry=not full), True
            except CheckpointError as error:
                if not full:
                    raise
                warn(f"Using only the cached side files of {self.location}. {error}", stacklevel=2)
                return self._cached.side_files()
        return super().side_files()

    def _gather_side_files(self, check: Callable[[], None]) -> Path:
        uncached = [file for file in self.side_files(check) if isinstance(file, HubFile)]
        self._cached.download(self._client, uncached, check)
        return self._cached.root
