"""The modules around some of Megatron's tensors. A sharded state dict, or an unwrapped chunk, does not lead to them."""

import gc
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError

_HOOKS = "remove_forward_pre_hook_handles"


class TensorOwners:
    """It asks the garbage collector once, and keeps no module alive."""

    def __init__(self, tensors: Collection[torch.Tensor], chunks: Iterable[Any]) -> None:
        held = {tensor.untyped_storage() for tensor in tensors if type(tensor) in (torch.Tensor, nn.Parameter)}
        unseen = {id(tensor) for tensor in tensors if type(tensor) is nn.Parameter}
        self.config: Any = None
        """The `TransformerConfig` of one of them."""
        wrappers = [chunk for chunk in chunks if hasattr(chunk, _HOOKS)]
        for candidate in gc.get_objects():
            unseen.discard(id(candidate))
            if not issubclass(type(candidate), nn.Module):  # `isinstance` would wake any lazy proxy
                continue
            attributes = vars(candidate)
            if self.config is None and hasattr(attributes.get("config"), "num_layers") and _holds(candidate, held):
                self.config = attributes["config"]
            if _HOOKS in attributes and _holds(candidate, held):
                wrappers.append(candidate)
        self.are_hidden = bool(unseen)
        """`gc.freeze` has hidden the parameters, and so any modules that have them."""
        self._wrappers = list(map(weakref.ref, wrappers))

    def check_gathered(self) -> None:
        """Refuse a model whose parameters the distributed optimizer gathers only in the next forward pass."""
        if any(getattr(wrapper(), _HOOKS, None) for wrapper in self._wrappers):
            raise LayoutError(
                "The Megatron model has overlap_param_gather, so after a step each rank has only its own share of the "
                "new values. Call disable_forward_pre_hook() on each chunk first, as before saving a checkpoint, and "
                "enable_forward_pre_hook() afterwards."
            )


def _holds(module: nn.Module, storages: Collection[torch.UntypedStorage]) -> bool:
    parameters = (parameter for parameter in module.parameters() if type(parameter) is nn.Parameter)
    return any(parameter.untyped_storage() in storages for parameter in parameters)
