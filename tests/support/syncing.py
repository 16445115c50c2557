"""A trainer's weights for the tests of WeightSync, and what an export of them followed by a load gives."""

import warnings

import torch

from shardload import export_checkpoint, from_tensors, load_shard
from tests.support.checking import assert_same_weights
from tests.support.models import tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "intermediate_size_mlp": 96, "moe_intermediate_size": 96}


def trainer(family="qwen3_moe", dtype=torch.bfloat16, **changes):
    """The state dict and the config of a tiny model. Its exports have bfloat16 scales, whatever `dtype` is."""
    model = tiny_model(family, **SIZES | changes).to(dtype)
    model.config.dtype, model.config.architectures = torch.bfloat16, [type(model).__name__]
    return model.state_dict(), model.config


def train(state, step):
    """Change every value in place, in the same way on every rank."""
    generator = torch.Generator().manual_seed(step)
    for tensor in state.values():
        if tensor.is_floating_point():
            tensor.mul_(1.25).add_(torch.randn(tensor.shape, generator=generator) * 0.05)


def with_experts(config, form, options):
    """Return an export's options, so that it quantizes gpt-oss's experts too. By default they stay unquantized."""
    if getattr(config, "model_type", None) == "gpt_oss" and isinstance(form, str) and form != "bf16":
        return options | {"include": [*options.get("include", ()), "*.experts"]}
    return options


def exported(state, config, folder, form, **options):
    options = with_experts(config, form, options)
    with warnings.catch_warnings(action="ignore"):
        export_checkpoint(from_tensors(state, config), folder, form, overwrite=True, **options)
    return folder


def addresses(tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def assert_as_loaded(shard, folder, layout, **options):
    assert_same_weights(shard.tensors, load_shard(folder, layout, **options).tensors)
