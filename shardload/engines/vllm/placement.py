"""vLLM's load balancer, EPLB, moves experts as it serves. `load_weights` always puts them where they started."""

from typing import Any

import torch

from shardload.errors import LayoutError

_ADVICE = "Serve without --enable-eplb, or from vLLM 0.36 with a static placement: --eplb-config.rebalance=false."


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
