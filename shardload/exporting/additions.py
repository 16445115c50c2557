"""The weights that a source has beyond its reference, such as further layers, experts or heads.

Each is stored as its twin in the reference's other layers is. The config lists those that stay unquantized.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardload.allow import refuse
from shardload.checkpoint.checkpoint import Checkpoint, delivered_dtype, resolve_dtype
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.core.rearranging import substituted
from shardload.errors import LayoutError, listing
from shardload.families.names import Kind, WeightRole, canonical, is_activation_scale, role_of
from shardload.formats.encoding import densely_packed, unquantized
from shardload.formats.method import Limits, QuantizationMethod
from shardload.formats.registry import method_of, rounds_scales_up
from shardload.models.counterparts import match
from shardload.models.translation import as_saved
from shardload.quantize.output import Output
from shardload.sharding.match import UNSTACKED, Matcher, arranged, is_restackable

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_CACHE_SCALE = re.compile(r"[._](k|v|kv)_scale$|[kv]_proj\.output_scale$")
# By `quant_method`, the settings that list the unquantized modules.
_DENSE_LISTS = {
    "compressed-tensors": ("ignore",),
    "modelopt": ("ignore",),
    "fp8": ("modules_to_not_convert", "ignored_layers"),
    "mxfp8": ("modules_to_not_convert", "ignored_layers"),
    "awq": ("modules_to_not_convert",),
    "mxfp4": ("modules_to_not_convert",),
    "quark": ("exclude",),
}


def plan_additions(
    checkpoint: Checkpoint, like: Checkpoint, left_over: Mapping[str, LazyTensor], rules: Mapping[str, str] | None
) -> list[Output]:
    """Return the outputs for what is left over when a source has been matched with its reference."""
    extra = {name: values for name, values in left_over.items() if not is_activation_scale(name)}
    if not extra:
        return []
    method, dtype = method_of(like.config, like.modelopt_config), resolve_dtype(like, None)
    powers_of_two = rounds_scales_up(like.config)
    by_pattern = {_pattern(weight.name): weight for weight in like.weights.values()}
    # Nothing has calibrated the inputs of a new module.
    calibrated = {_module_of_scale(name) for name in like.weights if is_activation_scale(name)}
    listed, outputs = set(method.dense_modules()), []
    for name, values in _named_as_in(like, checkpoint, extra, rules).items():
        encoding, limits = unquantized(delivered_dtype(checkpoint, values.sources[0], dtype)), Limits()
        twin = by_pattern.get(_pattern(name))
        if twin is not None and twin.shape == values.shape:
            name = _renumbered(twin.name, name)
            is_free = name.removesuffix(".weight") not in listed and twin.name.removesuffix(".weight") not in calibrated
            if not twin.encoding.quantized or (is_free and _is_quantized_like(twin, name, method)):
                encoding, limits = densely_packed(twin.encoding), method.limits(twin.name)
        outputs.append(Output(name, values, encoding, powers_of_two, None, limits))
    _check_cache_scales(checkpoint, like)
    return outputs


def with_dense_modules(
    settings: dict[str, Any], like: Checkpoint, additions: Sequence[Output]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the quantization_config and hf_quant_config.json, with the unquantized additions listed in them."""
    if not additions:
        return settings, like.modelopt_config
    method, model = method_of(like.config, like.modelopt_config), like.model_config
    listed = method.dense_modules()
    # What exempts a twin without naming its layer exempts the addition too.
    exempt = set()
    if not any(re.search(r"\.\d", module) for module in listed):
        exempt = {_pattern(weight.name) for weight in like.weights.values() if not weight.encoding.quantized}
    modules: dict[str, str] = {}
    for output in additions:
        module = _dense_module(output, role_of(output.name, model.family))
        if module and module not in listed and _pattern(output.name) not in exempt and method.quantizes(output.name):
            modules[module] = output.name
    if not modules:
        return settings, like.modelopt_config
    settings, side_file = dict(settings), copy.deepcopy(like.modelopt_config)
    keys = _DENSE_LISTS.get(str(settings.get("quant_method")).lower(), ())
    # transformers leaves the head alone by itself only if there is no list.
    head = like.weights.get("lm_head.weight")
    dense_heads = [] if head and head.encoding.quantized else ["lm_head"]
    for key in keys:
        settings[key] = list(dict.fromkeys([*(settings.get(key) or listed or dense_heads), *modules]))
    if section := side_file.get("quantization"):
        section["exclude_modules"] = [*(section.get("exclude_modules") or ()), *modules]
    elif not keys:
        _refuse_unlisted(list(modules.values()), like)
    return settings, side_file


