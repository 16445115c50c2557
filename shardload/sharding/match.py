"""Finding the weights of one checkpoint in another of the same model, whatever their names and their form of experts.

A name is looked for in a `Translation`, then as it is, and then by its `canonical` spelling. Experts are restacked into
the form that is wanted. A head that is tied is the embedding. All results are lazy, so nothing is read.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from shardload.boxes import Shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tied_heads import first_weight
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.families.family import OUT_IN
from shardload.families.names import (
    Kind,
    WeightRole,
    by_unique_spelling,
    canonical,
    role_of,
)
from shardload.sharding.experts import Experts, experts_of
from shardload.sharding.stacking import arrange_stacks, fused_names, separate_stacks

UNSTACKED = "unstacked"
"""In place of a stacking: each expert is a module of its own."""
_REPEATED_END = re.compile(r"(?P<layer>.*\.\d+\.)(embed_tokens|(?P<head>shared_head\.head))\.weight")


@dataclass(frozen=True)
class Translation:
    """What a checkpoint has for another's names, where spelling does not show it. models/translation.py makes one."""

    values: dict[str, LazyTensor] = field(default_factory=dict)
    """Its values, by the other's names."""
    blocks: dict[str, str] = field(default_factory=dict)
    """Its `<experts>` modules, by the other's names."""
    copies: dict[str, str] = field(default_factory=dict)
    """Its weights that the other ties and does not store, each with the one that it is tied to."""
    advice: str = ""
    """If it is empty because transformers could not be asked, what to do about that."""

    @cached_property
    def taken(self) -> set[str]:
        """The weights that make up `values`. They stand for no other name."""
        return {weight.name for values in self.values.values() for weight in values.sources}


class Matcher:
    """Looks up names in one checkpoint. `rules` say how an unfamiliar family stacks its experts.

    It works out the experts only when a name needs them, so a checkpoint whose names all match needs no rules.
    """

    def __init__(
        self, checkpoint: Checkpoint, rules: Mapping[str, str] | None, translation: Translation | None = None
    ) -> None:
        self._checkpoint, self._rules = checkpoint, rules
        self._translation = translation or Translation()
        self._family = checkpoint.model_config.family
        self._stacks: dict[tuple[str, str, str], LazyTensor | None] = {}

    def find(self, name: str, stacking: str | None = None, role: WeightRole | None = None) -> LazyTensor | None:
        """Return the checkpoint's values for a name, which may be another checkpoint's, or None.

        If the name is that of a stack, `stacking` is the form that it must have. Without it, a stack that is stored
        under this very name comes as it is stored, and any other as (experts, out, in).
        """
        if name in self._translation.values:
            return self._translation.values[name]
        role, weights = role or role_of(name, self._family), self._checkpoint.weights
        if name in weights and name not in self._translation.taken and (stacking is None or not is_stack(role)):
            return lazy(weights[name])
        experts = self.experts(role) if is_restackable(role) else None
        if experts is None or not experts.mlps:
            weight = self._spelt_like(name) or tied_embedding(self._checkpoint, role) or self._shared_end(name)
            return None if weight is None else lazy(weight)
        if role.expert is None:
            if stacking == self.stacking(role) and (weight := self._spelt_like(name)):
                return lazy(weight)
            return self._stack(experts, role, stacking or OUT_IN)
        stack = self._stack(experts, role, OUT_IN)
        if stack is None or role.expert >= experts.count:
            return None
        return stack.take(0, range(role.expert, role.expert + 1)).unbind()[0]

    def needs_stacking(self, name: str, shape: Shape | None, role: WeightRole) -> bool:
        """Return whether `find` must be told how another checkpoint's weight stacks its experts."""
        if not is_stack(role) or name in self._translation.values:
            return False
        namesake = self._checkpoint.weights.get(name)
        return namesake is None or namesake.shape != shape or namesake.shape[-1] == namesake.shape[-2]

    def counterparts_in(self, other: "Matcher") -> set[str]:
        """Return the weights that have a counterpart in the checkpoint that the translation is for."""
        placed = set(self._translation.taken)
        blocks = set(self._translation.blocks.values())
        for name, weight in self._checkpoint.weights.items():
            is_expert = is_restackable(weight.role) and (weight.role.block in blocks or other.experts(weight.role))
            if is_expert or other._spelt_like(name):
                placed.add(name)
        return placed

    def experts(self, role: WeightRole) -> Experts | None:
        """Return the experts of this role's layer, if it has any."""
        block = self._translation.blocks.get(role.block, role.block)
        return self._experts.get(block) or self._experts.get(canonical(block))

    def stacking(self, role: WeightRole) -> str | None:
        """Return how the experts of this role's layer are stored, if they are stacked."""
        experts = self.experts(role)
        return experts.mlps[None].stacking if experts and None in experts.mlps else None

    def _stack(self, experts: Experts, role: WeightRole, stacking: str) -> LazyTensor | None:
        leaf = f"{role.module}_proj_bias" if role.leaf == "bias" else f"{role.module}_proj"
        key = experts.name, leaf, stacking
        if key not in self._stacks:
            self._stacks[key] = arrange_stacks(separate_stacks(experts), [leaf], stacking).get(leaf)
        return self._stacks[key]

    def _shared_end(self, name: str) -> Weight | None:
        """Releases repeat the embedding and the head in each prediction layer. A trainer has them only once."""
        repeated = _REPEATED_END.fullmatch(name)
        if repeated is None or self._spelt_like(f"{repeated['layer']}eh_proj.weight") is None:
            return None
        head = first_weight(self._checkpoint, Kind.HEAD) if repeated["head"] else None
        return head or first_weight(self._checkpoint, Kind.EMBEDDING)

    def _spelt_like(self, name: str) -> Weight | None:
        weights = self._checkpoint.weights
        own = name if name in weights else self._by_spelling.get(canonical(name))
        return None if own is None or own in self._translation.taken else weights[own]

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        by_name = {}
        for experts in experts_of(self._checkpoint, self._rules):
            by_name[canonical(experts.name)] = by_name[experts.name] = experts
        return by_name

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        """The names by their canonical spelling. Single experts are many, and are found through their stack."""
        weights = self._checkpoint.weights.values()
        return by_unique_spelling(
            weight.name for weight in weights if weight.role.expert is None or not is_restackable(weight.role)
        )


