"""Helpers for the tests of models on GPUs."""

import torch

from shardload import devices
from tests.support.tuning import load, whole


def load_on_gpu(source, layout=None, **options):
    return load(source, layout, device=None, **options)


def adapted(model, **options):
    """Add LoRA to attention and the experts. Its random values are drawn on the CPU."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    settings = {
        "r": 2,
        "target_modules": ["q_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    return get_peft_model(model, LoraConfig(**settings | options))


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in whole(tensors).items()}


def assert_only_own_context(index):
    assert devices.gpus_in_use() == [torch.device("cuda", index)]
