"""Finding the weights that a model needs and its checkpoint lacks.

A family that is listed, or is like Llama, is held to its modules. Of any other, only what no model lacks is asked.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain

from shardload.checkpoint.weight import Weight
from shardload.errors import CheckpointError, Problems, listing
from shardload.families.config import ModelConfig
from shardload.families.names import TOWER_WORDS, Kind, canonical, is_activation_scale
from shardload.families.table import LOOPED

_MERGE = "is one of peft's names, under which no loader finds the weights. Call merge_and_unload() on the model first."
_UNWRAP = "has a training wrapper's name, under which no loader finds the weights. Save the model that it wraps."
_WRAPPERS = (
    (re.compile(r"^(module\.)?base_model\.|\.(base_layer|modules_to_save|lora_[AB])\."), _MERGE),
    (re.compile(r"^module\.|(^|\.)(_orig_mod|_(fsdp|checkpoint)_wrapped_module|_flat_param)\b"), _UNWRAP),
)
_STACK = re.compile(r"((?:[^.]+\.)*?(?:layers?|h|blocks?))\.(\d{1,9})\.(.+)")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_OTHER_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs|\w+_heads?)\.")
_EMBEDDING = re.compile(r"embed(?!_out)|\.w[tp]e\.")
_ROUTER = re.compile(r"\.(router|gate)\.")
_ROUTED = re.compile(r"(?<!shared_)experts?[._]|\.\d+\..*\.\d+\.")
_ROUTED_KINDS = (Kind.EXPERTS, Kind.ROUTER)
_DRAFT = ("fc.weight", "model.fc.weight")

# A block that has a module on the left needs all of one of the sets on the right.
_Rules = tuple[tuple[set[str], tuple[set[str], ...]], ...]
_GATED = ({"gate", "up", "down"}, {"gate_up", "down"})
_ANY_PROJECTIONS: _Rules = (
    ({"gate", "gate_up"}, _GATED),
    ({"up", "down"}, ({"up", "down"}, {"gate_up", "down"})),
    ({"q_proj", "k_proj", "v_proj"}, ({"o_proj"},)),
    ({"k_proj", "v_proj", "o_proj"}, ({"q_proj"}, {"q_b_proj"})),
    ({"v_proj"}, ({"k_proj"},)),
    ({"kv_b_proj", "kv_a_proj_with_mqa"}, ({"kv_a_proj_with_mqa", "kv_b_proj", "o_proj"},)),
)
_PROJECTIONS: _Rules = (
    ({"gate", "up", "gate_up", "down"}, _GATED),
    ({"k_proj", "v_proj"}, ({"q_proj", "k_proj", "v_proj", "o_proj"},)),
    ({"kv_b_proj", "kv_a_proj_with_mqa"}, ({"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"},)),
    ({"q_a_proj", "q_b_proj"}, ({"q_a_proj", "q_a_layernorm", "q_b_proj"},)),
    ({"q_proj", "o_proj"}, ({"k_proj"}, {"kv_b_proj"}, {"qkv_proj"})),
    ({"o_proj"}, ({"q_proj"}, {"q_b_proj"}, {"qkv_proj"})),
    ({"qkv_proj"}, ({"o_proj"},)),
    ({"q_norm", "k_norm"}, ({"q_norm", "k_norm"},)),
)
# A layer that has one of the kinds on the left needs one of those on the right.
_LAYER_PARTS = (
    (set(Kind), {Kind.ATTENTION, Kind.UNKNOWN}, "attention"),
    (set(Kind), {Kind.MLP, Kind.EXPERTS, Kind.ROUTER}, "MLP and no experts"),
    (set(Kind), {Kind.NORM}, "norms"),
    ({Kind.EXPERTS}, {Kind.ROUTER}, "router for its experts"),
)


def check_complete(
    weights: Collection[Weight],
    model: ModelConfig,
    problems: Problems | None = None,
    needs_head: bool = True,
    advice: str = "Export or download the checkpoint again, whole.",
) -> None:
    """Refuse a checkpoint that lacks layers or modules of the model that its config describes.

    Without `needs_head`, only the language model's body is asked for, and no head or vision tower.
    """
    wrapped = _wrapped_name(weights, model)
    for fault in [wrapped] if wrapped else (f"{each} {advice}" for each in _absences(weights, model, needs_head)):
        (problems or Problems()).attempt(_refuse, fault)


def _stacks_of(weights: Collection[Weight]) -> dict[str, dict[int, list[Weight]]]:
    """Return each numbered list of layers, whatever the family calls it, with the weights of each layer."""
    stacks: defaultdict[str, dict[int, list[Weight]]] = defaultdict(dict)
    for weight in weights:
        if weight.role.expert in (None, 0) and (match := _STACK.fullmatch(weight.name)):
            stacks[match[1]].setdefault(int(match[2]), []).append(weight)
    return stacks


def _refuse(fault: str) -> None:
    raise CheckpointError(fault)


def _wrapped_name(weights: Collection[Weight], model: ModelConfig) -> str | None:
    # Phi-4's multimodal release has adapters of its own, which its config announces.
    if model.type == "unnamed" or model.stated("vision_lora"):
        return None
    names = [each.name for each in weights if each.role.expert in (None, 0)]
    return next((f"{name} {fault}" for pattern, fault in _WRAPPERS for name in filter(pattern.search, names)), None)


def _absences(weights: Collection[Weight], model: ModelConfig, needs_head: bool) -> Iterator[str]:
    layers: defaultdict[int, list[Weight]] = defaultdict(list)
    for weight in weights:
        role = weight.role
        if role.layer is not None and not role.mtp and role.expert in (None, 0):
            layers[role.layer] += [] if is_activation_scale(weight.name) else [weight]
    # Under some names only the experts are recognised, and they say nothing of the other layers and modules.
    has_usual_names = any(each.role.kind not in (Kind.UNKNOWN, Kind.FINAL_NORM, *_ROUTED_KINDS) for each in weights)
    if all(each.role.kind in _ROUTED_KINDS for members in layers.values() for each in members):
        layers.clear()
    yield from _absent_layers(layers.keys(), weights, model)
    # A draft model for speculative decoding borrows what it lacks from the model that it serves.
    if not model.describes_model or any(each.name in _DRAFT for each in weights):
        return
    outer = [each for each in weights if each.role.layer is None and not each.role.mtp]
    is_usual = model.is_usual and has_usual_names
    yield from _absent_ends(outer, model) if is_usual else _absent_vocabulary(weights, model)
    yield from _absent_head(outer, model) if needs_head else ()
    own = {layer: layers[layer] for layer in sorted(layers) if layer < (model.layers or len(layers))}
    # Where a row has other blocks than attention, its layers may have any of them.
    is_uniform = is_usual and model.family.cuts.keys() == {"self_attn"}
    for layer, members in own.items():
        yield from _in_layer(layer, members, model, is_uniform)
    yield from _between_layers(own) if is_usual else chain(_absent_experts(weights, model), _lone_biases(weights))


def _absent_layers(numbers: Collection[int], weights: Collection[Weight], model: ModelConfig) -> Iterator[str]:
    if model.type in LOOPED:
        return
    count = model.layers
    if not (model.is_listed and numbers):
        counts = (each for key in _LAYER_COUNTS for each in model.stated(key) if type(each) is int and each > 0)
        count = min(counts, default=None)
    if not numbers:
        if not model.describes_model:
            return
        stacks = [each for name, each in _stacks_of(weights).items() if not re.search(TOWER_WORDS, name)]
        if not stacks and not model.is_usual and any(re.search(r"\.\d", each.name) for each in weights):
            return
        numbers = max(stacks, key=len, default={}).keys()
    if absent := [layer for layer in range(min(count or 0, len(numbers) + 4096)) if layer not in numbers]:
        yield f"The config has {count} layers, but nothing is stored for layer {listing(absent)}."


def _absent_ends(outer: list[Weight], model: ModelConfig) -> Iterator[str]:
    kinds = {each.role.kind for each in outer}
    if Kind.EMBEDDING not in kinds and not (model.ties_head is not False and Kind.HEAD in kinds):
        yield "No embedding is stored (embed_tokens)."
    if Kind.FINAL_NORM not in kinds:
        yield "No final norm is stored (model.norm)."


def _absent_vocabulary(weights: Collection[Weight], model: ModelConfig) -> Iterator[str]:
    if model.size("vocab_size") and (model.architecture.endswith(_GENERATING) or not model.architecture):
        tables = [each for each in weights if each.role.layer is None and not _STACK.fullmatch(each.name)]
        if not any(len(each.shape) != 1 and (model.ties_head or each.role.kind is not Kind.HEAD) for each in tables):
            yield "No embedding is stored."


def _absent_head(outer: list[Weight], model: ModelConfig) -> Iterator[str]:
    """A config keeps its `architectures` when another class is loaded from it, so the names must agree with them."""
    others = [each for each in outer if each.role.kind is Kind.UNKNOWN]
    embeddings = [each.name for each in outer if _EMBEDDING.search(f".{each.name}")]
    if embeddings and not others and model.stated("vision_config") and not model.architecture.endswith("ForCausalLM"):
        yield "The config has a vision_config, but no vision tower is stored."
    if any(each.role.kind is Kind.HEAD or _OTHER_HEAD.search(each.name) for each in outer):
        return
    is_body_alone = all(name.count(".") == 1 for name in embeddings)
    strangers = (each for each in others if len(each.shape) != 1 and each.name not in embeddings)
    if is_body_alone or any(not re.search(rf"{TOWER_WORDS}|^model\.|\.\d+\.", each.name) for each in strangers):
        return
    is_untied = model.stated("tie_word_embeddings") and not any(model.stated("tie_word_embeddings"))
    if model.architecture.endswith("Classification"):
        yield f"No head is stored (score), which a {model.architecture} needs."
    elif is_untied and (model.architecture.endswith(_GENERATING) or (model.is_saved and not model.architecture)):
        yield "No lm_head is stored, and the config does not tie it to the embedding."


def _absent_experts(weights: Collection[Weight], model: ModelConfig) -> Iterator[str]:
    count = model.experts
    routers = [each.name for each in weights if each.shape[:-1] == (count,) and _ROUTER.search(each.name)]
    stacks = (each for each in weights if each.shape[:1] == (count,) and len(each.shape) > 2)
    if routers and not any(stacks) and not any(_ROUTED.search(each.name) for each in weights):
        yield f"{routers[0]} routes to {count} experts, but none is stored."


def _lone_biases(weights: Collection[Weight]) -> Iterator[str]:
    """Find a module that has only its bias, although another layer's has a weight too."""
    for prefix, layers in _stacks_of(weights).items():
        names = {layer: {each.name.removeprefix(f"{prefix}.{layer}.") for each in own} for layer, own in layers.items()}
        usual = {name for own in names.values() for name in own if name.endswith(".weight")}
        for layer, own in names.items():
            if absent := sorted(name for name in usual - own if name.removesuffix("weight") + "bias" in own):
                yield f"{prefix}.{layer} lacks its {listing(absent)}."


