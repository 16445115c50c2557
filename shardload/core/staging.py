"""Where one thread's stored bytes wait, between their reading and their decoding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from shardload import devices
from shardload.core.batch import STAGED, Batch
from shardload.core.memory import huge_buffer
from shardload.core.program import Program
from shardload.core.rectangles import copy_rectangles
from shardload.core.schedule import THREAD_BUFFERS
from shardload.kernels.dispatch import Launches
from shardload.kernels.jobs import STAGING_SLACK
from shardload.storage.buffers import as_bytes
from shardload.storage.memory import devices_under


class Staging:
    """How a program's bytes reach the devices of its destinations."""

    def __init__(self, program: Program) -> None:
        targets = {operation.device for operation in program.operations}
        self._resident = [as_bytes(tensor) for tensor in program.resident_sources]
        """The bytes of each source tensor, if all are on the destinations' device already."""
        self._gpu = None if self._resident else program.gpu
        self._source_devices = set() if self._resident else devices_under(program.files)
        self._callers_stream: devices.GpuStream | None = None
        # Any other device is written on its current stream, which belongs to the calling thread.
        self.allows_threads = self._gpu is not None or all(device.type == "cpu" for device in targets)
        self.thread_buffers = 1 if self._gpu is None else THREAD_BUFFERS

    def follow_current_stream(self) -> None:
        """Make every stage wait for the work that the calling thread has queued by then."""
        # Other threads read live tensors on streams of their own, which wait for nothing.
        for device in self._source_devices:
            devices.synchronize_stream(device)
        if self._gpu is not None:
            self._callers_stream = devices.current_stream(self._gpu)

    def bind_thread(self) -> None:
        """Move a new thread to the destinations' GPU. It starts on GPU 0, where any CUDA call would make a context."""
        if self._gpu is not None:
            devices.select(self._gpu)

    @contextmanager
    def stage(self, buffer_bytes: int) -> Iterator["Stage"]:
        """Yield a stage for this thread. On leaving, all values are in place, or queued on the caller's stream."""
        nbytes = buffer_bytes + STAGING_SLACK
        if self._gpu is None or self._callers_stream is None:
            yield _ResidentStage(self._resident) if self._resident else Stage(nbytes)
        else:
            with devices.side_stream(self._gpu, after=self._callers_stream):
                yield _PinnedStage(nbytes)


class Stage:
    """One thread's buffer: fill `buffer()`, `run` the batch, and so on."""

    view: memoryview | None = None
    """The bytes of the latest `buffer()`."""

    def __init__(self, nbytes: int) -> None:
        self._staged = torch.frombuffer(huge_buffer(nbytes), dtype=torch.uint8)
        self.view = self._staged.numpy().data

    def buffer(self) -> torch.Tensor | None:
        """Return where to read the next batch, or None if its bytes need no reading."""
        return self._staged

    def run(self, batch: Batch, launches: Launches) -> None:
        if batch.cuts is not None:
            copy_rectangles(batch.cuts, self._staged)
        if launches:
            self.launch(partial(self._send, batch), launches)

    def launch(self, send: Callable[[torch.device], torch.Tensor], launches: Launches) -> None:
        """Run some jobs. `send` returns their staged bytes on a device."""
        staged = {device: send(device) for device in dict(launches)}
        for device, launch in launches:
            launch(staged[device])

    def _send(self, batch: Batch, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":  # after a read the caches are cold, and even a view is slow to make
            return self._staged
        return self._staged[: batch.staged_bytes + STAGING_SLACK].to(device)


class _PinnedStage(Stage):
    """One buffer is read into while the last crosses the bus."""

    def __init__(self, nbytes: int) -> None:
        self._ring = [(devices.pinned_bytes(nbytes), devices.new_event()) for _ in range(THREAD_BUFFERS)]
        """The buffers, each with the event of its latest copy to the GPU. The first is in use."""

    def buffer(self) -> torch.Tensor:
        self._ring.append(self._ring.pop(0))
        self._staged, copied = self._ring[0]
        self.view = self._staged.numpy().data
        copied.synchronize()
        return self._staged

    def _send(self, batch: Batch, device: torch.device) -> torch.Tensor:
        sent = self._staged[: batch.staged_bytes + STAGING_SLACK].to(device, non_blocking=True)
        _, copied = self._ring[0]
        copied.record()
        return sent


class _ResidentStage(Stage):
    """The bytes never leave their device. A single read is not even copied, if there is slack after it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors

    def buffer(self) -> None:
        return None

    def _send(self, batch: Batch, device: torch.device) -> torch.Tensor:
        tails: list[torch.Tensor] = []  # each runs from a read's first byte to the end of its tensor
        lengths: list[int] = []
        for file, offset, length, destination, _ in batch.reads.tolist():
            if destination == STAGED:
                tails.append(self._tensors[file][offset:])
                lengths.append(length)
        if len(tails) == 1 and len(tails[0]) >= batch.staged_bytes + STAGING_SLACK:
            return tails[0]
        pieces = [tail[:length] for tail, length in zip(tails, lengths, strict=True)]
        return torch.cat([*pieces, tails[0].new_empty(STAGING_SLACK)])
