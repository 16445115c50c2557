"""One folder that all ranks write, and that appears only once all have finished."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from shardload.errors import LayoutError
from shardload.ranks.peers import Peers
from shardload.storage.publishing import Publication


@contextmanager
def shared_folder(peers: Peers, publication: Publication) -> Iterator[Path]:
    """Yield the folder to write in. The first rank publishes it when every rank has left the block without an error."""
    first = peers.rank == 0
    peers.agree({"the destination": str(publication.destination)}, LayoutError)
    with publication if first else nullcontext():
        folder = Path(peers.gather(str(publication.folder) if first else "", str)[0])
        if not folder.is_dir():
            raise LayoutError(
                f"Rank {peers.rank}, on {socket.gethostname()}, cannot see what rank 0 writes for "
                f"{publication.destination}. Choose a destination on a file system that all ranks share."
            )
        yield folder
        peers.gather(None, None)
        if first:
            publication.publish()
