"""Running a program. Each thread reads a batch into its staging buffer, and hands it to the kernels."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import torch

from shardload.boxes import share
from shardload.core.batch import READ_LENGTH, Batch
from shardload.core.cold import LEAST_BUFFERED_COLD_BYTES, LEAST_COLD_BYTES, DirectReads, is_cold
from shardload.core.crew import cold_crew, warm_crew
from shardload.core.doubts import Doubts, explained
from shardload.core.program import Program
from shardload.core.reader import FetchingReader, LocalReader
from shardload.core.served_reads import ServedReads
from shardload.core.sharing import Sharing
from shardload.core.staging import Stage, Staging
from shardload.core.templates import memory_of
from shardload.core.transfers import ROUND_BUFFERS, Transfers
from shardload.errors import LayoutError
from shardload.kernels.dispatch import Kernels, Launches
from shardload.kernels.jobs import JobFailed
from shardload.ranks.communicator import Communicator
from shardload.storage import reading
from shardload.storage.fetching import Fetcher


class Runner:
    """A program, bound to the addresses of its destinations. If it has rounds, every rank of `comm` must run it.

    `destinations` may replace the program's own with others of the same shapes, strides, dtypes and devices.
    If the files are not cached, it uses more than `threads`, and with `sharing` it reads private bytes directly.
    """

    def __init__(
        self,
        program: Program,
        threads: int = 1,
        comm: Communicator | None = None,
        destinations: Sequence[torch.Tensor] | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        self.program, self._cores, self._sharing = program, threads, sharing
        self._comm = comm or Communicator()
        self._destinations = program.destinations if destinations is None else list(destinations)
        if destinations is not None and [*map(memory_of, destinations)] != [*map(memory_of, program.destinations)]:
            raise LayoutError("The program was compiled for destinations of other shapes, strides, dtypes or devices.")
        self._kernels = Kernels(program.operations, self._destinations)
        self.kernel = self._kernels.name
        self._launches: dict[int, Launches] = {}
        """By the `id` of a table of jobs."""
        self._staging = Staging(program)
        self._reads_in_c = reading.CAN_READ and program.is_local
        self._direct: DirectReads | None = None
        self._started = False

    def start(self, beside_python: bool = False) -> None:
        """Begin in the background, as far as no other rank is needed. `run` or `stop` must follow.

        With `beside_python`, the caller stays busy, so its core is left to it until `run`.
        """
        self._begin()
        atexit.register(self.stop)  # the caller may exit without finishing
        if self._transfers:
            self._transfers.read_ahead()
        elif self._staging.allows_threads:
            self._start_helpers(self._shares[1:] if beside_python and self._crew.threads > 1 else self._shares)

    def run(self, after_batch: Callable[[int], None] | None = None, check_values: bool = True) -> None:
        """Make all copies. `after_batch` is called, from any thread, with the bytes that were just read.

        A GPU reports bad values only if it is waited for. Without `check_values`, it is not.
        """
        try:
            if not self._started:
                self._begin()
            self._after_batch = after_batch
            if self._transfers:
                self._exchange(self._transfers)
            if not self._helpers:
                self._start_helpers(self._shares[1:])
            if len(self._helpers) < self._crew.threads:
                self._work(self._shares[0])
            for helper in self._helpers:
                helper.join()
            self._check()
            if check_values:
                self.doubts().check()
        except JobFailed as failure:
            raise explained(failure, self.program.sources, self.program.operations) from None
        finally:
            self.stop()

    def doubts(self) -> Doubts:
        """Return what a run without `check_values` has left unchecked. It keeps no destination alive."""
        return Doubts(self._kernels.findings, self.program.sources, self.program.operations)

    def stop(self) -> None:
        """End the run, and leave no thread behind."""
        if not self._started:
            return
        atexit.unregister(self.stop)
        self._started = False
        for waiting in self._shares:
            waiting.clear()
        self._fetcher.close()
        for helper in self._helpers:
            helper.join()
        if self._direct:
            self._direct.close()
            self._direct = None
        # The kernels write behind autograd's back.
        torch.autograd.graph.increment_version(self._destinations)

    def _new_transfers(self) -> Transfers | None:
        program = self.program
        if not (program.rounds and program.links):
            return None
        served = None
        if self._sharing and self._sharing.reads_once:
            served = ServedReads.if_cold(program.rounds, program.staging_bytes // ROUND_BUFFERS)
        read_directly = served.read if served else None
        return Transfers(program.rounds, program.links, program.staging_bytes, self._fetcher, read_directly)

    def _choose_crew(self) -> None:
        program, sharing = self.program, self._sharing
        least_bytes = LEAST_COLD_BYTES if sharing else LEAST_BUFFERED_COLD_BYTES
        if not (self._reads_in_c and program.bytes_read >= least_bytes and is_cold(program)):
            self._crew = warm_crew(program, self._staging, self._cores)
            return
        self._crew = cold_crew(program, self._staging)
        if sharing:
            self._direct = DirectReads.of(program, sharing, self._crew)

    def _begin(self) -> None:
        self._errors: list[BaseException] = []
        # This is no bound method, since a cycle would keep the destinations alive.
        self._check = partial(_raise_first, self._errors, self._comm.check)
        self._fetcher = Fetcher(self._check)
        self._transfers = self._new_transfers()
        self._choose_crew()
        # Each thread has batches of its own that follow each other. Threads that took turns would fault on the same
        # huge pages at the same time, and the system would zero each page twice.
        batches = self.program.batches
        spans = (share(len(batches), self._crew.threads, index) for index in range(self._crew.threads))
        self._shares = [deque(batches[span.start : span.stop]) for span in spans]
        self._helpers: list[threading.Thread] = []
        self._after_batch = None
        self._started = True
        self._staging.follow_current_stream()
        with torch.inference_mode():
            self._launches = self._launches or self._prepare()
            for device, launch in self._launches[id(self.program.prologue)]:
                launch(torch.empty(1, dtype=torch.uint8, device=device))

    def _prepare(self) -> dict[int, Launches]:
        batches = (*self.program.received, *self.program.batches)
        tables = [self.program.prologue, *(batch.jobs for batch in batches)]
        return dict(zip(map(id, tables), self._kernels.prepare(tables), strict=True))

    def _exchange(self, transfers: Transfers) -> None:
        with torch.inference_mode(), self._staging.stage(0) as stage:
            transfers.run(partial(self._decode_received, stage), self._after_batch or (lambda _: None))

    def _decode_received(self, stage: Stage, number: int, staged: torch.Tensor) -> None:
        batch = self.program.received[number]
        if self.program.expectations:
            self.program.expectations.check_received(batch, staged)
        stage.launch(staged.to, self._launches[id(batch.jobs)])

    def _start_helpers(self, shares: list[deque[Batch]]) -> None:
        for own in shares:
            helper = threading.Thread(target=self._help, args=(own,), name="shardload-reader", daemon=True)
            helper.start()
            self._helpers.append(helper)

    def _help(self, own: deque[Batch]) -> None:
        try:
            self._staging.bind_thread()
            self._work(own)
        except BaseException as error:
            self._errors.append(error)

    def _work(self, own: deque[Batch]) -> None:
        with (
            torch.inference_mode(),
            self._staging.stage(self._crew.buffer_bytes) as stage,
            closing(self._new_reader()) as reader,
        ):
            while batch := self._next_batch(own):
                staged = stage.buffer()
                if self._direct:
                    private, shared = self._direct.split(batch)
                    reader.read(private, staged, private=True)
                    reader.read(shared, staged)
                else:
                    reader.read(batch.reads, staged)
                if self.program.expectations:
                    self.program.expectations.check(batch, stage.view, self._kernels.addresses)
                stage.run(batch, self._launches[id(batch.jobs)])
                if self._after_batch:
                    self._after_batch(sum(batch.reads[:, READ_LENGTH].tolist()))

    def _new_reader(self) -> LocalReader | FetchingReader:
        files, addresses = self.program.files, self._kernels.addresses
        if not self._reads_in_c:
            return FetchingReader(files, addresses, self._fetcher)
        bounce = self._direct.bounce_buffers.pop() if self._direct else None
        return LocalReader(files, addresses, self._crew.readers, bounce)

    def _next_batch(self, own: deque[Batch]) -> Batch | None:
        """Return this thread's next batch, or when it has none left, the last of the thread with the most."""
        self._check()
        try:
            return own.popleft() if own else max(self._shares, key=len).pop()
        except IndexError:  # no batch is left, or another thread has just taken this one
            return self._next_batch(own) if any(self._shares) else None


def _raise_first(errors: list[BaseException], check: Callable[[], None]) -> None:
    if errors:
        raise errors[0]
    check()
