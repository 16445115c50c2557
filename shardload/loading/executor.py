"""The one executor: threads that each read a batch into a staging buffer and decode it from there."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from shardload.boxes import Box
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.kernels import dispatch, native
from shardload.loading.staging import Staging
from shardload.planning.schedule import Batch, Request, as_matrices, schedule

DEFAULT_STAGING_BYTES = 64 << 20


class Fill(NamedTuple):
    """`into[...] = weight[box]`."""

    weight: Weight
    box: Box
    into: torch.Tensor


class Execution:
    """Scheduled on creation, and carried out by `run`."""

    def __init__(self, fills: Sequence[Fill], threads: int, staging_bytes: int | None = None) -> None:
        budget = DEFAULT_STAGING_BYTES if staging_bytes is None else staging_bytes
        if not isinstance(budget, int) or budget < 1:
            raise LayoutError(f"staging_bytes must be a positive number of bytes, not {staging_bytes!r}.")
        requests = [Request(weight, box, into.is_contiguous()) for weight, box, into in fills]
        self._destinations = [_as_stored(each, fill.into) for each, fill in zip(requests, fills, strict=True)]
        self._staging = Staging(self._destinations, budget)
        self._batches = deque(schedule(requests, self._staging.batch_bytes))
        self._buffer_bytes = max((batch.nbytes for batch in self._batches), default=1)
        self._threads = max(1, min(threads, len(self._batches), self._staging.most_threads(self._buffer_bytes)))
        self._errors: list[BaseException] = []
        self.bytes_read = sum(batch.nbytes for batch in self._batches)
        samples = {(weight.encoding, into.dtype, into.device): into for weight, _, into in fills}
        kernels = {dispatch.kernel_for(key[0], into) for key, into in samples.items()} or {native.chosen_kernel()}
        self.kernel = min(kernels - {native.TORCH}, default=native.TORCH)

    def run(self, after_batch: Callable[[int], None] = lambda nbytes: None) -> None:
        """`after_batch` is called from any thread with the bytes just read, and may raise to stop the load."""
        helpers = [
            threading.Thread(target=self._work, args=(after_batch,), name="shardload-reader")
            for _ in range(self._threads - 1)
        ]
        for helper in helpers:
            helper.start()
        try:
            self._work(after_batch)
        finally:
            for helper in helpers:
                helper.join()
            # The C kernel writes behind autograd's back.
            torch.autograd.graph.increment_version(self._destinations)
        if self._errors:
            raise self._errors[0]

    def _work(self, after_batch: Callable[[int], None]) -> None:
        try:
            with torch.inference_mode(), self._staging.stage(self._buffer_bytes) as stage:
                while not self._errors and (batch := self._next_batch()):
                    if not self._read_in_place(batch):
                        _read(batch, stage.buffer())
                        stage.decode(batch)
                    after_batch(batch.nbytes)
        except BaseException as error:
            self._errors.append(error)

    def _next_batch(self) -> Batch | None:
        try:
            return self._batches.popleft()
        except IndexError:
            return None

    def _read_in_place(self, batch: Batch) -> bool:
        """Whole rows that are wanted just as they are stored need no staging."""
        band = batch.bands[0]
        piece, encoding = band.pieces[0], band.weight.encoding
        into = self._destinations[piece.request]
        if len(batch.bands) > 1 or len(band.pieces) > 1 or encoding.quantized or encoding.codes.dtype != into.dtype:
            return False
        rows, columns = len(piece.rows), len(piece.columns)
        contiguous = into.stride(-1) == 1 and (rows == 1 or into.stride(-2) == columns)
        if not into.is_cpu or not contiguous or rows * columns * into.element_size() != batch.nbytes:
            return False
        memory = (ctypes.c_char * batch.nbytes).from_address(native.address_of(into, piece.start))
        _read(batch, memoryview(memory).cast("B"))
        return True


def _read(batch: Batch, buffer: memoryview) -> None:
    for file, reads in groupby(batch.reads, key=lambda read: read.file):
        file.read_into([(read.offset, buffer[read.staged_at : read.staged_at + read.nbytes]) for read in reads])


def _as_stored(request: Request, into: torch.Tensor) -> torch.Tensor:
    """A view of the destination with the axes that the schedule counts in."""
    if tuple(into.shape) != tuple(map(len, request.box)):
        raise LayoutError(
            f"The box of {request.weight.name} is {tuple(map(len, request.box))}, but its destination is "
            f"{tuple(into.shape)}."
        )
    if request.weight.encoding.transposed:
        return into.mT
    return into if into.ndim == 2 else into.view(tuple(map(len, as_matrices(request)[1])))
