"""Finding each weight of one checkpoint in another, whatever their names and however their experts are stored."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.expert_counts import is_stacked
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.errors import CheckpointError, LayoutError
from shardload.families.names import Kind, canonical, is_activation_scale, usual_name
from shardload.sharding.blocks import is_projection
from shardload.sharding.experts import experts_of
from shardload.sharding.stacking import check_stackable, separate_stacks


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
    """`rules` say how an unfamiliar family stacks its experts."""
    try:
        first, second = (_entries(each, dict(_unstacked(each, rules))) for each in (a, b))
    except LayoutError as error:
        # Stacks that are stored alike can be compared without knowing their axes.
        if rules or _stacks(a) != _stacks(b):
            raise LayoutError(f"{error} In `shardload diff`, that is --rule '*.experts=STYLE'.") from None
        first, second = _entries(a, {}), _entries(b, {})
    pairs: list[ComparedPair] = []
    for spell in (lambda name, _: name, _canonical_name):
        ours, theirs = _by_spelling(first, a, spell), _by_spelling(second, b, spell)
        pairs += [(first.pop(name), second.pop(theirs[key])) for key, name in ours.items() if key in theirs]
    pairs += [(first.pop(head.name), tied) for head, tied in _tied_heads(first, b)]
    pairs += [(tied, second.pop(head.name)) for head, tied in _tied_heads(second, a)]
    left_out = []
    if not all(any(map(is_activation_scale, each.weights)) for each in (a, b)):
        left_out = [each.pop(name).name for each in (first, second) for name in list(filter(is_activation_scale, each))]
    return Pairing(pairs, list(first), list(second), left_out)


def _entries(checkpoint: Checkpoint, divided: Mapping[str, list[ComparedWeight]]) -> dict[str, ComparedWeight]:
    """Return the weights by name, with the `divided` ones in their parts."""
    entries: dict[str, ComparedWeight] = {}
    for name, weight in checkpoint.weights.items():
        for entry in divided.get(name) or [ComparedWeight(name, lazy(weight), weight)]:
            if (twin := entries.setdefault(entry.name, entry)) is not entry:
                raise CheckpointError(
                    f"{checkpoint.source} has {entry.name} twice: in {twin.stored.name} and in {name}."
                )
    return entries


def _unstacked(checkpoint: Checkpoint, rules: Mapping[str, str] | None) -> Iterator[tuple[str, list[ComparedWeight]]]:
    """Yield the name of each stacked or fused weight of the experts, with its matrices, which are (out, in)."""
    for experts in experts_of(checkpoint, rules if _stacks(checkpoint) else None):
        found: dict[str, list[ComparedWeight]] = {}
        fused = any(each.role.module == "gate_up" for each in experts.weights if each.role.expert is not None)
        if None not in experts.mlps and not fused:
            continue
        check_stackable(experts)
        for key, stack in separate_stacks(experts).items():
            module, leaf = key.removesuffix("_bias"), "bias" if key.endswith("_bias") else "weight"
            for expert, values in enumerate(stack.unbind()):
                (stored,) = values.sources
                name = f"{experts.name}.{expert}.{module}.{leaf}"
                found.setdefault(stored.name, []).append(ComparedWeight(name, values, stored))
        yield from found.items()


def _stacks(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    experts = (each for each in checkpoint.weights.values() if each.role.kind is Kind.EXPERTS)
    return {each.name: each.shape for each in experts if is_stacked(each) and is_projection(each)}


def _canonical_name(name: str, checkpoint: Checkpoint) -> str:
    return canonical(usual_name(name, checkpoint.model_config.family))


def _by_spelling(
    entries: Mapping[str, ComparedWeight], checkpoint: Checkpoint, spell: Callable[[str, Checkpoint], str]
) -> dict[str, str]:
    """Return the names by their spelling. Those that would share one are left out, and so stay unpaired."""
    spellings = {name: spell(name, checkpoint) for name in entries}
    counts = Counter(spellings.values())
    return {spelling: name for name, spelling in spellings.items() if counts[spelling] == 1}


def _tied_heads(unpaired: Mapping[str, ComparedWeight], other: Checkpoint) -> list[ComparedPair]:
    """Pair a stored head with the embedding that the other checkpoint uses as its head."""

    def find(kind: Kind) -> list[Weight]:
        return [each for each in other.weights.values() if (each.role.kind, each.role.leaf) == (kind, "weight")]

    if not other.model_config.ties_head or find(Kind.HEAD):
        return []
    heads = [
        each for each in unpaired.values() if (each.stored.role.kind, each.stored.role.leaf) == (Kind.HEAD, "weight")
    ]
    return [(head, ComparedWeight(head.name, lazy(each), each)) for head in heads for each in find(Kind.EMBEDDING)[:1]]