def _named_as_in(
    like: Checkpoint, checkpoint: Checkpoint, extra: dict[str, LazyTensor], rules: Mapping[str, str] | None
) -> dict[str, LazyTensor]:
    """Return the additions as transformers would save them, if the reference's names are more like those.

    The translation for the reference cannot name them, since the reference's model does not have them.
    """
    saved, translation = as_saved(checkpoint, rules)
    if _shared_names(like, saved) <= _shared_names(like, checkpoint):
        return _with_experts_as_in(like, checkpoint, extra, rules)
    sources = match(checkpoint, saved, rules, translation).found
    renamed, unchanged = {}, dict(extra)
    for name, values in sources.items():
        if all(weight.name in extra for weight in values.sources):
            renamed[name] = lazy(saved.weights[name])
            for weight in values.sources:
                unchanged.pop(weight.name, None)
    views = _with_experts_as_in(like, saved, renamed, rules)
    return unchanged | {name: substituted(values, sources) for name, values in views.items()}


def _shared_names(first: Checkpoint, second: Checkpoint) -> int:
    return len(first.weights.keys() & second.weights.keys())


def _with_experts_as_in(
    like: Checkpoint, checkpoint: Checkpoint, extra: dict[str, LazyTensor], rules: Mapping[str, str] | None
) -> dict[str, LazyTensor]:
    """Return the additions, with the experts of further layers in the form that the reference's have."""
    family = checkpoint.model_config.family
    expert = next((weight for weight in like.weights.values() if is_restackable(weight.role)), None)
    if expert is None:
        return extra
    in_reference = Matcher(like, rules)
    block_of = {}
    for name in extra:
        if is_restackable(role := role_of(name, family)) and not in_reference.experts(role):
            block_of[name] = role.block
    if not (blocks := set(block_of.values())):
        return extra
    stacking = in_reference.stacking(expert.role) or UNSTACKED
    result = {name: values for name, values in extra.items() if name not in block_of}
    for name, values in arranged(checkpoint, lambda block: stacking if block in blocks else None, rules).items():
        if is_restackable(role := role_of(name, family)) and role.block in blocks:
            result[name] = values
    return result


def _pattern(name: str) -> str:
    """Return what a weight's name has in common with those of its twins in other layers and experts."""
    return _NUMBER.sub("N", canonical(name))


def _renumbered(name: str, numbered: str) -> str:
    numbers = iter(_NUMBER.findall(numbered))
    return _NUMBER.sub(lambda number: next(numbers, number[0]), name)


def _module_of_scale(name: str) -> str:
    """Return the module or stack whose inputs a scale is for, or its own name if it is for something else."""
    return re.sub(r"[._](input_(global_)?scale|activation_scale|qscale_act)$", "", name)


def _is_quantized_like(twin: Weight, name: str, method: QuantizationMethod) -> bool:
    """Return whether the reference's config gives a new weight the encoding of its twin, and that can be written."""
    return twin.encoding.is_plain and method.quantizes(name) and method.scheme_for(name) == method.scheme_for(twin.name)


def _dense_module(output: Output, role: WeightRole) -> str | None:
    """Return the module that a reader might take for quantized, if the output is an unquantized matrix of one."""
    if output.encoding.quantized or role.kind is Kind.EMBEDDING:
        return None
    if len(output.source.shape) == 3 and role.kind is Kind.EXPERTS:
        return role.block
    return output.name.removesuffix(".weight") if len(output.source.shape) == 2 and role.leaf != "bias" else None


def _check_cache_scales(checkpoint: Checkpoint, like: Checkpoint) -> None:
    scales = [name for name in like.weights if _CACHE_SCALE.search(name)]
    further = range(like.model_config.layers or 0, checkpoint.model_config.layers or 0)
    if scales and further:
        message = (
            f"{like.source} has static scales for the KV cache, such as {scales[0]}, but none for the source's layer "
            f"{listing(further)}. Export to fp8_dynamic, or calibrate the model again."
        )
        refuse("stale_scales", LayoutError(message))


def _refuse_unlisted(names: list[str], like: Checkpoint) -> None:
    """Readers of these formats quantize only the projections within layers, and can do without prediction layers."""
    model = like.model_config
    roles = {name: role_of(name, model.family) for name in names}
    if misread := [name for name, role in roles.items() if model.quantizes_by_default(name, role) and not role.mtp]:
        message = (
            f"{like.source} has nothing like {listing(misread, 3)}, and its config has no list of unquantized modules, "
            "so readers would take those for quantized. Export to a preset, such as w4a16."
        )
        refuse("unlisted_modules", LayoutError(message))
