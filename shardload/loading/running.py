"""Running executions alongside other ranks."""

import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from shardload.loading.exchange import Exchange, Mode
from shardload.loading.executor import Execution
from shardload.loading.fills import Fill
from shardload.ranks.peers import Peers
from shardload.ranks.process import thread_share
from shardload.storage.files import File

Progress = Callable[[Peers, int], AbstractContextManager[Callable[[int], None]]]
"""Given this rank's total bytes, a context whose value is called with the bytes of each finished batch."""


class Crew:
    """The ranks of one call, ready to read these files. Creating one waits for all, so it also ends their checks."""

    def __init__(
        self,
        peers: Peers,
        files: Mapping[str, File],
        exchange: Mode = "auto",
        staging_bytes: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.peers, self._staging_bytes, self._progress = peers, staging_bytes, progress
        self._exchange = Exchange.among(peers, files, exchange)
        host = socket.gethostname()
        self.threads = thread_share(peers.gather(host, str).count(host))

    def schedule(self, fills: Sequence[Fill]) -> Execution:
        """Every rank schedules and runs as many executions as the others. Each stops early if a rank fails."""
        return Execution(fills, self.threads, self._staging_bytes, self._exchange, self.peers.check)

    def run(self, execution: Execution) -> None:
        with self._progress(self.peers, execution.bytes_read) if self._progress else nullcontext() as advance:
            execution.run(advance or (lambda nbytes: None))
