"""Planning an export like a reference checkpoint: with its names, its form of experts, and its encodings."""

from collections.abc import Mapping

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weights import Weight
from shardload.errors import LayoutError, listing
from shardload.exporting.plan import ExportPlan, Output, arranged, stacking_in, with_dtype
from shardload.exporting.presets import NAMES
from shardload.families.experts import experts_of
from shardload.families.names import Kind, canonical, is_activation_scale
from shardload.formats.encoding import densely_packed, unquantized
from shardload.formats.registry import packed_config, quantization_config, with_quantization
from shardload.kernels.quantize import can_write
from shardload.storage.folder import CONFIG, MODELOPT_CONFIG
from shardload.storage.header import dtype_name


def plan_like(checkpoint: Checkpoint, like: Checkpoint, rules: Mapping[str, str] | None) -> ExportPlan:
    stackings = {canonical(each.name): stacking_in(each) for each in experts_of(like, rules) if each.mlps}
    sources = arranged(checkpoint, lambda module: stackings.get(canonical(module)), rules)
    aliases = {canonical(name): name for name in sources}
    settings = packed_config(like.config, like.modelopt_config, {}).get("quantization_config", {})
    powers_of_two = str(quantization_config(like.config).get("scale_fmt")).lower() == "ue8m0"
    outputs, absent = [], []
    for weight in like.weights.values():
        name = weight.name if weight.name in sources else aliases.get(canonical(weight.name), "")
        _check_writable(weight, name in sources)
        if name in sources:
            outputs.append(Output(weight.name, sources.pop(name), densely_packed(weight.encoding), powers_of_two))
            _check_axes(weight, outputs[-1])
        elif not (weight.role.kind is Kind.HEAD and checkpoint.model_config.ties_head):
            absent.append(weight.name)
    if not any(each.encoding.quantized for each in outputs) and settings:
        raise LayoutError(
            f"{checkpoint.source} has none of the quantized weights of {like.source}. Is it the same model?"
        )

    dtype = like._resolve_dtype(None)
    extra = {name: each for name, each in sources.items() if not is_activation_scale(name)}
    outputs += (
        Output(name, each, unquantized(checkpoint._delivered_dtype(each.sources[0], dtype)))
        for name, each in extra.items()
    )
    notes = []
    if absent:
        notes.append(f"{like.source} also has {listing(absent, 3)}, which the source, and so the export, lacks.")
    if extra:
        notes.append(f"{like.source} has no {listing(extra, 3)}, so the export has them unquantized.")
    documents = {CONFIG: with_quantization(with_dtype(checkpoint.config, dtype_name(dtype)), settings)}
    documents |= {MODELOPT_CONFIG: like.modelopt_config} if like.modelopt_config else {}
    outputs.sort(key=lambda each: each.name)
    return ExportPlan(outputs, documents, checkpoint.directory or like.directory, notes)


def _check_writable(weight: Weight, in_source: bool) -> None:
    if is_activation_scale(weight.name) and not in_source:
        fault = "a scale for activations, which takes calibration"
    elif not can_write(weight.encoding) or (not weight.encoding.quantized and len(weight.parts) > 1):
        fault = f"{weight.format} ({', '.join(weight.parts)}), which shardload reads but does not write"
    else:
        return
    raise LayoutError(f"The export cannot be like a checkpoint whose {weight.name} is {fault}. It writes {NAMES}.")


def _check_axes(weight: Weight, output: Output) -> None:
    stored = output.source.sources[0]
    floats = stored.encoding.quantized or stored.codes.dtype.is_floating_point
    wants_floats = weight.encoding.quantized or weight.codes.dtype.is_floating_point
    if len(weight.shape) != len(output.source.shape) or floats != wants_floats:
        raise LayoutError(
            f"{weight.name} is {weight.shape} {weight.format} in the checkpoint to be like, but {output.source.shape} "
            f"{stored.format} in the source. Is it the same model?"
        )
