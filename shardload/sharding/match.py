"""Finding the weights of one checkpoint in another of the same model, whatever their names and their form of experts.

A name is looked for as it is, and then by its `canonical` spelling. Experts are restacked into the form that is wanted.
A head that is tied is the embedding. `Matcher` answers for one name, `match` for all the names of a checkpoint, and
`pair_up` for both of two checkpoints. All results are lazy, so nothing is read.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.expert_counts import is_stacked
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.errors import CheckpointError, LayoutError
from shardload.families.family import OUT_IN
from shardload.families.names import Kind, WeightRole, canonical, is_activation_scale, role_of, usual_name
from shardload.sharding.blocks import is_projection
from shardload.sharding.experts import Experts, experts_of
from shardload.sharding.stacking import arrange_stacks, check_stackable, fused_names, separate_stacks

UNSTACKED = "unstacked"
"""In place of a stacking: each expert is a module of its own."""


class Matcher:
    """Looks up names in one checkpoint. `rules` say how an unfamiliar family stacks its experts.

    It works out the experts only when a name needs them, so a checkpoint whose names all match needs no rules.
    """

    def __init__(self, checkpoint: Checkpoint, rules: Mapping[str, str] | None) -> None:
        self._checkpoint, self._rules = checkpoint, rules
        self._family = checkpoint.model_config.family
        self._stacks: dict[tuple[str, str, str], LazyTensor | None] = {}

    def find(self, name: str, stacking: str | None = None) -> LazyTensor | None:
        """Return the checkpoint's values for a name, which may be another checkpoint's, or None.

        If the name is that of a stack, `stacking` is the form that it must have. Without it, a stack that is stored
        under this very name comes as it is stored, and any other as (experts, out, in).
        """
        role, weights = role_of(name, self._family), self._checkpoint.weights
        if name in weights and (stacking is None or not is_stack(role)):
            return lazy(weights[name])
        experts = self.experts(role) if _is_expert_projection(role) else None
        if experts is None or not experts.mlps:
            weight = self._by_spelling.get(canonical(name)) or tied_embedding(self._checkpoint, role)
            return None if weight is None else lazy(weight)
        if role.expert is None:
            if stacking == self.stacking(role) and (weight := self._by_spelling.get(canonical(name))):
                return lazy(weight)
            return self._stack(experts, role, stacking or OUT_IN)
        stack = self._stack(experts, role, OUT_IN)
        if stack is None or role.expert >= experts.count:
            return None
        return stack.take(0, range(role.expert, role.expert + 1)).unbind()[0]

    def has_place_for(self, weight: Weight) -> bool:
        """Return whether another checkpoint's weight has a counterpart in this one."""
        if _is_expert_projection(weight.role) and self.experts(weight.role):
            return True
        if weight.role.kind is Kind.HEAD and self._checkpoint.model_config.ties_head:
            return True
        return weight.name in self._checkpoint.weights or canonical(weight.name) in self._by_spelling

    def experts(self, role: WeightRole) -> Experts | None:
        """Return the experts of this role's layer, if it has any."""
        return self._experts.get(role.block) or self._experts.get(canonical(role.block))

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

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        by_name = {}
        for experts in experts_of(self._checkpoint, self._rules):
            by_name[canonical(experts.name)] = by_name[experts.name] = experts
        return by_name

    @cached_property
    def _by_spelling(self) -> dict[str, Weight]:
        """The weights by their canonical names. Single experts are many, and are found through their stack."""
        return {
            canonical(weight.name): weight
            for weight in self._checkpoint.weights.values()
            if weight.role.expert is None or not _is_expert_projection(weight.role)
        }


def is_stack(role: WeightRole) -> bool:
    """Return whether a weight with this role holds one projection, or its bias, for all of a layer's experts."""
    return _is_expert_projection(role) and role.expert is None


def _is_expert_projection(role: WeightRole) -> bool:
    return role.kind is Kind.EXPERTS and bool(role.module) and role.leaf in ("weight", "bias")


