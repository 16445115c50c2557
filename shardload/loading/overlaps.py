"""Refusing a load whose writes would land on each other, or on tensors that it has yet to read."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch

from shardload.errors import LayoutError

NamedTensor = tuple[str, torch.Tensor]


def check_apart(destinations: Sequence[NamedTensor], same_values: Callable[[int, int], bool]) -> None:
    """Raise if two destinations share memory, unless they are one view and `same_values` says that both agree."""
    for first, second in overlapping([tensor for _, tensor in destinations]):
        (one, view), (other, other_view) = destinations[first], destinations[second]
        if not (is_same_view(view, other_view) and same_values(first, second)):
            raise LayoutError(
                f"The destinations of {one} and {other} share memory, so one would be written over the other. "
                "Give each its own tensor, or views that do not overlap."
            )


def overlapping(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """Yield the positions of each two tensors that have a byte in common. Interleaved views have none."""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + _span(tensor), position)
        for position, tensor in enumerate(tensors)
        if tensor.numel() and not tensor.is_meta
    )
    reaching: list[tuple[str, int, int]] = []
    for device, start, stop, position in spans:
        reaching = [each for each in reaching if each[0] == device and each[1] > start]
        for _, _, earlier in reaching:
            if np.shares_memory(_addresses(tensors[earlier]), _addresses(tensors[position])):
                yield min(earlier, position), max(earlier, position)
        reaching.append((device, stop, position))


def is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    views = [(each.data_ptr(), each.dtype, each.squeeze().shape, each.squeeze().stride()) for each in (first, second)]
    return views[0] == views[1]


def _span(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """Return an array at the tensor's addresses. Nothing reads it, so the tensor may be on a GPU."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
