"""Checks on the memory that a caller wants filled. The C kernel trusts whatever passes them."""

import torch

from shardload.errors import LayoutError
from shardload.loading.memory import advise_huge_pages
from shardload.ranks.dtensors import is_dtensor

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
    """The tensor without autograd's guard on it, if each of its elements has memory of its own."""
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
