"""Families whose modules have other names than Llama's."""

import pytest
import torch

from shardload import (
    CheckpointError,
    Layout,
    export_checkpoint,
    load_shard,
    open_checkpoint,
    plan_shard,
)
from shardload.checkpoint.completeness import check_complete
from shardload.families.config import ModelConfig, is_mistral_native
from shardload.families.names import role_of
from tests.families.shapes import (
    DENSE,
    KEEP_FUSED,
    TP,
    assert_halved,
    attention,
    experts,
    made,
    mlp,
    stacks,
    without,
)
from tests.support.checking import read_all
from tests.support.making import named


def test_mistrals_own_names_and_sizes(tmp_path):
    config = {"dim": 128, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 96, "vocab_size": 16}
    config["moe"] = {"num_experts": 4, "expert_hidden_dim": 48}
    rows = {"tok_embeddings": 16, "output": 16, "layers.0.attention.wq": 128, "layers.0.attention.wk": 64}
    shapes = {f"{name}.weight": (count, 128) for name, count in (rows | {"layers.0.gate": 4}).items()}
    shapes |= experts("layers.0.experts", names=("w1", "w3", "w2")) | {"layers.0.attention.wo.weight": (128, 128)}
    assert is_mistral_native(config)
    assert not is_mistral_native(config | {"model_type": "distilbert"})
    checkpoint, layout = made(tmp_path, shapes, base=config), Layout(tp=2, ep=2)
    for name in rows:
        assert_halved(checkpoint, layout, f"{name}.weight")
    assert_halved(checkpoint, layout, "layers.0.attention.wo.weight", 1)
    plan = plan_shard(checkpoint, layout, 1)
    assert (plan.experts, plan.replicated) == ({"layers.0.experts": (2, 3)}, ())


def test_a_per_layer_embedding_is_cut_by_vocabulary_on_every_stage(tmp_path):
    name = "model.embed_tokens_per_layer.weight"
    checkpoint = made(tmp_path, DENSE | {name: (16, 24)}, model_type="gemma4_text")
    assert plan_shard(checkpoint, KEEP_FUSED, 0).tensors[name].shape == (8, 24)
    for rank in range(4):
        shard = load_shard(checkpoint, Layout(tp=2, pp=2), rank=rank)
        assert torch.equal(shard.tensors[name], read_all(checkpoint)[name].chunk(2)[rank % 2])


def test_align_applies_to_the_channels_of_a_conv1d(tmp_path):
    shapes = {"h.0.mlp.c_fc.weight": (128, 96), "h.0.mlp.c_fc.bias": (96,), "h.0.mlp.c_proj.weight": (96, 128)}
    plan = plan_shard(made(tmp_path, shapes, model_type="gpt2"), Layout(tp=2, align=32), 1)
    assert [plan.tensors[name].shape for name in shapes] == [(128, 32), (32,), (32, 128)]


@pytest.mark.parametrize(
    "config", [{"model_type": "gpt_oss"}, {"model_type": None, "experts_per_token": 2, "swiglu_limit": 7}]
)
def test_gpt_oss_under_its_original_names_is_cut_and_is_whole(config, tmp_path):
    layer = {
        "attn.qkv.weight": (256, 128),
        "attn.out.weight": (128, 128),
        "attn.sinks": (4,),
        "attn.norm.scale": (128,),
    }
    layer |= stacks("mlp", "mlp1_weight", "mlp2_weight") | {"mlp.mlp1_bias": (4, 96), "mlp.gate.weight": (4, 128)}
    shapes = named("block.0", layer) | {
        "embedding.weight": (16, 128),
        "unembedding.weight": (16, 128),
        "norm.scale": (128,),
    }
    checkpoint = made(tmp_path / "in", shapes, num_hidden_layers=1, intermediate_size=48, **config)
    for name, axis in (("block.0.mlp.mlp1_bias", 1), ("block.0.attn.sinks", 0), ("unembedding.weight", 0)):
        assert_halved(checkpoint, TP, name, axis)
    export_checkpoint(checkpoint, tmp_path / "out", "bf16")
    assert open_checkpoint(tmp_path / "out").weights.keys() == shapes.keys()


@pytest.mark.parametrize("absent", ["mlp.up_proj", "self_attn.k_proj", "linear_attn.in_proj_z"])
def test_a_family_with_a_mixer_is_held_to_its_modules(absent, tmp_path):
    shapes = without(DENSE, "layers.")
    for number in range(3):
        layer = f"model.layers.{number}"
        shapes |= mlp(f"{layer}.mlp") | {f"{layer}.input_layernorm.weight": (128,)}
        if number:
            shapes |= {f"{layer}.linear_attn.{module}.weight": (128, 128) for module in ("in_proj_z", "out_proj")}
        else:
            shapes |= attention(prefix=f"{layer}.self_attn")
    config = {"model_type": "qwen3_5_text", "num_hidden_layers": 3}
    checkpoint = made(tmp_path / "whole", shapes, **config)
    check_complete(checkpoint.weights.values(), checkpoint.model_config)
    del shapes[next(name for name in shapes if absent in name)]
    checkpoint = made(tmp_path / "lacking", shapes, **config)
    with pytest.raises(CheckpointError, match=absent.partition(".")[2]):
        check_complete(checkpoint.weights.values(), checkpoint.model_config)


@pytest.mark.parametrize(
    ("family", "module", "is_quantized"),
    [
        ("gpt2", "transformer.h.0.attn.c_attn", False),
        ("gpt_neox", "gpt_neox.layers.0.mlp.dense_h_to_4h", False),
        ("internlm2", "model.layers.0.attention.wqkv", False),
        ("nemotron_h", "backbone.layers.0.mixer.in_proj", False),
        ("nemotron_h", "backbone.layers.1.mixer.experts.0.up_proj", True),
        ("phi3", "model.layers.0.self_attn.qkv_proj", True),
    ],
)
def test_what_an_export_quantizes_by_default(family, module, is_quantized):
    model, name = ModelConfig({"model_type": family}), f"{module}.weight"
    assert model.quantizes_by_default(name, role_of(name, model.family)) == is_quantized
