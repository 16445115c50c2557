"""An experts module for the layouts that transformers lacks: experts that are cut, uneven or placed by a map."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from shardload.boxes import region_shape
from shardload.errors import LayoutError
from shardload.families.experts import Experts
from shardload.families.table import FAMILIES
from shardload.integrations.entries import SlicedModule
from shardload.integrations.transformers.parallel_plans import EXPERT_PARALLELISM
from shardload.ranks.communicator import Group
from shardload.ranks.meshes import FanIn, FanOut
from shardload.sharding.layout import Layout, Position
from shardload.sharding.stacking import STACK_NAMES, stack_region

_EXPERTS_CLASSES = {family.experts_class for family in FAMILIES.values()}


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


class ShardedExperts(SlicedModule):
    """This rank's slots and width of a transformers experts module, whose names and orientation it keeps.

    Every rank of `group` sees all tokens, computes its part, and gets the sum.
    """

    def __init__(self, original: Any, experts: Experts, layout: Layout, position: Position, group: Group) -> None:
        super().__init__()
        self.group, self.num_experts, self.slots = group, experts.count, experts.slots(layout, position)
        self.is_transposed = getattr(original, "is_transposed", True)
        self.is_concatenated = getattr(original, "is_concatenated", True)
        self._inner = "gate_up_proj" if hasattr(original, "gate_up_proj") else "up_proj"
        self._adds_bias = position.etp == 0
        # A plain function, so that the original does not become a submodule.
        self._activate = _activation(original, gated=self._inner == "gate_up_proj")

        # The copies of a repeated expert take its tokens in turns.
        placed = [experts.slots(layout, Position(ep=index)) for index in range(layout.ep)]
        copies = Counter(expert for slots in placed for expert in slots)
        before = [expert for slots in placed[: position.ep] for expert in slots]
        self._turns = [
            ([*before, *self.slots[:slot]].count(expert), copies[expert]) for slot, expert in enumerate(self.slots)
        ]

        width = original.down_proj.shape[1 if self.is_transposed else 2]
        cut, self.slices = experts.cut(width, layout, position), {}
        for name, stack in original.named_parameters():
            shape = tuple(stack.shape)
            region = stack_region(name, shape, self.slots, width, cut, self.is_transposed, not self.is_concatenated)
            self.slices[name] = shape, region
            self.register_parameter(name, nn.Parameter(stack.new_empty(region_shape(region)), stack.requires_grad))

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor | None = None, top_k_weights: Any = None
    ) -> torch.Tensor:
        if top_k_index is None:
            return self._forward_unrouted(hidden_states)
        tokens, weights = self._fan_out(hidden_states, top_k_weights)
        # Kept apart and summed at the end, as transformers does, so that one rank gives its bits.
        dtype = torch.promote_types(tokens.dtype, weights.dtype)
        terms = tokens.new_zeros(*top_k_index.shape, tokens.shape[-1], dtype=dtype)
        for slot in self._slots_to_run(top_k_index):
            turn, copies = self._turns[slot]
            rows, picks = (each[turn::copies] for each in torch.where(top_k_index == self.slots[slot]))
            terms[rows, picks] = (self._expert(slot, tokens[rows]) * weights[rows, picks, None]).to(dtype)
        return self._fan_in(_zeros_after(tokens, weights) + terms.sum(1, dtype=torch.float32)).to(hidden_states.dtype)

    def _forward_unrouted(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Run Llama 4's form, which passes every token once for each expert, scaled by its score."""
        (inputs,) = self._fan_out(hidden_states.view(self.num_experts, -1, hidden_states.shape[-1]))
        total = _zeros_after(inputs[0])
        for slot in self._slots_to_run(inputs.flatten(1).any(1).nonzero()):
            turn, copies = self._turns[slot]
            total[turn::copies] += self._expert(slot, inputs[self.slots[slot], turn::copies])
        summed = self._fan_in(total).to(hidden_states.dtype)
        return functional.pad(summed, (0, 0, 0, len(hidden_states) - len(summed)))

    def _fan_out(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return inputs if self.group is None else FanOut.apply(self.group, *inputs)

    def _fan_in(self, partial: torch.Tensor) -> torch.Tensor:
        return partial if self.group is None else FanIn.apply(self.group, partial)

    def _slots_to_run(self, routed: torch.Tensor) -> Iterable[int]:
        """Return all slots, so that every parameter gets a gradient."""
        return range(len(self.slots))

    def _matrix(self, name: str, slot: int, inputs: torch.Tensor) -> torch.Tensor:
        stack: torch.Tensor = getattr(self, name)
        return stack[slot]

    def _expert(self, slot: int, tokens: torch.Tensor) -> torch.Tensor:
        inner = self._activate(self._project(self._inner, slot, tokens, with_bias=True))
        return self._project("down_proj", slot, inner, self._adds_bias)

    def _project(self, name: str, slot: int, inputs: torch.Tensor, with_bias: bool) -> torch.Tensor:
        weight, bias = self._matrix(name, slot, inputs), getattr(self, f"{name}_bias", None)
        product = functional.linear(inputs, weight.T if self.is_transposed else weight)
        return product + bias[slot] if with_bias and bias is not None else product

    def extra_repr(self) -> str:
        return f"slots={self.slots} of {self.num_experts} experts"


def _activation(original: Any, gated: bool) -> Any:
    if not gated:
        return lambda values: original.act_fn(values)
    if hasattr(original, "_apply_gate"):
        return original._apply_gate
    return lambda values: original.act_fn(values.chunk(2, -1)[0]) * values.chunk(2, -1)[1]


def _zeros_after(tokens: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """Return zeros that depend on the inputs, so that a rank with no expert still joins the backward pass."""
    return torch.zeros_like(tokens, dtype=torch.float32) + sum(each[:0].sum() for each in (tokens, *others))
