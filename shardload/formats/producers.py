"""From a checkpoint's configs to the producer that wrote it."""

import copy
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import msgspec

from shardload.errors import CheckpointError
from shardload.formats.block_fp8 import BlockFP8
from shardload.formats.compressed_tensors import CompressedTensors
from shardload.formats.encoding import Encoding, Grids, Parts, Producer
from shardload.formats.gptq_awq import AWQ, GPTQ
from shardload.formats.modelopt import ModelOptimizer
from shardload.formats.mxfp4 import MXFP4
from shardload.formats.settings import read_settings, unsupported

_KEYS = ("quantization_config", "compression_config")
_BY_METHOD: dict[str, Callable[[dict[str, Any]], Producer]] = {
    "compressed-tensors": CompressedTensors,
    "sparseml": CompressedTensors,
    "fp8": BlockFP8,
    "mxfp4": MXFP4,
    "gptq": GPTQ,
    "awq": AWQ,
}


class _NoProducer:
    def encoding(self, name: str, parts: Parts) -> Encoding:
        stored = ", ".join(f"{part.name} ({part.dtype})" for part in parts.values())
        raise CheckpointError(
            f"{name} is stored quantized, as {stored}, but no quantization_config says how. "
            "Put the producer's config.json beside the weights."
        )

    def rule_for(self, name: str) -> None:
        """One serves all weights."""

    def describe_shard(self, settings: dict[str, Any], grids: Grids) -> None:
        """Nothing is quantized."""


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return read_settings(_as_stated(config), dict[str, Any])


def _as_stated(config: Mapping[str, Any]) -> Any:
    text = config.get("text_config")
    for section in (config, text if isinstance(text, Mapping) else {}):
        for key in _KEYS:
            if found := section.get(key):
                return found.to_dict() if hasattr(found, "to_dict") else found
    return {}


def producer_of(config: Mapping[str, Any], modelopt_config: dict[str, Any]) -> Producer:
    settings = quantization_config(config)
    stated = settings.get("quant_method") or settings.get("quant_library") or ""
    method = str(getattr(stated, "value", stated)).lower().replace("_", "-")
    if method.startswith("modelopt") or (not method and (modelopt_config or "quant_algo" in settings)):
        return ModelOptimizer(settings, modelopt_config)
    if not method and "config_groups" in settings:
        return CompressedTensors(settings)
    if not settings:
        return _NoProducer()
    if method not in _BY_METHOD:
        raise unsupported(f"quant_method {stated!r}" if method else "a quantization_config with no quant_method")
    return _BY_METHOD[method](settings)


def with_quantization(config: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of the config with `settings`, if there are any, as its only quantization_config."""
    changed = copy.deepcopy(dict(config))
    for section, key in product((changed, changed.get("text_config")), _KEYS):
        if isinstance(section, dict):
            section.pop(key, None)
    return changed | ({_KEYS[0]: settings} if settings else {})


def packed_config(config: Mapping[str, Any], modelopt_config: dict[str, Any], grids: Grids) -> dict[str, Any]:
    """The config that describes a packed shard."""
    settings = copy.deepcopy(_as_stated(config))
    producer_of(config, modelopt_config).describe_shard(settings, grids)
    return with_quantization(config, settings)


class _Activations(msgspec.Struct):
    quant_algo: str = "NONE"
    quantized_layers: dict[str, "_Activations"] = {}
    config_groups: dict[str, Any] = {}
    activation_scheme: Any = None
    kv_cache_scheme: Any = None


def quantizes_activations(config: Mapping[str, Any]) -> bool:
    """Whether the producer meant activations or the KV cache to be quantized as well."""
    stated = read_settings(quantization_config(config), _Activations)
    if any(isinstance(group, dict) and group.get("input_activations") for group in stated.config_groups.values()):
        return True
    algorithms = {each.quant_algo.upper() for each in (stated, *stated.quantized_layers.values())}
    weight_only = all(each in ("NONE", "MIXED_PRECISION", "FP8_PB_WO") or "A16" in each for each in algorithms)
    return not weight_only or bool(stated.activation_scheme or stated.kv_cache_scheme)
