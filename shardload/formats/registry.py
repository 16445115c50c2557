"""The list of quantization methods, and reading and writing a config's quantization_config."""

import copy
from collections.abc import Mapping
from itertools import product
from typing import Any

import msgspec

from shardload.errors import CheckpointError
from shardload.formats.block_fp8 import BlockFP8
from shardload.formats.compressed_tensors import CompressedTensors
from shardload.formats.encoding import Encoding, Grids, Parts
from shardload.formats.gptq_awq import AWQ, GPTQ
from shardload.formats.method import QuantizationMethod, read_settings, unsupported
from shardload.formats.modelopt import ModelOptimizer
from shardload.formats.mxfp4 import MXFP4

METHODS: list[type[QuantizationMethod]] = [ModelOptimizer, CompressedTensors, BlockFP8, MXFP4, GPTQ, AWQ]
_KEYS = ("quantization_config", "compression_config")


class _Unquantized(QuantizationMethod):
    def encoding(self, name: str, parts: Parts) -> Encoding:
        stored = ", ".join(f"{part.name} ({part.dtype})" for part in parts.values())
        raise CheckpointError(
            f"{name} is stored quantized, as {stored}, but no quantization_config says how. "
            "Put the original config.json beside the weights."
        )


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return read_settings(_as_stated(config), dict[str, Any])


def _as_stated(config: Mapping[str, Any]) -> Any:
    text = config.get("text_config")
    for section in (config, text if isinstance(text, Mapping) else {}):
        for key in _KEYS:
            if found := section.get(key):
                return found.to_dict() if hasattr(found, "to_dict") else found
    return {}


def method_of(config: Mapping[str, Any], modelopt_config: dict[str, Any]) -> QuantizationMethod:
    settings = quantization_config(config)
    stated = settings.get("quant_method") or settings.get("quant_library") or ""
    name = str(getattr(stated, "value", stated)).lower().replace("_", "-")
    for each in METHODS:
        if method := each.from_config(name, settings, modelopt_config):
            return method
    if settings:
        raise unsupported(f"quant_method {stated!r}" if name else "a quantization_config with no quant_method")
    return _Unquantized(settings)


def rounds_scales_up(config: dict[str, Any]) -> bool:
    """Return whether the config asks for scales that are powers of two, though they are stored as floats."""
    return str(quantization_config(config).get("scale_fmt")).lower() == "ue8m0"


def with_quantization(config: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the config whose quantization_config is `settings`, or that has none if they are empty."""
    changed = copy.deepcopy(dict(config))
    for section, key in product((changed, changed.get("text_config")), _KEYS):
        if isinstance(section, dict):
            section.pop(key, None)
    return changed | ({_KEYS[0]: settings} if settings else {})


def packed_config(config: Mapping[str, Any], modelopt_config: dict[str, Any], grids: Grids) -> dict[str, Any]:
    """Return the config that describes a packed shard."""
    settings = copy.deepcopy(_as_stated(config))
    method_of(config, modelopt_config).update_shard_settings(settings, grids)
    return with_quantization(config, settings)


class _Activations(msgspec.Struct):
    quant_algo: str = "NONE"
    quantized_layers: dict[str, "_Activations"] = {}
    config_groups: dict[str, Any] = {}
    activation_scheme: Any = None
    kv_cache_scheme: Any = None


def quantizes_activations(config: Mapping[str, Any]) -> bool:
    """Return whether the config also quantizes activations or the KV cache."""
    stated = read_settings(quantization_config(config), _Activations)
    if any(isinstance(group, dict) and group.get("input_activations") for group in stated.config_groups.values()):
        return True
    algorithms = {each.quant_algo.upper() for each in (stated, *stated.quantized_layers.values())}
    weight_only = all(each in ("NONE", "MIXED_PRECISION", "FP8_PB_WO") or "A16" in each for each in algorithms)
    return not weight_only or bool(stated.activation_scheme or stated.kv_cache_scheme)
