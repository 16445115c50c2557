"""Folders that look incomplete or cut, and are sound."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from shardload import CheckpointError, Layout, export_checkpoint, load_shard, open_checkpoint, plan_shard
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.making import edited_json, edited_tensors
from tests.support.models import COMMON, tiny_model


def assert_loads_as_stored(folder):
    assert_same_weights(load_shard(folder, Layout()).tensors, stored_tensors(folder))
    assert_same_weights(dict(open_checkpoint(folder).stream()), stored_tensors(folder))


def test_an_eagle_draft_has_sizes_of_its_own(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["fc.weight"] = torch.zeros(32, 96)
        tensors["lm_head.weight"] = torch.zeros(16, 32)
        for module in "qkv":
            name = f"model.layers.0.self_attn.{module}_proj.weight"
            tensors[name] = tensors[name].repeat(1, 2)
    assert_loads_as_stored(tmp_path)


def test_a_head_under_another_name(tmp_path):
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = AutoConfig.for_model("fsmt", src_vocab_size=64, tgt_vocab_size=64, max_position_embeddings=8, **sizes)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    assert_loads_as_stored(tmp_path)


def test_the_head_dim_of_a_tower_is_not_the_language_models(tmp_path):
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model("qwen2", num_key_value_heads=4, intermediate_size=8, **COMMON)
    ).save_pretrained(tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        text_config = dict(config)
        config.clear()
        config.update(model_type="musicflamingo", head_dim=1280, text_config=text_config)
    assert_loads_as_stored(tmp_path)


def test_every_call_that_refuses_a_part_of_a_model_takes_allow(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        del tensors["model.norm.weight"]
    checkpoint, allow = open_checkpoint(tmp_path), ["incomplete_model"]
    with pytest.raises(CheckpointError, match="incomplete_model"):
        plan_shard(checkpoint, Layout(), 0)
    assert plan_shard(checkpoint, Layout(), 0, allow=allow).tensors.keys() == tensors.keys()
    assert dict(checkpoint.stream(allow=allow)).keys() == tensors.keys()
    with checkpoint.lazy_tensors(allow=allow) as pairs:
        assert dict(pairs).keys() == tensors.keys()


def test_a_gpt2_that_a_quantizer_transposed_loads_and_is_not_exported(tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **COMMON)).save_pretrained(tmp_path / "in")
    with edited_tensors(tmp_path / "in") as tensors:
        for name in [name for name in tensors if name.endswith("c_attn.weight")]:
            tensors[name] = tensors[name].T.contiguous().to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.ones(())
    with edited_json(tmp_path / "in" / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8"}
    assert load_shard(tmp_path / "in", Layout()).tensors["transformer.h.0.attn.c_attn.weight"].shape == (96, 32)
    with pytest.raises(CheckpointError, match=r"c_attn\.weight is \(96, 32\), as its quantizer turned it"):
        export_checkpoint(tmp_path / "in", tmp_path / "out", "bf16")
