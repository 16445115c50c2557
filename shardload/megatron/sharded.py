"""Recognising a live Megatron model, and listing its sharded tensors. Their attributes are all that is relied on."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardload.megatron.keys import is_weights_key
from shardload.megatron.settings import settings_in


def is_megatron(state: Any) -> bool:
    """Return whether this is a Megatron model, a list of its chunks, or what `sharded_state_dict()` gave for those."""
    if type(state) in (list, tuple, nn.ModuleList):
        return len(state) > 0 and is_megatron(state[0])
    if isinstance(state, Mapping):
        return any(
            not torch.is_tensor(entry) and (_is_sharded(entry) or is_megatron(entry)) for entry in state.values()
        )
    return hasattr(_unwrapped(state), "sharded_state_dict") or _is_sharded(state)


def chunks_of(state: object) -> list[Any]:
    """Return the chunks, as they were passed. A sharded state dict has none."""
    members = list(state) if isinstance(state, list | tuple | nn.ModuleList) else [state]
    return [member for member in members if hasattr(_unwrapped(member), "sharded_state_dict")]


def sharded_entries(state: object) -> list[Any]:
    """Return the `ShardedTensor`s and factories of the model's weights. A few modules gather, so all ranks must."""
    return [entry for entry in _leaves(state) if is_weights_key(entry.key)]


def built(entry: Any) -> list[Any]:
    """Return the `ShardedTensor`s of one entry."""
    return list(_leaves(entry.build())) if hasattr(entry, "build") else [entry]


def settings_of(chunk: object) -> dict[str, Any]:
    """The rotary settings are the model's own, and not its config's."""
    model = _unwrapped(chunk)
    rotary = settings_in({name: getattr(model, name, None) for name in ("rotary_base", "rotary_percent")})
    return rotary | settings_in(getattr(model, "config", None))


def _unwrapped(model: object) -> Any:
    while (inner := getattr(model, "module", None)) is not None and inner is not model:
        model = inner
    return model


def _is_sharded(entry: object) -> bool:
    """Return True for a `ShardedTensor` or a factory of them, and False for a `ShardedObject`."""
    return hasattr(entry, "key") and any(hasattr(entry, name) for name in ("build", "prepend_axis_num", "local_shape"))


def _leaves(state: object) -> Iterator[Any]:
    """Chunks number their layers alike, so their dicts are never merged."""
    if isinstance(state, Mapping | list | tuple | nn.ModuleList):
        for member in state.values() if isinstance(state, Mapping) else state:
            yield from _leaves(member)
    elif _is_sharded(state):
        yield state
    elif hasattr(model := _unwrapped(state), "sharded_state_dict"):
        group = getattr(getattr(model, "pg_collection", None), "dp_cp", None)
        yield from _leaves(model.sharded_state_dict(**({"metadata": {"dp_cp_group": group}} if group else {})))
