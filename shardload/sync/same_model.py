"""Checking that the source's config and the destination's describe the same model."""

from collections.abc import Mapping
from typing import Any

from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig

# These must agree where both configs state them. Shapes do not show all of them.
_SETTINGS = """hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size
    intermediate_size moe_intermediate_size num_experts num_local_experts n_routed_experts num_experts_per_tok n_group
    topk_group norm_topk_prob routed_scaling_factor hidden_act rms_norm_eps rope_theta attention_multiplier
    embedding_multiplier residual_multiplier logits_scaling"""


def check_same_model(source_config: Mapping[str, Any], destination_config: Mapping[str, Any]) -> None:
    source = _stated_settings(ModelConfig(source_config))
    destination = _stated_settings(ModelConfig(destination_config))
    for key in source:
        if key in destination and source[key] != destination[key]:
            raise CheckpointError(
                f"The source's config has {key}={source[key]!r}, but the destination's has {destination[key]!r}. A "
                "sync changes only weights: start the server from the model that is trained."
            )


def _stated_settings(model: ModelConfig) -> dict[str, Any]:
    stated = {"model_type": [model_type.removesuffix("_text") for model_type in model.stated("model_type")]}
    for key in _SETTINGS.split():
        stated[key] = model.stated(key)
    stated["rope_theta"] += [rope.get("rope_theta") for rope in model.stated("rope_parameters")]
    return {key: values[0] for key, values in stated.items() if values and values[0] is not None}
