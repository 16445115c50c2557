"""Checking that the source's config and the destination's describe the same model."""

import copy
from collections.abc import Mapping
from typing import Any

from shardload.checkpoint.state_dicts import config_as_dict
from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig

# These must agree where both configs state them. Shapes do not show all of them.
_SETTINGS = """hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size
    intermediate_size moe_intermediate_size num_experts num_local_experts n_routed_experts num_experts_per_tok n_group
    topk_group norm_topk_prob routed_scaling_factor hidden_act rms_norm_eps rope_theta attention_multiplier
    embedding_multiplier residual_multiplier logits_scaling"""


def check_same_model(source_config: Mapping[str, Any], destination_config: Mapping[str, Any]) -> None:
    """Two configs are the same if they state the same, or if transformers makes the same of both."""
    if not _differences(source_config, destination_config):
        return
    if differences := _differences(_as_transformers_holds(source_config), _as_transformers_holds(destination_config)):
        key, in_source, in_destination = differences[0]
        raise CheckpointError(
            f"The source's config has {key}={in_source!r}, but the destination's has {in_destination!r}. A "
            "sync changes only weights: start the server from the model that is trained."
        )


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    ours, theirs = _stated_settings(ModelConfig(first)), _stated_settings(ModelConfig(second))
    return [(key, ours[key], theirs[key]) for key in ours if key in theirs and ours[key] != theirs[key]]


def _as_transformers_holds(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a config as it is if transformers is absent, or lacks the model, or rejects the config."""
    try:
        import transformers
        from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

        # An engine may have registered a class of its own for the type.
        config_class = getattr(transformers, CONFIG_MAPPING_NAMES[config["model_type"]])
        return config_as_dict(config_class.from_dict(copy.deepcopy(dict(config))))
    except Exception:
        return config


def _stated_settings(model: ModelConfig) -> dict[str, Any]:
    stated = {"model_type": [model_type.removesuffix("_text") for model_type in model.stated("model_type")]}
    for key in _SETTINGS.split():
        stated[key] = model.stated(key)
    stated["rope_theta"] += [rope.get("rope_theta") for rope in model.stated("rope_parameters")]
    return {key: values[0] for key, values in stated.items() if values and values[0] is not None}
