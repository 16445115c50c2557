"""Walking, removing and syncing a local folder without following its symbolic links."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_REMOVAL_PASSES = 20


def is_folder(path: Path) -> bool:
    """Return whether `path` is a folder itself, and not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def files_under(root: Path) -> list[str]:
    """Return the relative names of all files and links below `root`."""
    paths = root.rglob("*") if is_folder(root) else ()
    return sorted(str(path.relative_to(root)) for path in paths if not is_folder(path))


def obstacle(root: Path, name: str) -> Path | None:
    """Return what keeps `name` from being a file of `root`: a folder in its place, or a file or link above it."""
    for parent in reversed(Path(name).parents[:-1]):
        if os.path.lexists(root / parent) and not is_folder(root / parent):
            return root / parent
    return root / name if is_folder(root / name) else None


def move(name: str, source: Path, target: Path) -> None:
    """Move a file to the same relative name in another folder."""
    make_parent(target / name)
    (source / name).replace(target / name)


def make_parent(path: Path) -> None:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)


def remove_tree(root: Path) -> None:
    """Remove a folder, even if a rank that has not yet heard of a failure still creates files in it."""
    for _ in range(_REMOVAL_PASSES):
        shutil.rmtree(root, ignore_errors=True)
        if not os.path.lexists(root):
            return
    shutil.rmtree(root)  # this says why it stays


def sync(*paths: Path) -> None:
    for path in dict.fromkeys(paths):
        if path.is_file():
            _fsync(path)
        else:
            # Some file systems cannot sync a folder, and a destination's parent may be unreadable.
            with suppress(OSError):
                _fsync(path)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
