"""The entries of a module or a state dict that a checkpoint should fill, and memory for those on the meta device."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardload.boxes import Region, Shape
from shardload.checkpoint.adapters import Factors, without_adapters
from shardload.core.compile import Copy
from shardload.core.destinations import resolve_device
from shardload.core.lazy import LazyTensor
from shardload.core.memory import allocate
from shardload.errors import LayoutError
from shardload.ranks.dtensors import (
    is_dtensor,
    is_partial,
    local_region,
    local_tensor,
    unwrapped,
    unwrapped_name,
    with_local_tensor,
)
from shardload.sharding.shard import Unpickled


class PackedModule(ABC):
    """A module that keeps some weights packed. It lists them as meta tensors in `placeholders`."""

    placeholders: dict[str, torch.Tensor]
    regions: dict[str, Region]
    """This rank's part of each."""
    merged: dict[str, list[Factors]]
    """LoRA adapters that peft has merged. They stay apart, since rounding them into the bytes would lose them."""
    whole_bytes: dict[str, int]
    """The size of each in its present format, over all ranks. One that has no memory yet is left out."""
    origin: Unpickled[Any] = Unpickled(None)
    """The checkpoint whose format it has, and the rules that it was loaded with."""

    @abstractmethod
    def check_in_reach(self) -> None:
        """Raise if the packed bytes are not all on this rank."""

    @abstractmethod
    def bytes_for(self, whole: LazyTensor) -> int:
        """Return the size, over all ranks, that a weight would have in the format of these values."""

    @abstractmethod
    def allocate_packed(self, key: str, whole: LazyTensor, device: torch.device) -> list[Copy]:
        """Allocate this rank's part of the weight `key`, and return the copies that fill it."""


@dataclass
class StateEntry:
    """A parameter or buffer of the destination, under one of its names."""

    name: str
    holder: Mapping[str, Any]
    key: str
    shape: Shape
    """The shape of the whole tensor, of which this rank holds `region`."""
    region: Region
    persistent: bool = True
    packed_in: PackedModule | None = None

    @property
    def tensor(self) -> torch.Tensor:
        return self.holder[self.key]  # type: ignore[no-any-return]

    @property
    def local(self) -> torch.Tensor:
        return local_tensor(self.tensor)

    @property
    def identity(self) -> object:
        """A key that is equal for entries that are tied."""
        local = self.local
        return (local.untyped_storage()._cdata, local.storage_offset(), local.stride(), local.dtype, self.region)


def base_model_of(module: nn.Module) -> nn.Module:
    """Return the model inside the wrappers of DDP, torch.compile and peft."""
    return without_adapters(unwrapped(module), with_tuned_copies=False).model


def entries_of(destination: nn.Module | Mapping[str, Any]) -> dict[str, StateEntry]:
    if isinstance(destination, Mapping):
        tensors = [key for key, held in destination.items() if isinstance(held, torch.Tensor)]
        if strays := [key for key in tensors if not isinstance(key, str)]:
            raise LayoutError(f"The keys of `destination` must be the names of weights, not {strays[0]!r}.")
        given = [_entry(key, destination, key) for key in tensors]
        return {entry.name: entry for entry in given}
    # After a forward pass FSDP may show gathered copies, and writing those would be lost.
    for module in fsdp_modules(destination):
        module.reshard()
    entries, base = {}, without_adapters(destination, with_tuned_copies=False)
    for name, layers in base.layers.items():
        if any(layer.merged for layer in layers):
            raise LayoutError(
                f"An adapter is merged into {name}, and new values would drop it. Call unmerge_adapter()."
            )
    for path, module in base.model.named_modules(remove_duplicate=False):
        placeholders = {}
        if isinstance(module, PackedModule):
            module.check_in_reach()
            placeholders = module.placeholders
        for holder in (module._parameters, module._buffers, placeholders):
            for key, tensor in holder.items():
                if tensor is None:
                    continue
                own = f"{path}.{key}".lstrip(".")
                # No checkpoint fills peft's own tensors. Those on the meta device are reported as missing.
                if (unadapted := base.name_of(own)) is None and not holder[key].is_meta:
                    continue
                entry = _entry(unadapted or own, holder, key)
                entry.persistent = key not in module._non_persistent_buffers_set
                if isinstance(module, PackedModule) and holder is placeholders:
                    entry.packed_in, entry.region = module, module.regions[key]
                entries[entry.name] = entry
    return entries


def _entry(name: str, holder: Mapping[str, Any], key: str) -> StateEntry:
    tensor = holder[key]
    if is_partial(tensor):
        raise LayoutError(f"{name} is a DTensor with a Partial placement, which holds no values of its own.")
    if tensor.is_meta and not isinstance(holder, MutableMapping):
        raise LayoutError(f"{name} is on the meta device, and its mapping is read-only. Pass a dict or the module.")
    return StateEntry(unwrapped_name(name), holder, key, tuple(tensor.shape), local_region(name, tensor))


def materialise(groups: list[list[StateEntry]], device: torch.device) -> None:
    """Give each group of meta entries one new, uninitialised tensor. A DTensor goes to its mesh's device."""
    by_device: dict[torch.device, list[list[StateEntry]]] = {}
    for group in groups:
        tensor: Any = group[0].tensor
        on_mesh = is_dtensor(tensor) and tensor.device_mesh.device_type != device.type
        by_device.setdefault(resolve_device(tensor.device_mesh.device_type) if on_mesh else device, []).append(group)
    for where, placed in by_device.items():
        specs = [(tuple(group[0].local.shape), group[0].local.dtype) for group in placed]
        for group, local in zip(placed, allocate(specs, where), strict=True):
            old = group[0].tensor
            new = with_local_tensor(old, local)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, requires_grad=old.requires_grad)
            vars(new).update(vars(old))  # engines hang their own attributes on parameters
            for entry in group:
                entry.holder[entry.key] = new  # type: ignore[index]


def adopt_new_parameters(destination: nn.Module) -> None:
    """FSDP keeps its own, padded, view of each shard, which it rebuilds when a module is converted."""
    for module in fsdp_modules(destination):
        module._apply(lambda tensor: tensor, recurse=False)


def fsdp_modules(root: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [] if fsdp is None else [module for module in root.modules() if isinstance(module, fsdp.FSDPModule)]