def _in_layer(layer: int, weights: list[Weight], model: ModelConfig, is_uniform: bool) -> Iterator[str]:
    kinds = {each.role.kind for each in weights if each.role.kind is not Kind.ROUTER or len(each.shape) != 1}
    routers = [each.role.block for each in weights if each.role.kind is Kind.ROUTER]
    routed = (each for each in weights if routers and each.name.startswith(routers[0]) and len(each.shape) != 1)
    if routers and Kind.EXPERTS not in kinds and not any(_may_be_expert(each) for each in routed):
        yield f"Layer {layer} has a router but no experts ({routers[0]}.experts)."
    absent = [what for present, needed, what in _LAYER_PARTS if is_uniform and kinds & present and not kinds & needed]
    faults = [f"Layer {layer} has no {what}." for what in absent] + list(_in_blocks(weights, is_uniform))
    yield from faults or (_by_row(layer, weights, model) if is_uniform and model.is_saved else ())


def _may_be_expert(weight: Weight) -> bool:
    return weight.role.kind not in (Kind.ROUTER, Kind.SHARED_EXPERT, Kind.NORM)


def _in_blocks(weights: list[Weight], is_uniform: bool) -> Iterator[str]:
    blocks: defaultdict[str, set[str]] = defaultdict(set)
    for weight in weights:
        role = weight.role
        if role.module and role.leaf == "weight":
            blocks[role.block].add(role.module)
        elif weight.name.endswith(".qkv_proj.weight"):
            blocks[role.block].add("qkv_proj")
    strangers = [each.name for each in weights if not each.role.module and len(each.shape) != 1]
    for block, modules in blocks.items():
        # An unfamiliar matrix may stand in for any other.
        is_known = not any(name.startswith(f"{block}.") and not _ROUTER.search(name) for name in strangers)
        rules = _PROJECTIONS if is_uniform else _ANY_PROJECTIONS if is_known else ()
        shortfalls = (min((each - modules for each in sets), key=len) for some, sets in rules if modules & some)
        if absent := next(filter(None, shortfalls), None):
            names = (f"{each}_proj" if each in _GATED[0] else each for each in sorted(absent))
            yield f"{block} lacks its {listing(names)}."


