"""Megatron's settings that change what its weights mean, and leave their keys and shapes alone."""

from collections.abc import Mapping
from typing import Any

from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig

MegatronSettings = Mapping[str, Any]
"""Those of `NAMES` that a model's config or a run's arguments have."""

INTERLEAVING = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
_CENTRING = ("layernorm_zero_centered_gamma", "apply_layernorm_1p")
_REFUSED = {
    **dict.fromkeys(INTERLEAVING, "alternates blocks of gate and up rows"),
    "rotary_interleaved": "pairs the rows of queries and keys in another order",
    "use_mup": "scales the embedding, the attention and the logits",
    "qk_l2_norm": "normalises queries and keys",
    "apply_residual_connection_post_layernorm": "takes the residual after the norm",
    "moe_apply_probs_on_input": "weights the experts' inputs",
    "moe_shortcut_connection": "gives the experts the input of an earlier layer",
    "no_rope_freq": "leaves some layers without rotary positions",
    "attn_logit_softcapping": "caps the attention's logits",
}
# Models that differ in these may have equal shapes.
_HEAD_SIZES = {
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
}
_OTHERS = (
    *("num_layers", "attention_output_gate", "group_query_attention", "softmax_type", "rotary_base", "rotary_percent"),
    *("moe_router_topk", "moe_router_topk_scaling_factor", "moe_router_score_function", "moe_router_pre_softmax"),
    *("make_vocab_size_divisible_by", "tensor_model_parallel_size"),
)
NAMES = (*_CENTRING, *_REFUSED, *_HEAD_SIZES, *_OTHERS)
_TEXTS = ("softmax_type", "moe_router_score_function")


def settings_in(holder: object) -> dict[str, Any]:
    """Return the plain values that a dict or an object has for `NAMES`."""
    settings = {}
    for name in NAMES:
        setting = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
        if isinstance(setting, list | tuple):  # it has a value for each layer
            setting = any(setting)
        if isinstance(setting, str if name in _TEXTS else int | float):
            settings[name] = setting
    return settings


def centres_norms(settings: MegatronSettings) -> bool | None:
    """Return whether Megatron's norms hold the weight less 1, if the settings say."""
    stated = [settings[name] for name in _CENTRING if name in settings]
    return any(stated) if stated else None


def check_settings(where: str, settings: MegatronSettings, model: ModelConfig, layers: int | None) -> None:
    """Refuse settings that are not handled, or that are another model's. `layers` is in Megatron's numbering."""
    refused = dict(_REFUSED)
    if not model.family.gated_queries:
        refused["attention_output_gate"] = "gates the attention's output"
    if settings.get("softmax_type") == "off-by-one":
        refused["softmax_type"] = "adds one to the softmax's denominator"
    for name, effect in refused.items():
        if settings.get(name):
            raise CheckpointError(
                f"{where} has {name}={settings[name]}, which {effect}. Hugging Face's {model.type} does not, so the "
                "weights would mean something else there. Use a model without that setting."
            )
    is_latent = bool(model.size("kv_lora_rank"))
    if is_latent and not all(model.stated("rope_interleave")):
        raise CheckpointError(
            f"The config has rope_interleave=false, but the latent attention of {where} always pairs neighbouring "
            "rows. Use a config and weights with rope_interleave=true."
        )
    sizes = {name: model.implied_size(key) for name, key in _HEAD_SIZES.items()} | {"num_layers": layers}
    if is_latent:
        del sizes["kv_channels"], sizes["num_query_groups"]
    elif not settings.get("group_query_attention", True):  # the arguments then leave the groups at 1
        del sizes["num_query_groups"]
    for name, size in sizes.items():
        if settings.get(name) and size and settings[name] != size:
            raise CheckpointError(
                f"{where} has {name}={settings[name]}, but the config makes it {size}. Pass the config of this model."
            )
