"""Compiling and running copies alongside other ranks."""

import socket
from collections.abc import Iterable, Mapping

from shardload.core.calls import phase, waiting
from shardload.core.compile import Copy, compile_copies
from shardload.core.exchange import Exchange, Mode
from shardload.core.head_start import HeadStart
from shardload.core.program import Program
from shardload.core.progress import Meter, Progress
from shardload.core.run import Runner
from shardload.core.sharing import JobShape, Sharing
from shardload.ranks.communicator import Communicator
from shardload.ranks.process import thread_share
from shardload.storage.files import File


class Loader:
    """The ranks of one call, ready to read these files. Creating one waits for all, so it also ends their checks."""

    def __init__(
        self,
        comm: Communicator,
        files: Mapping[str, File],
        exchange: Mode = "auto",
        staging_bytes: int | None = None,
        progress: Progress = False,
        job: JobShape | None = None,
        head_start: HeadStart | None = None,
    ) -> None:
        """Without a `job`, less can be read directly. `run` stops the `head_start`."""
        self.comm = comm
        self._staging_bytes, self._head_start = staging_bytes, head_start
        host = socket.gethostname()
        with waiting(comm):
            self._exchange = Exchange.among(comm, files, exchange)
            hosts, wants_bar = zip(*comm.gather((host, progress is True), tuple[str, bool]), strict=True)
        self.threads = thread_share(hosts.count(host))
        reads_once = self._exchange is not None and self._exchange.read_once
        self._sharing = Sharing.on_host(job or JobShape(), comm.size, hosts.count(host), reads_once)
        self.meter = Meter(comm, progress, first_draws=wants_bar[0])

    @property
    def exchanges(self) -> bool:
        return self._exchange is not None

    def compile(self, copies: Iterable[Copy], batch_bytes: int | None = None) -> Runner:
        """Every rank must compile and run as many programs as the others. Each stops early if a rank fails."""
        with phase("compiling"):
            program = compile_copies(copies, self._staging_bytes, self._exchange, batch_bytes)
            return Runner(program, self.threads, self.comm, sharing=self._sharing)

    def run(self, runner: Runner) -> None:
        if self._head_start:
            self._head_start.stop()
        with phase("reading and decoding"), self.meter.counting(runner.program.bytes_read) as advance:
            runner.run(advance)


def run_copies(copies: Iterable[Copy], threads: int | None = None) -> Program:
    """Make some copies in this process alone, and return the program that made them."""
    program = compile_copies(copies)
    Runner(program, threads or thread_share()).run()
    return program
