"""The folders that ranks write together. Each appears only once all ranks have finished.

Hosts may reach one folder by different paths, and different folders by one path. So ranks share a folder if they find
the same work folder in it, whose name is random.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from shardload.errors import LayoutError, ShardloadError
from shardload.ranks.communicator import Communicator
from shardload.ranks.wire import GRACE_SECONDS
from shardload.storage.publishing import AtomicWrite


class _NamedFolder(NamedTuple):
    """How one rank names the destination."""

    host: str
    given: str
    resolved: str


@contextmanager
def shared_folder(comm: Communicator, atomic_write: AtomicWrite) -> Iterator[Path]:
    """Yield the folder to write in. The first rank publishes it when every rank has left the block without an error."""
    with claimed_folders(comm, atomic_write, may_be_local=False):
        yield atomic_write.folder
        comm.gather(None, None)
        if comm.rank == 0:
            atomic_write.publish()


@contextmanager
def claimed_folders(comm: Communicator, atomic_write: AtomicWrite, may_be_local: bool) -> Iterator[list[int]]:
    """Give every rank its `atomic_write.folder`. Yield for each rank the first that shares it, who must publish it.

    With `may_be_local`, hosts may each have their own folder at one path.
    """
    own_name = _NamedFolder(socket.gethostname(), atomic_write.given_path, str(atomic_write.destination))
    names = comm.gather(own_name, _NamedFolder)
    publishers: dict[int, int] = {}
    with ExitStack() as claim:
        for publisher in range(comm.size):
            if publisher in publishers:
                continue
            if publisher:
                _check_own_folder(publisher, names[publisher], names[0], may_be_local)
            work_name = claim.enter_context(atomic_write).folder.name if comm.rank == publisher else ""
            work_name = comm.gather(work_name, str)[publisher]
            joins = comm.rank == publisher or (comm.rank not in publishers and atomic_write.join(work_name))
            publishers |= {rank: publisher for rank, joined in enumerate(comm.gather(joins, bool)) if joined}
        try:
            yield [publishers[rank] for rank in range(comm.size)]
        except ShardloadError as error:
            # A publisher that fails removes the folder before it says why.
            has_lost_folder = publishers[comm.rank] != comm.rank and isinstance(error.__context__, FileNotFoundError)
            if has_lost_folder and comm.channel is not None:
                comm.channel.check(patience=GRACE_SECONDS)
            raise


def _check_own_folder(rank: int, name: _NamedFolder, first: _NamedFolder, may_be_local: bool) -> None:
    """Raise unless a rank that does not see the first rank's folder may have one of its own."""
    if name.given != first.given and name.resolved != first.resolved:
        raise LayoutError(
            f"Ranks 0 and {rank} disagree on the destination: {first.resolved} on {first.host} and {name.resolved} on "
            f"{name.host} are different folders. Give every rank the same."
        )
    if not may_be_local:
        raise LayoutError(
            f"Rank {rank}, on {name.host}, cannot see what rank 0 writes for {first.resolved}. Choose a destination on "
            "a file system that all ranks share."
        )
