"""Finding the weights that a model needs and its checkpoint lacks.

A family that is listed, or is like Llama, is held to its modules. Of any other, only what no model lacks is asked.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from shardload.checkpoint.sizes import is_draft
from shardload.checkpoint.weight import Weight
from shardload.errors import CheckpointError, Problems, listing
from shardload.families.config import ModelConfig
from shardload.families.names import TOWER_WORDS, Kind, canonical, is_activation_scale

_MERGE = "is one of peft's names, under which no loader finds the weights. Call merge_and_unload() on the model first."
_UNWRAP = "has a training wrapper's name, under which no loader finds the weights. Save the model that it wraps."
_WRAPPERS = (
    (re.compile(r"^(module\.)?base_model\.|\.(base_layer|modules_to_save|lora_[AB])\."), _MERGE),
    (re.compile(r"^module\.|(^|\.)(_orig_mod|_(fsdp|checkpoint)_wrapped_module|_flat_param)\b"), _UNWRAP),
)
_STACK = re.compile(r"((?:[^.]+\.)*?(?:layers?|h|blocks?))\.(\d{1,9})\.(.+)")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_OTHER_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs|output_projection|\w+_heads?)\.")
_EMBEDDING = re.compile(r"embed(?!_out)|\.w[tp]e\.")
_ROUTER = re.compile(r"\.(router|gate)\.")
_ROUTED = re.compile(r"(?<!shared_)experts?[._]|\.\d+\..*\.\d+\.")
_ROUTED_KINDS = (Kind.EXPERTS, Kind.ROUTER)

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
    (set(Kind), {Kind.ATTENTION, Kind.MIXER, Kind.UNKNOWN}, "attention"),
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
    if wrapped:
        (problems or Problems()).attempt(_refuse, wrapped)
        return
    for fault in _absences(weights, model, needs_head):
        (problems or Problems()).attempt(_refuse, f"{fault} {advice}")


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
    names = [weight.name for weight in weights if weight.role.expert in (None, 0)]
    for pattern, fault in _WRAPPERS:
        for name in names:
            if pattern.search(name):
                return f"{name} {fault}"
    return None


def _absences(weights: Collection[Weight], model: ModelConfig, needs_head: bool) -> Iterator[str]:
    layers = _layers_of(weights)
    yield from _absent_layers(layers.keys(), weights, model)
    if not model.describes_model or is_draft(weights):
        return
    outer = [weight for weight in weights if weight.role.layer is None and not weight.role.mtp]
    is_usual = model.is_usual and _has_usual_names(weights, model)
    if is_usual:
        yield from _absent_ends(outer, model)
    else:
        yield from _absent_vocabulary(weights, model)
    if needs_head:
        yield from _absent_head(outer, model)

    count = model.layers or len(layers)
    own_layers = {layer: layers[layer] for layer in sorted(layers) if layer < count}
    is_uniform = is_usual and model.family.uniform_layers
    for layer, members in own_layers.items():
        yield from _in_layer(layer, members, model, is_uniform)
    if is_usual:
        yield from _between_layers(own_layers)
    else:
        yield from _absent_experts(weights, model)
        yield from _lone_biases(weights)


def _layers_of(weights: Collection[Weight]) -> dict[int, list[Weight]]:
    """Return the weights of each of the model's own layers. The first expert stands for all."""
    layers: dict[int, list[Weight]] = {}
    for weight in weights:
        role = weight.role
        if role.layer is not None and not role.mtp and role.expert in (None, 0):
            members = layers.setdefault(role.layer, [])
            if not is_activation_scale(weight.name):
                members.append(weight)
    # Under some names only the experts are recognised, and they say nothing of the other layers and modules.
    if all(weight.role.kind in _ROUTED_KINDS for members in layers.values() for weight in members):
        return {}
    return layers


def _has_usual_names(weights: Collection[Weight], model: ModelConfig) -> bool:
    """Return whether the weights are named in the way for which the family's needs are known."""
    original = model.family.original_names
    for weight in weights:
        is_recognised = weight.role.kind not in (Kind.UNKNOWN, Kind.FINAL_NORM, *_ROUTED_KINDS)
        if is_recognised and not (original and re.search(original, weight.name)):
            return True
    return False


