"""Filling a folder all at once or not at all.

Files are written to a hidden workplace, which one rename then makes the destination. Where that cannot be done, as
for a mount point, they move in one by one, under a journal from which the next run can undo it.
"""

import ctypes
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from types import TracebackType
from typing import Self

from shardload.errors import LayoutError, listing
from shardload.storage.writer import writing

_WORKPLACE = ".shardload-partial"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Publication:
    """Write into `folder`, then `publish`. Until then, and after any failure, the destination is as it was.

    Args:
        destination: It need not exist.
        keystone: The file without which the folder cannot be loaded.
        overwrite: Whether the destination may hold anything already.
        stale: Globs for what an overwrite removes. Other entries stay, unless a new one has their name.
        sources: The local files and folders that are being read, which the destination must not overlap.
    """

    def __init__(
        self,
        destination: str | os.PathLike[str],
        keystone: str,
        overwrite: bool = False,
        stale: Sequence[str] = (),
        sources: Iterable[str] = (),
    ) -> None:
        if not isinstance(destination, str | os.PathLike) or not os.fspath(destination) or "://" in str(destination):
            raise LayoutError("The destination must be the path of a folder. To upload, write it locally first.")
        self.destination = Path(os.path.realpath(os.path.expanduser(destination)))
        self._keystone, self._overwrite, self._stale = keystone, overwrite, stale
        self._cleanup = ExitStack()
        for source in sources:
            _check_apart(self.destination, source)

    def __enter__(self) -> Self:
        with writing(self.destination), ExitStack() as cleanup:
            if self.destination.exists() and not self.destination.is_dir():
                raise LayoutError(f"{self.destination} is a file, and the destination must be a folder.")
            self._workplace = self._make_workplace()
            self._journal, self._old = self._workplace / "journal", self._workplace / "old"
            self._lock(cleanup)
            self._undo()
            cleanup.callback(self._clear)
            for entry in self._workplace.iterdir():
                if entry.is_dir():
                    shutil.rmtree(entry)
            self._check_empty()
            # A name of its own, so that a straggler from a killed run cannot write into it.
            self.folder = self._workplace / secrets.token_hex(8)
            self.folder.mkdir()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._cleanup.close()

    def publish(self) -> None:
        with writing(self.destination):
            for path in (*self.folder.rglob("*"), self.folder):
                _sync(path)
            self._check_empty()
            new = set(os.listdir(self.folder))
            old = {name for name in self._entries() if name in new or self._is_stale(name)}
            if not self._swap_whole(kept=set(self._entries()) - old):
                self._move_entries(old, new)
            _sync(self.destination)
            _sync(self.destination.parent)

    def _make_workplace(self) -> Path:
        """Beside the destination if a rename can reach there from it, and else inside."""
        beside = self.destination.parent / f".{self.destination.name}{_WORKPLACE}"
        inside = self.destination / _WORKPLACE
        if not self.destination.exists():
            beside.mkdir(parents=True, exist_ok=True)
        elif not beside.exists() and not inside.exists():
            inside.mkdir()
            with suppress(OSError):
                inside.rename(beside)
        return inside if inside.exists() else beside

    def _lock(self, cleanup: ExitStack) -> None:
        lock = cleanup.enter_context((self._workplace / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LayoutError(f"Another process is writing {self.destination}. Wait for it, or end it.") from None
        except OSError:
            pass  # some cluster file systems have no locks

    def _entries(self) -> list[str]:
        return sorted(set(os.listdir(self.destination)) - {_WORKPLACE}) if self.destination.exists() else []

    def _is_stale(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self._stale)

    def _check_empty(self) -> None:
        if not self._overwrite and (entries := self._entries()):
            raise LayoutError(
                f"{self.destination} is not empty: it holds {listing(entries, 3)}. Choose another folder, or "
                "replace the checkpoint in it with --overwrite (overwrite=True)."
            )

    def _swap_whole(self, kept: set[str]) -> bool:
        if not self.destination.exists():
            self.folder.rename(self.destination)
            return True
        exchange = getattr(ctypes.CDLL(None), "renameat2", None)
        # A shell that stands in the destination would be left in a deleted folder.
        if exchange is None or self._workplace.parent == self.destination or self.destination.samefile("."):
            return False
        try:
            for name in kept:
                os.link(self.destination / name, self.folder / name, follow_symlinks=False)
            shutil.copymode(self.destination, self.folder)
        except OSError:
            return False
        return not exchange(_AT_FDCWD, bytes(self.folder), _AT_FDCWD, bytes(self.destination), _RENAME_EXCHANGE)

    def _move_entries(self, old: set[str], new: set[str]) -> None:
        """The keystone leaves first and arrives last, so that a mixture is never loadable."""
        self._old.mkdir()
        draft = self._journal.with_suffix(".draft")
        draft.write_text(json.dumps([self.folder.name, sorted(new)]))
        _sync(draft)
        draft.rename(self._journal)
        _sync(self._workplace)
        for name in self._keystone_last(old)[::-1]:
            (self.destination / name).rename(self._old / name)
        for name in self._keystone_last(new):
            (self.folder / name).rename(self.destination / name)
        self._journal.unlink()

    def _undo(self) -> None:
        """Put back what an unfinished `_move_entries` moved."""
        if not self._journal.exists():
            return
        folder, new = json.loads(self._journal.read_text())
        for name in self._keystone_last(new)[::-1]:
            if not os.path.lexists(self._workplace / folder / name) and os.path.lexists(self.destination / name):
                (self.destination / name).rename(self._workplace / folder / name)
        for name in self._keystone_last(os.listdir(self._old)):
            self.destination.mkdir(exist_ok=True)
            (self._old / name).rename(self.destination / name)
        self._journal.unlink()

    def _clear(self) -> None:
        with suppress(OSError):  # the workplace then stays, for the next run
            self._undo()
            shutil.rmtree(self._workplace)

    def _keystone_last(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (name == self._keystone, name))


def _check_apart(destination: Path, source: str) -> None:
    path = Path(source)
    # A file may be a link into the destination, or a link in the destination.
    for each in (path.resolve(), *([] if path.is_dir() else [path.parent.resolve() / path.name])):
        if os.path.lexists(each) and (each.is_relative_to(destination) or destination.is_relative_to(each)):
            raise LayoutError(
                f"The destination {destination} overlaps {source}, which is being read and is never changed. "
                "Choose a folder apart from it."
            )


def _sync(path: Path) -> None:
    # Some file systems cannot sync a folder, and its parent may be unreadable.
    with suppress(*([OSError] if path.is_dir() else [])):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
