"""Noticing tensors that have moved. A sync would otherwise go on reading or writing the memory that they left."""

import gc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError, listing
from shardload.ranks.dtensors import is_dtensor


class MoveDetector:
    """Remembers where the tensors of one side of a sync are.

    `current` returns that side's tensors by name. Only those that share a storage with one of `used` are watched.
    """

    def __init__(self, side: str, current: Callable[[], Mapping[str, Any]], used: Iterable[torch.Tensor]) -> None:
        self._side = side
        self._current = current
        used_storages = {tensor.untyped_storage()._cdata for tensor in used}
        watched = {name: tensor for name, tensor in current().items() if _storage_of(tensor) in used_storages}
        self.tensors = list(watched.values())
        self._places = {name: _place_of(tensor) for name, tensor in watched.items()}
        self._parameters = _parameters_behind(watched)

    def check(self) -> None:
        current = self._current()
        moved = [name for name, place in self._places.items() if _place_of(current.get(name)) != place]
        moved += [name for name, parameter, storage in self._parameters if _storage_of(parameter) != storage]
        if moved:
            raise LayoutError(
                f"The {self._side}'s {listing(dict.fromkeys(moved), 3)} moved, or changed in shape or dtype, since the "
                "sync was built. Update tensors in place, or build a new WeightSync."
            )


def _parameters_behind(tensors: Mapping[str, Any]) -> list[tuple[str, nn.Parameter, int | None]]:
    """Return the parameters that share a storage with one of `tensors`, each with that one's name and the storage.

    A state dict's tensors are detached, and stay behind when a model moves. Only its parameters show the move.
    """
    names = {_storage_of(tensor): name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}
    if not names:
        return []
    parameters = []
    for candidate in gc.get_objects():
        # The type is tested first, since `isinstance` would wake any lazy proxy.
        if issubclass(type(candidate), torch.Tensor) and isinstance(candidate, nn.Parameter):
            storage = _storage_of(candidate)
            if storage in names:
                parameters.append((names[storage], candidate, storage))
    return parameters


def _local(tensor: Any) -> torch.Tensor | None:
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local if isinstance(local, torch.Tensor) and torch._C._has_storage(local) else None


def _storage_of(tensor: object) -> int | None:
    with torch._C.DisableTorchFunction():  # a lazy module's parameter would raise
        local = _local(tensor)
        return None if local is None else local.untyped_storage()._cdata


def _place_of(tensor: Any) -> object:
    """Return a key that changes if a tensor's memory, shape or dtype does."""
    local = _local(tensor)
    if local is None:
        return None
    memory = (_storage_of(local), local.data_ptr(), local.untyped_storage().nbytes())
    return memory, tensor.shape, local.shape, local.stride(), local.dtype