def _by_row(layer: int, weights: list[Weight], model: ModelConfig) -> Iterator[str]:
    names = [canonical(each.name).partition(f"layers.{layer}.")[2] for each in weights]
    needed = {name for pattern, name in model.family.needs.items() if any(re.match(pattern, each) for each in names)}
    if any(model.stated("topk_method")) and "noaux_tc" not in model.stated("topk_method"):
        needed.discard("mlp.gate.e_score_correction_bias")
    absent = sorted(name for name in needed if not any(f"{each}.".startswith(f"{name}.") for each in names))
    kinds = {each.role.kind for each in weights}
    if Kind.ROUTER in kinds and Kind.SHARED_EXPERT not in kinds and model.named_sizes[Kind.SHARED_EXPERT]["width"]:
        absent = [each for each in absent if "shared" not in each] + ["shared expert"]
    if absent:
        yield f"Layer {layer} lacks its {listing(absent)}."


def _between_layers(layers: dict[int, list[Weight]]) -> Iterator[str]:
    """Compare the layers' like blocks. They may differ in what no row describes, and in how they store experts."""
    blocks: defaultdict[tuple[Kind, str], dict[str, set[str]]] = defaultdict(dict)
    for layer, weights in layers.items():
        for weight in weights:
            role, (before, number, rest) = weight.role, weight.name.partition(f".{layer}.")
            is_norm = role.kind is Kind.NORM and "norm" in rest.partition(".")[0]
            is_described = bool(role.module) or ".qkv_proj." in weight.name
            if is_norm or role.kind is Kind.ROUTER or (is_described and role.kind is not Kind.EXPERTS):
                prefix = before + number
                blocks[role.kind, role.block.removeprefix(prefix)].setdefault(prefix, set()).add(rest)
    for by_layer in blocks.values():
        anywhere = set[str]().union(*by_layer.values())
        if absent := [prefix + rest for prefix, own in by_layer.items() for rest in sorted(anywhere - own)]:
            yield f"The checkpoint lacks {listing(absent)}, which other layers have."
