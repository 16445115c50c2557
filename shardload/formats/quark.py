"""AMD Quark: FP8, MXFP4 and 4-bit integers."""

from collections.abc import Callable, Iterator
from fnmatch import translate
from functools import partial
from typing import Any, Literal

import msgspec
import torch
from msgspec.structs import replace

from shardload.errors import CheckpointError
from shardload.formats.encoding import (
    COLUMNS,
    FP8_CODES,
    ROWS,
    SCALE_DTYPES,
    WHOLE,
    Encoding,
    Field,
    Grids,
    Parts,
    Role,
    grid_label,
    group_on,
    scale_field,
)
from shardload.formats.method import (
    ConfigSection,
    Limits,
    Positive,
    QuantizationMethod,
    keys_of,
    read_settings,
    unsupported,
)
from shardload.formats.mxfp4 import FP4_CODES, MX_SCALES
from shardload.formats.patterns import Patterns
from shardload.formats.settings import AT_INFERENCE, is_folded
from shardload.formats.stacks import stackable

# What these algorithms change is in the stored weights.
_FOLDED_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "smoothquant", "autosmoothquant")


class _QuarkScheme(msgspec.Struct, frozen=True, cache_hash=True):
    dtype: str
    qscheme: str = ""
    ch_axis: int | None = None
    group_size: int | None = None
    block_size: tuple[Positive, Positive] | None = None
    scale_format: str = ""
    symmetric: bool = False


class _Layer(msgspec.Struct):
    weight: _QuarkScheme | list[Any] | None = None


class _Export(msgspec.Struct):
    pack_method: Literal["reorder", "order"] = "reorder"
    weight_format: str = "real_quantized"


class _QuarkConfig(msgspec.Struct):
    global_quant_config: _Layer = msgspec.field(default_factory=_Layer)
    layer_quant_config: dict[str, _Layer] = {}
    layer_type_quant_config: dict[str, _Layer] = {}
    exclude: list[str] = []
    export: _Export = msgspec.field(default_factory=_Export)
    algo_config: list[ConfigSection] | ConfigSection = []


def _fp8(scheme: _QuarkScheme, reorder: bool, parts: Parts) -> Encoding:
    scale = scale_field(parts, "weight_scale", scheme.block_size if scheme.qscheme == "per_block" else None)
    return Encoding(f"quark/fp8-{grid_label(scale.cell)}", (FP8_CODES, scale))


def _mxfp4(scheme: _QuarkScheme, reorder: bool, parts: Parts) -> Encoding:
    scale = replace(MX_SCALES, cell=(1, scheme.group_size or 32))
    return Encoding(f"quark/mxfp4-{grid_label(scale.cell)}", (FP4_CODES, scale), fixed_grid=True)


def _integers(scheme: _QuarkScheme, reorder: bool, parts: Parts) -> Encoding:
    """Groups are stored as (in, out), and channels as (out, in). Zero points are packed along the outputs."""
    grouped = scheme.qscheme == "per_group"
    size = scheme.group_size or 0
    axes, cell = ("rc", (size if 0 < size < WHOLE else WHOLE, 1)) if grouped else ("r", (1, WHOLE))
    codes = Field(Role.CODES, "weight", (torch.int32,), code=scheme.dtype[:-1], packed_bits=4, interleaved=reorder)
    zero = replace(codes, role=Role.ZERO, part="weight_zero_point", axes=axes, cell=cell)
    fields = [replace(codes, packed_axis=COLUMNS), Field(Role.SCALE, "weight_scale", SCALE_DTYPES, axes, cell)]
    if zero.part in parts or scheme.dtype == "uint4" or not scheme.symmetric:
        fields.append(replace(zero, packed_axis=COLUMNS if grouped else ROWS))
    return Encoding(f"quark/{scheme.dtype}-{grid_label(cell)}", tuple(fields), transposed=grouped)


# The keys are a scheme's dtype, qscheme and scale_format.
_DESCRIBERS: dict[tuple[str, str, str], Callable[[_QuarkScheme, bool, Parts], Encoding]] = {
    **{
        (dtype, f"per_{grid}", ""): _fp8
        for dtype in ("fp8_e4m3", "fp8_e5m2")
        for grid in ("tensor", "channel", "block")
    },
    **{(dtype, f"per_{grid}", ""): _integers for dtype in ("int4", "uint4") for grid in ("group", "channel")},
    ("fp4", "per_group", "e8m0"): _mxfp4,
}
_AXES = {"per_channel": (0, -2), "per_group": (1, -1)}


