"""NVIDIA Model Optimizer. Linear weights are (out, in), and BMM experts are (experts, in, out)."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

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
    axes_of,
    grid_label,
    scale_field,
)
from shardload.formats.method import Configs, Positive, QuantizationMethod, keys_of, read_settings, unsupported
from shardload.formats.mxfp4 import MX_SCALES
from shardload.formats.patterns import names_an_expert
from shardload.formats.stacks import stackable

DEFAULT_GROUP_SIZE = 128

_FP4 = Field(Role.CODES, "weight", (torch.uint8,), code="e2m1", packed_bits=4, packed_axis=COLUMNS)
_SCALE = Field(Role.SCALE, "weight_scale", SCALE_DTYPES)
_PRE_QUANT_SCALE = Field(Role.CHANNEL_SCALE, "pre_quant_scale", SCALE_DTYPES, "c", (WHOLE, 1))


class _Algorithm(msgspec.Struct, frozen=True):
    quant_algo: str = ""
    group_size: Positive | None = None


class _ModelOptWeights(msgspec.Struct):
    block_structure: list[int] = []


class _ModelOptGroup(msgspec.Struct):
    weights: _ModelOptWeights | None = None


class _ModelOptConfig(_Algorithm, frozen=True):
    quantized_layers: dict[str, _Algorithm] = {}
    config_groups: dict[str, _ModelOptGroup] = {}
    """Decoding ignores these. They are validated because `update_shard_settings` edits them."""


class _Stored(msgspec.Struct):
    parts: Parts
    bmm: bool
    group_size: int | None


def _channel_scale(stored: _Stored) -> tuple[str, Field]:
    """Return the scale's label and field. Its stored shape says if it is per tensor, expert or channel."""
    axes = _bmm_scale_axes(stored.parts) if stored.bmm else scale_field(stored.parts, "weight_scale").axes
    cell = (1 if "r" in axes else WHOLE, 1 if "c" in axes else WHOLE)
    grid = "expert" if axes in ("e", "e11") else grid_label(cell)
    return grid, replace(_SCALE, axes=axes, cell=cell)


def _bmm_scale_axes(parts: Parts) -> str:
    """A 1-D scale is per expert. A 2-D one is (experts, out), unless only (experts, in) fits."""
    shape = parts["weight_scale"].shape if "weight_scale" in parts else ()
    if not shape:
        return ""
    _, inputs, outputs = parts["weight"].shape
    # Where two of these shapes are equal, the later one counts.
    forms = {(): "e", (1, 1): "e11", (inputs,): "er", (inputs, 1): "er1", (1, outputs): "e1c", (outputs,): "ec"}
    return forms.get(shape[1:], "ec")


def _fp8(stored: _Stored) -> Encoding:
    grid, scale = _channel_scale(stored)
    return Encoding(f"fp8-{grid}", (FP8_CODES, scale))


def _int8(stored: _Stored) -> Encoding:
    grid, scale = _channel_scale(stored)
    return Encoding(f"int8-{grid}", (replace(FP8_CODES, dtypes=(torch.int8,)), scale))


def _fp8_block(stored: _Stored) -> Encoding:
    axes = axes_of(stored.parts, "weight_scale", "r1c1", "rc")
    cell = (stored.group_size or DEFAULT_GROUP_SIZE,) * 2
    return Encoding(f"fp8-{grid_label(cell)}", (FP8_CODES, replace(_SCALE, axes=axes, cell=cell)))


def _nvfp4(stored: _Stored) -> Encoding:
    size = stored.group_size or 16
    if size not in (16, 32):
        raise unsupported(f"NVFP4 in groups of {size}, not 16 or 32")
    codes = replace(_FP4, packed_axis=ROWS if stored.bmm else COLUMNS)
    scale = replace(_SCALE, dtypes=(torch.float8_e4m3fn,), cell=(size, 1) if stored.bmm else (1, size))
    axes = axes_of(stored.parts, "weight_scale_2", "", "e" if stored.bmm else "1")
    second = Field(Role.GLOBAL_SCALE, "weight_scale_2", SCALE_DTYPES, axes, (WHOLE, WHOLE))
    return Encoding(f"nvfp4-g{size}", (codes, scale, second), fixed_grid=True)


def nvfp4_linear(parts: Parts) -> Encoding:
    """Return the encoding of a matrix in groups of 16, as other methods' releases have it for their experts."""
    return _nvfp4(_Stored(parts, bmm=False, group_size=None))


def _mxfp4(stored: _Stored) -> Encoding:
    return Encoding("mxfp4-g32", (_FP4, MX_SCALES), fixed_grid=True)


def _mxfp8(stored: _Stored) -> Encoding:
    # Layers that were taken over from an `mxfp8` release keep its name for their scales.
    part = "weight_scale_inv" if "weight_scale_inv" in stored.parts else MX_SCALES.part
    return Encoding("mxfp8-g32", (FP8_CODES, replace(MX_SCALES, part=part)), fixed_grid=True)


def _int4(stored: _Stored) -> Encoding:
    size = stored.group_size or DEFAULT_GROUP_SIZE
    fields = (replace(_FP4, code="int", packed_axis=ROWS), replace(_SCALE, cell=(1, size)))
    # W4A8's second scale belongs to its FP8 matmul, and is no factor of the weight.
    return Encoding(f"int4-g{size}", fields, unused=("weight_scale_2",))


