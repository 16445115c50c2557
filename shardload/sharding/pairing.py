"""Pairing all weights of two checkpoints of one model, to compare them. The results are lazy, so nothing is read."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.expert_counts import is_stacked
from shardload.checkpoint.tied_heads import first_weight
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.errors import CheckpointError, LayoutError
from shardload.families.names import (
    Kind,
    by_unique_spelling,
    canonical,
    is_activation_scale,
    role_of,
    usual_name,
)
from shardload.sharding.blocks import is_projection
from shardload.sharding.experts import experts_of
from shardload.sharding.match import UNSTACKED, Translation, restacked, tied_embedding
from shardload.sharding.stacking import check_stackable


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
        for name, values in restacked(experts, UNSTACKED).items():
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
