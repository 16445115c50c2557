"""What a rank holds in memory: a state dict, a module, or a Megatron model's slices."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardload.checkpoint.adapters import base_name, check_plain_lora, without_adapters
from shardload.checkpoint.computed import ComputedWeight
from shardload.checkpoint.state_dicts import tensors_in
from shardload.ranks.dtensors import local_tensor, unwrapped, unwrapped_name
from shardload.ranks.local_slices import LocalSlice, SlicedState

State = Mapping[str, Any] | nn.Module | SlicedState
SlicesByName = Mapping[str, list[LocalSlice]]


def tensors_of(state: State) -> dict[str, torch.Tensor]:
    """Return the tensors, under the names that they have without peft and without training wrappers."""
    if isinstance(state, SlicedState):
        return dict(state.current())
    if isinstance(state, nn.Module):
        base = without_adapters(unwrapped(state))
        state_dict = {}
        for name, tensor in base.model.state_dict(keep_vars=True).items():
            plain_name = base.name_of(name)
            if plain_name is not None:
                state_dict[plain_name] = tensor
        state = state_dict
    return {unwrapped_name(name): tensor for name, tensor in tensors_in(state).items()}


def slices_of(state: State, tensors: Mapping[str, torch.Tensor]) -> SlicesByName:
    """Return this rank's slices of each weight that is in its tensors."""
    if not isinstance(state, SlicedState):
        return {name: [LocalSlice.of(name, tensor)] for name, tensor in tensors.items()}
    slices: dict[str, list[LocalSlice]] = {}
    for local_slice in state.slices:
        slices.setdefault(local_slice.name, []).append(local_slice)
    return slices


def is_plain(slices: list[LocalSlice], tensors: Mapping[str, torch.Tensor]) -> bool:
    """Return whether this rank's part of a weight is one view of its memory. A stack's slots may be out of order."""
    return len(slices) == 1 and not slices[0].added and not getattr(tensors[slices[0].holder], "irregular", None)


def places_of(state: State, tensors: Mapping[str, torch.Tensor]) -> object:
    """Return what changes when a tensor is replaced or moved, or an adapter comes or goes."""
    layers = without_adapters(unwrapped(state)).layers if isinstance(state, nn.Module) else {}
    return {name: (local_tensor(tensor).data_ptr(), tensor.shape) for name, tensor in tensors.items()}, layers


def computed_weights(
    state: State, slices: SlicesByName, tensors: Mapping[str, torch.Tensor]
) -> dict[str, ComputedWeight]:
    found = {name: ComputedWeight.of_slices(own, tensors) for name, own in slices.items() if not is_plain(own, tensors)}
    if not isinstance(state, nn.Module):
        return found
    base = without_adapters(unwrapped(state))
    for path, module in base.model.named_modules():
        if hasattr(type(module), "decoded_stacks"):
            for key, stack in module.decoded_stacks().items():
                found[base_name(unwrapped_name(f"{path}.{key}"))] = stack
    for name, layers in base.layers.items():
        for layer in layers:
            check_plain_lora(name, layer)
        found[name] = found.get(name) or ComputedWeight.of(name, tensors[name])
        found[name].layers = layers
    return found
