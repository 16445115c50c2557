"""Where one thread's stored bytes wait, between their reading and their decoding."""

from collections.abc import Sequence
from types import TracebackType
from typing import Self

import torch

from shardload.kernels import dispatch
from shardload.loading.memory import huge_buffer
from shardload.planning.schedule import BATCH_BYTES, Band, Batch, Piece


class Staging:
    """What the destinations' devices ask of an execution. It is made on the calling thread."""

    def __init__(self, destinations: Sequence[torch.Tensor], budget: int) -> None:
        self._destinations, self._budget = destinations, budget
        self.batch_bytes = min(BATCH_BYTES, budget)

    def most_threads(self, buffer_bytes: int) -> int:
        # An accelerator's current stream belongs to the calling thread.
        return self._budget // buffer_bytes if all(each.is_cpu for each in self._destinations) else 1

    def stage(self, buffer_bytes: int) -> "Stage":
        return Stage(self._destinations, buffer_bytes)


class Stage:
    """For one thread: fill `buffer()`, `decode` it, and so on. On leaving, all values are in place."""

    def __init__(self, destinations: Sequence[torch.Tensor], buffer_bytes: int) -> None:
        self._destinations = destinations
        self._buffer = huge_buffer(buffer_bytes + dispatch.STAGING_SLACK)
        self._staged = torch.frombuffer(self._buffer, dtype=torch.uint8)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        pass

    def buffer(self) -> memoryview:
        return self._buffer

    def decode(self, batch: Batch) -> None:
        by_device: dict[torch.device, list[tuple[Band, Piece, torch.Tensor]]] = {}
        for band in batch.bands:
            for piece in band.pieces:
                into = self._destinations[piece.request]
                by_device.setdefault(into.device, []).append((band, piece, into))
        for device, work in by_device.items():
            dispatch.decode(self._staged[: batch.nbytes + dispatch.STAGING_SLACK].to(device), work)
