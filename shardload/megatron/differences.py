"""Refusing a config that fits the weights, but is not the run's. An export or a server would compute by it."""

from collections.abc import Mapping
from typing import Any

from shardload.allow import refuse
from shardload.boxes import ceil_div
from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig
from shardload.megatron.layers import family_of
from shardload.megatron.settings import MegatronSettings


def check_config(where: str, settings: MegatronSettings, model: ModelConfig, vocabulary_rows: int) -> None:
    for name, expected in _settings_by(model).items():
        if name in settings and expected is not None and settings[name] != expected:
            problem = f"{where} has {name}={settings[name]}, but the config makes it {expected}. Fix the config."
            refuse("other_config", CheckpointError(problem))
    multiple = settings.get("make_vocab_size_divisible_by", 0) * settings.get("tensor_model_parallel_size", 0)
    tokens = model.size("vocab_size") or 0
    if multiple and vocabulary_rows > ceil_div(tokens, multiple) * multiple:
        problem = (
            f"{where} has {vocabulary_rows:,} rows for its vocabulary, more than its padding makes of the config's "
            f"{tokens:,}. The rest would be left out. If the run has added tokens, raise the config's vocab_size."
        )
        refuse("other_config", CheckpointError(problem))


def _settings_by(model: ModelConfig) -> dict[str, Any]:
    """Return the settings with which Megatron computes what the config says. One that it leaves open is None."""
    settings = {"rotary_base": _stated(model, "rope_theta")}
    if settings["rotary_base"] and not model.size("kv_lora_rank"):
        settings["rotary_percent"] = _stated(model, "partial_rotary_factor") or 1
    if not model.experts:
        return settings
    is_sigmoid = "mlp.router.expert_bias" in family_of(model).moe
    settings["moe_router_topk"] = _stated(model, "num_experts_per_tok")
    settings["moe_router_topk_scaling_factor"] = _stated(model, "routed_scaling_factor") or 1
    settings["moe_router_score_function"] = "sigmoid" if is_sigmoid else "softmax"
    if not is_sigmoid and (normalises := _stated(model, "norm_topk_prob")) is not None:
        settings["moe_router_pre_softmax"] = not normalises
    return settings


def _stated(model: ModelConfig, key: str) -> Any:
    """Newer configs have some keys within `rope_parameters`."""
    nested = [rope[key] for rope in model.stated("rope_parameters") if isinstance(rope, Mapping) and key in rope]
    return next(iter(nested or model.stated(key)), None)
