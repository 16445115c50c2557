"""Releases and tunings for the tests of syncs on GPUs. What they must give is worked out on the CPU."""

import warnings

import torch
import torch.distributed as dist

from shardload import Layout, from_pretrained, load_shard, open_checkpoint
from tests.support.checking import assert_same_weights, read_all
from tests.support.models import tiny_model
from tests.support.syncing import SIZES, exported

PRESETS = {
    "w4a16": {"group_size": 32},
    "fp8_dynamic": {},
    "fp8_block": {},
    "nvfp4": {},
    "mxfp4": {},
}


def new_model(family="qwen3_moe", **changes):
    model = tiny_model(family, **SIZES | changes).bfloat16()
    model.config.dtype, model.config.architectures = torch.bfloat16, [type(model).__name__]
    return model


def release_of(model, folder, form):
    return exported(model.state_dict(), model.config, folder, form, **PRESETS.get(form, {}))


def dense_state(release):
    """A release's weights as a trainer would start from them, and its config."""
    checkpoint = open_checkpoint(release)
    config = {key: setting for key, setting in checkpoint.config.items() if key != "quantization_config"}
    state = read_all(checkpoint, dtype=torch.bfloat16)
    return {name: tensor for name, tensor in state.items() if not name.endswith("_scale")}, config


def tuned(state, seed=0):
    """A step that is far smaller than the release's grid, so that it is dithered."""
    generator = torch.Generator().manual_seed(seed)
    steps = {name: torch.randn(tensor.shape, generator=generator) for name, tensor in state.items()}
    return {name: (tensor + steps[name] * tensor.std() / 100).to(tensor.dtype) for name, tensor in state.items()}


def on_device(tensors, device):
    return {name: tensor.detach().to(device, copy=True) for name, tensor in tensors.items()}


def assert_like(shard, folder, layout=None, rank=0, **options):
    """Compare a shard with a load of `folder` on the CPU."""
    with warnings.catch_warnings(action="ignore"):
        expected = load_shard(folder, layout or Layout(), rank=rank, device="cpu", **{"packed": True} | options)
    assert_same_weights(on_device(shard.tensors, "cpu"), expected.tensors)


def own_model(folder, **options):
    """Load a model on this rank, while the others do something else."""
    alone = dist.new_group([dist.get_rank()], use_local_synchronization=True) if dist.is_initialized() else None
    return from_pretrained(folder, group=alone, timeout=60, **options)


def contents(model):
    """A model's weights on the CPU, with the parts of its packed experts."""
    tensors = dict(model.state_dict())
    for path, module in model.named_modules():
        if hasattr(module, "contents"):
            tensors |= {f"{path} {number}": part for number, part in enumerate(module.contents())}
    return on_device(tensors, "cpu")


def assert_model_like(model, folder, packed=True):
    assert_same_weights(contents(model), contents(own_model(folder, packed=packed, device="cpu")))
