"""Checks on the memory that a caller wants filled. The C kernel trusts whatever passes them."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from shardload.core.lazy import LazyTensor, lazy
from shardload.core.memory import advise_huge_pages
from shardload.core.quantized import QuantizedTensor
from shardload.errors import LayoutError, listing
from shardload.ranks.dtensors import is_dtensor
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile

Device = torch.device | str | int | None


def resolve_device(device: Device) -> torch.device:
    try:
        resolved = torch.empty(0, device="cpu" if device is None else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise LayoutError(f"The device {device!r} cannot be used here: {str(error).splitlines()[0]}") from None
    if resolved.type == "meta":
        raise LayoutError("The meta device holds no values. For shapes and dtypes alone, use plan_shard.")
    return resolved


def writable(name: str, tensor: object) -> torch.Tensor:
    """Return the tensor without autograd's guard on it, if each of its elements has memory of its own."""
    if not isinstance(tensor, torch.Tensor) or is_dtensor(tensor):
        raise LayoutError(f"The destination of {name} must be a plain tensor, not a {type(tensor).__name__}.")
    view = tensor.detach()
    if view.layout != torch.strided or view.is_meta or type(view) is not torch.Tensor or view.is_neg():
        raise LayoutError(f"The destination of {name} has no ordinary memory. Allocate it, as torch.empty does.")
    if view.numel() == 0:
        return view
    reach = 1
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride < reach:
            raise LayoutError(
                f"The destination of {name} overlaps itself (shape {tuple(view.shape)}, strides {view.stride()}). "
                "Pass a tensor that is not expanded."
            )
        reach += stride * (size - 1)
    if (view.storage_offset() + reach) * view.element_size() > view.untyped_storage().nbytes():
        raise LayoutError(f"The storage of the destination of {name} has been freed. Allocate it again.")
    advise_huge_pages(view)
    return view


class Write(NamedTuple):
    """A tensor that will be written, and what it gets, if that is known."""

    name: str
    tensor: torch.Tensor
    weight: QuantizedTensor | None = None
    extent: object = None
    """A key that is equal for writes that take the same elements of their weights."""


def check_apart(writes: Sequence[Write], same_values: Callable[[Any, Any], bool] = operator.is_) -> None:
    """Raise if two tensors share memory, unless they are one view and get the same values, as tied weights do."""
    for earlier, later in _overlapping([write.tensor for write in writes]):
        first, second = writes[earlier], writes[later]
        alike = _is_same_view(first.tensor, second.tensor) and first.extent == second.extent
        if not (alike and first.weight and second.weight and same_values(first.weight, second.weight)):
            raise LayoutError(
                f"The destinations of {first.name} and {second.name} share memory, so one would be written over the "
                "other. Give each its own tensor, or views that do not overlap."
            )


def check_sources(files: Iterable[File], copies: Iterable[tuple[list[Any], LazyTensor]]) -> None:
    """Raise if a copy would write over a source tensor that is read, unless each element goes back where it was."""
    read = []
    for file in files:
        local = file.local if isinstance(file, ScatteredFile) else file
        if isinstance(local, TensorFile):
            read.append((file, local.tensor))
    if not read:
        return
    written = [(tensor, src) for tensors, src in copies for tensor in tensors if torch.is_tensor(tensor)]
    all_tensors = [tensor for _, tensor in read] + [tensor for tensor, _ in written]
    for first, second in _overlapping(all_tensors):
        if not first < len(read) <= second:
            continue
        file, source = read[first]
        destination, src = written[second - len(read)]
        if not (_is_all_of(src, file) and _is_same_view(source, destination)):
            raise LayoutError(
                f"The destination of {listing((weight.name for weight in src.sources), 2)} shares memory with the "
                f"source's {file.name}, which would be overwritten before it is read. Clone one of them."
            )


def _is_all_of(src: LazyTensor, file: File) -> bool:
    """Return whether `src` is just what this rank holds of the weight that `file` is a part of."""
    if not src.sources:
        return False
    weight = src.sources[0]
    if not any(part.file is file for part in weight.parts.values()):
        return False
    return src.pieces == lazy(weight, getattr(file, "region", None)).pieces


def _overlapping(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """Yield the positions of each two tensors that have a byte in common. Interleaved views have none."""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + span_of(tensor), position)
        for position, tensor in enumerate(tensors)
        if tensor.numel() and not tensor.is_meta
    )
    for _, on_one_device in groupby(spans, operator.itemgetter(0)):
        reaching: list[tuple[int, int]] = []  # the earlier tensors that end after this one starts
        for _, start, stop, position in on_one_device:
            reaching = [(end, earlier) for end, earlier in reaching if end > start]
            for _, earlier in reaching:
                if share_memory(tensors[earlier], tensors[position]):
                    yield min(earlier, position), max(earlier, position)
            reaching.append((stop, position))


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.data_ptr(), first.dtype) != (second.data_ptr(), second.dtype):
        return False
    first, second = first.squeeze(), second.squeeze()
    return first.shape == second.shape and first.stride() == second.stride()


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return np.shares_memory(_addresses(first), _addresses(second))


def span_of(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first to its last."""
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