def _absent_layers(numbers: Collection[int], weights: Collection[Weight], model: ModelConfig) -> Iterator[str]:
    if any(row.looped for row in model.rows):
        return
    count = model.layers
    if not (model.is_listed and numbers):
        stated = [number for key in _LAYER_COUNTS for number in model.stated(key)]
        count = min((number for number in stated if type(number) is int and number > 0), default=None)
    if not numbers:
        if not model.describes_model:
            return
        stacks = [layers for name, layers in _stacks_of(weights).items() if not re.search(TOWER_WORDS, name)]
        if not stacks and not model.is_usual and any(re.search(r"\.\d", weight.name) for weight in weights):
            return
        numbers = max(stacks, key=len, default={}).keys()
    searched = min(count or 0, len(numbers) + 4096)
    if absent := [layer for layer in range(searched) if layer not in numbers]:
        yield f"The config has {count} layers, but nothing is stored for layer {listing(absent)}."


def _absent_ends(outer: list[Weight], model: ModelConfig) -> Iterator[str]:
    kinds = {weight.role.kind for weight in outer}
    if Kind.EMBEDDING not in kinds and not (model.ties_head is not False and Kind.HEAD in kinds):
        yield "No embedding is stored (embed_tokens)."
    if Kind.FINAL_NORM not in kinds:
        yield "No final norm is stored (model.norm)."


def _absent_vocabulary(weights: Collection[Weight], model: ModelConfig) -> Iterator[str]:
    if model.size("vocab_size") and (model.architecture.endswith(_GENERATING) or not model.architecture):
        tables = [weight for weight in weights if weight.role.layer is None and not _STACK.fullmatch(weight.name)]
        if not any(len(table.shape) != 1 and (model.ties_head or table.role.kind is not Kind.HEAD) for table in tables):
            yield "No embedding is stored."


def _absent_head(outer: list[Weight], model: ModelConfig) -> Iterator[str]:
    """A config keeps its `architectures` when another class is loaded from it, so the names must agree with them."""
    others = [weight for weight in outer if weight.role.kind is Kind.UNKNOWN]
    embeddings = [weight.name for weight in outer if _EMBEDDING.search(f".{weight.name}")]
    if embeddings and not others and model.stated("vision_config") and not model.architecture.endswith("ForCausalLM"):
        yield "The config has a vision_config, but no vision tower is stored."
    if any(weight.role.kind is Kind.HEAD or _OTHER_HEAD.search(weight.name) for weight in outer):
        return
    is_body_alone = all(name.count(".") == 1 for name in embeddings)
    matrices = (weight for weight in others if len(weight.shape) != 1 and weight.name not in embeddings)
    if is_body_alone or any(not re.search(rf"{TOWER_WORDS}|^model\.|\.\d+\.", weight.name) for weight in matrices):
        return
    is_untied = model.stated("tie_word_embeddings") and not any(model.stated("tie_word_embeddings"))
    if model.architecture.endswith("Classification"):
        yield f"No head is stored (score), which a {model.architecture} needs."
    elif is_untied and (model.architecture.endswith(_GENERATING) or (model.is_saved and not model.architecture)):
        yield "No lm_head is stored, and the config does not tie it to the embedding."


def _absent_experts(weights: Collection[Weight], model: ModelConfig) -> Iterator[str]:
    count = model.experts
    routers = [weight.name for weight in weights if weight.shape[:-1] == (count,) and _ROUTER.search(weight.name)]
    stacks = (weight for weight in weights if weight.shape[:1] == (count,) and len(weight.shape) > 2)
    if routers and not any(stacks) and not any(_ROUTED.search(weight.name) for weight in weights):
        yield f"{routers[0]} routes to {count} experts, but none is stored."


def _lone_biases(weights: Collection[Weight]) -> Iterator[str]:
    """Find a module that has only its bias, although another layer's has a weight too."""
    for prefix, layers in _stacks_of(weights).items():
        names = {}
        for layer, members in layers.items():
            names[layer] = {weight.name.removeprefix(f"{prefix}.{layer}.") for weight in members}
        usual = {name for own in names.values() for name in own if name.endswith(".weight")}
        for layer, own in names.items():
            if absent := sorted(name for name in usual - own if name.removesuffix("weight") + "bias" in own):
                yield f"{prefix}.{layer} lacks its {listing(absent)}."


