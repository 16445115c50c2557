"""Helpers for the fine-tuning tests. The oracle is always transformers in one process, in float32."""

import os
import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardload
from tests.support.models import error_of

BATCHES = torch.randint(1, 60, (4, 4, 9), generator=torch.Generator().manual_seed(1))
"""Four steps of four texts."""


def load(source, layout=None, **options):
    with warnings.catch_warnings(action="ignore"):
        return shardload.from_pretrained(source, layout, **{"dtype": torch.float32, "device": "cpu"} | options)


def as_torchrun_would(rank):
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def by_transformers(folder, **options):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model


def own_texts(batch, rank, ranks, tp):
    return batch.chunk(ranks // tp)[rank // tp]


def whole(tensors):
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
        for name, tensor in tensors.items()
    }


def gradients(model):
    return whole({name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad})


def assert_close(actual, expected, case="", tolerance=2e-4):
    assert actual.keys() == expected.keys(), case
    for name, tensor in expected.items():
        assert torch.equal(actual[name], tensor) or error_of(actual[name], tensor.detach()) <= tolerance, (case, name)


def adam(model):
    """A large epsilon keeps the rounding of tiny gradients out of the comparison."""
    return torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-2, eps=1e-3
    )


def step(model, optimizer, texts):
    """Return the loss and the gradients' norm."""
    loss = model(texts, labels=texts).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return torch.stack([loss.detach(), whole({"": norm})[""]])