def tied_embedding(checkpoint: Checkpoint, role: WeightRole) -> Weight | None:
    """Return the embedding, if `role` is a head's and the checkpoint uses its embedding as its head."""
    if role.kind is not Kind.HEAD or not checkpoint.model_config.ties_head:
        return None
    return _first_weight(checkpoint, Kind.EMBEDDING, role.leaf)


def _first_weight(checkpoint: Checkpoint, kind: Kind, leaf: str) -> Weight | None:
    for weight in checkpoint.weights.values():
        if weight.role.kind is kind and weight.role.leaf == leaf:
            return weight
    return None


class Matched(NamedTuple):
    found: dict[str, LazyTensor]
    """The source's values, by the other checkpoint's names. A name that the source lacks is absent."""
    left_over: dict[str, LazyTensor]
    """What else the source has, by its own names."""


def match(source: Checkpoint, like: Checkpoint, rules: Mapping[str, str] | None = None) -> Matched:
    """Return the source's values for each name of `like`, with the experts in the form that `like` has.

    Each value is used once, so a tied head is not found. `Matcher.find` gives the embedding for it.
    """
    stackings = {canonical(experts.name): _stacking_in(experts) for experts in experts_of(like, rules) if experts.mlps}
    values = arranged(source, lambda module: stackings.get(canonical(module)), rules)
    names = _pair_names(like.weights, values, canonical, canonical)
    found = {name: values.pop(source_name) for name, source_name in names.items()}
    return Matched(found, values)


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
    our_rest = _by_unique_spelling([name for name in our_names if name not in pairs], spell_ours)
    their_rest = _by_unique_spelling([name for name in their_names if name not in pairs], spell_theirs)
    return pairs | {name: their_rest[spelling] for spelling, name in our_rest.items() if spelling in their_rest}


def _by_unique_spelling(names: list[str], spell: Callable[[str], str]) -> dict[str, str]:
    """Return the names by their spelling. Those that would share one are left out, and so stay unpaired."""
    spellings = {name: spell(name) for name in names}
    counts = Counter(spellings.values())
    return {spelling: name for name, spelling in spellings.items() if counts[spelling] == 1}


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


def pair_up(a: Checkpoint, b: Checkpoint, rules: Mapping[str, str] | None) -> Pairing:
    """Pair the weights of two checkpoints, expert by expert. They may even use the names of different families."""
    try:
        in_a = _compared_weights(a, _single_experts(a, rules))
        in_b = _compared_weights(b, _single_experts(b, rules))
    except LayoutError:
        # Stacks that are stored alike can be compared without knowing their axes.
        if rules or _stack_shapes(a) != _stack_shapes(b):
            raise
        in_a, in_b = _compared_weights(a, {}), _compared_weights(b, {})
    names = _pair_names(in_a, in_b, _usual_spelling(a), _usual_spelling(b))
    pairs = [(in_a.pop(name_in_a), in_b.pop(name_in_b)) for name_in_a, name_in_b in names.items()]
    pairs += [(in_a.pop(head.name), tied) for head, tied in _tied_heads(in_a, b)]
    pairs += [(tied, in_b.pop(head.name)) for head, tied in _tied_heads(in_b, a)]
    left_out = []
    if not any(map(is_activation_scale, a.weights)) or not any(map(is_activation_scale, b.weights)):
        left_out = [name for name in (*in_a, *in_b) if is_activation_scale(name)]
        for name in left_out:
            in_a.pop(name, None)
            in_b.pop(name, None)
    return Pairing(pairs, list(in_a), list(in_b), left_out)


def _usual_spelling(checkpoint: Checkpoint) -> Callable[[str], str]:
    family = checkpoint.model_config.family
    return lambda name: canonical(usual_name(name, family))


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
        if embedding is not None and _first_weight(other, Kind.HEAD, "weight") is None:
            pairs.append((head, ComparedWeight(head.name, lazy(embedding), embedding)))
    return pairs
