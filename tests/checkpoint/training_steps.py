"""A tiny model at several steps of its training, for tests that must tell one save from another."""

import os

from shardload import (
    Layout,
    load_shard,
)
from tests.support.models import tiny_model

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def trained(step):
    model = tiny_model("qwen3_moe")
    for parameter in model.parameters():
        parameter.data += step
    return model


def weights_in(source, **options):
    return load_shard(source, Layout(), **options).tensors


def backdate(folder, seconds=1_000_000_000):
    for path in folder.iterdir():
        os.utime(path, (seconds, seconds))
