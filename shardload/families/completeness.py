"""Finding the weights that a model needs and its checkpoint lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from shardload.errors import CheckpointError, Problems, listing
from shardload.families.config import ModelConfig
from shardload.families.names import Kind, is_activation_scale

if TYPE_CHECKING:
    from shardload.checkpoint.weights import Weight

_ADVICE = "Export or download the checkpoint again, whole."
# A block of a listed family that has a module on the left needs all of one of the sets on the right.
_GATED = ({"gate", "up", "down"}, {"gate_up", "down"})
_PROJECTIONS = (
    ({"gate", "up", "gate_up", "down"}, _GATED),
    ({"k_proj", "v_proj"}, ({"q_proj", "k_proj", "v_proj", "o_proj"},)),
    ({"kv_b_proj", "kv_a_proj_with_mqa"}, ({"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"},)),
    ({"q_a_proj", "q_b_proj"}, ({"q_a_proj", "q_a_layernorm", "q_b_proj"},)),
    ({"q_proj", "o_proj"}, ({"k_proj"}, {"kv_b_proj"})),
    ({"o_proj"}, ({"q_proj"}, {"q_b_proj"})),
    ({"q_norm", "k_norm"}, ({"q_norm", "k_norm"},)),
)
# A layer of a listed family that has one of the kinds on the left needs one of those on the right.
_LAYER_PARTS = (
    (set(Kind), {Kind.ATTENTION, Kind.MIXER, Kind.UNKNOWN}, "attention"),
    (set(Kind), {Kind.MLP, Kind.EXPERTS}, "MLP and no experts"),
    (set(Kind), {Kind.NORM}, "norms"),
    ({Kind.ROUTER}, {Kind.EXPERTS}, "experts for its router"),
    ({Kind.EXPERTS}, {Kind.ROUTER}, "router for its experts"),
)


def check_complete(
    weights: Collection[Weight], model: ModelConfig, problems: Problems | None = None, needs_head: bool = True
) -> None:
    """Refuse a checkpoint with absent layers. In a listed family, also refuse one with absent modules."""
    layers: defaultdict[int, list[Weight]] = defaultdict(list)
    for weight in weights:
        role = weight.role
        if role.layer is not None and not role.mtp and role.expert in (None, 0):
            layers[role.layer] += [] if is_activation_scale(weight.name) else [weight]
    if not layers:
        return
    expected = range(min(model.layers or 0, len(layers) + 4096))
    faults = []
    if absent := [layer for layer in expected if layer not in layers]:
        faults.append(f"The config has {model.layers} layers, but nothing is stored for layer {listing(absent)}.")
    if model.is_listed:
        own = {layer: layers[layer] for layer in expected if layer in layers}
        faults += _outside_layers(weights, model, needs_head)
        faults += _between_layers(own)
        faults += (fault for each in own.items() for fault in _in_layer(*each))
    for fault in faults:
        (problems or Problems()).attempt(_refuse, fault)


def _refuse(fault: str) -> None:
    raise CheckpointError(f"{fault} {_ADVICE}")


def _outside_layers(weights: Collection[Weight], model: ModelConfig, needs_head: bool) -> Iterator[str]:
    kinds = {each.role.kind for each in weights if each.role.layer is None}
    if Kind.EMBEDDING not in kinds and not (model.ties_head and Kind.HEAD in kinds):
        yield "No embedding is stored (embed_tokens)."
    if Kind.FINAL_NORM not in kinds:
        yield "No final norm is stored (model.norm)."
    if needs_head and model.generates and model.ties_head is False and Kind.HEAD not in kinds:
        yield "No lm_head is stored, and the config does not tie it to the embedding."


def _in_layer(layer: int, weights: list[Weight]) -> Iterator[str]:
    kinds = {each.role.kind for each in weights}
    for present, needed, what in _LAYER_PARTS:
        if kinds & present and not kinds & needed:
            yield f"Layer {layer} has no {what}."
    blocks: defaultdict[str, set[str]] = defaultdict(set)
    for role in (each.role for each in weights if each.role.module and each.role.leaf == "weight"):
        blocks[role.block].add(role.module)
    for block, modules in blocks.items():
        shortfalls = (min((each - modules for each in sets), key=len) for some, sets in _PROJECTIONS if modules & some)
        if absent := next(filter(None, shortfalls), None):
            names = (f"{each}_proj" if each in _GATED[0] else each for each in sorted(absent))
            yield f"{block} lacks its {listing(names)}."


def _between_layers(layers: dict[int, list[Weight]]) -> Iterator[str]:
    """Compare the layers' like blocks. They may differ in what no row describes, and in how they store experts."""
    blocks: defaultdict[tuple[Kind, str], dict[str, set[str]]] = defaultdict(dict)
    for layer, weights in layers.items():
        for weight in weights:
            role, (before, number, rest) = weight.role, weight.name.partition(f".{layer}.")
            is_norm = role.kind is Kind.NORM and "norm" in rest.partition(".")[0]
            if is_norm or role.kind is Kind.ROUTER or (role.module and role.kind is not Kind.EXPERTS):
                prefix = before + number
                blocks[role.kind, role.block.removeprefix(prefix)].setdefault(prefix, set()).add(rest)
    for by_layer in blocks.values():
        anywhere = set[str]().union(*by_layer.values())
        if absent := [prefix + rest for prefix, own in by_layer.items() for rest in sorted(anywhere - own)]:
            yield f"The checkpoint lacks {listing(absent)}, which other layers have."
