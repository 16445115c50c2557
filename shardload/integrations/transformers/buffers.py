"""Buffers that no checkpoint stores, such as rotary frequencies, for a transformers model built on meta."""

from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError
from shardload.integrations.matching import is_transformers_model
from shardload.integrations.slots import Slot, materialise


def recompute_buffers(model: nn.Module, slots: list[Slot], device: torch.device) -> None:
    """As transformers does it: by the initialiser of the nearest model above each. Run this before loading."""
    materialise([[slot] for slot in slots], device)
    floats = [slot for slot in slots if slot.tensor.is_floating_point()]
    for slot in floats:
        slot.tensor.fill_(torch.nan)
    holders = {id(slot.holder) for slot in slots}

    def visit(module: nn.Module, owner: Any) -> None:
        owner = module if is_transformers_model(module) else owner
        if id(module._buffers) in holders:
            owner._init_weights(module)
        for child in module.children():
            visit(child, owner)

    if slots:
        with torch.no_grad():
            visit(model, model)
    for slot in floats:
        if slot.tensor.isnan().any():
            raise LayoutError(
                f"{slot.name} is a buffer on the meta device that is neither stored nor recomputed by the model. "
                "Build the model with accelerate's init_empty_weights(include_buffers=False)."
            )
