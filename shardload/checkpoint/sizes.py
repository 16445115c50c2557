"""Finding the weights that are not as large as the config makes them, such as one rank's slices."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from shardload.boxes import Shape
from shardload.checkpoint.expert_counts import own_stacking
from shardload.checkpoint.weight import Weight
from shardload.errors import CheckpointError, Problems
from shardload.families.config import ModelConfig, axis_names
from shardload.families.family import FLAT
from shardload.families.names import EMBEDDING_NAMES, Kind, WeightRole
from shardload.families.table import MISTRAL_NATIVE

_ADVICE = (
    "If it is one rank's slice, give the whole weights, or DTensors and their `group`. Otherwise use the config.json "
    "that was saved with these weights."
)
_TABLES = tuple(f"{name}.weight" for name in (*EMBEDDING_NAMES[:3], "embed_in", "tok_embeddings", "lm_head"))


def is_draft(weights: Collection[Weight]) -> bool:
    """A draft model for speculative decoding has its own sizes, and borrows modules from the model that it serves."""
    return any(weight.name in ("fc.weight", "model.fc.weight") for weight in weights)


def check_sizes(weights: Collection[Weight], model: ModelConfig, problems: Problems | None = None) -> None:
    """Refuse weights whose shapes contradict the config. An unfamiliar family's are refused only if clearly cut."""
    if not model.describes_model or is_draft(weights):
        return
    find_faults = _misfits if model.is_usual else _slices
    for weight, expected in find_faults(weights, model):
        (problems or Problems()).attempt(_refuse, f"{weight.name} is {weight.shape}, but {expected}. {_ADVICE}")


def check_widths(weights: Collection[Weight], model: ModelConfig) -> None:
    """Refuse MLPs and experts of another width than the config's. Unlike `check_sizes`, this runs at every open."""
    if not model.describes_model:
        return
    blocks = _down_projections(weights)
    has_dense = any(down.role.kind is Kind.MLP for downs in blocks for down in downs)
    for downs in blocks:
        misfits = []
        for down in downs:
            stored = _stored_widths(down, model)
            stated = _stated_widths(down, model, has_dense)
            if stored and stated and set(stored).isdisjoint(stated):
                misfits.append((down, stored, stated))
        # An unlisted family may use the config's keys in its own way, so only what looks like a slice is refused.
        are_narrow = all(1.5 * max(stored) <= min(stated) for _, stored, stated in misfits)
        are_slices = are_narrow and len(misfits) == len(downs)
        if misfits and (model.is_listed or are_slices):
            down, stored, stated = misfits[0]
            _refuse(f"{down.name} {down.shape} is {stored[0]} wide, but the config makes it {stated[0]}. {_ADVICE}")


def _down_projections(weights: Collection[Weight]) -> list[list[Weight]]:
    """Return, for each block outside the MTP layers, one down matrix of each kind."""
    blocks: dict[str, dict[int, Weight]] = {}
    for weight in weights:
        role = weight.role
        if role.module == "down" and role.leaf == "weight" and not role.mtp:
            blocks.setdefault(role.block, {}).setdefault(weight.signature, weight)
    return [list(kinds.values()) for kinds in blocks.values()]


def _stored_widths(down: Weight, model: ModelConfig) -> list[int]:
    """Return the sizes that may be the width. A stack's last two axes may come in either order."""
    sizes = [] if own_stacking(down) == FLAT else list(down.shape[1:])
    if len(sizes) == 2 and model.hidden in sizes:
        sizes.remove(model.hidden)
    return sizes


def _stated_widths(down: Weight, model: ModelConfig, has_dense: bool) -> list[int]:
    """Return the widths that the config allows a down projection."""
    model = model.of_layer(down.role)
    is_expert = down.role.kind is Kind.EXPERTS
    widths = []
    if is_expert or model.is_usual or model.type == MISTRAL_NATIVE:
        widths.append(model.expected_shape(down.role)[1])
    if is_expert:
        stated = model.stated("moe_intermediate_size")
        if stated and type(stated[0]) is int:
            widths.append(stated[0])
        # A model like Llama with no dense MLP has no other use for this key.
        if model.is_usual and not has_dense and not any(widths):
            widths.append(model.size("intermediate_size"))
    return [width for width in widths if width]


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
        stacks = [_filled((None, *order), shape) for order in (sizes, sizes[::-1])]
        return min(stacks, key=lambda stack: sum(map(int.__ne__, stack, shape)))
    return _filled(sizes, shape) if any(sizes) else shape


def _filled(sizes: tuple[int | None, ...], shape: Shape) -> Shape:
    return tuple(size or (shape[axis] if axis < len(shape) else 0) for axis, size in enumerate(sizes))


def _sizes(name: str, role: WeightRole, model: ModelConfig) -> tuple[int | None, ...]:
    """Return the sizes that the config gives a weight's axes, with None for each that it does not."""
    matrix = WeightRole(role.kind, "", role.module, "weight")
    if role.leaf in ("weight", "bias") and axis_names(matrix):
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


def _slices(weights: Collection[Weight], model: ModelConfig) -> Iterator[tuple[Weight, str]]:
    """Find what no whole model has: an empty weight, a short vocabulary, or a layer whose every block is too small."""
    vocabulary = min((size for size in model.stated("vocab_size") if type(size) is int), default=0)
    tables = [weight for weight in weights if weight.name.endswith(_TABLES) and len(weight.shape) == 2]
    heads = [table for table in tables if table.name.endswith("lm_head.weight")]
    embeddings = [table for table in tables if table not in heads]
    for alike in (heads, embeddings):
        if alike and all(table.shape[0] < vocabulary * 0.75 for table in alike):
            yield alike[0], f"the config's vocab_size is {vocabulary}"
    # For each layer, a weight that is too small in its MLP (True), and one in its attention (False).
    small: dict[int, dict[bool, Weight]] = {}
    for weight in weights:
        role, shape = weight.role, weight.shape
        if shape == (0,) and weight.name.endswith(".weight"):
            yield weight, "a weight has values"
        elif role.layer is not None and role.module in ("q_proj", "o_proj", "down") and role.leaf == "weight":
            sizes = zip(shape, _expected(weight, model), strict=False)
            if len(shape) > 1 and any(2 * own - 1 <= whole != own for own, whole in sizes):
                small.setdefault(role.layer, {}).setdefault(role.module == "down", weight)
    for in_layer in small.values():
        if len(in_layer) == 2:
            for weight in in_layer.values():
                yield weight, f"the config makes it {_expected(weight, model)}"
            return
