"""Noticing changes to a source, during a run or between two, after which a sync would send the wrong model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardload.checkpoint.adapters import check_plain_lora, without_adapters
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.core.torn import write_count
from shardload.errors import LayoutError, listing
from shardload.ranks.dtensors import local_tensor, unwrapped

_WATCHED_TENSORS, _WATCHED_VALUES = 32, 4096


class SourceWatch:
    """It notices another thread's step by version counters, and by samples, since fused optimizers count nothing."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._expected = self._writes()
        self._watched = _rows_to_watch(tensors)
        self._samples = self._sampled()

    def check(self) -> None:
        if self._writes() != self._expected or not all(map(torch.equal, self._sampled(), self._samples)):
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
        return sum(map(write_count, self._tensors))

    def _sampled(self) -> list[torch.Tensor]:
        return list(map(torch.cat, self._watched))


class AdapterWatch:
    """A sync merges only the LoRA layers that it was built with, and peft adds and removes layers in place."""

    def __init__(self, source: Checkpoint) -> None:
        state = source.state if isinstance(source, LiveCheckpoint) else None
        self._model = unwrapped(state) if isinstance(state, nn.Module) else None  # a state dict must not be kept alive
        self._built_with = self._layers()

    def check(self) -> None:
        before, now = _unmerged(self._built_with), _unmerged(self._layers())
        if changed := sorted({name for name, _ in before ^ now}):
            raise LayoutError(
                f"The source's {listing(changed, 3)} gained or lost an adapter since the sync was built. Build a new "
                "WeightSync."
            )
        for name, layer in now:
            check_plain_lora(name, layer)

    def _layers(self) -> dict[str, list[Any]]:
        return {} if self._model is None else without_adapters(self._model).layers


def _rows_to_watch(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Return the bytes at the start of some tensors, for each device. The last tensors are those of any adapters."""
    rows_by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors[:: -(1 + len(tensors) // _WATCHED_TENSORS)]:
        local = local_tensor(tensor)
        if type(local) is torch.Tensor and local.is_floating_point() and local.numel() and local.is_contiguous():
            rows_by_device.setdefault(local.device, []).append(local.view(-1)[:_WATCHED_VALUES].view(torch.uint8))
    return list(rows_by_device.values())


def _unmerged(layers_by_weight: dict[str, list[Any]]) -> set[tuple[str, Any]]:
    return {(name, layer) for name, layers in layers_by_weight.items() for layer in layers if not layer.merged}
