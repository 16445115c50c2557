"""The weights that stay float32, whatever dtype is asked for."""

import pytest
import torch

from shardload import (
    Layout,
    export_checkpoint,
    load_shard,
    open_checkpoint,
)
from tests.families.shapes import (
    DENSE,
    LAYER,
    made,
)


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("minimax_m2", f"{LAYER}.block_sparse_moe.gate.weight", (4, 128)),
        ("nemotron_h", "backbone.layers.1.mixer.gate.weight", (4, 128)),
        ("step3p5", f"{LAYER}.moe.router_bias", (4,)),
        ("deepseek_v4", "layers.1.attn.attn_sink", (4,)),
        ("deepseek_v4", "layers.1.hc_attn_fn", (8, 256)),
        ("new", f"{LAYER}.mlp.router.classifier.weight", (4, 128)),
    ],
)
def test_float32_stays_on_load_and_on_export(family, name, shape, tmp_path):
    shapes, base = {name: shape, "model.norm.weight": (128,)}, {"model_type": family, "dtype": "bfloat16"}
    checkpoint = made(tmp_path / "in", shapes, [name], base)
    export_checkpoint(checkpoint, tmp_path / "out", "bf16")
    stored = dict(checkpoint.stream())[name]
    for kept in (
        load_shard(checkpoint, Layout()).tensors[name],
        dict(open_checkpoint(tmp_path / "out").stream())[name],
    ):
        torch.testing.assert_close(kept, stored, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "new"])
def test_a_router_is_converted_if_everything_is_float32(family, tmp_path):
    shapes = DENSE | {f"{LAYER}.mlp.gate.weight": (4, 128)}
    shard = load_shard(made(tmp_path, shapes, shapes, model_type=family), Layout())
    assert {tensor.dtype for tensor in shard.tensors.values()} == {torch.bfloat16}
