"""The one executor: threads that each read a batch into a staging buffer and decode it from there."""

import atexit
import ctypes
import resource
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter

import torch

from shardload.collector import collector_paused
from shardload.errors import LayoutError
from shardload.kernels import dispatch, native
from shardload.loading.exchange import Exchange, Rounds, round_bytes
from shardload.loading.fills import Fill
from shardload.loading.overlaps import is_same_view, overlapping
from shardload.loading.staging import Staging
from shardload.planning.schedule import BATCH_BYTES, Batch, bands_of, batches_of
from shardload.storage.fetching import REQUEST_BYTES, REQUESTS_AT_ONCE, Fetcher, RemoteFile
from shardload.storage.memory import ScatteredFile, TensorFile

DEFAULT_STAGING_BYTES = 64 << 20
_BATCHES_AHEAD = 8  # the disk fetches these while the threads decode


class Execution:
    """Scheduled on creation, and carried out by `run`. With an `exchange`, every rank of it does both.

    `check` is called often, from any thread, and may raise to stop the load.
    """

    def __init__(
        self,
        fills: Sequence[Fill],
        threads: int,
        staging_bytes: int | None = None,
        exchange: Exchange | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        budget = DEFAULT_STAGING_BYTES if staging_bytes is None else staging_bytes
        if not isinstance(budget, int) or budget < 1:
            raise LayoutError(f"staging_bytes must be a positive number of bytes, not {staging_bytes!r}.")
        self._errors: list[BaseException] = []
        # No bound method, since a cycle would keep the destinations alive.
        self._check = partial(_raise_first, self._errors, check)
        self._fetcher = Fetcher(self._check)
        self._helpers: list[threading.Thread] = []
        self._after_batch: Callable[[int], None] = lambda nbytes: None
        with collector_paused():
            _check_sources(fills, exchange)
            self._staging = staging = Staging(fills)
            share = budget // staging.buffers_per_thread if exchange is None else round_bytes(budget)
            bands = bands_of([fill.request for fill in fills], max(1, min(BATCH_BYTES, share)))
            self._rounds = None if exchange is None else Rounds(exchange, bands, budget)
            bands = bands if self._rounds is None else self._rounds.own_bands
            remote = any(isinstance(band.windows[0].file, RemoteFile) for band in bands)
            self._batches = deque(batches_of(bands, min(REQUEST_BYTES if remote else staging.batch_bytes, share)))
        self._blocks_read_before = _blocks_read()
        self._buffer_bytes = max((batch.nbytes for batch in self._batches), default=1)
        # Threads that mostly wait for the network need no cores.
        wanted = min(max(threads, REQUESTS_AT_ONCE) if remote else threads, len(self._batches))
        self._threads = max(1, min(wanted, staging.most_threads(budget // self._buffer_bytes)))
        self.bytes_read = sum(batch.nbytes for batch in self._batches) + (
            self._rounds.bytes_read if self._rounds else 0
        )
        samples = {(each.weight.encoding, each.into.dtype, each.into.device): each.into for each in fills}
        kernels = {dispatch.kernel_for(key[0], into) for key, into in samples.items()} or {dispatch.default_kernel()}
        self.kernel = max(kernels - {native.TORCH}, default=native.TORCH)

    def start(self) -> None:
        """Get on with it in the background, as far as no other rank is needed. `run` or `stop` must follow."""
        atexit.register(self.stop)  # the caller may exit without finishing
        if self._rounds:
            self._rounds.read_ahead(self._fetcher)
        elif self._staging.allows_threads:
            self._start_helpers(self._threads)

    def run(self, after_batch: Callable[[int], None] = lambda nbytes: None) -> None:
        """`after_batch` is called from any thread with the bytes just read."""
        self._after_batch = after_batch
        try:
            if self._rounds:
                with torch.inference_mode(), self._staging.stage(self._rounds.buffer_bytes) as stage:
                    self._rounds.run(self._fetcher, stage, after_batch)
            if not self._helpers:
                self._start_helpers(self._threads - 1)
                self._work()
            for helper in self._helpers:
                helper.join()
            self._check()
        finally:
            self.stop()

    def stop(self) -> None:
        """Leaves no thread behind."""
        atexit.unregister(self.stop)
        self._batches.clear()
        self._fetcher.close()
        for helper in self._helpers:
            helper.join()
        # The kernels write behind autograd's back.
        torch.autograd.graph.increment_version(self._staging.destinations)

    def _start_helpers(self, count: int) -> None:
        for _ in range(count):
            helper = threading.Thread(target=self._help, name="shardload-reader", daemon=True)
            helper.start()
            self._helpers.append(helper)

    def _help(self) -> None:
        try:
            self._staging.bind_thread()
            self._work()
        except BaseException as error:
            self._errors.append(error)

    def _work(self) -> None:
        with torch.inference_mode(), self._staging.stage(self._buffer_bytes) as stage:
            while batch := self._next_batch():
                if not self._read_in_place(batch):
                    self._read(batch, stage.buffer())
                    stage.decode(batch)
                self._after_batch(batch.nbytes)

    def _next_batch(self) -> Batch | None:
        self._check()
        try:
            batch = self._batches.popleft()
        except IndexError:
            return None
        # Only once the files prove cold, since hints would slow a warm load by a few percent.
        if _blocks_read() > self._blocks_read_before:
            self._announce_ahead()
        return batch

    def _announce_ahead(self) -> None:
        try:
            ahead = self._batches[_BATCHES_AHEAD - 1]
        except IndexError:
            return
        for file, reads in groupby(ahead.reads, attrgetter("file")):
            file.expect_reads((read.offset, read.nbytes) for read in reads)

    def _read(self, batch: Batch, buffer: memoryview) -> None:
        self._fetcher.read([(each.file, each.offset, buffer[each.staged_at :][: each.nbytes]) for each in batch.reads])

    def _read_in_place(self, batch: Batch) -> bool:
        """Whole rows that are wanted just as they are stored need no staging."""
        band = batch.bands[0]
        piece, encoding = band.pieces[0], band.weight.encoding
        into = self._staging.destinations[piece.request]
        if len(batch.bands) > 1 or len(band.pieces) > 1 or not encoding.plain or encoding.codes.dtype != into.dtype:
            return False
        rows, columns = len(piece.rows), len(piece.columns)
        contiguous = into.stride(-1) == 1 and (rows == 1 or into.stride(-2) == columns)
        if not into.is_cpu or not contiguous or rows * columns * into.element_size() != batch.nbytes:
            return False
        memory = (ctypes.c_char * batch.nbytes).from_address(native.address_of(into, piece.start))
        self._read(batch, memoryview(memory).cast("B"))
        return True


def _check_sources(fills: Sequence[Fill], exchange: Exchange | None) -> None:
    """Refuse to write over a source tensor that this load reads, unless each element goes back where it was."""
    files = {part.file for fill in fills for part in fill.weight.parts.values()}
    files.update(holding.file for holding in (exchange.holdings if exchange else ()))
    held = [(file.local if isinstance(file, ScatteredFile) else file) for file in files]
    sources = [file for file in held if isinstance(file, TensorFile)]
    if not sources:
        return
    for first, second in overlapping([*(each.tensor for each in sources), *(fill.into for fill in fills)]):
        if first < len(sources) <= second:
            source, fill = sources[first], fills[second - len(sources)]
            if fill.weight.codes.name != source.name or not is_same_view(source.tensor, fill.into):
                raise LayoutError(
                    f"The destination of {fill.weight.name} shares memory with the source's {source.name}, which "
                    "would be overwritten before it is read. Clone one of them."
                )


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _raise_first(errors: list[BaseException], check: Callable[[], None]) -> None:
    if errors:
        raise errors[0]
    check()
