"""Loading most experts without vLLM's Python, which takes longer for each tensor than reading it does.

vLLM loads a few experts of each layer, and what it does with them is traced. If that is only to copy one box of a
tensor into the expert's slot, the other experts' tensors are copied likewise. All else is still given to vLLM.
"""

import re
from collections.abc import Generator, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from shardload.deferred.block import LazyTensors, Trace
from shardload.deferred.tensor import UnreadTensor
from shardload.deferred.views import StridedView

NamedTensor = tuple[str, torch.Tensor]
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..+)")
_SHAPE = "weight_shape"
_ELSEWHERE = -1


class _Rule(NamedTuple):
    """How one tensor of an expert is loaded."""

    layer: Any
    view: StridedView
    """The box of the tensor."""
    place: StridedView
    """Where in the parameter's storage it goes, for slot 0."""
    slot_stride: int
    parameter: torch.Tensor


def with_experts_repeated(tensors: LazyTensors, model: torch.nn.Module) -> Iterator[NamedTensor]:
    """Yield the pairs that vLLM must see, and copy the others."""
    layers = [
        module for module in model.modules() if isinstance(module, RoutedExperts) and _treats_experts_alike(module)
    ]
    owners = {
        parameter.untyped_storage().data_ptr(): (layer, parameter.data)
        for layer in layers
        for parameter in layer.parameters(recurse=False)
        if getattr(getattr(parameter, "weight_loader", None), "__func__", None) is RoutedExperts.weight_loader
    }
    matched = ((_EXPERT.fullmatch(name) if layers else None, name, tensor) for name, tensor in tensors)
    for block, members in groupby(matched, lambda member: member[0] and member[0][1]):
        experts: dict[int, dict[str, NamedTensor]] = {}
        for match, name, tensor in members:
            if match is None:
                yield name, tensor
            else:
                experts.setdefault(int(match[2]), {})[match[3]] = name, tensor
        if block:
            yield from _load_layer(tensors, experts, _slots_of(layers[0]), owners)


def _treats_experts_alike(layer: Any) -> bool:
    """Redundant, substituted and fused shared experts each have rules of their own."""
    special = getattr(layer, "expert_substitution", None), layer.shared_expert_online_loader
    return special == (None, None) and not layer.moe_config.moe_parallel_config.enable_eplb


def _slots_of(layer: Any) -> list[int]:
    return [layer._map_global_expert_id_to_local_expert_id(expert) for expert in range(layer.moe_config.num_experts)]


def _load_layer(
    tensors: LazyTensors, experts: dict[int, dict[str, NamedTensor]], slots: list[int], owners: dict[int, Any]
) -> Generator[NamedTensor, None, None]:
    """`slots` are those that each expert is expected to have. The layer that the traces lead to must agree."""
    held = [expert for expert in experts if expert < len(slots) and slots[expert] != _ELSEWHERE]
    others = [expert for expert in experts if expert < len(slots) and slots[expert] == _ELSEWHERE]
    traces: dict[str, dict[int, Trace]] = {}
    for expert in dict.fromkeys([*held[:1], *held[-1:], *others[:1]]):
        for suffix, pair in experts[expert].items():
            with tensors._tracing(pair[1]) as traces.setdefault(suffix, {})[expert]:
                yield pair
    with torch._C.DisableTorchFunction():  # or looking at a destination would wait for its copy
        traced_rules = {suffix: _rule(by_expert, slots, owners) for suffix, by_expert in traces.items()}
        rules = {suffix: rule for suffix, rule in traced_rules.items() if rule}
    layers = {rule.layer for rule in rules.values()}
    layer = layers.pop() if len(layers) == 1 else None
    if layer is None or _slots_of(layer) != slots:
        rules = {}
    first = experts[held[0]] if rules else {}
    traced = {expert for by_expert in traces.values() for expert in by_expert}
    for expert, pairs in experts.items():
        if expert in traced:
            continue
        is_like = expert < len(slots) and pairs.keys() == first.keys()
        if not (is_like and all(_is_like(pair, first[suffix]) for suffix, pair in pairs.items())):
            yield from pairs.values()
            continue
        for suffix, (name, tensor) in pairs.items():
            if rule := rules.get(suffix):
                _repeat(rule, tensor, slots[expert])
            elif not suffix.endswith(_SHAPE):
                yield name, tensor
        traced.add(expert)
    if rules:
        _repeat_shapes(layer, slots[held[0]], [slots[expert] for expert in held if expert in traced])


def _rule(traces: dict[int, Trace], slots: list[int], owners: dict[int, Any]) -> _Rule | None:
    """Return the one rule that explains all that vLLM did with this tensor of each traced expert, or None."""
    rules = []
    for expert, trace in traces.items():
        if trace.did_more or len(trace.copies) != (slots[expert] != _ELSEWHERE):
            return None
        for dst, view in trace.copies:
            layer, parameter = owners.get(dst.untyped_storage().data_ptr(), (None, None))
            if parameter is None or dst.dtype != parameter.dtype:
                return None
            offset = int(dst.storage_offset()) - slots[expert] * parameter.stride(0)
            place = StridedView(dst.dtype, offset, tuple(dst.shape), dst.stride())
            rules.append(_Rule(layer, view, place, parameter.stride(0), parameter))
    agree = len(rules) == 2 and rules[0][:-1] == rules[1][:-1] and rules[0].parameter is rules[1].parameter
    return rules[0] if agree else None


def _is_like(pair: NamedTensor, traced: NamedTensor) -> bool:
    (name, tensor), (_, first) = pair, traced
    if name.endswith(_SHAPE):
        return tensor is first  # equal shapes share one tensor
    return type(tensor) is type(first) and (tensor.shape, tensor.dtype) == (first.shape, first.dtype)


def _repeat(rule: _Rule, tensor: torch.Tensor, slot: int) -> None:
    if slot != _ELSEWHERE:
        assert isinstance(tensor, UnreadTensor)
        place = rule.place._replace(offset=rule.place.offset + slot * rule.slot_stride)
        tensor.copy_box(rule.view, rule.parameter, place)


def _repeat_shapes(layer: Any, traced_slot: int, slots: list[int]) -> None:
    for name, parameter in layer.named_parameters(recurse=False):
        if name.endswith(_SHAPE):
            parameter.data[slots] = parameter.data[traced_slot].clone()
