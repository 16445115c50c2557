"""Replacing several files of a folder in one atomic step.

1. `old`, in a hidden folder, gets hard links to the files that will go, and `new` gets the files that will come.
2. Each name in either becomes a symbolic link through `current`, which points to `old`.
3. One rename points `current` to `new`. This is the only step that changes what a reader sees.
4. Each link gives way to the file behind it. A link with no file behind it is removed.

After a kill or an error, step 4 alone leaves plain files again: the old ones before step 3, and the new ones after.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from shardload.storage.directories import SWITCH, is_switched
from shardload.storage.trees import files_under, is_folder, make_parent, obstacle, sync


class Switch:
    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self._root = destination / SWITCH
        self._old, self._new, self._current = (self._root / name for name in ("old", "new", "current"))

    def prepare(self, folder: Path, old: Collection[str]) -> bool:
        """Take over the new files in `folder`. Return False, with nothing changed, if links cannot be made here."""
        try:
            self._root.mkdir()
            self._old.mkdir()
            self._current.symlink_to("old")
            for name in old:
                path = self._destination / name
                make_parent(self._old / name)
                if path.is_symlink():
                    (self._old / name).symlink_to(os.path.join(self._way_back(name), os.readlink(path)))
                else:
                    os.link(path, self._old / name)
            for parent in {Path(name).parent for name in files_under(folder)}:
                if is_folder(self._destination / parent):  # `settle` tells by this which subfolders were there before
                    (self._old / parent).mkdir(parents=True, exist_ok=True)
            folder.rename(self._new)
        except OSError:
            self.settle()
            return False
        return True

    def flip(self) -> None:
        """Make the destination show the new files."""
        names = self._names()
        draft = self._root / "draft"
        sync(*((self._old / name).parent for name in names), self._root, self._destination)
        for name in names:
            path = self._destination / name
            target = os.path.relpath(self._current / name, path.parent)
            if os.path.lexists(self._old / name):
                draft.symlink_to(target)
                draft.replace(path)
            else:
                make_parent(path)
                path.symlink_to(target)  # This fails if another program has just taken the name.
        sync(*((self._destination / name).parent for name in names))
        draft.symlink_to("new")
        draft.replace(self._current)
        sync(self._root)

    def settle(self) -> None:
        """Turn whichever side is current into plain files, and remove the switch. Does nothing if there is none."""
        if not is_folder(self._root):
            return
        side = self._new if self._current.is_symlink() and os.readlink(self._current) == "new" else self._old
        names = [name for name in self._names() if not obstacle(self._destination, name)]
        for name in names:
            path, kept = self._destination / name, side / name
            if not is_switched(path):
                continue
            if kept.is_symlink():
                draft = self._root / "restored"
                draft.unlink(missing_ok=True)
                draft.symlink_to(os.readlink(kept).removeprefix(self._way_back(name)))
                draft.replace(path)
            elif kept.exists():
                kept.replace(path)
            else:
                path.unlink()
        for parent in {Path(name).parent for name in names}:
            sync(self._destination / parent)
            if self._current.is_symlink() and not (side / parent).exists():
                with suppress(OSError):  # It stays unless it is empty.
                    (self._destination / parent).rmdir()
        if self._current.is_symlink():
            self._current.unlink()
        shutil.rmtree(self._root)

    def _names(self) -> list[str]:
        return sorted({*files_under(self._old), *files_under(self._new)})

    def _way_back(self, name: str) -> str:
        """Return the prefix that keeps a relative link of the user's valid in `old`."""
        return os.path.relpath((self._destination / name).parent, (self._old / name).parent) + "/"
