"""Checking that all ranks of a sharded model see the folder of its training state. All of them must make each call."""

import os
import socket
import uuid
from pathlib import Path

from shardload.errors import CheckpointError, LayoutError, listing
from shardload.ranks.communicator import Communicator, Group, together


def check_shared(folder: str | os.PathLike[str], group: Group) -> None:
    """Refuse a folder that is on each host's own disk. Each rank would save its part there, and none could resume."""
    with together(group) as comm:
        Path(folder).mkdir(parents=True, exist_ok=True)
        probe = Path(folder, comm.from_first(lambda: f".shardload-{uuid.uuid4().hex}", str))
        try:
            if comm.rank == 0:
                probe.touch()
            lacking = _first_rank_that_lacks(comm, Path(folder), [probe.name])
        finally:
            if comm.rank == 0:
                probe.unlink(missing_ok=True)
    if lacking is not None:
        raise LayoutError(
            f"{lacking[0]} cannot see what rank 0 writes in {folder}. Each rank saves its own part of a sharded model "
            "there, so no run could resume. Give all ranks the same folder, on a file system that they share."
        )


def check_complete(folder: str | os.PathLike[str], group: Group) -> None:
    """Refuse to resume unless every rank sees all files that any rank sees, in one folder or in copies of it."""
    with together(group) as comm:
        comm.gather(None, None, "the end of the last save")
        own = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
        names = sorted(set().union(*comm.gather(own, list[str], "a list of a checkpoint's files")))
        lacking = _first_rank_that_lacks(comm, Path(folder), names)
    if lacking is not None:
        raise CheckpointError(
            f"{lacking[0]} lacks {listing(lacking[1])}, which other ranks have in {folder}. Resume from a file system "
            "that all ranks share, or copy every host's files to all hosts."
        )


def _first_rank_that_lacks(comm: Communicator, folder: Path, names: list[str]) -> tuple[str, list[str]] | None:
    """Return the first rank that does not see all of these files, in words, and those that it does not see."""
    comm.gather(None, None, "the writing of files")
    own = [name for name in names if not (folder / name).exists()]
    reports = comm.gather((socket.gethostname(), own), tuple[str, list[str]], "a list of missing files")
    for rank, (host, missing) in enumerate(reports):
        if missing:
            return f"Rank {rank}, on {host},", missing
    return None
