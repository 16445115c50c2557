"""The formats that an export can be asked for by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint, delivered_dtype, resolve_dtype
from shardload.core.lazy import LazyTensor
from shardload.errors import LayoutError
from shardload.exporting.lossless import carried_where_possible
from shardload.exporting.options import AUTO, ExportOptions
from shardload.exporting.plan import ExportPlan, config_document
from shardload.exporting.published import published
from shardload.exporting.readers import Readers
from shardload.exporting.selection import USUAL_GROUP_SIZES, check_groups, fitting_group_size, weights_to_quantize
from shardload.families.family import SKIPPED, Family
from shardload.families.names import Kind, canonical, is_activation_scale, role_of
from shardload.formats.encoding import Encoding, unquantized
from shardload.formats.parts import encoding_of
from shardload.formats.registry import method_of, with_quantization
from shardload.quantize.output import Output
from shardload.storage.folder import MODELOPT_CONFIG
from shardload.storage.header import TensorInfo

_FP8 = torch.float8_e4m3fn
_PER_CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel", "dynamic": False}
_PER_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
# The releases whose files these are checked against. Readers go by the first to tell the packing.
_COMPRESSED_TENSORS, _MODELOPT = "0.21.0", "0.49.0"


@dataclass(frozen=True)
class Preset:
    settings: Callable[[list[str]], dict[str, Any]] = lambda kept: {}
    """Returns the quantization_config, given the modules that stay unquantized."""
    parts: Mapping[str, tuple[torch.dtype | None, int]] = field(default_factory=dict)
    """Each stored part's dtype, or None for the model's, and its number of axes."""
    keeps_bmm: bool = False
    """Experts that are published as (experts, in, out) stay stacked."""

    @property
    def quantizes(self) -> bool:
        return bool(self.parts)

    @property
    def scales_in_models_dtype(self) -> bool:
        return any(dtype is None for dtype, _ in self.parts.values())


def _compressed_tensors(form: str, weights: dict[str, Any], inputs: Any, kept: list[str]) -> dict[str, Any]:
    group = {"targets": ["Linear"], "format": form, "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "version": _COMPRESSED_TENSORS,
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"output_activations": None}},
        "ignore": [module for module in kept if role_of(f"{module}.weight").kind is not Kind.EMBEDDING],
        "kv_cache_scheme": None,
    }


def _modelopt(kept: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "modelopt",
        "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _PER_CHANNEL, "input_activations": _PER_TOKEN}},
        "ignore": kept,
        # Engines tell this layout by the producer's name.
        "producer": {"name": "modelopt", "version": _MODELOPT},
    }


def _block_fp8(kept: list[str]) -> dict[str, Any]:
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return settings | {"modules_to_not_convert": kept, "ignored_layers": kept}


def _integers(bits: int, group_size: int | None, symmetric: bool) -> Preset:
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "dynamic": False}
    grouping = {"strategy": "group" if group_size else "channel", "group_size": group_size}
    parts = {"weight_packed": (torch.int32, 2), "weight_scale": (None, 2)}
    zero = {} if symmetric else {"weight_zero_point": (torch.int32, 2)}
    return Preset(partial(_compressed_tensors, "pack-quantized", weights | grouping, None), parts | zero)


def _small_floats(form: str, bits: int, group_size: int, scale: torch.dtype) -> Preset:
    """Return NVFP4, whose FP8 scales need a global scale, or an MX format, whose scales are exponents."""
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "dynamic": False, "group_size": group_size}
    grouping = {"strategy": "tensor_group" if scale == _FP8 else "group", "scale_dtype": str(scale)}
    parts = {"weight_packed": (torch.uint8, 2)} if bits < 8 else {"weight": (_FP8, 2)}
    parts["weight_scale"] = scale, 2
    if scale == _FP8:
        parts["weight_global_scale"] = torch.float32, 1
    return Preset(partial(_compressed_tensors, form, weights | grouping, None), parts)


_PRESETS = {
    "bf16": Preset(),
    "fp8_pc_pt": Preset(_modelopt, {"weight": (_FP8, 2), "weight_scale": (torch.float32, 1)}, keeps_bmm=True),
    "fp8_dynamic": Preset(
        partial(
            _compressed_tensors, "float-quantized", _PER_CHANNEL | {"symmetric": True}, _PER_TOKEN | {"symmetric": True}
        ),
        {"weight": (_FP8, 2), "weight_scale": (None, 2)},
    ),
    "fp8_block": Preset(_block_fp8, {"weight": (_FP8, 2), "weight_scale_inv": (torch.float32, 2)}),
    "nvfp4": _small_floats("nvfp4-pack-quantized", 4, 16, _FP8),
    "mxfp4": _small_floats("mxfp4-pack-quantized", 4, 32, torch.uint8),
    "mxfp8": _small_floats("mxfp8-quantized", 8, 32, torch.uint8),
}


def _preset(name: str, group_size: int | None, symmetric: bool) -> Preset:
    """`name` is as `preset_name` spells it."""
    return _PRESETS.get(name) or _integers(int(name[1]), group_size, symmetric)


def check_options(name: str | None, shown: str, options: ExportOptions) -> None:
    """Refuse the options that a format has no use for. `name` is None for a checkpoint to be like."""
    is_integer = name is not None and name not in _PRESETS
    if not is_integer and (options.group_size not in (AUTO, USUAL_GROUP_SIZES[0]) or not options.symmetric):
        raise LayoutError(f"group_size and symmetric are for w2a16 to w8a16, not for {shown}. Leave them out.")
    if (options.include or options.ignore) and name in (None, "bf16"):
        raise LayoutError(f"{shown} settles which modules are quantized. Leave out `include` and `ignore`.")


def plan_preset(checkpoint: Checkpoint, preset_name: str, options: ExportOptions) -> ExportPlan:
    model, family = checkpoint.model_config, checkpoint.model_config.family
    group_size = USUAL_GROUP_SIZES[0] if options.group_size == AUTO else options.group_size
    preset = _preset(preset_name, group_size, options.symmetric)
    dtype = resolve_dtype(checkpoint, None if preset.quantizes else torch.bfloat16)
    sources = published(checkpoint, preset.quantizes, preset.keeps_bmm, options.rules)
    notes = []
    if dropped := set(filter(is_activation_scale, sources)):
        notes.append(f"{len(dropped)} scales for activations or the KV cache are left out: the new format has none.")

    chosen: set[str] = set()
    if preset.quantizes:
        chosen = weights_to_quantize(model, sources, options.include, options.ignore, preset.keeps_bmm)
    if options.group_size == AUTO and preset_name not in _PRESETS:
        fitting = fitting_group_size({sources[name].shape[-1] for name in chosen})
        preset = _preset(preset_name, fitting, options.symmetric)
        if fitting != group_size:
            notes.append(f"The export has groups of {fitting}, since {group_size} does not divide all of its widths.")
    if family.transformers_experts == SKIPPED and preset.quantizes:
        # transformers takes these experts only stacked, so those that are not quantized stay so.
        quantized_blocks = {canonical(role_of(name, family).block) for name in chosen}
        sources = published(
            checkpoint, True, preset.keeps_bmm, options.rules, lambda block: canonical(block) not in quantized_blocks
        )

    outputs = _outputs(checkpoint, preset, sources, chosen, dropped, dtype)
    kept = _kept_modules(outputs, family)
    if method := preset.settings([]).get("quant_method"):
        readers = Readers(checkpoint, outputs, options, method)
        kept |= readers.kept_modules()
        notes += readers.notes()
    settings = preset.settings(sorted(kept))
    if method == "compressed-tensors":  # its target "Linear" does not cover an embedding
        embeddings = (name for name in sorted(chosen) if role_of(name, family).kind is Kind.EMBEDDING)
        settings["config_groups"]["group_0"]["targets"] += (name.removesuffix(".weight") for name in embeddings)
    documents = config_document(checkpoint, dtype, settings)
    if "quant_algo" in settings:
        documents[MODELOPT_CONFIG] = _modelopt_document(settings)
    return ExportPlan(outputs, documents, checkpoint.directory, notes)


def _outputs(
    checkpoint: Checkpoint,
    preset: Preset,
    sources: Mapping[str, LazyTensor],
    chosen: set[str],
    dropped: set[str],
    dtype: torch.dtype,
) -> list[Output]:
    """Return an output for each source that is not `dropped`. The `chosen` ones get the preset's encoding."""
    axis_counts = {len(sources[name].shape) for name in chosen}
    encodings = {axes: _encoding(preset, dtype, axes) for axes in axis_counts}
    method = method_of(with_quantization(checkpoint.config, preset.settings([])), {})
    outputs = []
    for name in sorted(sources.keys() - dropped):
        source = sources[name]
        if name in chosen:
            encoding = method.in_chunks(name, encodings[len(source.shape)], source.shape[-2])
        else:
            encoding = unquantized(delivered_dtype(checkpoint, source.sources[0], dtype))
        outputs.append(Output(name, source, encoding))
        check_groups(outputs[-1])
    return carried_where_possible(outputs, checkpoint, preset.scales_in_models_dtype)


