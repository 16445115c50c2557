"""peft's adapters on the dense layers of a sharded model.

peft shards plain LoRA on the common kinds of layer. But it knows neither repeated KV heads nor whole layers that feed
cut ones, and DoRA and initialisers such as PiSSA compute on a whole weight. So each of peft's wrappers in such a model
gets the methods below in place of its own.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError
from shardload.models.private_names import require_names
from shardload.models.saved_adapter import PLAIN_INITIALISATIONS
from shardload.models.swapping import swapped
from shardload.ranks.dtensors import is_dtensor, local_region, local_tensor, region_of_tensor
from shardload.training.autograd import FanOut
from shardload.training.forwards import share_forward
from shardload.training.region_dtensor import RegionDTensor
from shardload.training.replicas import is_shared, share_again

_SUMMED_FACTORS = {"mla_kv_a_proj": ("lora_B",), "replicated_with_grad_allreduce": ("lora_A", "lora_B")}
"""transformers' styles that leave a layer whole and sum its gradients, and the factors that must do the same."""
_KNOWN_PARTS = ("base_layer", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")


def take_over(wrapper: Any, base: Any) -> None:
    weight = getattr(base, "_parameters", {}).get("weight")
    is_sharded = isinstance(weight, RegionDTensor)
    if not is_sharded and not is_shared(weight):
        return
    from peft.tuners.lora import layer

    if type(wrapper) in (layer.Linear, layer.Embedding):
        require_names("peft", type(wrapper), ["update_layer"])
        vars(wrapper).update(update_layer=partial(_add, wrapper))
    elif is_sharded or _style_of(base) in _SUMMED_FACTORS:
        raise LayoutError(
            f"peft's {type(wrapper).__module__.split('.')[2]} cannot adapt a {type(base).__name__} under tp. "
            "Use LoRA, DoRA and modules_to_save, or a layout with tp=1."
        )


def take_over_copies(wrapper: Any, original: Any) -> None:
    """With `ensure_weight_tying`, peft puts a plain Linear in place of a head's copy."""
    is_sharded_head = isinstance(original, nn.Linear) and isinstance(original.weight, RegionDTensor)
    if is_sharded_head and type(wrapper).__name__ == "ModulesToSaveWrapper":
        require_names("peft", type(wrapper), ["update"])
        vars(wrapper).update(update=partial(_add_copy, wrapper))


def _add_copy(wrapper: Any, *args: Any, **options: Any) -> None:
    type(wrapper).update(wrapper, *args, **options)
    original = wrapper.original_module
    for copy in wrapper.modules_to_save.values():
        copy.in_features, copy.out_features = original.in_features, original.out_features
        share_forward(original, copy)


def _add(wrapper: Any, name: str, *args: Any, config: Any, **options: Any) -> None:
    base = wrapper.get_base_layer()
    is_sharded = isinstance(base.weight, RegionDTensor)
    rewrites = config.init_lora_weights not in PLAIN_INITIALISATIONS
    if is_sharded and config.use_dora and not isinstance(base, nn.Linear):
        raise LayoutError("use_dora cannot adapt an embedding that tp has cut. Leave it out of target_modules.")
    if config.use_dora and _style_of(base) in _SUMMED_FACTORS:
        raise LayoutError(f"use_dora cannot adapt {options['target_name']} under tp. Leave it out of target_modules.")
    repeats_heads = is_sharded and base.weight.device_mesh.ndim > 1
    if repeats_heads:
        base._hf_tp_plan = "colwise_gather_output"  # peft then leaves both factors whole
    with ExitStack() as stack:
        if is_sharded and (rewrites or config.use_dora or config.init_lora_weights == "orthogonal"):
            stack.enter_context(_gathered(base))
        type(wrapper).update_layer(wrapper, name, *args, config=config, **options)
        if rewrites:
            _agree_on_factors(wrapper, name)
    if rewrites:
        share_again(base.weight)
    for key in _SUMMED_FACTORS.get(_style_of(base), ()):
        share_forward(base, getattr(wrapper, key)[name])
    if repeats_heads:
        wrapper.lora_B[name].register_forward_hook(lambda module, inputs, outputs: _own_outputs(base, outputs))
    if not is_sharded:
        return
    for key, _ in wrapper.named_parameters():
        if key.partition(".")[0] not in _KNOWN_PARTS:
            raise LayoutError(f"This kind of LoRA adds {key}, which cannot train on a layer that tp has cut. Use tp=1.")
    if config.use_dora:
        magnitudes = wrapper.lora_magnitude_vector[name]
        magnitudes.forward = partial(_dora, magnitudes)
        vars(wrapper).update({key: partial(_on_whole_weights, wrapper, key) for key in ("merge", "unmerge")})


def _style_of(base: Any) -> str:
    """peft has looked it up in the model's plan."""
    return getattr(base, "_hf_tp_plan", None) or ""


def _own_outputs(base: Any, values: torch.Tensor) -> torch.Tensor:
    """Return this rank's share of values that all ranks have, one for each of a layer's outputs."""
    (values,) = FanOut.apply(base._hf_device_mesh.get_group(), values)
    return region_of_tensor(values, [*[None] * (values.ndim - 1), local_region("The weight", base.weight)[0]])


def _agree_on_factors(wrapper: Any, name: str) -> None:
    """A fast SVD is random, and the ranks' parts of the factors and of the residual must come from the same one."""
    base = wrapper.get_base_layer()
    mesh = getattr(base, "_hf_device_mesh", None)
    if mesh is None or name not in wrapper.lora_A:
        return
    for parameter in (base.weight, wrapper.lora_A[name].weight, wrapper.lora_B[name].weight):
        parameter.data = parameter.data.contiguous()
        torch.distributed.broadcast(parameter.data, group=mesh.get_group(), group_src=0)


def _on_whole_weights(wrapper: Any, method: str, *args: Any, **options: Any) -> None:
    with _gathered(wrapper):
        getattr(type(wrapper), method)(wrapper, *args, **options)


@contextmanager
def _gathered(root: nn.Module) -> Iterator[None]:
    """Give a block whole parameters. Afterwards each rank keeps its part of whatever the block wrote."""
    with ExitStack() as stack:
        sharded = []
        for module in root.modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                if is_dtensor(parameter):
                    whole = nn.Parameter(_whole(parameter), parameter.requires_grad)
                    stack.enter_context(swapped(module._parameters, **{key: whole}))
                    sharded.append((module, key, parameter))
        yield
        for module, key, parameter in sharded:
            own = region_of_tensor(getattr(module, key).detach(), local_region(key, parameter))
            local_tensor(parameter).copy_(own)


def _whole(parameter: Any) -> torch.Tensor:
    values = parameter.detach()
    return values.full_tensor() if is_dtensor(values) else values  # type: ignore[no-any-return]


def _dora(
    magnitudes: Any,
    inputs: torch.Tensor,
    *,
    lora_A: Any,
    lora_B: Any,
    scaling: float,
    base_layer: Any,
    base_result: torch.Tensor | None = None,
    adapter_name: str = "default",
) -> torch.Tensor:
    """Return what DoRA adds to a layer's output. Every rank has all of the magnitudes, and a part of the weight."""
    weight, bias = base_layer.weight, base_layer.bias
    rows, columns = local_region("The weight", weight)
    left = region_of_tensor(_whole(lora_B.weight), [rows])
    right = region_of_tensor(_whole(lora_A.weight), [None, columns])
    adapted = local_tensor(weight).float() + scaling * (left.float() @ right.float())
    own_rows = region_of_tensor(torch.arange(len(weight), device=adapted.device), [rows])
    squares = adapted.new_zeros(len(weight)).index_copy_(0, own_rows, adapted.square().sum(1))
    factors = magnitudes.weight / weight.reduced(squares).sqrt().to(inputs.dtype)
    if base_result is None:
        base_result = base_layer(inputs.to(weight.dtype))
    is_cut = base_result.shape[-1] != len(weight) or weight.device_mesh.ndim > 1  # or one KV head is repeated
    if is_cut:
        factors = _own_outputs(base_layer, factors)
    if bias is not None:
        if is_cut:
            bias = bias.to_local()
        elif is_dtensor(bias):
            bias = bias.full_tensor()
        base_result = base_result - bias
    return (factors - 1) * base_result + factors * lora_B(lora_A(inputs)) * scaling  # type: ignore[no-any-return]
