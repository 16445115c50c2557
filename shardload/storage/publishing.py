"""Filling a folder all at once or not at all.

Files are written to a hidden work folder. If the destination does not exist, one rename creates it. One that exists
is never moved: its checkpoint is replaced in place, by `switching.py` or, without links, by `moving.py`.
"""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from shardload.errors import LayoutError, as_flag, listing, masked_source
from shardload.storage.directories import STORE_MARKER
from shardload.storage.moving import move_in, undo_moves
from shardload.storage.ownership import superseded
from shardload.storage.switching import Switch
from shardload.storage.trees import files_under, is_folder, remove_tree, sync
from shardload.storage.writer import writing

_WORK_FOLDER = ".shardload-partial"


class AtomicWrite:
    """Write into `folder`, then call `publish`. Entering the block first repairs what a killed writer left.

    Args:
        destination: A folder, which need not exist.
        overwrite: Whether the destination may hold anything already.
        sources: The local files and folders that are being read, which the destination must not overlap.
    """

    def __init__(
        self, destination: str | os.PathLike[str], overwrite: bool = False, sources: Iterable[str] = ()
    ) -> None:
        self.destination = _as_destination(destination)
        self._overwrite = as_flag("overwrite", overwrite)
        self.given_path = os.path.abspath(os.path.expanduser(os.fsdecode(destination)))
        """The destination, with its links as they are."""
        self._inside = self.destination / _WORK_FOLDER
        self._beside = self.destination.parent / f".{self.destination.name}{_WORK_FOLDER}"
        self._switch = Switch(self.destination)
        self._cleanup = ExitStack()
        _check_outside_stores(self.destination)
        for source in sources:
            _check_apart(self.destination, source)

    def __enter__(self) -> Self:
        destination, inside, beside = self.destination, self._inside, self._beside
        with writing(destination), ExitStack() as cleanup:
            if destination.exists() and not destination.is_dir():
                raise LayoutError(f"{destination} is a file, and the destination must be a folder.")
            if is_folder(beside):  # a killed writer left it, and occupying it clears it away
                with _occupied(beside, destination):
                    pass
            # Only a work folder inside a mount point is on its file system.
            work_folder = inside if destination.exists() else beside
            cleanup.enter_context(_occupied(work_folder, destination))
            self._switch.settle()
            if not self._overwrite and work_folder == inside:
                self._check_empty(set(os.listdir(destination)) - {_WORK_FOLDER})
            # A straggler from a killed run cannot write into a folder with a new name.
            self.folder = work_folder / secrets.token_hex(8)
            self.folder.mkdir()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def join(self, name: str) -> bool:
        """Take as `folder` the one of that name that another process made for this destination, if there is one."""
        for work_folder in (self._inside, self._beside):
            if os.path.isdir(work_folder / name):
                self.folder = work_folder / name
                return True
        return False

    def check(self, coming: Iterable[str] = ()) -> set[str]:
        """Return the files that will go. Raise if something is in the way of those in `folder`, or of `coming`."""
        old = superseded(self.destination, {*files_under(self.folder), *coming})
        if not self._overwrite:
            self._check_empty(old)
        return old

    def publish(self) -> None:
        with writing(self.destination):
            sync(*self.folder.rglob("*"), self.folder)
            if not self._create():
                self._replace(self.check())
            sync(self.destination, self.destination.parent)

    def _create(self) -> bool:
        """Rename the folder to the destination. Return False if that exists, even if it has only just appeared."""
        try:
            if self.destination.exists():
                return False
            self.folder.rename(self.destination)
        except OSError:
            if not self.destination.exists():
                raise
            return False
        return True

    def _replace(self, old: set[str]) -> None:
        try:
            if self._switch.prepare(self.folder, old):
                self._switch.flip()
            else:
                move_in(self.folder, self.destination, old)
        finally:
            self._switch.settle()

    def _check_empty(self, entries: set[str]) -> None:
        if entries:
            raise LayoutError(
                f"{self.destination} is not empty: it holds {listing(sorted(entries), 3)}. Choose another folder, or "
                "replace the checkpoint in it with --overwrite (overwrite=True)."
            )


@contextmanager
def _occupied(work_folder: Path, destination: Path) -> Iterator[None]:
    """Lock and clear a work folder for the length of the block. Then remove it, and any empty parents made for it."""
    made = [parent for parent in work_folder.parents if not parent.exists()]
    work_folder.mkdir(parents=True, exist_ok=True)
    if work_folder.is_symlink():
        raise LayoutError(f"{work_folder} is a link, and shardload needs that name for its own files. Remove it.")
    try:
        with _locked(work_folder / "lock", destination):
            _clear(work_folder, destination)
            try:
                yield
            finally:
                with suppress(OSError):  # The work folder then stays, for the next writer.
                    _clear(work_folder, destination)
                    (work_folder / "lock").unlink()
    finally:
        with suppress(OSError):
            for folder in (work_folder, *made):
                folder.rmdir()


@contextmanager
def _locked(path: Path, destination: Path) -> Iterator[None]:
    busy = LayoutError(f"Another process is writing {destination}. Wait for it, or end it.")
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        # A writer that finished meanwhile has removed this file, and the next would lock another.
        if not (path.exists() and os.path.samestat(os.fstat(lock.fileno()), path.stat())):
            raise busy
        yield


def _clear(work_folder: Path, destination: Path) -> None:
    undo_moves(work_folder, destination)
    for entry in work_folder.iterdir():
        if is_folder(entry):
            remove_tree(entry)
        elif entry.name != "lock":
            entry.unlink()


def _check_outside_stores(destination: Path) -> None:
    for folder in (destination, *destination.parents):
        if os.path.lexists(folder / STORE_MARKER):
            place = "is" if folder == destination else f"is in {folder}, which is"
            raise LayoutError(
                f"The destination {destination} {place} a version store. Only a WeightPublisher writes there. Choose "
                "a folder outside it."
            )


def _check_apart(destination: Path, source: str) -> None:
    path = Path(source)
    # A file may be a link into the destination, or a link in the destination.
    places = [path.resolve()]
    if not path.is_dir():
        places.append(path.parent.resolve() / path.name)
    for place in places:
        if os.path.lexists(place) and (place.is_relative_to(destination) or destination.is_relative_to(place)):
            raise LayoutError(
                f"The destination {destination} overlaps {source}, which is being read and is never changed. "
                "Choose a folder apart from it."
            )


def _as_destination(destination: object) -> Path:
    """Return the absolute path of a folder to write, with its links resolved."""
    name = os.fsdecode(destination) if isinstance(destination, str | os.PathLike) else ""
    if "://" in name:
        raise LayoutError(f"`destination` must be a local folder, not {masked_source(name)}. Write it, then upload.")
    if not name or "\0" in name:
        raise LayoutError(f"`destination` must be the path of a folder, not {destination!r}.")
    try:
        return Path(os.path.realpath(os.path.expanduser(name)))
    except FileNotFoundError:
        raise LayoutError(
            f"`destination` is {name}, which is relative to a working folder that has been deleted. Give an absolute "
            "path."
        ) from None
