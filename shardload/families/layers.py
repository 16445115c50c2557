"""The sizes in which one layer differs from the rest of its model, however the config spells them."""

from collections.abc import Mapping
from typing import Any

_LISTED = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size")
"""The keys that may have a list, with an entry for each layer."""
_SLIDING = {"num_attention_heads": "num_sliding_attention_heads"}
_GLOBAL = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def sizes_of_layer(config: Mapping[str, Any], layer: int, doubles_sliding_kv: bool) -> dict[str, Any]:
    """Return the keys that have another value in this layer. `config` has the keys of all sections."""
    sizes = _by_type(config, layer, doubles_sliding_kv)
    for key, value in config.items():
        if isinstance(value, list) and (key in _LISTED or str(key).endswith("_per_layer")):
            sizes[key.removesuffix("_per_layer")] = _entry(value, layer)
    for key, own in _section(config, "per_layer_config").items():
        if str(key).lstrip("0") == str(layer).lstrip("0") and isinstance(own, Mapping):
            sizes |= own
    return {key: value for key, value in sizes.items() if value is not None and value != config.get(key)}


def _by_type(config: Mapping[str, Any], layer: int, doubles_sliding_kv: bool) -> dict[str, Any]:
    kind = str(_entry(config.get("layer_types"), layer))
    linear = _section(config, "linear_attn_config")
    is_sliding_by_pattern = _entry(config.get("hybrid_layer_pattern"), layer) == 1
    if "sliding" in kind or is_sliding_by_pattern or _has(config, "local_layer_ids", layer):
        sizes = {key: config.get(own) for key, own in _SLIDING.items()}
        if doubles_sliding_kv and isinstance(heads := config.get("num_key_value_heads"), int):
            sizes["num_key_value_heads"] = 2 * heads
        sizes |= {key[4:]: value for key, value in config.items() if str(key).startswith("swa_")}
        return sizes | dict(_section(config, "attention_other_setting"))
    if kind == "linear_attention" or _has(linear, "kda_layers", layer + 1):
        heads = linear.get("num_heads") or config.get("linear_num_heads")
        size = linear.get("head_dim") or config.get("linear_head_dim")
        return {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": size}
    if kind == "full_attention":
        # Gemma 4 uses its number of global KV heads only where keys serve as values.
        keys = ["head_dim"] if config.get("attention_k_eq_v") is False else _GLOBAL
        return {key: config.get(_GLOBAL[key]) for key in keys}
    return {}


def _entry(values: object, layer: int) -> Any:
    return values[layer] if isinstance(values, list) and layer < len(values) else None


def _has(config: Mapping[str, Any], key: str, layer: int) -> bool:
    return isinstance(layers := config.get(key), list) and layer in layers


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := config.get(key), Mapping) else {}
