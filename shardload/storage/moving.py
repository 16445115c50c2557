"""Replacing files one by one, for file systems without links. A journal lets the next writer undo it."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from shardload.errors import CheckpointError
from shardload.storage.directories import SNAPSHOT_MANIFEST, is_inside
from shardload.storage.folder import CONFIG, PARAMS
from shardload.storage.jsonfile import parse_json
from shardload.storage.trees import files_under, move, obstacle, sync


def move_in(folder: Path, destination: Path, old: Collection[str]) -> None:
    """Move `old` out and the files of `folder` in. No mixture loads, since the config leaves first and arrives last."""
    work_folder = folder.parent
    new = files_under(folder)
    draft = work_folder / "journal.draft"
    draft.write_text(json.dumps([folder.name, new]))
    sync(draft)
    draft.rename(work_folder / "journal")
    sync(work_folder)
    for name in reversed(_config_last(old)):
        move(name, destination, work_folder / "old")
    for name in _config_last(new):
        move(name, folder, destination)
    sync(*((destination / name).parent for name in new))
    (work_folder / "journal").unlink()


def undo_moves(work_folder: Path, destination: Path) -> None:
    """Put back what an unfinished `move_in` moved. The first release wrote the same journal, with folders in it."""
    journal = work_folder / "journal"
    if not journal.exists():
        return
    match parse_json(str(journal), journal.read_bytes()):
        case [str(staged), list(new)] if all(isinstance(name, str) and is_inside(name) for name in (staged, *new)):
            folder = work_folder / staged
        case _:
            raise CheckpointError(f"{journal} is damaged. Take what you need from {work_folder}, then remove it.")
    waiting = set(files_under(folder))
    for name in reversed(_config_last(new)):
        if name not in waiting and (destination / name).is_file() and not obstacle(destination, name):
            move(name, destination, folder)
    for name in _config_last(files_under(work_folder / "old")):
        move(name, work_folder / "old", destination)
    sync(destination)
    journal.unlink()


def _config_last(names: Iterable[str]) -> list[str]:
    """Sort a snapshot's manifest just before the config, so that it never uncovers an old checkpoint beside it."""
    return sorted(names, key=lambda name: (name == PARAMS, name == CONFIG, name == SNAPSHOT_MANIFEST, name))
