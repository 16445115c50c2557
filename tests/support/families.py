"""A tiny model of any family of transformers, with random values."""

import torch
import transformers

from benchmarks.families import SPECIAL, small_settings

_SMALLER = {
    **dict.fromkeys(("linear_num_heads", "linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("linear_head_dim", "linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim"), 16),
    **{"num_heads": 4, "depth": 1, "embed_dim": 64, "out_hidden_size": 64, "ffn_dim": 64, "ssm_state_size": 16},
    **{"n_groups": 2, "moe_shared_expert_intermediate_size": 32},
}


def tiny_of(family, auto_class="AutoModelForCausalLM", **changes):
    """Every value is random, and is one that bfloat16 holds."""
    config_class = transformers.CONFIG_MAPPING[family]
    settings = small_settings(config_class(), _SMALLER | SPECIAL.get(family.split("_")[0], {}) | changes)
    return retrained(getattr(transformers, auto_class).from_config(config_class(**settings), dtype=torch.float32), 0)


def retrained(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator).bfloat16())
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return folder
