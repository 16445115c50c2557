"""The list of quantization methods, and reading and writing a config's quantization_config."""

import copy
from collections import ChainMap
from collections.abc import Mapping
from itertools import product
from typing import Any

import msgspec

from shardload.errors import CheckpointError
from shardload.families.config import sections_of
from shardload.formats.auto_round import AutoRound
from shardload.formats.bitsandbytes import BitsAndBytes
from shardload.formats.block_fp8 import MXFP8, BlockFP8
from shardload.formats.compressed_tensors import CompressedTensors
from shardload.formats.encoding import Encoding, Grids, Parts
from shardload.formats.gptq_awq import AWQ, GPTQ
from shardload.formats.method import STATED_LAYOUT, Configs, QuantizationMethod, read_settings, unsupported
from shardload.formats.mistral import MistralFP8
from shardload.formats.modelopt import ModelOptimizer
from shardload.formats.mxfp4 import MXFP4, ORIGINAL_NAMES
from shardload.formats.quark import Quark
from shardload.formats.settings import refuse_rotations
from shardload.formats.w4afp8 import W4AFP8

METHODS: list[type[QuantizationMethod]] = [
    *(W4AFP8, ModelOptimizer, CompressedTensors, BlockFP8, MXFP8, MistralFP8, MXFP4),
    *(GPTQ, AWQ, AutoRound, Quark, BitsAndBytes),
]
_KEYS = ("quantization_config", "compression_config")
_OWN_KEY = "quantization"  # Mistral's params.json and MLX use this one
_EXPERT_DTYPE = "expert_dtype"  # DeepSeek-V4 states this setting beside its quantization_config


class _Unquantized(MXFP4):
    def quantizes(self, name: str) -> bool:
        return False

    def encoding(self, name: str, parts: Parts) -> Encoding:
        if name.endswith(ORIGINAL_NAMES) and "blocks" in parts:
            return super().encoding(name, parts)
        stored = ", ".join(f"{part.name} ({part.dtype})" for part in parts.values())
        raise CheckpointError(
            f"{name} is stored quantized, as {stored}, but no quantization_config says how. "
            "Put the original config.json beside the weights."
        )


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return read_settings(_as_stated(config), dict[str, Any])


def _as_stated(config: Mapping[str, Any]) -> Any:
    own = config.get(_OWN_KEY)
    if _is_settings(own):
        return own
    for section, key in product(reversed(sections_of(config)), _KEYS):
        if found := section.get(key):
            found = found.to_dict() if hasattr(found, "to_dict") else found
            is_fp8 = isinstance(found, dict) and found.get("quant_method") == "fp8"
            return _expert_dtype_setting(config) | found if is_fp8 else found
    return {}


def _expert_dtype_setting(config: Mapping[str, Any]) -> dict[str, Any]:
    for section in sections_of(config):
        if dtype := section.get(_EXPERT_DTYPE):
            return {_EXPERT_DTYPE: dtype}
    return {}


def _is_settings(section: object) -> bool:
    return isinstance(section, dict) and bool(section.keys() & {"qformat_weight", "quant_method", "group_size"})


def method_of(config: Mapping[str, Any], modelopt_config: dict[str, Any]) -> QuantizationMethod:
    settings = quantization_config(config)
    stated = settings.get("quant_method") or settings.get("quant_library") or ""
    name = str(getattr(stated, "value", stated)).lower().replace("_", "-")
    refuse_rotations(settings)
    configs = Configs(settings, modelopt_config, dict(ChainMap(*map(dict, sections_of(config)))))
    for method_type in METHODS:
        if method := method_type.from_config(name, configs):
            return method
    if not name and _is_settings(config.get(_OWN_KEY)):
        raise unsupported("MLX's quantization", "shardload does not read, since its converter also alters norms")
    if settings:
        raise unsupported(f"quant_method {stated!r}" if name else "a quantization_config with no quant_method")
    return _Unquantized(settings)


def rounds_scales_up(config: dict[str, Any]) -> bool:
    """Return whether the config asks for scales that are powers of two, though they are stored as floats."""
    settings = quantization_config(config)
    if str(settings.get("moe_quant_algo")).lower() == "nvfp4" or settings.get("quant_method") in W4AFP8.names:
        return False  # the setting is left from the FP8 release, and the experts' scales do not keep to it
    return str(settings.get("scale_fmt")).lower() == "ue8m0" or bool(settings.get("use_ue8m0_for_qscales"))


def with_quantization(config: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the config whose quantization_config is `settings`, or that has none if they are empty."""
    changed, settings = copy.deepcopy(dict(config)), dict(settings)
    for section, key in product(sections_of(changed), _KEYS):
        if isinstance(section, dict):
            section.pop(key, None)
    if _is_settings(changed.get(_OWN_KEY)):
        del changed[_OWN_KEY]
    holders = []
    for section in sections_of(changed):
        if isinstance(section, dict) and section.pop(_EXPERT_DTYPE, None):
            holders.append(section)
    if settings.get("quant_method") == "fp8" and (holders or _EXPERT_DTYPE not in quantization_config(config)):
        dtype = settings.pop(_EXPERT_DTYPE, "fp8" if holders else None)
        if dtype:
            for holder in holders or [changed]:
                holder[_EXPERT_DTYPE] = dtype
    if settings:
        changed[_OWN_KEY if "qformat_weight" in settings else _KEYS[0]] = settings
    return changed


def packed_settings(config: Mapping[str, Any], modelopt_config: dict[str, Any], grids: Grids) -> dict[str, Any]:
    """Return the quantization_config that describes a packed shard."""
    settings: dict[str, Any] = copy.deepcopy(_as_stated(config))
    method_of(config, modelopt_config).update_shard_settings(settings, grids)
    settings.pop(STATED_LAYOUT, None)
    return settings


def packed_config(config: Mapping[str, Any], modelopt_config: dict[str, Any], grids: Grids) -> dict[str, Any]:
    return with_quantization(config, packed_settings(config, modelopt_config, grids))


class _Activations(msgspec.Struct):
    quant_method: Any = None
    quant_algo: str = "NONE"
    quantized_layers: dict[str, "_Activations"] = {}
    config_groups: dict[str, Any] = {}
    activation_scheme: Any = None
    kv_cache_scheme: Any = None
    qformat_weight: Any = None
    global_quant_config: dict[str, Any] = {}


def quantizes_activations(config: Mapping[str, Any]) -> bool:
    """Return whether the config also quantizes activations or the KV cache."""
    stated = read_settings(quantization_config(config), _Activations)
    if any(isinstance(group, dict) and group.get("input_activations") for group in stated.config_groups.values()):
        return True
    algorithms = {layer.quant_algo.upper() for layer in (stated, *stated.quantized_layers.values())}
    weight_only = all(name in ("NONE", "MIXED_PRECISION", "FP8_PB_WO") or "A16" in name for name in algorithms)
    signs = stated.activation_scheme, stated.kv_cache_scheme, stated.qformat_weight
    return (
        not weight_only
        or any(signs)
        or stated.quant_method in W4AFP8.names
        or bool(stated.global_quant_config.get("input_tensors"))
    )
