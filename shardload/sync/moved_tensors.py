"""Noticing tensors that have moved. A sync would otherwise go on reading or writing the memory that they left."""

import gc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError, listing
from shardload.ranks.dtensors import is_dtensor


class TensorPlaces:
    """Watches those of the tensors that `current` returns by name whose storage one of `used` has."""

    def __init__(self, side: str, current: Callable[[], Mapping[str, Any]], used: Iterable[torch.Tensor]) -> None:
        self._side, self._current = side, current
        storages = {each.untyped_storage()._cdata for each in used}
        tensors = {name: each for name, each in current().items() if _storage_of(each) in storages}
        self._places = {name: _place_of(each) for name, each in tensors.items()}
        self.tensors = list(tensors.values())
        # A state dict's tensors are detached, and stay behind when a model moves. So their parameters are looked for.
        names = {_storage_of(each): name for name, each in tensors.items() if not isinstance(each, nn.Parameter)}
        everything = (each for each in (gc.get_objects() if names else ()) if issubclass(type(each), torch.Tensor))
        parameters = ((_storage_of(each), each) for each in everything if isinstance(each, nn.Parameter))
        self._owners = [(names[storage], each, storage) for storage, each in parameters if storage in names]

    def check(self) -> None:
        now = self._current()
        moved = [name for name, place in self._places.items() if _place_of(now.get(name)) != place]
        moved += (name for name, owner, storage in self._owners if _storage_of(owner) != storage)
        if moved:
            raise LayoutError(
                f"The {self._side}'s {listing(dict.fromkeys(moved), 3)} moved, or changed in shape or dtype, since the "
                "sync was built. Update tensors in place, or build a new WeightSync."
            )


def _local(tensor: Any) -> torch.Tensor | None:
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local if isinstance(local, torch.Tensor) and torch._C._has_storage(local) else None


def _storage_of(tensor: object) -> int | None:
    with torch._C.DisableTorchFunction():  # a lazy module's parameter would raise
        return None if (local := _local(tensor)) is None else local.untyped_storage()._cdata


def _place_of(tensor: Any) -> object:
    if (local := _local(tensor)) is None:
        return None
    memory = (_storage_of(local), local.data_ptr(), local.untyped_storage().nbytes())
    return memory, tensor.shape, local.shape, local.stride(), local.dtype
