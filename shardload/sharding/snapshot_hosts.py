"""Replacing a snapshot that lies on several hosts' own disks. No step can change all of those at once.

1. Each host keeps its part of the old snapshot, as hard links in a hidden folder.
2. Once all have, each publishes its new part.
3. Once all have, each removes the hidden folder.

So the hosts always have one whole snapshot between them, and they differ only while the hidden folder is there.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError, warn
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import SNAPSHOT_MANIFEST, LocalDirectory
from shardload.storage.ownership import document_at, snapshot_files
from shardload.storage.publishing import AtomicWrite
from shardload.storage.trees import is_folder, sync
from shardload.storage.writer import writing

PREVIOUS = ".shardload-previous"


class _SnapshotPart(NamedTuple):
    """What one folder has of a snapshot."""

    checksum: str
    """That of its manifest. It is empty if there is none."""
    missing: set[str]


def publish_on_all_hosts(comm: Communicator, atomic_write: AtomicWrite, publishers: list[int]) -> None:
    """Publish each folder's part of a snapshot. Every rank must call this, once it has written its files."""
    publishes = comm.rank in publishers
    has_several_folders = len(set(publishers)) > 1
    destination = atomic_write.destination
    comm.gather(None, None)
    if has_several_folders:
        if publishes:
            atomic_write.check()
        checksums = comm.gather(_part_in(destination).checksum, str)
        if publishes and checksums[comm.rank]:
            _keep_old_part(destination, hosts_agree=len(set(checksums)) == 1)
        comm.gather(None, None)
    if publishes:
        atomic_write.publish()
    if has_several_folders:
        comm.gather(None, None)
    if publishes:
        _remove_old_part(destination)


def _keep_old_part(destination: Path, hosts_agree: bool) -> None:
    previous = destination / PREVIOUS
    if not hosts_agree and (previous / SNAPSHOT_MANIFEST).exists():
        return  # The last save did not finish either, so the part that it kept is still the one that is needed.
    _remove_old_part(destination)
    with writing(destination):
        previous.mkdir()
        for name in (*snapshot_files(destination), SNAPSHOT_MANIFEST):
            with suppress(OSError):  # Other hosts have the file, or this file system has no hard links.
                os.link((destination / name).resolve(), previous / name)
        sync(previous, destination)


def _remove_old_part(destination: Path) -> None:
    if is_folder(destination / PREVIOUS):
        with writing(destination):
            shutil.rmtree(destination / PREVIOUS)
            sync(destination)


def whole_snapshot(discovery: FileDiscovery) -> FileDiscovery:
    """Return the source as it is, or after a save that did not finish, the parts of a snapshot that is whole."""
    comm, directory = discovery.comm, discovery.directory
    root = Path(directory.location)
    is_unfinished = comm.gather(isinstance(directory, LocalDirectory) and is_folder(root / PREVIOUS), bool)
    if not any(is_unfinished):
        return discovery
    problem = f"A save to {root} on several hosts has not finished"
    if comm.size == 1:
        raise CheckpointError(
            f"{problem}, so other hosts may have another snapshot. Load it with `group`, or save it again. If all "
            f"hosts have the same {SNAPSHOT_MANIFEST}, you may remove {PREVIOUS} from the folder."
        )
    reports = comm.gather((_part_in(root), _part_in(root / PREVIOUS)), tuple[_SnapshotPart, _SnapshotPart])
    missing: dict[str, set[str]] = {}
    for report in reports:
        for part in report:
            missing[part.checksum] = missing.get(part.checksum, part.missing) & part.missing
    involved = [report for rank, report in enumerate(reports) if is_unfinished[rank]]
    candidates = [published for published, _ in involved] + [kept for _, kept in involved]
    whole = [part.checksum for part in candidates if part.checksum and not missing[part.checksum]]
    if not whole:
        raise CheckpointError(f"{problem}, and these ranks have no whole snapshot between them. Save it again.")
    if any(kept.checksum == whole[0] for _, kept in involved):
        warn(f"{problem}, so the snapshot from before it is loaded.")
    published, _ = reports[comm.rank]
    return FileDiscovery(comm, directory if published.checksum == whole[0] else LocalDirectory(root / PREVIOUS))


def _part_in(folder: Path) -> _SnapshotPart:
    checksum = str(document_at(folder / SNAPSHOT_MANIFEST).get("sha256", ""))
    return _SnapshotPart(checksum, {name for name in snapshot_files(folder) if not (folder / name).exists()})
