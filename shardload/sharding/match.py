"""Finding the weights of one checkpoint in another of the same model, whatever their names and their form of experts.

A name is looked for in a `Translation`, then as it is, and then by its `canonical` spelling. Experts are restacked into
the form that is wanted. A head that is tied is the embedding. `Matcher` answers for one name, and `pair_up` for all of
two checkpoints. All results are lazy, so nothing is read.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shardload.boxes import Shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.expert_counts import is_stacked
from shardload.checkpoint.tied_heads import first_weight
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.errors import CheckpointError, LayoutError
from shardload.families.family import OUT_IN
from shardload.families.names import (
    Kind,
    WeightRole,
    by_unique_spelling,
    canonical,
    is_activation_scale,
    role_of,
    usual_name,
)
from shardload.sharding.blocks import is_projection
from shardload.sharding.experts import Experts, experts_of
from shardload.sharding.stacking import arrange_stacks, check_stackable, fused_names, separate_stacks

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
        values.update(_restacked(experts, wanted))
    return values


def _stacking_in(experts: Experts) -> str:
    return experts.mlps[None].stacking if None in experts.mlps else UNSTACKED


def _restacked(experts: Experts, stacking: str) -> dict[str, LazyTensor]:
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


def _pair_names(
    ours: Iterable[str], theirs: Iterable[str], spell_ours: Callable[[str], str], spell_theirs: Callable[[str], str]
) -> dict[str, str]:
    """Return their name for each of ours that has one: the same name, or else the only one that is spelt alike."""
    our_names, their_names = list(ours), dict.fromkeys(theirs)
    pairs = {name: name for name in our_names if name in their_names}
    our_rest = by_unique_spelling([name for name in our_names if name not in pairs], spell_ours)
    their_rest = by_unique_spelling([name for name in their_names if name not in pairs], spell_theirs)
    return pairs | {name: their_rest[spelling] for spelling, name in our_rest.items() if spelling in their_rest}


class ComparedWeight(NamedTuple):
    """A weight, or one expert's matrix of a stored stack."""

    name: str
    values: LazyTensor
    stored: Weight


ComparedPair = tuple[ComparedWeight, ComparedWeight]


class Pairing(NamedTuple):
    pairs: list[ComparedPair]
    only_in_a: list[str]
    only_in_b: list[str]
    left_out: list[str]
    """The scales for activations and the KV cache, if only one format has such things."""


def pair_up(a: Checkpoint, b: Checkpoint, rules: Mapping[str, str] | None, translation: Translation) -> Pairing:
    """Pair the weights of two checkpoints, expert by expert. `translation` is that of `a`, for `b`."""
    try:
        in_a = _compared_weights(a, _single_experts(a, rules))
        in_b = _compared_weights(b, _single_experts(b, rules))
    except LayoutError:
        # Stacks that are stored alike can be compared without knowing their axes.
        if rules or _stack_shapes(a) != _stack_shapes(b):
            raise
        in_a, in_b = _compared_weights(a, {}), _compared_weights(b, {})
    pairs = _translated_pairs(in_a, in_b, translation)
    names = _pair_names(in_a, in_b, _usual_spelling(a, {}), _usual_spelling(b, translation.blocks))
    pairs += [(in_a.pop(name_in_a), in_b.pop(name_in_b)) for name_in_a, name_in_b in names.items()]
    pairs += [(in_a.pop(head.name), tied) for head, tied in _tied_heads(in_a, b)]
    pairs += [(tied, in_b.pop(head.name)) for head, tied in _tied_heads(in_b, a)]
    left_out = []
    if not any(map(is_activation_scale, a.weights)) or not any(map(is_activation_scale, b.weights)):
        left_out = [name for name in (*in_a, *in_b) if is_activation_scale(name)]
        for name in left_out:
            in_a.pop(name, None)
            in_b.pop(name, None)
    return Pairing(pairs, list(in_a), list(in_b), left_out)


def _translated_pairs(
    in_a: dict[str, ComparedWeight], in_b: dict[str, ComparedWeight], translation: Translation
) -> list[ComparedPair]:
    """Take the weights that a translation pairs out of both sides."""
    pairs = []
    for name, values in translation.values.items():
        if name in in_b:
            stored = values.sources[0]
            shown = stored.name if values.pieces == lazy(stored).pieces else name
            pairs.append((ComparedWeight(shown, values, stored), in_b.pop(name)))
            for weight in values.sources:
                in_a.pop(weight.name, None)
    return pairs


def _usual_spelling(checkpoint: Checkpoint, blocks: Mapping[str, str]) -> Callable[[str], str]:
    """Return a way to spell names, in which the `<experts>` modules in `blocks` get the names that it gives."""
    family = checkpoint.model_config.family

    def spell(name: str) -> str:
        if blocks and (block := role_of(name, family).block) in blocks:
            name = name.replace(block, blocks[block], 1)
        return canonical(usual_name(name, family))

    return spell


def _compared_weights(checkpoint: Checkpoint, divided: Mapping[str, list[ComparedWeight]]) -> dict[str, ComparedWeight]:
    """Return the weights by name, with the `divided` ones in their parts."""
    by_name: dict[str, ComparedWeight] = {}
    for name, weight in checkpoint.weights.items():
        for part in divided.get(name) or [ComparedWeight(name, lazy(weight), weight)]:
            if part.name in by_name:
                first = by_name[part.name].stored.name
                raise CheckpointError(f"{checkpoint.source} has {part.name} twice: in {first} and in {name}.")
            by_name[part.name] = part
    return by_name


def _single_experts(checkpoint: Checkpoint, rules: Mapping[str, str] | None) -> dict[str, list[ComparedWeight]]:
    """Return the matrices in each stacked or fused weight of the experts, by the name of that weight."""
    matrices: dict[str, list[ComparedWeight]] = {}
    for experts in experts_of(checkpoint, rules if _stack_shapes(checkpoint) else None):
        is_fused = any(weight.role.module == "gate_up" for weight in experts.weights if weight.role.expert is not None)
        if None not in experts.mlps and not is_fused:
            continue
        check_stackable(experts)
        for name, values in _restacked(experts, UNSTACKED).items():
            (stored,) = values.sources
            matrices.setdefault(stored.name, []).append(ComparedWeight(name, values, stored))
    return matrices


def _stack_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {
        weight.name: weight.shape
        for weight in checkpoint.weights.values()
        if weight.role.kind is Kind.EXPERTS and is_stacked(weight) and is_projection(weight)
    }


def _tied_heads(unpaired: Mapping[str, ComparedWeight], other: Checkpoint) -> list[ComparedPair]:
    """Pair a stored head with the embedding that the other checkpoint uses as its head."""
    pairs = []
    for head in unpaired.values():
        role = head.stored.role
        embedding = tied_embedding(other, role) if role.leaf == "weight" else None
        if embedding is not None and first_weight(other, Kind.HEAD) is None:
            pairs.append((head, ComparedWeight(head.name, lazy(embedding), embedding)))
    return pairs
