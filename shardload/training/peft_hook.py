"""Finding peft's wrappers around modules that are sharded or packed, or of a known revision, as they are made."""

from functools import cache
from typing import Any

from torch import nn

from shardload.training import lora, parallel_lora

_REVISION = "_shardload_revision"


@cache
def watch_peft() -> None:
    """peft has no hook that works without the user's config. torch has one, for every module that gets a child."""
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def record_revision(model: Any, revision: str) -> None:
    """Make the model's adapters name this revision of it. peft would leave it out, and so name the newest."""
    setattr(model, _REVISION, revision)
    watch_peft()


def _on_new_child(wrapper: Any, name: str, wrapped: Any) -> None:
    """A wrapper of peft's is given the module that it wraps before it makes its adapter."""
    if name not in ("base_layer", "original_module", "base_model") or not type(wrapper).__module__.startswith("peft."):
        return
    if vars(wrapper).get("_is_replica"):  # DataParallel has copied it, and gives it its parameters later
        lora.bind_replica(wrapper)
        return
    if name == "base_model":
        _name_revision(wrapped)
        return
    base = wrapped.get_base_layer() if hasattr(wrapped, "get_base_layer") else wrapped
    if name == "original_module":
        parallel_lora.take_over_copies(wrapper, base)
    elif type(wrapper).__name__ == "ParamWrapper":
        lora.take_over(wrapper, base)
    else:
        parallel_lora.take_over(wrapper, base)


def _name_revision(tuner: Any) -> None:
    """A PeftModel is given its tuner, which has the model and the adapters' configs."""
    revision = getattr(getattr(tuner, "model", None), _REVISION, None)
    if revision is not None:
        for config in tuner.peft_config.values():
            config.revision = config.revision or revision
