"""A peft model as its base model's tensors, and the LoRA products that are added to boxes of them."""

import re
import sys
from typing import Any, NamedTuple

import torch
from torch import nn

from shardload.boxes import Box, as_slices
from shardload.errors import LayoutError
from shardload.ranks.dtensors import is_dtensor, unwrapped_name


class Factors(NamedTuple):
    """One adapter of a weight. `left @ right * scaling` has the weight's shape."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float
    rounds_first: bool
    """peft rounds the product to the weight's dtype before it adds it, except in a Linear layer."""

    def add_to(self, values: torch.Tensor, box: Box) -> None:
        *stack, rows, columns = as_slices(box)
        product = self.left[(*stack, rows)].float() @ self.right[(*stack, slice(None), columns)].float()
        product = product.mul_(self.scaling).to(self.left.dtype)
        values += product.to(values.dtype) if self.rounds_first else product


def without_adapters(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, list[Any]]]:
    """Return any model's tensors under the names that they have without peft, and the LoRA layers of each."""
    if "peft" not in sys.modules:
        return model.state_dict(keep_vars=True), {}
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    if isinstance(model, PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise LayoutError("A learned prompt is no part of the weights, so it cannot be merged into them.")
        model = model.get_base_model()
    layers: dict[str, list[Any]] = {}
    unused = []
    for path, module in ((unwrapped_name(f"{path}."), each) for path, each in model.named_modules()):
        if isinstance(module, BaseTunerLayer):
            _check_plain_lora(path, module)
            layers.setdefault(_base_name(path + getattr(module, "parameter_name", "weight")), []).append(module)
            unused.append(f"{path}lora_")
        elif isinstance(module, ModulesToSaveWrapper):
            copies = {name: f"modules_to_save.{name}" for name in module.modules_to_save}
            active = [] if module.disable_adapters else [copies[x] for x in module.active_adapters if x in copies]
            used = next(iter(active), "original_module")
            unused += (f"{path}{each}." for each in (*copies.values(), "original_module") if each != used)
    state, prefixes = model.state_dict(keep_vars=True), tuple(unused)
    return {_base_name(x): each for x, each in state.items() if not unwrapped_name(x).startswith(prefixes)}, layers


def factors_of(layer: Any) -> list[Factors]:
    """Return the adapters that a layer applies now. The ranks that share a DTensor must all call this."""
    names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    found = []
    for name in (each for each in names if each in layer.scaling):
        is_embedding = name in layer.lora_embedding_A
        pair = (layer.lora_embedding_B, layer.lora_embedding_A) if is_embedding else (layer.lora_B, layer.lora_A)
        up, down = (_whole(each[name] if is_embedding else each[name].weight) for each in pair)
        is_turned = is_embedding or layer.fan_in_fan_out
        if (experts := getattr(layer, "num_experts", 1)) > 1:
            up, down = up.reshape(len(up), -1, experts).permute(2, 0, 1), down.reshape(experts, -1, down.shape[-1])
            is_turned = not getattr(layer, "_did_swap_in_out_features", False)
        left, right = (down.mT, up.mT) if is_turned else (up, down)
        found.append(Factors(left, right, layer.scaling[name], is_embedding or hasattr(layer, "parameter_name")))
    return found


def _check_plain_lora(path: str, layer: Any) -> None:
    from peft.tuners.lora import layer as lora

    is_known = type(layer) in (lora.Linear, lora.Embedding, lora.ParamWrapper)
    if not is_known or layer.lora_variant or any(layer.lora_bias.values()):
        raise LayoutError(
            f"{path[:-1]} has an adapter that is not plain LoRA on a matrix, such as DoRA or one with a bias, so it "
            "cannot be merged on the way. Call merge_and_unload(), and pass the model that it returns."
        )


def _base_name(name: str) -> str:
    return re.sub(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.", "", name)


def _whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()
    return whole
