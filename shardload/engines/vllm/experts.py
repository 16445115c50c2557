"""Loading most experts without vLLM's Python, which takes longer for each tensor than reading it does.

vLLM loads a few experts of each layer, and what it does with them is traced. If that is only to copy one box of a
tensor into the expert's slot, the other experts' tensors are copied likewise. Where experts are stored apart, vLLM is
not even shown those. Where they are stacked, it is its `weight_loader` that is spared.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from shardload.deferred.block import LazyTensors
from shardload.deferred.patterns import ELSEWHERE, Pattern, Trace
from shardload.deferred.sources import Known
from shardload.engines.forms import ShownTensor
from shardload.engines.loading import Pairs
from shardload.engines.repeating import Repeater
from shardload.engines.storages import address_of

_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..+)")
_SHAPE = "weight_shape"

_Expert = dict[str, ShownTensor]
"""An expert's tensors, by what follows its number in their names."""
_Storages = dict[int, tuple[Any, torch.Tensor]]
"""The layer and the parameter that have the storage at each address."""


@contextmanager
def experts_repeated(tensors: LazyTensors, layers: list[Any]) -> Iterator[Pairs]:
    """Yield the pairs that vLLM must see."""
    layers, repeater = list(filter(_treats_experts_alike, layers)), Repeater(tensors)
    owners: _Storages = {}
    usual_loaders = []
    with torch._C.DisableTorchFunction():
        slots = {layer: _slots_of(layer) for layer in layers}
        for layer in layers:
            for parameter in layer.parameters(recurse=False):
                load = getattr(parameter, "weight_loader", None)
                if load == layer.weight_loader and load.__func__ is RoutedExperts.weight_loader:
                    owners[address_of(parameter)] = layer, parameter.data
                    usual_loaders.append((parameter, load))
                    parameter.weight_loader = repeater.stand_in(load, slots[layer])
    try:
        yield _without_like_experts(tensors, slots, owners) if layers else tensors
    finally:
        for parameter, load in usual_loaders:
            parameter.weight_loader = load


def _treats_experts_alike(layer: Any) -> bool:
    """Redundant, substituted and fused shared experts each have rules of their own."""
    special = getattr(layer, "expert_substitution", None), layer.shared_expert_online_loader
    return special == (None, None) and not layer.moe_config.moe_parallel_config.enable_eplb


def _slots_of(layer: Any) -> dict[int, int]:
    experts = range(layer.moe_config.num_experts)
    return {expert: layer._map_global_expert_id_to_local_expert_id(expert) for expert in experts}


def _without_like_experts(tensors: LazyTensors, slots: dict[Any, dict[int, int]], owners: _Storages) -> Pairs:
    block, experts = None, dict[int, _Expert]()
    for source in tensors._remaining:
        match = _EXPERT.fullmatch(source.name)
        own_block, number, suffix = match.groups() if match else (None, "", "")
        if own_block != block:
            if experts:
                yield from _load_layer(tensors, experts, slots, owners)
            block, experts = own_block, {}
        if match:
            experts.setdefault(int(number), {})[suffix] = source
        else:
            yield tensors._pair(source)
    if experts:
        yield from _load_layer(tensors, experts, slots, owners)


def _load_layer(
    tensors: LazyTensors, experts: dict[int, _Expert], slots_by_layer: dict[Any, dict[int, int]], owners: _Storages
) -> Pairs:
    """Experts are expected in the slots that they have in the first layer. The layer that is traced must agree."""
    slots = next(iter(slots_by_layer.values()))
    held = [expert for expert in experts if slots.get(expert, ELSEWHERE) != ELSEWHERE]
    others = [expert for expert in experts if slots.get(expert) == ELSEWHERE]
    traced = dict.fromkeys([*held[:1], *held[-1:], *others[:1]])
    traces: dict[str, dict[int, Trace]] = {}
    for expert in traced:
        for suffix, source in experts[expert].items():
            pair = tensors._pair(source)
            with tensors._tracing(pair[1]) as trace:
                traces.setdefault(suffix, {})[slots[expert]] = trace
                yield pair
    layer, patterns = _patterns(traces, owners)
    if slots_by_layer.get(layer) != slots:
        patterns = {}
    first_form = _form_of(experts[held[0]]) if patterns else None
    repeat, repeated_slots = tensors._queue.repeat, []
    for expert, sources in experts.items():
        if expert in traced:
            continue
        if not (patterns and expert in slots and _form_of(sources) == first_form):
            yield from map(tensors._pair, sources.values())
            continue
        slot = slots[expert]
        for suffix, source in sources.items():
            pattern = patterns.get(suffix)
            if pattern is None or isinstance(source, Known):
                is_done = suffix.endswith(_SHAPE)
            else:
                is_done = slot == ELSEWHERE or repeat(pattern, slot, source)
            if not is_done:
                yield tensors._pair(source)
        if slot != ELSEWHERE:
            repeated_slots.append(slot)
    if repeated_slots:
        _repeat_shapes(layer, slots[held[0]], repeated_slots)


def _patterns(traces: dict[str, dict[int, Trace]], owners: _Storages) -> tuple[Any, dict[str, Pattern]]:
    """Return the one layer that the traces lead to, and the pattern of each suffix that has one."""
    layers, patterns = set(), {}
    for suffix, by_slot in traces.items():
        held = {slot: trace for slot, trace in by_slot.items() if slot != ELSEWHERE}
        destinations = [dst for trace in held.values() for dst, _ in trace.copies]
        if not destinations or not by_slot.get(ELSEWHERE, Trace()).did_nothing:
            continue
        with torch._C.DisableTorchFunction():  # or looking at a destination would wait for its copy
            layer, parameter = owners.get(address_of(destinations[0]), (None, None))
        if parameter is not None and len(held) > 1 and (pattern := Pattern.of(held, parameter)):
            layers.add(layer)
            patterns[suffix] = pattern
    return (layers.pop(), patterns) if len(layers) == 1 else (None, {})


def _form_of(expert: _Expert) -> object:
    """Return a key that is equal for experts that vLLM cannot tell apart. Equal shapes share one tensor."""
    form: list[object] = []
    for suffix, source in expert.items():
        if suffix.endswith(_SHAPE):
            form.append((suffix, id(getattr(source, "values", source))))
        else:
            form.append((suffix, source.dtype, source.shape))
    return form


def _repeat_shapes(layer: Any, traced_slot: int, slots: list[int]) -> None:
    for name, parameter in layer.named_parameters(recurse=False):
        if name.endswith(_SHAPE):
            parameter.data[np.array(slots)] = parameter.data[traced_slot].clone()