def is_stack(role: WeightRole) -> bool:
    """Return whether a weight with this role holds one projection, or its bias, for all of a layer's experts."""
    return is_restackable(role) and role.expert is None


def is_restackable(role: WeightRole) -> bool:
    """Return whether a weight with this role is a projection of routed experts, or its bias, in any usual form."""
    return role.kind is Kind.EXPERTS and bool(role.module) and role.leaf in ("weight", "bias") and role.is_portable


def tied_embedding(checkpoint: Checkpoint, role: WeightRole) -> Weight | None:
    """Return the embedding, if `role` is a head's and the checkpoint uses its embedding as its head."""
    if role.kind is not Kind.HEAD or not checkpoint.model_config.ties_head:
        return None
    return first_weight(checkpoint, Kind.EMBEDDING, role.leaf)


def arranged(
    checkpoint: Checkpoint, stacking_for: Callable[[str], str | None], rules: Mapping[str, str] | None
) -> dict[str, LazyTensor]:
    """Return every weight by name, with each `<experts>` module stacked as `stacking_for` its name says.

    That may also be UNSTACKED, or None to leave the module as it is.
    """
    values = {name: lazy(weight) for name, weight in checkpoint.weights.items()}
    for experts in experts_of(checkpoint, rules):
        wanted = stacking_for(experts.name)
        if wanted is None or not experts.mlps or wanted == _stacking_in(experts):
            continue
        for name in experts.projection_names:
            del values[name]
        values.update(restacked(experts, wanted))
    return values


def _stacking_in(experts: Experts) -> str:
    return experts.mlps[None].stacking if None in experts.mlps else UNSTACKED


def restacked(experts: Experts, stacking: str) -> dict[str, LazyTensor]:
    """Return a layer's projections in one form, by their full names. Unstacked matrices are (out, in)."""
    separate = separate_stacks(experts)
    if stacking != UNSTACKED:
        stacks = arrange_stacks(separate, fused_names(separate), stacking)
        return {f"{experts.name}.{name}": stack for name, stack in stacks.items()}
    unstacked = {}
    for name, stack in separate.items():
        module = name.removesuffix("_bias")
        leaf = "bias" if name.endswith("_bias") else "weight"
        for expert, values in enumerate(stack.unbind()):
            unstacked[f"{experts.name}.{expert}.{module}.{leaf}"] = values
    return unstacked
