"""transformers' parallel plans and meshes, whose interfaces differ between the versions that are admitted."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardload.errors import LayoutError
from shardload.models.private_names import require_names
from shardload.models.swapping import swapped
from shardload.ranks.communicator import Communicator
from shardload.sharding.layout import Layout
from shardload.training.autograd import FanOut
from shardload.training.meshes import mesh_of
from shardload.versions import has_version, require

# The first versions of transformers to have each of these.
MESHES = "5.16.1"
_MESH_MANAGER, UNEVEN_GATHERS, _EXPANDED_PLANS = "5.19", "5.21", "5.23"
EXPERT_PARALLELISM = REPEATED_HEADS = "5.25"
# Before these versions, transformers' tensor-parallel plan for the model type fails in the first forward pass.
_MENDED_PLANS = {
    **dict.fromkeys(("granite_swa", "granitemoe_swa", "hy_v4", "mimo_v2_flash"), "5.23"),
    **dict.fromkeys(("inkling_mm_model", "inkling_text"), "5.25"),
    "gemma4": "5.25.1",
}


def check_tensor_plan(config: Any) -> None:
    """Refuse a model whose tensor-parallel plan is known not to run in the installed transformers."""
    if config.model_type == "gemma4" and not config.text_config.hidden_size_per_layer_input:
        return  # only its per-layer embeddings fail
    if oldest := _MENDED_PLANS.get(config.model_type):
        require("transformers", f"A tp above 1 for {config.model_type}", oldest, LayoutError)


def expanded(model: Any, plan: dict[str, str]) -> dict[str, str]:
    """Return the style of each module and parameter, from a plan that has `*` for layer numbers."""
    if has_version("transformers", _EXPANDED_PLANS):
        require_names("transformers", model, ["_expand_parallel_plan"])
        return dict(model._expand_parallel_plan(plan))
    styles = {name: plan.get(_wildcard(name)) for name, _ in model.named_modules()}
    for name, _ in model.named_parameters(remove_duplicate=False):
        styles[name] = plan.get(_wildcard(name)) or styles[name.rpartition(".")[0]]
    return {name: style for name, style in styles.items() if style}


def without_uneven_gathers(model: Any, plan: dict[str, str], tp: int) -> dict[str, str]:
    """Leave whole what an older transformers cannot gather, such as the head of an odd vocabulary, and its ties."""
    if has_version("transformers", UNEVEN_GATHERS):
        return plan
    weights = {name: getattr(module, "weight", None) for name, module in model.named_modules()}
    gathered = (weights.get(name) for name, style in plan.items() if style in ("colwise_gather_output", "colwise_rep"))
    uneven = {id(weight) for weight in gathered if weight is not None and len(weight) % tp}
    whole = {name for name, weight in weights.items() if id(weight) in uneven}
    return {name: style for name, style in plan.items() if not {name, name.rpartition(".")[0]} & whole}


def attach_meshes(model: Any, dense: DeviceMesh, sparse: DeviceMesh, layout: Layout, expert_parallel: bool) -> None:
    """Record the meshes where transformers' own loader does, for its styles, its saving and its Trainer."""
    from transformers.distributed import configuration_utils, utils

    if has_version("transformers", _MESH_MANAGER):
        model._mesh_manager = utils.TransformersDeviceMesh(dense, sparse)
    model._device_mesh, model._tp_size = dense["pp", "fsdp", "tp"], layout.tp
    sizes = {"tp_size": layout.tp, "pp_size": layout.pp} | ({"ep_size": layout.ep} if expert_parallel else {})
    model.config.distributed_config = configuration_utils.DistributedConfig(**sizes)
    model._is_distributed_loading_by_transformers = True  # tells its Trainer not to wrap the model again


def attach_head_mesh(model: Any, comm: Communicator, device: torch.device, heads: int, tp: int) -> None:
    """Record the mesh on which adjacent ranks repeat each of that many KV heads."""
    units = mesh_of(comm, device, tp=heads, unit_replicate=tp // heads)
    model._mesh_manager._unit_meshes[heads] = units["tp", "unit_replicate"]


def apply_tensor_plan(model: Any, mesh: DeviceMesh, plan: dict[str, str], repeated_heads: dict[str, int]) -> None:
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, apply_tensor_parallelism

    # transformers sums these gradients after adding them to the earlier ones, which is wrong when they accumulate.
    summed = {name for name, style in plan.items() if style == "replicated_with_grad_allreduce"}
    for name, module in model.named_modules():
        if name in summed:
            module.forward = _with_summed_gradients(module, module.forward, mesh.get_group())
    plan = {name: style for name, style in plan.items() if name not in summed}
    # transformers reads one head size from the config, but it may differ by layer, and between keys and values.
    for name in dict(model.named_parameters()):
        path, _, key = name.rpartition(".")
        if plan.get(name) == "unit_colwise" and (heads := repeated_heads.get(path.rpartition(".")[0])):
            module, style = model.get_submodule(path), ALL_PARALLEL_STYLES[plan.pop(name)]
            sizes = SimpleNamespace(head_dim=module.out_features // heads)
            style.shard_param(module, key, mesh, config=sizes, mesh_manager=model._mesh_manager)
    if has_version("transformers", _EXPANDED_PLANS):
        apply_tensor_parallelism(model, mesh, plan)
    else:
        model._tp_plan = {_wildcard(name): style for name, style in plan.items()}
        apply_tensor_parallelism(model, mesh)


def keep_applied(model: Any, plan: dict[str, str]) -> None:
    """Drop the rules for modules that stay whole from the model's plan, since peft cuts adapters by it."""
    applied = set(map(_wildcard, plan))
    model._tp_plan = {name: style for name, style in (model._tp_plan or {}).items() if name in applied}


def _with_summed_gradients(module: Any, forward: Any, group: Any) -> Any:
    def summing_forward(*args: Any, **options: Any) -> Any:
        own = dict(module.named_parameters(recurse=False))
        if not own or not torch.is_grad_enabled():
            return forward(*args, **options)
        with swapped(module._parameters, **dict(zip(own, FanOut.apply(group, *own.values()), strict=True))):
            return forward(*args, **options)

    return summing_forward


def apply_expert_plan(model: Any, sparse: DeviceMesh, dense: DeviceMesh, plan: dict[str, str]) -> None:
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    apply_expert_parallelism(model, sparse["ep"], dense["tp"], plan)


def _wildcard(name: str) -> str:
    return ".".join("*" if part.isdigit() and at else part for at, part in enumerate(name.split(".")))
