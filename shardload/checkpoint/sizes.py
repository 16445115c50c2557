"""Finding the weights that are not as large as the config makes them, such as one rank's slices."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from shardload.boxes import Shape
from shardload.checkpoint.expert_counts import own_stacking
from shardload.checkpoint.weight import Weight
from shardload.errors import CheckpointError, Problems
from shardload.families.config import ModelConfig, axis_names
from shardload.families.names import EMBEDDING_NAMES, Kind, WeightRole
from shardload.families.table import FLAT, MISTRAL_NATIVE

_ADVICE = (
    "If it is one rank's slice, give the whole weights, or DTensors and their `group`. Otherwise use the config.json "
    "that was saved with these weights."
)
_TABLES = tuple(f"{name}.weight" for name in (*EMBEDDING_NAMES[:3], "embed_in", "tok_embeddings", "lm_head"))


def check_sizes(weights: Collection[Weight], model: ModelConfig, problems: Problems | None = None) -> None:
    """Refuse weights whose shapes contradict the config. An unfamiliar family's are refused only if clearly cut."""
    if not model.describes_model:
        return
    for weight, expected in _misfits(weights, model) if model.is_usual else _cuts(weights, model):
        (problems or Problems()).attempt(_refuse, f"{weight.name} is {weight.shape}, but {expected}. {_ADVICE}")


def check_widths(weights: Collection[Weight], model: ModelConfig) -> None:
    """Refuse MLPs and experts of another width than the config's. Unlike `check_sizes`, this runs at every open."""
    if not model.describes_model:
        return
    blocks: dict[str, dict[int, Weight]] = {}
    for weight in [each for each in weights if each.role.module == "down"]:
        blocks.setdefault(weight.role.block, {}).setdefault(weight.signature, weight)
    downs = [[x for x in kinds.values() if x.role.leaf == "weight" and not x.role.mtp] for kinds in blocks.values()]
    has_dense = any(each.role.kind is Kind.MLP for alike in downs for each in alike)
    for alike in downs:
        widths = [(each, _stored_widths(each, model), _stated_widths(each, model, has_dense)) for each in alike]
        misfits = [(each, own, stated) for each, own, stated in widths if own and stated and not {*own} & {*stated}]
        # An unlisted family may use the config's keys in its own way, so only what looks like a slice is refused.
        are_slices = len(misfits) == len(alike) and all(1.5 * max(own) <= min(stated) for _, own, stated in misfits)
        for weight, own, stated in misfits if model.is_listed or are_slices else ():
            _refuse(f"{weight.name} {weight.shape} is {own[0]} wide, but the config makes it {stated[0]}. {_ADVICE}")


def _stored_widths(down: Weight, model: ModelConfig) -> list[int]:
    """Return the sizes that may be the width. A stack's last two axes may come in either order."""
    sizes = [] if own_stacking(down) == FLAT else list(down.shape[1:])
    if len(sizes) == 2 and model.hidden in sizes:
        sizes.remove(model.hidden)
    return sizes


def _stated_widths(down: Weight, model: ModelConfig, has_dense: bool) -> list[int]:
    model, is_expert = model.of_layer(down.role), down.role.kind is Kind.EXPERTS
    widths = [model.expected_shape(down.role)[1]] if is_expert or model.is_usual or model.type == MISTRAL_NATIVE else []
    if is_expert:
        widths += (each for each in model.stated("moe_intermediate_size")[:1] if type(each) is int)
        # A model like Llama with no dense MLP has no other use for this key.
        widths += [model.size("intermediate_size")] if model.is_usual and not has_dense and not any(widths) else []
    return list(filter(None, widths))


def _refuse(fault: str) -> None:
    raise CheckpointError(fault)


def _misfits(weights: Collection[Weight], model: ModelConfig) -> Iterator[tuple[Weight, str]]:
    verdicts: dict[tuple[object, ...], Shape] = {}
    for weight in weights:
        role, shape = weight.role, weight.shape
        key = (weight.signature, shape, role.expert is None, role.module or weight.name, model.of_layer(role))
        if key not in verdicts:
            verdicts[key] = _expected(weight, model)
        if verdicts[key] != shape:
            yield weight, f"the config makes it {verdicts[key]}"


def _expected(weight: Weight, model: ModelConfig) -> Shape:
    """Return the shape that the config gives a weight, with its own sizes where the config gives none."""
    role, shape = weight.role, weight.shape
    sizes = _sizes(weight.name, role, model.of_layer(role))
    if own_stacking(weight) == FLAT:
        return shape
    if role.kind is Kind.EXPERTS and role.expert is None and sizes:
        # `count_experts` checks the first axis, and either of the others may come first.
        stacks = [_filled((None, *each), shape) for each in (sizes, sizes[::-1])]
        return min(stacks, key=lambda each: sum(map(int.__ne__, each, shape)))
    return _filled(sizes, shape) if any(sizes) else shape


def _filled(sizes: tuple[int | None, ...], shape: Shape) -> Shape:
    return tuple(size or (shape[axis] if axis < len(shape) else 0) for axis, size in enumerate(sizes))


def _sizes(name: str, role: WeightRole, model: ModelConfig) -> tuple[int | None, ...]:
    if role.leaf in ("weight", "bias") and axis_names(matrix := WeightRole(role.kind, "", role.module, "weight")):
        rows, columns = model.expected_shape(matrix)
        return (rows, columns) if role.leaf == "weight" else (rows,)
    if role.kind is Kind.ROUTER and role.leaf == "weight":
        return None, model.hidden
    if name.endswith(("layernorm.weight", ".norm.weight")) and role.kind in (Kind.NORM, Kind.FINAL_NORM):
        return (model.hidden,)
    if role.kind is Kind.ATTENTION and name.endswith(".qkv_proj.weight"):
        sizes = model.named_sizes[Kind.ATTENTION]
        queries, keys = sizes.get("queries"), sizes.get("keys")
        return queries and keys and queries + 2 * keys, model.hidden
    if role.module == "sinks":
        return (model.heads,)
    if role.module in ("q_norm", "k_norm") and role.leaf == "weight" and model.is_listed:
        return (model.implied_size("head_dim"),)
    return model.expected_shape(role) if axis_names(role) else ()


def _cuts(weights: Collection[Weight], model: ModelConfig) -> Iterator[tuple[Weight, str]]:
    """Find what no whole model has: an empty weight, a short vocabulary, or a layer whose every block is too small."""
    vocabulary = min((each for each in model.stated("vocab_size") if type(each) is int), default=0)
    tables = [each for each in weights if each.name.endswith(_TABLES) and len(each.shape) == 2]
    heads = [each for each in tables if each.name.endswith("lm_head.weight")]
    for alike in (heads, [each for each in tables if each not in heads]):
        if alike and all(each.shape[0] < vocabulary * 0.75 for each in alike):
            yield alike[0], f"the config's vocab_size is {vocabulary}"
    small: dict[int, dict[bool, Weight]] = {}
    for weight in weights:
        role, shape = weight.role, weight.shape
        if shape == (0,) and weight.name.endswith(".weight"):
            yield weight, "a weight has values"
        elif role.layer is not None and role.module in ("q_proj", "o_proj", "down") and role.leaf == "weight":
            sizes = zip(shape, _expected(weight, model), strict=False)
            if len(shape) > 1 and any(2 * own - 1 <= whole != own for own, whole in sizes):
                small.setdefault(role.layer, {}).setdefault(role.module == "down", weight)
    for both in [each for each in small.values() if len(each) == 2][:1]:
        yield from ((each, f"the config makes it {_expected(each, model)}") for each in both.values())
