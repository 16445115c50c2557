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
        left, right = region_of_tensor(self.left, (*stack, rows)), region_of_tensor(self.right, (*stack, None, columns))
        return self._replace(left=left, right=right)

    def add_to(self, values: torch.Tensor, box: Box) -> None:
        *stack, rows, columns = as_slices(box)
        product = self.left[(*stack, rows)].float() @ self.right[(*stack, slice(None), columns)].float()
        product = product.mul_(self.scaling).to(self.left.dtype)
        values += product.to(values.dtype) if self.rounds_first else product


class Unadapted(NamedTuple):
    """Any model as it is without peft."""

    model: nn.Module
    layers: dict[str, list[Any]]
    """peft's layers, by the weight that they adapt."""
    unused: tuple[str, ...]
    """How the names start of the tensors that are no part of the base model."""

    def name_of(self, name: str) -> str | None:
        """Return a tensor's name without peft, or None if it is peft's own."""
        return None if unwrapped_name(name).startswith(self.unused) else base_name(name) if self.unused else name


def without_adapters(model: nn.Module, with_tuned_copies: bool = True) -> Unadapted:
    """`with_tuned_copies` says whether the active copy of one of `modules_to_save` stands for it, or the original."""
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
    for path, module in ((unwrapped_name(f"{path}."), each) for path, each in model.named_modules()):
        if isinstance(module, BaseTunerLayer):
            layers.setdefault(base_name(path + getattr(module, "parameter_name", "weight")), []).append(module)
            own = (*module._modules, *module._parameters, *module._buffers)
            unused += (path + each for each in own if each != "base_layer")
        elif isinstance(module, ModulesToSaveWrapper):
            copies = {name: f"modules_to_save.{name}" for name in module.modules_to_save}
            active = module.active_adapters if with_tuned_copies and not module.disable_adapters else []
            used = next((copies[name] for name in active if name in copies), "original_module")
            unused += (f"{path}{each}." for each in (*copies.values(), "original_module") if each != used)
    return Unadapted(model, layers, tuple(unused))


def _whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()
    return whole


def factors_of(
    layer: Any, names: Iterable[str] | None = None, values: Callable[[Any], torch.Tensor] = _whole
) -> list[Factors]:
    """Return a layer's adapters, by default those that it applies now. Ranks that share a DTensor must all call it."""
    if names is None:
        names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    found = []
    for name in (each for each in names if each in layer.scaling):
        is_embedding = name in layer.lora_embedding_A
        pair = (layer.lora_embedding_B, layer.lora_embedding_A) if is_embedding else (layer.lora_B, layer.lora_A)
        up, down = (values(each[name] if is_embedding else each[name].weight) for each in pair)
        is_turned = is_embedding or layer.fan_in_fan_out
        if getattr(layer, "num_experts", 1) > 1:
            up, down = up.unflatten(1, (layer.r[name], -1)).permute(2, 0, 1), down.unflatten(0, (-1, layer.r[name]))
            is_turned = not getattr(layer, "_did_swap_in_out_features", False)
        left, right = (down.mT, up.mT) if is_turned else (up, down)
        found.append(Factors(left, right, layer.scaling[name], is_embedding or hasattr(layer, "parameter_name")))
    return found


def check_plain_lora(name: str, layer: Any) -> None:
    from peft.tuners.lora import layer as lora

    is_known = type(layer) in (lora.Linear, lora.Embedding, lora.ParamWrapper)
    if not is_known or layer.lora_variant or any(layer.lora_bias.values()):
        raise LayoutError(
            f"{name} has an adapter that is not plain LoRA on a matrix, such as DoRA or one with a bias, so it "
            "cannot be merged on the way. Call merge_and_unload(), and pass the model that it returns."
        )


def base_name(name: str) -> str:
    return re.sub(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.", "", name)