def _in_layer(layer: int, weights: list[Weight], model: ModelConfig, is_uniform: bool) -> Iterator[str]:
    # A router's bias is no router.
    kinds = {weight.role.kind for weight in weights if weight.role.kind is not Kind.ROUTER or len(weight.shape) != 1}
    routers = [weight.role.block for weight in weights if weight.role.kind is Kind.ROUTER]
    if routers and Kind.EXPERTS not in kinds:
        matrices = [weight for weight in weights if weight.name.startswith(routers[0]) and len(weight.shape) != 1]
        if not any(map(_may_be_expert, matrices)):
            yield f"Layer {layer} has a router but no experts ({routers[0]}.experts)."
    faults = []
    for present, needed, what in _LAYER_PARTS:
        if is_uniform and kinds & present and not kinds & needed:
            faults.append(f"Layer {layer} has no {what}.")
    faults += _in_blocks(weights, model, is_uniform)
    if faults:
        yield from faults
    elif is_uniform and model.is_saved:
        yield from _by_row(layer, weights, model)


def _may_be_expert(weight: Weight) -> bool:
    return weight.role.kind not in (Kind.ROUTER, Kind.SHARED_EXPERT, Kind.NORM)


def _in_blocks(weights: list[Weight], model: ModelConfig, is_uniform: bool) -> Iterator[str]:
    blocks: defaultdict[str, set[str]] = defaultdict(set)
    for weight in weights:
        role = weight.role
        if role.is_usual and role.leaf == "weight":
            blocks[role.block].add(role.module)
        elif weight.name.endswith(".qkv_proj.weight"):
            blocks[role.block].add("qkv_proj")
    unfamiliar = [weight.name for weight in weights if not weight.role.is_usual and len(weight.shape) != 1]
    for block, modules in blocks.items():
        # An unfamiliar matrix may stand in for any other.
        if not is_uniform and any(name.startswith(f"{block}.") and not _ROUTER.search(name) for name in unfamiliar):
            continue
        if absent := _absent_modules(modules, _PROJECTIONS if is_uniform else _ANY_PROJECTIONS):
            names = [f"{module}_proj" if module in _GATED[0] else module for module in sorted(absent)]
            yield f"{block} lacks its {listing(names)}.{_other_names(names, model)}"


def _other_names(modules: list[str], model: ModelConfig) -> str:
    """Return a sentence with the family's own names for these modules, or nothing if it has none."""
    aliases = model.family.aliases.items()
    names = [own.rpartition(".")[2] for own, usual in aliases if usual.rpartition(".")[2] in modules]
    return f" This family's own names for that are {listing(names)}." if names else ""


def _absent_modules(modules: set[str], rules: _Rules) -> set[str]:
    """Return the fewest modules that a block lacks, by the first rule that it breaks."""
    for triggers, complete_sets in rules:
        if modules & triggers:
            absent = min((needed - modules for needed in complete_sets), key=len)
            if absent:
                return absent
    return set()


def _by_row(layer: int, weights: list[Weight], model: ModelConfig) -> Iterator[str]:
    names = [canonical(weight.name).partition(f"layers.{layer}.")[2] for weight in weights]
    needed = set()
    for pattern, needed_name in model.family.needs.items():
        if any(re.match(pattern, name) for name in names):
            needed.add(needed_name)
    if any(model.stated("topk_method")) and "noaux_tc" not in model.stated("topk_method"):
        needed.discard("mlp.gate.e_score_correction_bias")
    absent = sorted(name for name in needed if not any(f"{stored}.".startswith(f"{name}.") for stored in names))
    kinds = {weight.role.kind for weight in weights}
    if Kind.ROUTER in kinds and Kind.SHARED_EXPERT not in kinds and model.named_sizes[Kind.SHARED_EXPERT]["width"]:
        absent = [name for name in absent if "shared" not in name] + ["shared expert"]
    if absent:
        yield f"Layer {layer} lacks its {listing(absent)}."


def _between_layers(layers: dict[int, list[Weight]]) -> Iterator[str]:
    """Compare the layers' like blocks. They may differ in what no row describes, and in how they store experts."""
    blocks: defaultdict[tuple[Kind, str], dict[str, set[str]]] = defaultdict(dict)
    for layer, weights in layers.items():
        for weight in weights:
            role = weight.role
            before, number, rest = weight.name.partition(f".{layer}.")
            is_norm = role.kind is Kind.NORM and "norm" in rest.partition(".")[0]
            is_described = bool(role.module) or ".qkv_proj." in weight.name
            if is_norm or role.kind is Kind.ROUTER or (is_described and role.kind is not Kind.EXPERTS):
                prefix = before + number
                blocks[role.kind, role.block.removeprefix(prefix)].setdefault(prefix, set()).add(rest)
    for by_layer in blocks.values():
        anywhere = set[str]().union(*by_layer.values())
        if absent := [prefix + rest for prefix, own in by_layer.items() for rest in sorted(anywhere - own)]:
            yield f"The checkpoint lacks {listing(absent)}, which other layers have."
