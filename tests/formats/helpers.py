"""The checkpoints and checks that several tests of formats share."""

import re
import warnings

import pytest
import torch

from shardload import (
    CheckpointError,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.verify.oracle import Oracle
from tests.support.checking import take
from tests.support.making import (
    REFERENCES,
    write,
)

DEEPSEEK, MIMO, MISTRAL = "fp4-deepseek_v4-native", "mxfp4-mimo_v2-fused-qkv", "mistral-moe-fp8-tensor"
FP4, NF4, INT8 = (f"bnb-qwen3_moe-{kind}" for kind in ("fp4", "nf4-double", "int8"))
QUARK, AUTO_ROUND = "quark-qwen3_moe-int4-g32", "autoround-qwen3_moe-w4-sym-mixed"
AWQ, GPTQ = REFERENCES["awq-qwen3_moe-w4-g32-asym"], REFERENCES["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"]
CODES = (torch.randn(384, 256, generator=torch.Generator().manual_seed(0)) * 50).to(torch.float8_e4m3fn)
EXPERTS = "model.layers.0.mlp.experts"


def saved(shard, folder):
    """A packed shard as a checkpoint of its own."""
    return write(folder, dict(shard.tensors), **shard.config)


def refused(source, message, **options):
    """The error must not blame the files, which are sound."""
    with pytest.raises(CheckpointError, match=message) as caught:
        open_checkpoint(source, **options)
    assert not re.search("damaged|stale|ownload", str(caught.value).replace(str(source), ""))


def quietly(source, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return open_checkpoint(source, **options)


def decodes_to(folder, expected, layout=None, **packing):
    """Dense, by the independent decoders, and for the last rank of a layout also packed and from a snapshot."""
    checkpoint, oracle = quietly(folder), Oracle(str(folder))
    for name, values in expected.items():
        assert torch.equal(checkpoint.read(name, dtype=values.dtype), values), name
        assert torch.equal(oracle.decode(name, values.shape, values.dtype)[0], values), name
    if layout:
        options = {"packed": True, "dtype": values.dtype, **packing}
        shards = [load_shard(checkpoint, layout, rank=rank, **options) for rank in range(layout.world_size)]
        save_snapshot(shards, snapshot := folder.with_name(f"{folder.name}-snapshot"))
        for shard in (shards[-1], load_shard(snapshot, layout, rank=layout.world_size - 1, **options)):
            for name, values in expected.items():
                assert shard.decode(name).numel() < values.numel()
                assert torch.equal(shard.decode(name), take(values, shard.regions[name])), name
