"""Passing a checkpoint's calibrated scales for an FP8 KV cache on, in a form that has no other activation scales."""

import re

from msgspec.structs import replace

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.deferred.sources import TensorSource
from shardload.engines.forms import STORED, Presentation
from shardload.families.names import is_activation_scale, published_name

# Each tool's name for them: the attention module, and whose scale it is. A `kv_scale` is both the keys' and values'.
_NAMES = (
    re.compile(r"(.+?)(?:\.attn(?<=attn\.attn)|\.[qkv]+_proj)?\.(q|k|v|kv)_scale"),
    re.compile(r"(.+)\.([qkv])_proj\.output_scale"),
)
_UNQUANTIZED = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}


def with_cache_scales(presentation: Presentation, checkpoint: Checkpoint, heads: int, kv_heads: int) -> Presentation:
    """Add the scales as compressed-tensors has them. They hold in every form, since all have the same weights."""
    if presentation.form == STORED:
        return presentation
    scales: dict[str, TensorSource] = {}
    for name in filter(is_activation_scale, checkpoint.weights):
        published = published_name(name, checkpoint.model_config.family)
        if match := _NAMES[0].fullmatch(published) or _NAMES[1].fullmatch(published):
            for letter in match[2]:
                shown = f"{match[1]}.{letter}_scale"
                scales[shown] = replace(checkpoint.weights[name].codes, name=shown)
    if not scales:
        return presentation
    is_per_head = any(scale.nbytes > scale.dtype.itemsize for scale in scales.values())
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "attn_head" if is_per_head else "tensor"}
    added = {"kv_cache_scheme": scheme, "total_num_heads": heads, "total_num_kv_heads": kv_heads}
    tensors = sorted([*presentation.tensors, *scales.values()], key=lambda tensor: tensor.name)
    return presentation._replace(tensors=tensors, settings=(presentation.settings or _UNQUANTIZED) | added)
