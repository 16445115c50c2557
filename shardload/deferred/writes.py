"""The memory that unfinished copies will write."""

from bisect import bisect_left, bisect_right

import torch

from shardload.core.destinations import share_memory, span_of


class Writes:
    """Tensors, kept by their addresses in runs that do not overlap."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._tensors: list[list[torch.Tensor]] = []

    def add(self, tensor: torch.Tensor, start: int, stop: int) -> None:
        met = self._runs(start, stop)
        tensors = [tensor]
        if met.start < met.stop:
            start, stop = min(start, self._starts[met.start]), max(stop, self._stops[met.stop - 1])
            tensors += (written for run in self._tensors[met] for written in run)
        self._starts[met], self._stops[met], self._tensors[met] = [start], [stop], [tensors]

    def meets(self, tensor: torch.Tensor, start: int, stop: int) -> bool:
        """Return whether the tensor has a byte in common with one of these. Interleaved views have none."""
        runs = self._tensors[self._runs(start, stop)]
        return bool(runs) and any(share_memory(tensor, written) for run in runs for written in run)

    def _runs(self, start: int, stop: int) -> slice:
        return slice(bisect_right(self._stops, start), bisect_left(self._starts, stop))


def addresses_of(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + span_of(tensor)
