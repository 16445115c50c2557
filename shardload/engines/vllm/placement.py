"""Where vLLM puts experts. Its load balancer, EPLB, moves them, but `load_weights` puts them where they started."""

from typing import Any

import torch
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts

from shardload.core.sharing import JobShape
from shardload.errors import LayoutError

_ADVICE = "Serve without --enable-eplb, or from vLLM 0.36 with a static placement: --eplb-config.rebalance=false."


def expert_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def job_shape(layers: list[Any]) -> JobShape:
    """Return how the job divides a model with these layers of experts. Under EPLB, ranks may hold the same expert."""
    configs = [layer.moe_config.moe_parallel_config for layer in layers]
    ep = min((1 if config.enable_eplb else config.ep_size for config in configs), default=1)
    return JobShape(get_tp_group().world_size, get_pp_group().world_size, ep, get_dp_group().world_size)


def check_experts_stay(parallel_config: Any) -> None:
    """Raise if experts may move at any time."""
    if flag := _flag_that_moves_experts(parallel_config):
        raise LayoutError(f"A sync writes each expert to its first slot, and {flag} moves experts. {_ADVICE}")


def check_experts_unmoved(parallel_config: Any, model: torch.nn.Module) -> None:
    """Raise if an expert has moved already. At first, slot `s` holds expert `s` modulo the number of experts."""
    if not _flag_that_moves_experts(parallel_config):
        return
    for name, layer in model.named_modules():
        slots_by_expert = getattr(getattr(layer, "eplb_state", None), "logical_to_physical_map", None)
        if slots_by_expert is None:
            continue
        for expert, slots in enumerate(slots_by_expert.tolist()):
            for slot in slots:
                if slot >= 0 and slot % len(slots_by_expert) != expert:
                    raise LayoutError(
                        f"EPLB has put expert {expert} of {name} in slot {slot}, and a reload would write another "
                        f"expert there. {_ADVICE}"
                    )


def _flag_that_moves_experts(parallel_config: Any) -> str | None:
    if not parallel_config.enable_eplb:
        return None
    flags = {
        "--enable-elastic-ep": parallel_config.enable_elastic_ep,
        "--enable-eplb": getattr(parallel_config.eplb_config, "rebalance", True),  # 0.35 always rebalances
        "--enable-fault-tolerance": parallel_config.enable_fault_tolerance,
    }
    return next((flag for flag, is_set in flags.items() if is_set), None)
