"""Planning an export like a reference checkpoint: with its names, its form of experts, and its encodings."""

import re
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from shardload.boxes import Shape
from shardload.checkpoint.checkpoint import Checkpoint, resolve_dtype
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import lazy
from shardload.core.quantized import unchanged
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.exporting.additions import plan_additions, with_dense_modules
from shardload.exporting.plan import INCOMPLETE, ExportPlan, config_document
from shardload.families.names import Kind, canonical, is_activation_scale
from shardload.formats.encoding import Role, densely_packed, unquantized
from shardload.formats.registry import method_of, packed_settings, rounds_scales_up
from shardload.models.counterparts import match
from shardload.quantize.output import Output
from shardload.sharding.match import Translation
from shardload.storage.folder import MODELOPT_CONFIG

# What a weight may have from calibration, and how to tell.
_CALIBRATED: dict[str, Callable[[Weight], object]] = {
    "order of groups": lambda weight: weight.encoding.shuffled,
    "smoothing": lambda weight: weight.encoding.field(Role.CHANNEL_SCALE),
    "further scales": lambda weight: weight.parts.keys() & {*weight.encoding.unused} - {"weight_shape"},
}


def plan_like(
    checkpoint: Checkpoint, like: Checkpoint, rules: Mapping[str, str] | None, translation: Translation
) -> ExportPlan:
    found, left_over = match(checkpoint, like, rules, translation)
    settings = packed_settings(like.config, like.modelopt_config, {})
    powers_of_two = rounds_scales_up(like.config)
    method = method_of(like.config, like.modelopt_config)
    outputs: list[Output] = []
    absent: list[str] = []
    calibrated: set[str] = set()
    for weight in like.weights.values():
        if weight.name in found:
            source = found[weight.name]
            encoding = densely_packed(weight.encoding)
            reference = weight if encoding.quantized and source.shape == weight.shape else None
            outputs.append(Output(weight.name, source, encoding, powers_of_two, reference, method.limits(weight.name)))
            _check_axes(weight, outputs[-1])
            _check_writable(weight, source.shape, like.source)
            outputs += _unused_parts(weight, outputs[-1])
            if source.shape == weight.shape:
                calibrated |= {what for what, applies in _CALIBRATED.items() if applies(weight)}
        elif is_activation_scale(weight.name):
            outputs.append(Output(weight.name, lazy(weight), weight.encoding))
        elif not (weight.role.kind is Kind.HEAD and checkpoint.model_config.ties_head):
            absent.append(weight.name)
    _check_absent([like.weights[name] for name in absent], found, checkpoint, like)
    if not any(output.encoding.quantized for output in outputs) and settings:
        raise LayoutError(
            f"{checkpoint.source} has none of the quantized weights of {like.source}. Is it the same model?"
        )

    dtype = resolve_dtype(like, None)
    additions = plan_additions(checkpoint, like, left_over, rules)
    settings, modelopt_config = with_dense_modules(settings, like, additions)
    outputs += additions
    documents = config_document(checkpoint, dtype, settings)
    if modelopt_config:
        documents[MODELOPT_CONFIG] = modelopt_config
    outputs.sort(key=lambda output: output.name)
    notes = _notes(like, calibrated, absent, additions)
    return ExportPlan(outputs, documents, checkpoint.directory or like.directory, notes)


def _notes(like: Checkpoint, calibrated: set[str], absent: list[str], additions: list[Output]) -> list[str]:
    """Say what the export takes from the reference's calibration, and which weights only one of the two has."""
    notes = []
    if calibrated:
        notes.append(
            f"The export takes its {' and its '.join(sorted(calibrated))} from {like.source}. Calibration was not "
            "redone, so they suit the new weights only as far as those are like the old."
        )
    if absent:
        notes.append(f"{like.source} also has {listing(absent, 3)}, which the source, and so the export, lacks.")
    if additions:
        is_quantized = any(output.encoding.quantized for output in additions)
        how = "in the formats of its other layers or experts" if is_quantized else "unquantized"
        names = listing((output.name for output in additions), 3)
        notes.append(f"{like.source} has no {names}, so the export has them {how}.")
    return notes


def _check_writable(weight: Weight, shape: Shape, where: str) -> None:
    """Refuse a format that shardload only reads."""
    encoding = weight.encoding
    if not replace(encoding, chunk_rows=0).is_plain or (encoding.chunk_rows and shape[-2] != weight.shape[-2]):
        raise LayoutError(
            f"{weight.name} of {where} is {encoding.label}, which shardload reads but does not write. Choose another "
            "format, such as w4a16, w8a16 or fp8_block."
        )


def _check_absent(absent: list[Weight], found: Iterable[str], checkpoint: Checkpoint, like: Checkpoint) -> None:
    """Refuse a source that lacks a matrix of the reference's layers. It may have fewer layers or experts."""
    model = checkpoint.model_config
    if model.is_usual or not model.describes_model or model.type != like.model_config.type:
        return
    layers = set(map(_layer_of, [*checkpoint.weights, *found])) - {None}
    has_fewer_experts = (model.experts or 0) < (like.model_config.experts or 0)
    names = []
    for weight in absent:
        if len(weight.shape) < 2 or (has_fewer_experts and weight.role.expert):
            continue
        if _layer_of(weight.name) in layers and not model.reason_to_skip(weight.name, weight.role):
            names.append(weight.name)
    if names:
        raise CheckpointError(f"{checkpoint.source} lacks {listing(names, 3)}, which {like.source} has. {INCOMPLETE}")


def _layer_of(name: str) -> str | None:
    prefix = re.match(r".*?\.\d+\.", canonical(name))
    return prefix and prefix[0]


def _unused_parts(weight: Weight, output: Output) -> list[Output]:
    """Return the reference's parts that no value depends on, such as a scale for a matmul, to be copied."""
    parts = [part for part in weight.encoding.unused if part in weight.parts and part != "weight_shape"]
    if output.source.shape != weight.shape and any(weight.parts[part].nbytes > 8 for part in parts):
        raise LayoutError(
            f"{weight.name} is {output.source.shape} in the source, so it cannot take the {listing(parts)} of a "
            f"{weight.shape} weight. Is it the same model?"
        )
    stored = [weight.parts[part] for part in parts]
    return [Output(tensor.name, lazy(unchanged(tensor)), unquantized(tensor.dtype)) for tensor in stored]


def _check_axes(weight: Weight, output: Output) -> None:
    stored = output.source.sources[0]
    floats = stored.encoding.quantized or stored.codes.dtype.is_floating_point
    wants_floats = weight.encoding.quantized or weight.codes.dtype.is_floating_point
    if len(weight.shape) != len(output.source.shape) or floats != wants_floats:
        raise LayoutError(
            f"{weight.name} is {weight.shape} {weight.format} in the checkpoint to be like, but {output.source.shape} "
            f"{stored.format} in the source. Is it the same model?"
        )
