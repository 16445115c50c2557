"""One folder that all ranks write, and that appears only once all have finished."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator
from shardload.storage.publishing import AtomicWrite


@contextmanager
def shared_folder(comm: Communicator, atomic_write: AtomicWrite) -> Iterator[Path]:
    """Yield the folder to write in. The first rank publishes it when every rank has left the block without an error."""
    first = comm.rank == 0
    comm.agree({"the destination": str(atomic_write.destination)}, LayoutError)
    with atomic_write if first else nullcontext():
        folder = Path(comm.gather(str(atomic_write.folder) if first else "", str)[0])
        if not folder.is_dir():
            raise LayoutError(
                f"Rank {comm.rank}, on {socket.gethostname()}, cannot see what rank 0 writes for "
                f"{atomic_write.destination}. Choose a destination on a file system that all ranks share."
            )
        yield folder
        comm.gather(None, None)
        if first:
            atomic_write.publish()