_DESCRIBERS: dict[str, Callable[[_Stored], Encoding]] = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PC_PT"), _fp8),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "W4A8_NVFP4_FP8"), _nvfp4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), _mxfp4),
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), _int4),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), _int8),
    "FP8_PB_WO": _fp8_block,
    "MXFP8": _mxfp8,
}
_RIGHT_FOR_BMM = (_fp8, _nvfp4, _mxfp4, _mxfp8)


class ModelOptimizer(QuantizationMethod):
    other_parts = ("weight_scale", "weight_scale_2", "pre_quant_scale")
    stacked_parts = ("pre_quant_scale",)
    known_settings = keys_of(_ModelOptConfig, "pre_quant_scale")
    can_regrid = True

    @classmethod
    def from_config(cls, name: str, configs: Configs) -> Self | None:
        is_own = name.startswith("modelopt") or (not name and (configs.modelopt or "quant_algo" in configs.settings))
        return cls(configs.settings, configs.modelopt) if is_own else None

    def __init__(self, config: dict[str, Any], side_file: dict[str, Any]) -> None:
        """A setting may be in config.json, in hf_quant_config.json or in both."""
        super().__init__(config)
        first = read_settings(config, _ModelOptConfig)
        second = read_settings(side_file.get("quantization", {}), _ModelOptConfig, "hf_quant_config.json")
        self._default = _Algorithm(
            _agreed("quant_algo", first.quant_algo.upper(), second.quant_algo.upper()),
            _agreed("group_size", first.group_size, second.group_size),
        )
        self._side_settings: dict[str, Any] = side_file.get("quantization", {})
        self._layers = second.quantized_layers | first.quantized_layers
        self.tells_experts_apart = names_an_expert(self._layers)
        for algorithm in (self._default, *self._layers.values()):
            if algorithm.quant_algo.upper() not in (*_DESCRIBERS, "MIXED_PRECISION", ""):
                raise unsupported(f"Model Optimizer's quant_algo {algorithm.quant_algo!r}")

    def sections(self) -> Iterator[tuple[str, object, str]]:
        for where, section in (("", self.settings), ("quantization.", self._side_settings)):
            yield where, section, self.known_settings
            for layer in (section.get("quantized_layers") or {}).values():
                yield f"{where}quantized_layers.", layer, self.known_settings

    def quantizes(self, name: str) -> bool:
        return self.scheme_for(name).quant_algo.upper() in _DESCRIBERS

    def encoding(self, name: str, parts: Parts) -> Encoding:
        describe = partial(self._encoding, name)
        return stackable(describe, name, parts) if name.endswith(".weight") else describe(parts)

    def _encoding(self, name: str, parts: Parts) -> Encoding:
        algorithm = self.scheme_for(name)
        describe = _DESCRIBERS.get(algorithm.quant_algo.upper())
        if describe is None:
            raise CheckpointError(
                f"{name} is stored quantized, but the config gives it no quant_algo. "
                "Restore the original config.json and hf_quant_config.json."
            )
        bmm = "weight" in parts and len(parts["weight"].shape) == 3 and not name.endswith(".weight")
        if bmm and describe not in _RIGHT_FOR_BMM:
            reason = "Model Optimizer exports wrongly or not at all"
            raise unsupported(f"{algorithm.quant_algo} for BMM experts ({name})", reason)
        encoding = describe(_Stored(parts, bmm, algorithm.group_size))
        fields = encoding.fields
        if bmm:
            fields = tuple(replace(field, axes="erc") if field.axes == "rc" else field for field in fields)
        elif "pre_quant_scale" in parts:
            fields = (*fields, _PRE_QUANT_SCALE)
        return replace(encoding, label=f"modelopt/{encoding.label}{'-bmm' if bmm else ''}", fields=fields)

    def update_shard_settings(self, settings: dict[str, Any], grids: Grids) -> None:
        """Also merge in hf_quant_config.json, because a shard has only one config."""
        settings.setdefault("quant_method", "modelopt")
        for key, value in self._side_settings.items():
            if value is not None:
                settings.setdefault("ignore" if key == "exclude_modules" else key, value)
        layers = {name: _regridded(algorithm, grids) for name, algorithm in self._layers.items()}
        settings |= _regridded(self._default, grids)
        if layers:
            settings["quantized_layers"] = layers
        for group in filter(None, (settings.get("config_groups") or {}).values()):
            weights = group.get("weights") or {}
            if finer := grids.get(tuple(weights.get("block_structure") or ())):
                weights["block_structure"] = list(finer)

    def scheme_for(self, name: str) -> _Algorithm:
        while self._layers and name and name not in self._layers:
            name = name.rpartition(".")[0]
        return self._layers.get(name, self._default)


def _agreed(setting: str, first: Any, second: Any) -> Any:
    if first and second and first != second:
        raise CheckpointError(
            f"For {setting}, config.json says {first} and hf_quant_config.json says {second}. "
            "One of them is from another export; restore the right one."
        )
    return first or second


def _regridded(algorithm: _Algorithm, grids: Grids) -> dict[str, Any]:
    size = algorithm.group_size or DEFAULT_GROUP_SIZE
    cells: dict[object, tuple[int, int]] = {_fp8_block: (size, size), _int4: (1, size)}
    cell = cells.get(_DESCRIBERS.get(algorithm.quant_algo.upper()))
    group_size = grids[cell][COLUMNS] if cell is not None and cell in grids else algorithm.group_size
    return {"quant_algo": algorithm.quant_algo} | ({"group_size": group_size} if group_size else {})
