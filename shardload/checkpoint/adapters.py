"""A peft model as its base model's tensors, and the LoRA products that are added to boxes of them."""

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from shardload.boxes import Box, Region, as_slices
from shardload.errors import LayoutError
from shardload.ranks.dtensors import is_dtensor, region_of_tensor, unwrapped_name

_MERGE_FIRST = "Call merge_and_unload(), and pass the model that it returns."


class Factors(NamedTuple):
    """One adapter of a weight. `left @ right * scaling` has the weight's shape."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float
    rounds_first: bool
    """peft rounds the product to the weight's dtype before it adds it, except in a Linear layer."""

    def cut(self, region: Region) -> "Factors":
        """Return the factors of a region of the weight."""
        *stack, rows, columns = region
        left = region_of_tensor(self.left, (*stack, rows))
        right = region_of_tensor(self.right, (*stack, None, columns))
        return self._replace(left=left, right=right)

    def add_to(self, values: torch.Tensor, box: Box, weight_dtype: torch.dtype | None = None) -> None:
        """`weight_dtype` is the weight's own, where `values` are wider."""
        *stack, rows, columns = as_slices(box)
        product = self.left[(*stack, rows)].float() @ self.right[(*stack, slice(None), columns)].float()
        product = product.mul_(self.scaling).to(self.left.dtype)
        values += product.to(weight_dtype or values.dtype) if self.rounds_first else product


class Unadapted(NamedTuple):
    """Any model as it is without peft."""

    model: nn.Module
    layers: dict[str, list[Any]]
    """peft's layers, by the weight that they adapt."""
    unused: tuple[str, ...]
    """The prefixes of the names of the tensors that are no part of the base model."""

    def name_of(self, name: str) -> str | None:
        """Return a tensor's name without peft, or None if it is peft's own."""
        if not self.unused:
            return name
        return None if unwrapped_name(name).startswith(self.unused) else base_name(name)


def without_adapters(model: nn.Module, with_tuned_copies: bool = True) -> Unadapted:
    """Return a model as it is without peft.

    With `with_tuned_copies`, the active copy of one of `modules_to_save` stands for it. Otherwise the original does.
    """
    if "peft" not in sys.modules:
        return Unadapted(model, {}, ())
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    if isinstance(model, PeftModel):
        if model.active_peft_config.is_prompt_learning and with_tuned_copies:
            raise LayoutError("A learned prompt is no part of the weights, so it cannot be merged into them.")
        model = model.get_base_model()
    layers: dict[str, list[Any]] = {}
    unused: list[str] = []
    for path, module in model.named_modules():
        prefix = unwrapped_name(f"{path}.")
        if isinstance(module, BaseTunerLayer):
            weight_name = base_name(prefix + getattr(module, "parameter_name", "weight"))
            layers.setdefault(weight_name, []).append(module)
            children = (*module._modules, *module._parameters, *module._buffers)
            unused += [prefix + child for child in children if child != "base_layer"]
        elif isinstance(module, ModulesToSaveWrapper):
            unused += [f"{prefix}{child}." for child in _unused_copies(module, with_tuned_copies)]
    return Unadapted(model, layers, tuple(unused))


def _unused_copies(wrapper: Any, with_tuned_copies: bool) -> list[str]:
    """Return the paths of all copies of a wrapped module, except the one that stands for it."""
    paths = {name: f"modules_to_save.{name}" for name in wrapper.modules_to_save}
    active = []
    if with_tuned_copies and not wrapper.disable_adapters:
        active = [paths[name] for name in wrapper.active_adapters if name in paths]
    used = active[0] if active else "original_module"
    return [path for path in (*paths.values(), "original_module") if path != used]


def _whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()
    return whole


def factors_of(
    layer: Any, names: Iterable[str] | None = None, values: Callable[[Any], torch.Tensor] = _whole
) -> list[Factors]:
    """Return a layer's adapters, by default those that it applies now. Ranks that share a DTensor must all call it."""
    if names is None:
        names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    return [_adapter_factors(layer, name, values) for name in names if name in layer.scaling]


def _adapter_factors(layer: Any, name: str, values: Callable[[Any], torch.Tensor]) -> Factors:
    is_embedding = name in layer.lora_embedding_A
    if is_embedding:
        up, down = values(layer.lora_embedding_B[name]), values(layer.lora_embedding_A[name])
    else:
        up, down = values(layer.lora_B[name].weight), values(layer.lora_A[name].weight)
    is_transposed = is_embedding or layer.fan_in_fan_out
    if getattr(layer, "num_experts", 1) > 1:
        up = up.unflatten(1, (layer.r[name], -1)).permute(2, 0, 1)
        down = down.unflatten(0, (-1, layer.r[name]))
        is_transposed = not getattr(layer, "_did_swap_in_out_features", False)
    left, right = (down.mT, up.mT) if is_transposed else (up, down)
    return Factors(left, right, layer.scaling[name], rounds_first=is_embedding or hasattr(layer, "parameter_name"))


def check_plain_lora(name: str, layer: Any, advice: str = _MERGE_FIRST) -> None:
    from peft.tuners.lora import layer as lora

    is_known = type(layer) in (lora.Linear, lora.Embedding, lora.ParamWrapper)
    if not is_known or layer.lora_variant or any(layer.lora_bias.values()):
        raise LayoutError(
            f"{name} has an adapter that is not plain LoRA on a matrix, such as DoRA or one with a bias, so it "
            f"cannot be merged on the way. {advice}"
        )


def base_name(name: str) -> str:
    """Return a name without the modules that peft wraps around a layer."""
    return re.sub(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.", "", name)
