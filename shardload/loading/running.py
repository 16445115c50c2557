"""Running an execution alongside other ranks."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from shardload.loading.executor import Execution
from shardload.ranks.peers import Peers
from shardload.ranks.process import thread_share

Progress = Callable[[Peers, int], AbstractContextManager[Callable[[int], None]]]
"""Given this rank's total bytes, a context whose value is called with the bytes of each finished batch."""


def node_threads(peers: Peers) -> int:
    """This rank's share of its node's cores. It waits for all ranks, so it also ends their checks."""
    host = socket.gethostname()
    return thread_share(peers.gather(host, str).count(host))


def run_among(peers: Peers, execution: Execution, progress: Progress | None = None) -> None:
    """Stops early if another rank fails."""
    with progress(peers, execution.bytes_read) if progress else nullcontext() as advance:

        def after_batch(nbytes: int) -> None:
            peers.check()
            if advance:
                advance(nbytes)

        execution.run(after_batch)
