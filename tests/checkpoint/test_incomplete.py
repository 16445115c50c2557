"""Part of a model is never exported, and `shardload check` finds it in any checkpoint."""

import os
import re

import pytest
import torch

import shardload
from shardload import CheckpointError, Layout, export_checkpoint, from_tensors, load_shard, open_checkpoint
from tests.support.checking import read_all
from tests.support.commands import problems_of
from tests.support.exports import built
from tests.support.making import write
from tests.support.models import COMMON, FAMILIES, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(requantizing|transformers will not)")


def assert_refused(tensors, config, message, tmp_path, capsys, like=None):
    for form in ("bf16", "fp8_dynamic", *filter(None, [like])):
        with pytest.raises(CheckpointError, match=message):
            export_checkpoint(from_tensors(tensors, config), tmp_path / "out", form)
    assert not os.listdir(tmp_path)
    folder = write(tmp_path / "part", {name: tensor.clone() for name, tensor in tensors.items()}, **config)
    assert re.search(message, " ".join(problems_of(capsys, folder)))


@pytest.fixture
def whole(moe):
    checkpoint = open_checkpoint(moe)
    return read_all(checkpoint), {
        key: setting for key, setting in checkpoint.config.items() if key != "quantization_config"
    }


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        (r"\.experts\.", "has a router but no experts"),
        (r"^lm_head", "No lm_head"),
        (r"embed_tokens", "No embedding"),
        (r"^model\.norm", "No final norm"),
        (r"layers\.1\.", "nothing is stored for layer 1"),
        (r"o_proj", "lacks its o_proj"),
        (r"self_attn", "has no attention"),
        (r"mlp\.gate\.", "no router"),
        (r"0\.input_layernorm", "input_layernorm"),
    ],
)
def test_a_model_that_lacks_a_weight(absent, message, whole, moe, tmp_path, capsys):
    tensors, config = whole
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(absent, name)}
    assert_refused(kept, config, message, tmp_path, capsys, like=moe)


@pytest.mark.parametrize(
    ("layout", "message"),
    [(Layout(tp=2), "one rank's slice"), (Layout(pp=2), "layer 1"), (Layout(ep=2), "expert")],
)
def test_one_ranks_shard(layout, message, whole, moe, tmp_path, capsys):
    assert_refused(load_shard(moe, layout, rank=0).tensors, whole[1], message, tmp_path, capsys, like=moe)


def test_a_packed_models_state_dict(whole, moe, tmp_path, capsys):
    model = shardload.from_pretrained(moe, packed=True, device="cpu")
    assert_refused(model.state_dict(), whole[1], "no experts", tmp_path, capsys, like=moe)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: f"base_model.model.{name}".replace("q_proj.", "q_proj.base_layer."), "merge_and_unload"),
        (lambda name: f"module.{name}", "wrapper"),
        (lambda name: name.replace(".self_attn.", "._fsdp_wrapped_module.self_attn."), "wrapper"),
    ],
)
def test_the_names_of_a_wrapper(rename, message, whole, tmp_path, capsys):
    assert_refused({rename(name): tensor for name, tensor in whole[0].items()}, whole[1], message, tmp_path, capsys)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_needs_each_of_its_matrices(family, tmp_path):
    model = tiny_model(family)
    tensors = model.state_dict()
    export_checkpoint(from_tensors(tensors, model.config), tmp_path / "whole", "bf16")
    matrices = [
        name for name, tensor in tensors.items() if tensor.ndim > 1 and not re.search("linear_attn|indexer", name)
    ]
    for absent in matrices:
        kept = {name: tensor for name, tensor in tensors.items() if name != absent}
        with pytest.raises(CheckpointError):
            export_checkpoint(from_tensors(kept, model.config), tmp_path / "part", "bf16")


def test_an_unfamiliar_family_needs_the_matrices_of_its_reference(tmp_path):
    model = built("gpt_neox", **COMMON, intermediate_size=32)
    config = model.config.to_dict() | {"model_type": "unfamiliar"}
    export_checkpoint(from_tensors(model.state_dict(), config), tmp_path / "like", "mxfp4", include=["*.dense*"])
    kept = {name: tensor for name, tensor in model.state_dict().items() if "dense_4h_to_h" not in name}
    with pytest.raises(CheckpointError, match=r"lacks .*dense_4h_to_h"):
        export_checkpoint(from_tensors(kept, config), tmp_path / "out", tmp_path / "like")


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification", "AutoModelForCausalLM"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "mamba", "gemma2"])
def test_other_heads_and_families_are_whole(kind, auto, tmp_path, capsys):
    if (kind, auto) == ("mamba", "AutoModelForSequenceClassification"):
        auto = "AutoModel"
    built(kind, auto, **COMMON, intermediate_size=64, num_key_value_heads=4, head_dim=8).save_pretrained(
        tmp_path / "in"
    )
    export_checkpoint(tmp_path / "in", tmp_path / "out", "bf16")
    assert problems_of(capsys, tmp_path / "out") == []


def test_bare_tensors_with_no_model_are_exported(tmp_path):
    source = from_tensors({"model.layers.0.mlp.up_proj.weight": torch.ones(4, 32)}, {"model_type": "llama"})
    assert list(export_checkpoint(source, tmp_path, "mxfp4").errors) == ["model.layers.0.mlp.up_proj.weight"]
