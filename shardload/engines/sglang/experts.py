"""Loading most experts without SGLang's Python for each tensor. SGLang still chooses their slots."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from shardload.deferred.block import LazyTensors
from shardload.engines.repeating import Repeater


@contextmanager
def experts_repeated(tensors: LazyTensors, model: torch.nn.Module) -> Iterator[None]:
    layers: list[Any] = [module for module in model.modules() if _loads_as_usual(module)]
    repeater = Repeater(tensors)
    for layer in layers:
        routed = range(layer._num_local_routed)  # the fused shared experts follow, and have rules of their own
        layer._weight_loader_impl = repeater.stand_in(layer._weight_loader_impl, {slot: slot for slot in routed})
    try:
        yield
    finally:
        for layer in layers:
            del layer._weight_loader_impl


def _loads_as_usual(module: Any) -> bool:
    if not isinstance(module, FusedMoE):
        return False
    return getattr(module._weight_loader_impl, "__func__", None) is FusedMoE._weight_loader_impl
