"""Finding which part of a DTensor this rank holds."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardload.boxes import Region, Runs, Shape, ceil_div, joined, narrowed, region_shape, whole
from shardload.errors import LayoutError

# What torch.compile and activation checkpointing put into parameter names.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = module.get_submodule("_orig_mod" if hasattr(module, "_orig_mod") else "module")
    return module


def is_dtensor(tensor: object) -> bool:
    # The module is slow to import, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_partial(tensor: Any) -> bool:
    """Return whether the local values are only terms of a pending reduction."""
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def local_tensor(tensor: Any) -> torch.Tensor:
    """Return the tensor that this rank holds, detached from autograd."""
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local.detach()


def local_of(tensor: Any) -> torch.Tensor | None:
    """Return the very tensor that has this rank's values, if there is one."""
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            return None
    return tensor if torch._C._has_storage(tensor) else None


def with_local_tensor(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the placements of `tensor`, whose part on this rank is `local`."""
    if not is_dtensor(tensor):
        return local
    if hasattr(tensor, "holding"):
        return tensor.holding(local)  # type: ignore[no-any-return]
    return type(tensor)(local, tensor._spec, requires_grad=False)  # type: ignore[no-any-return]


def local_region(name: str, tensor: Any) -> Region:
    """Return where this rank's part lies in the whole. A plain tensor is the whole."""
    region = whole(tuple(tensor.shape))
    if not is_dtensor(tensor):
        return region
    if irregular := getattr(tensor, "irregular", None):
        return irregular.region  # type: ignore[no-any-return]
    local = local_tensor(tensor)
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return tuple((range(0),) for _ in region) or ((range(0),),)
    region = placed_region(tuple(tensor.shape), tensor.placements, tensor.device_mesh.shape, coordinate)
    if region_shape(region) != tuple(local.shape) and (local.numel() or all(region_shape(region))):
        raise LayoutError(
            f"{name}: the placements {tensor.placements} of a {tuple(tensor.shape)} DTensor give this rank "
            f"{region_shape(region)}, but its local tensor is {tuple(local.shape)}. Shard it as "
            "`distribute_tensor` would."
        )
    return region


def placed_region(shape: Shape, placements: Sequence[Any], sizes: Sequence[int], coordinate: Sequence[int]) -> Region:
    """Return the part that some placements give one rank of a mesh."""
    region = whole(shape)
    for placement, parts, index in zip(placements, sizes, coordinate, strict=True):
        if (axis := getattr(placement, "dim", None)) is not None:
            # A strided shard first splits the axis into `split_factor` pieces, and takes a chunk of each.
            pieces = int(getattr(placement, "split_factor", 1))
            chunks = (_chunk(_chunk(region[axis], pieces, piece), parts, index) for piece in range(pieces))
            region = narrowed(region, axis, joined(run for chunk in chunks for run in chunk))
    return region


def region_of_tensor(tensor: torch.Tensor, region: Region | Sequence[Runs | None]) -> torch.Tensor:
    """Return a region of a whole tensor, as a view if it is one box. An axis with None stays whole."""
    for axis, runs in enumerate(region):
        parts = [tensor] if runs is None else [tensor.narrow(axis, run.start, len(run)) for run in runs]
        tensor = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
    return tensor


def _chunk(runs: Runs, parts: int, index: int) -> Runs:
    """Return one share as `torch.chunk` cuts them: full ones first, then a short one, then empty ones."""
    size = ceil_div(sum(map(len, runs)), parts)
    start = index * size
    taken = []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return joined(taken)