def _modelopt_document(settings: dict[str, Any]) -> dict[str, Any]:
    section = {"quant_algo": settings["quant_algo"], "kv_cache_quant_algo": None, "exclude_modules": settings["ignore"]}
    return {"producer": settings["producer"] | {"written_by": "shardload"}, "quantization": section}


def _encoding(preset: Preset, dtype: torch.dtype, axes: int) -> Encoding:
    """Return the encoding that shardload would find when it reads the preset's parts back."""
    dtype = torch.float32 if dtype == torch.float64 else dtype
    parts = {
        part: TensorInfo(part, stated or dtype, (2,) * (count + axes - 2))
        for part, (stated, count) in preset.parts.items()
    }
    method = method_of({"quantization_config": preset.settings([])}, {})
    return encoding_of("proj.weight" if axes == 2 else "proj", parts, method)


def _kept_modules(outputs: list[Output], family: Family) -> set[str]:
    kept = set()
    for name, source, encoding, *_ in outputs:
        if not encoding.quantized and len(source.shape) == 2 and name.endswith(".weight"):
            kept.add(name.removesuffix(".weight"))
        elif not encoding.quantized and len(source.shape) == 3 and role_of(name, family).kind is Kind.EXPERTS:
            kept.add(role_of(name, family).block)
    has_head = any(role_of(output.name, family).kind is Kind.HEAD for output in outputs)
    return kept | (set() if has_head else {"lm_head"})
