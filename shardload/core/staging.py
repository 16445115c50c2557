"""Where one thread's stored bytes wait, between their reading and their decoding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from shardload.core.memory import huge_buffer
from shardload.core.schedule import STAGED, THREAD_BUFFERS, Batch, Program
from shardload.kernels.dispatch import Check, Launch
from shardload.kernels.jobs import STAGING_SLACK
from shardload.storage.memory import TensorFile


class Staging:
    """How a program's bytes reach the devices of its destinations."""

    def __init__(self, program: Program) -> None:
        devices = {each.device for each in program.operations}
        tensors = [
            each.tensor for each in program.files if isinstance(each, TensorFile) and each.tensor.is_contiguous()
        ]
        in_place = len(tensors) == len(program.files) and len(devices | {each.device for each in tensors}) == 1
        self._resident = [_as_bytes(each) for each in tensors] if in_place and not program.rounds else []
        """The bytes of each source tensor, if all are on the destinations' device already."""
        self._gpu = None if self._resident else program.gpu
        self._callers_stream: torch.cuda.Stream | None = None
        # Any other device is written on its current stream, which belongs to the calling thread.
        self.allows_threads = self._gpu is not None or all(each.type == "cpu" for each in devices)

    def most_threads(self, buffers: int) -> int:
        return buffers // (1 if self._gpu is None else THREAD_BUFFERS) if self.allows_threads else 1

    def follow_current_stream(self) -> None:
        """Make every stage wait for the work that the calling thread has queued by then."""
        if self._gpu is not None:
            self._callers_stream = torch.cuda.current_stream(self._gpu)

    def bind_thread(self) -> None:
        """Move a new thread to the destinations' GPU. It starts on GPU 0, where any CUDA call would make a context."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    @contextmanager
    def stage(self, buffer_bytes: int, check_values: bool = True) -> Iterator["Stage"]:
        """Yield a stage for this thread. On leaving, all values are in place, or queued on the caller's stream."""
        nbytes = buffer_bytes + STAGING_SLACK
        if self._callers_stream is None:
            stage = _ResidentStage(self._resident) if self._resident else Stage(nbytes)
            yield stage
        else:
            stream = torch.cuda.Stream(self._gpu)
            stream.wait_stream(self._callers_stream)
            try:
                with torch.cuda.device(self._gpu), torch.cuda.stream(stream):
                    stage = _PinnedStage(nbytes)
                    yield stage
            finally:
                stream.synchronize()
        for check in filter(None, stage.checks) if check_values else ():
            check()


class Stage:
    """One thread's buffer: fill `buffer()`, `run` the batch, and so on."""

    view: memoryview | None = None
    """The bytes of the latest `buffer()`."""

    def __init__(self, nbytes: int) -> None:
        self._staged = torch.frombuffer(huge_buffer(nbytes), dtype=torch.uint8)
        self.view = self._staged.numpy().data
        self.checks: list[Check | None] = []

    def buffer(self) -> torch.Tensor | None:
        """Return where to read the next batch, or None if its bytes need no reading."""
        return self._staged

    def run(self, batch: Batch, launches: Sequence[tuple[torch.device, Launch]]) -> None:
        self.launch(partial(self._send, batch), launches)

    def launch(
        self, send: Callable[[torch.device], torch.Tensor], launches: Sequence[tuple[torch.device, Launch]]
    ) -> None:
        """Run some jobs. `send` returns their staged bytes on a device."""
        staged = {device: send(device) for device in dict(launches)}
        self.checks += [launch(staged[device]) for device, launch in launches]

    def _send(self, batch: Batch, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":  # after a read the caches are cold, and even a view is slow to make
            return self._staged
        return self._staged[: batch.staged_bytes + STAGING_SLACK].to(device)


class _PinnedStage(Stage):
    """One buffer is read into while the last crosses the bus."""

    def __init__(self, nbytes: int) -> None:
        buffers = (torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(THREAD_BUFFERS))
        self._ring, self.checks = [(buffer, torch.cuda.Event()) for buffer in buffers], []

    def buffer(self) -> torch.Tensor:
        self._ring.append(self._ring.pop(0))
        self._staged, copied = self._ring[0]
        self.view = self._staged.numpy().data
        copied.synchronize()
        return self._staged

    def _send(self, batch: Batch, device: torch.device) -> torch.Tensor:
        sent = self._staged[: batch.staged_bytes + STAGING_SLACK].to(device, non_blocking=True)
        self._ring[0][1].record()
        return sent


class _ResidentStage(Stage):
    """The bytes never leave their device. A single read is not even copied, if there is slack after it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors, self.checks = tensors, []

    def buffer(self) -> None:
        return None

    def _send(self, batch: Batch, device: torch.device) -> torch.Tensor:
        reads: list[tuple[torch.Tensor, int]]
        reads = [(self._tensors[file][at:], size) for file, at, size, into, _ in batch.reads.tolist() if into == STAGED]
        if len(reads) == 1 and len(reads[0][0]) >= batch.staged_bytes + STAGING_SLACK:
            return reads[0][0]
        return torch.cat([*(rest[:size] for rest, size in reads), reads[0][0].new_empty(STAGING_SLACK)])


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
