"""An experts module for the layouts that transformers lacks: experts that are cut, uneven or placed by a map."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from shardload.boxes import Region, region_shape
from shardload.checkpoint.adapters import Factors
from shardload.errors import LayoutError
from shardload.families.table import FAMILIES
from shardload.sharding.layout import Position
from shardload.sharding.stacking import STACK_NAMES
from shardload.training.autograd import FanOut
from shardload.training.expert_cuts import ExpertCuts
from shardload.training.parallel_plans import EXPERT_PARALLELISM
from shardload.training.region_dtensor import Irregular, RegionDTensor
from shardload.training.routing import ExpertRanks, Routing

_EXPERTS_CLASSES = {family.experts_class for family in FAMILIES.values()}
MatricesBySlot = Mapping[str, Sequence[torch.Tensor]]
"""Each parameter's values, slot by slot."""


def is_experts_module(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") or type(module).__name__ in _EXPERTS_CLASSES


def check_replaceable(name: str, module: nn.Module) -> None:
    extras = [key for key in module.state_dict() if key not in STACK_NAMES]
    if extras or getattr(module, "has_post_expert_norm", False):
        raise LayoutError(
            f"{name} is more than gate, up and down projections, so only transformers can share it out. "
            "Leave out packed, and use ep equal to tp, with pp=1 and a number of experts that ep divides. "
            f"That needs transformers {EXPERT_PARALLELISM} or later."
        )


class ShardedExperts(nn.Module):
    """This rank's slots and width of a transformers experts module, whose names and orientation it keeps."""

    def __init__(self, original: Any, cuts: ExpertCuts, position: Position, ranks: ExpertRanks | None) -> None:
        super().__init__()
        self.ranks, self.num_experts, self.slots = ranks, cuts.count, cuts.placed[position.ep]
        self.has_even_slots = cuts.has_even_slots
        self.adapters: dict[str, list[Factors]] = {}
        """This rank's part of each stack's LoRA adapters, during a forward pass."""
        # peft and load_into read these, and must see what the original says.
        vars(self).update(
            {flag: getattr(original, flag) for flag in ("is_transposed", "is_concatenated") if hasattr(original, flag)}
        )
        self._is_in_out, self._adds_bias, self._is_cut = cuts.is_in_out, position.etp == 0, cuts.layout.etp > 1
        self._inner = "gate_up_proj" if hasattr(original, "gate_up_proj") else "up_proj"
        # A plain function, so that the original does not become a submodule.
        self._activate = partial(_activated, original, self._inner == "gate_up_proj")
        self._route = Routing(cuts.placed, cuts.count, position.ep, ranks)

        self.regions: dict[str, Region] = {}
        self._irregular: dict[str, Irregular | None] = {}
        for name, stack in original.named_parameters():
            self.regions[name] = cuts.region(name, position)
            own = stack.new_empty(region_shape(self.regions[name]))
            if ranks is not None:
                self._irregular[name] = irregular = cuts.irregular(name, position)
                own = RegionDTensor.of(own, tuple(stack.shape), ranks.mesh, cuts.placements(name), irregular)
            self.register_parameter(name, nn.Parameter(own, stack.requires_grad))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor | None = None, top_k_weights: Any = None
    ) -> torch.Tensor:
        compute = partial(self._compute, {name: self._own(name, stack) for name, stack in self._floats().items()})
        if top_k_index is not None:
            return self._route(hidden_states, top_k_index, top_k_weights, compute).to(hidden_states.dtype)
        # Llama 4 passes every token once for each expert, scaled by its score, which is mostly zero.
        rows = hidden_states.any(1).nonzero()
        experts = rows // max(1, len(hidden_states) // self.num_experts)
        outputs = self._route(hidden_states[rows[:, 0]], experts, hidden_states.new_ones(rows.shape), compute)
        return torch.zeros_like(hidden_states).index_copy(0, rows[:, 0], outputs.to(hidden_states.dtype))

    def _apply(self, *args: Any, **options: Any) -> Any:
        self._route.release()  # or a move would leave memory behind on the old device
        return super()._apply(*args, **options)

    def _floats(self) -> dict[str, Any]:
        """DataParallel's copies have their stacks as plain attributes."""
        stacks = {name: getattr(self, name, None) for name in self.regions}
        return {name: stack for name, stack in stacks.items() if stack is not None and stack.is_floating_point()}

    def _own(self, name: str, parameter: Any) -> torch.Tensor:
        if self.ranks is None:
            return parameter  # type: ignore[no-any-return]
        if getattr(parameter, "irregular", None) != self._irregular[name]:
            raise LayoutError("FSDP cannot shard experts that are shared unevenly. Pass them as its ignored_params.")
        own = self.ranks.averaged(parameter.to_local())
        if name == "down_proj_bias" and self._is_cut:  # the ranks of an expert all have it, and one adds it
            return FanOut.apply(self.ranks.mesh.get_group("etp"), own)[0] * self._adds_bias  # type: ignore[no-any-return]
        return own

    def _compute(self, parameters: dict[str, torch.Tensor], rows: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        tensors = parameters | {
            f"{name} {number} {side}": factor
            for name, adapters in self.adapters.items()
            for number, adapter in enumerate(adapters)
            for side, factor in enumerate((adapter.left, adapter.right))
        }
        if not len(rows):  # a rank with no tokens must still join the backward pass, and get gradients
            dtype = torch.get_autocast_dtype(rows.device.type) if torch.is_autocast_enabled(rows.device.type) else None
            return (rows + sum(tensor[:0].sum() for tensor in tensors.values())).to(dtype or rows.dtype)
        by_slot = {name: tensor.unbind() for name, tensor in tensors.items()}
        order = slots.argsort(stable=True)
        outputs = []
        for slot, inputs in enumerate(rows[order].split(slots.bincount().tolist())):
            if len(inputs):
                inner = self._activate(self._project(by_slot, self._inner, slot, inputs))
                outputs.append(self._project(by_slot, "down_proj", slot, inner))
        return torch.cat(outputs)[order.argsort()]

    def _project(self, by_slot: MatricesBySlot, name: str, slot: int, inputs: torch.Tensor) -> torch.Tensor:
        product = self._product(by_slot, name, slot, inputs)
        for number, adapter in enumerate(self.adapters.get(name, ())):
            left, right = (by_slot[f"{name} {number} {side}"][slot] for side in (0, 1))
            first, second = (left, right) if self._is_in_out else (right.T, left.T)
            product = product + (inputs.to(first.dtype) @ first @ second * adapter.scaling).to(product.dtype)
        return product + by_slot[f"{name}_bias"][slot].to(product.dtype) if f"{name}_bias" in by_slot else product

    def _product(self, by_slot: MatricesBySlot, name: str, slot: int, inputs: torch.Tensor) -> torch.Tensor:
        weight = by_slot[name][slot]
        return functional.linear(inputs, weight.T if self._is_in_out else weight)

    def extra_repr(self) -> str:
        return f"slots={self.slots} of {self.num_experts} experts"


def _activated(original: Any, is_gated: bool, values: torch.Tensor) -> Any:
    if not is_gated:
        return original.act_fn(values)
    if hasattr(original, "_apply_gate"):
        return original._apply_gate(values)
    gate, up = values.chunk(2, -1)
    return original.act_fn(gate) * up
