"""Where one thread's stored bytes wait, between their reading and their decoding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from shardload.kernels import dispatch
from shardload.loading.fills import Fill
from shardload.loading.memory import huge_buffer
from shardload.planning.schedule import BATCH_BYTES, Band, Batch, Piece

_RING_LENGTH = 2
_GPU_BATCH_BYTES = 4 << 20  # fewer copies and launches matter more than the CPU's cache


class Staging:
    """What the destinations' devices ask of an execution. It is made on the calling thread."""

    def __init__(self, fills: Sequence[Fill]) -> None:
        self.destinations, self.sinks = [fill.stored_view() for fill in fills], [fill.sink for fill in fills]
        devices = {each.device for each in self.destinations if not each.is_cpu}
        one_gpu = len(devices) == 1 and next(iter(devices)).type == "cuda"
        self._callers_stream = torch.cuda.current_stream(*devices) if one_gpu else None
        # Any other device is written on its current stream, which belongs to the calling thread.
        self.allows_threads = one_gpu or not devices
        self.buffers_per_thread = _RING_LENGTH if one_gpu else 1
        self.batch_bytes = _GPU_BATCH_BYTES if one_gpu else BATCH_BYTES

    def most_threads(self, buffers: int) -> int:
        return buffers // self.buffers_per_thread if self.allows_threads else 1

    def bind_thread(self) -> None:
        """Move a new thread to the destinations' GPU. It starts on GPU 0, where any CUDA call would make a context."""
        if self._callers_stream is not None:
            torch.cuda.set_device(self._callers_stream.device)

    @contextmanager
    def stage(self, buffer_bytes: int) -> Iterator["Stage"]:
        """On leaving, all values are in place."""
        nbytes = buffer_bytes + dispatch.STAGING_SLACK
        if self._callers_stream is None:
            stage = Stage(self, nbytes)
            yield stage
        else:
            stream = torch.cuda.Stream(self._callers_stream.device)
            stream.wait_stream(self._callers_stream)
            try:
                with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                    stage = _PinnedRing(self, nbytes)
                    yield stage
            finally:
                stream.synchronize()
        for check in stage.checks:
            check()


class Stage:
    """For one thread: fill `buffer()`, `decode` it, and so on."""

    def __init__(self, staging: Staging, nbytes: int) -> None:
        self._staging, self._staged = staging, self._allocate(nbytes)
        self.checks: list[Callable[[], None]] = []
        """Each waits for a device, and raises if it found a fault."""

    def _allocate(self, nbytes: int) -> torch.Tensor:
        return torch.frombuffer(huge_buffer(nbytes), dtype=torch.uint8)

    def buffer(self) -> memoryview:
        return self._staged.numpy().data

    def decode(self, batch: Batch) -> None:
        staged = self._staged[: batch.nbytes + dispatch.STAGING_SLACK]
        by_device: dict[torch.device, list[tuple[Band, Piece, torch.Tensor]]] = {}
        for band in batch.bands:
            for piece in band.pieces:
                if sink := self._staging.sinks[piece.request]:
                    sink(staged, band, piece)
                else:
                    into = self._staging.destinations[piece.request]
                    by_device.setdefault(into.device, []).append((band, piece, into))
        for device, work in by_device.items():
            self.checks += dispatch.prepare(work)(self._send(staged, device))

    def _send(self, staged: torch.Tensor, device: torch.device) -> torch.Tensor:
        return staged.to(device)


class _PinnedRing(Stage):
    """One buffer is read into while the last crosses the bus."""

    def __init__(self, staging: Staging, nbytes: int) -> None:
        super().__init__(staging, nbytes)
        buffers = [self._staged, *(self._allocate(nbytes) for _ in range(_RING_LENGTH - 1))]
        self._ring = [(buffer, torch.cuda.Event()) for buffer in buffers]

    def _allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def buffer(self) -> memoryview:
        self._ring.append(self._ring.pop(0))
        self._staged, copied = self._ring[0]
        copied.synchronize()
        return super().buffer()

    def _send(self, staged: torch.Tensor, device: torch.device) -> torch.Tensor:
        sent = staged.to(device, non_blocking=True)
        self._ring[0][1].record()
        return sent
