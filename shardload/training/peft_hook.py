"""Finding peft's wrappers around modules that are sharded or packed, as they are made."""

from functools import cache
from typing import Any

from torch import nn

from shardload.training import lora, parallel_lora


@cache
def watch_peft() -> None:
    """peft has no hook that works without the user's config. torch has one, for every module that gets a child."""
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(wrapper: Any, name: str, wrapped: Any) -> None:
    """A wrapper of peft's is given the module that it wraps before it makes its adapter."""
    if name not in ("base_layer", "original_module") or not type(wrapper).__module__.startswith("peft."):
        return
    base = wrapped.get_base_layer() if hasattr(wrapped, "get_base_layer") else wrapped
    if name == "original_module":
        parallel_lora.take_over_copies(wrapper, base)
    elif type(wrapper).__name__ == "ParamWrapper":
        lora.take_over(wrapper, base)
    else:
        parallel_lora.take_over(wrapper, base)
