"""Noticing that another thread steps the source during a run, which would send a model that never existed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardload.core.torn import version_of
from shardload.errors import LayoutError


class SourceWatch:
    """It goes by torch's version counters, which miss a write through `.data`."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._expected = self._writes()

    def check(self) -> None:
        if self._writes() != self._expected:
            raise LayoutError(
                "The source's tensors were written while they were being sent. Let no thread step the optimizer "
                "during a run."
            )

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """The block's own writes do not count."""
        before = self._writes()
        yield
        self._expected += self._writes() - before

    def _writes(self) -> int:
        return sum(map(version_of, self._tensors))