class Quark(QuantizationMethod):
    names = ("quark",)
    other_parts = ("weight_scale", "weight_zero_point")
    known_settings = keys_of(_QuarkConfig, "quant_mode|softmax_quant_spec|log_severity_level")
    can_regrid = True

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._config = stated = read_settings(config, _QuarkConfig)
        if stated.export.weight_format != "real_quantized":
            raise unsupported(f"Quark's export.weight_format {stated.export.weight_format!r}")
        algorithms = stated.algo_config if isinstance(stated.algo_config, list) else [stated.algo_config]
        for algorithm in algorithms:
            name = str(algorithm.get("name")).lower()
            if name in ("rotation", "quarot") and not is_folded(algorithm):
                raise unsupported("an online rotation (algo_config)", AT_INFERENCE)
            if algorithm and name not in (*_FOLDED_ALGORITHMS, "rotation", "quarot"):
                raise unsupported(f"Quark's algorithm {name!r} (algo_config)")
        self._layers = [*[_Layer()] * len(stated.exclude), *stated.layer_quant_config.values()]
        self._patterns = Patterns(map(translate, (*stated.exclude, *stated.layer_quant_config)))
        self.tells_experts_apart = self._patterns.tells_digits
        self._default = stated.layer_type_quant_config.get("Linear", stated.global_quant_config)

    def scheme_for(self, name: str) -> _QuarkScheme | int | None:
        """A number counts the stages of a weight that has several."""
        number = self._patterns.first_match(name.removesuffix(".weight"))
        scheme = (self._default if number is None else self._layers[number]).weight
        return len(scheme) if isinstance(scheme, list) else scheme

    def encoding(self, name: str, parts: Parts) -> Encoding:
        if (scheme := self.scheme_for(name)) is None:
            raise CheckpointError(
                f"{name} is stored quantized ({', '.join(parts)}), but the config excludes it or gives it no scheme. "
                "Restore the original config.json."
            )
        if isinstance(scheme, int):
            raise unsupported(f"Quark's quantization in {scheme} stages, a list as `weight` ({name})")
        kind = scheme.dtype, scheme.qscheme, "" if scheme.scale_format == "float32" else scheme.scale_format
        if kind not in _DESCRIBERS or scheme.ch_axis not in (None, *_AXES.get(scheme.qscheme, [scheme.ch_axis])):
            raise unsupported(f"Quark's dtype {' '.join(filter(None, kind))} with ch_axis {scheme.ch_axis} ({name})")
        if "weight" in parts and len(parts["weight"].shape) == 3 and not name.endswith(".weight"):
            raise unsupported(f"Quark's fused experts ({name})", "may be stored either way round")
        return stackable(partial(_DESCRIBERS[kind], scheme, self._config.export.pack_method == "reorder"), name, parts)

    def quantizes(self, name: str) -> bool:
        return self.scheme_for(name) is not None

    def limits(self, name: str) -> Limits:
        return Limits(symmetric=isinstance(scheme := self.scheme_for(name), _QuarkScheme) and scheme.symmetric)

    def sections(self) -> Iterator[tuple[str, object, str]]:
        yield from super().sections()
        yield "export.", self.settings.get("export"), keys_of(_Export, "min_kv_scale|weight_merge_groups")
        calibration = r"observer_cls|round_method|scale_(calculation_mode|type)|enable_buffer_reuse|max_input_numel"
        for scheme in _schemes_in(self.settings):
            yield "weight.", scheme, keys_of(_QuarkScheme, calibration, "zero_point_type|is_dynamic|mx_element_dtype")

    def update_shard_settings(self, settings: ConfigSection, grids: Grids) -> None:
        if not grids:
            return
        for scheme in _schemes_in(settings):
            stated = read_settings(scheme, _QuarkScheme)
            if stated.qscheme == "per_block" and stated.block_size and stated.block_size in grids:
                scheme["block_size"] = list(grids[stated.block_size])
            elif stated.group_size and stated.dtype != "fp4":
                scheme["group_size"] = group_on(grids, stated.group_size)


def _schemes_in(settings: ConfigSection) -> list[ConfigSection]:
    layers = [settings.get("global_quant_config")]
    for key in ("layer_quant_config", "layer_type_quant_config"):
        layers += (settings.get(key) or {}).values()
    return [layer["weight"] for layer in layers if layer and isinstance(layer.get("weight"), dict)]
