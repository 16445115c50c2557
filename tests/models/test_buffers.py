"""Filling a transformers model also computes the buffers that no checkpoint stores."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from shardload import WeightSync, from_tensors, load_into
from tests.support.models import FAMILIES, TOKENS, error_of, tiny_model
from tests.support.ranks import on_ranks
from tests.support.tuning import assert_close, load


def emptied(saved, shard=lambda module: module):
    """torch's recipe for FSDP2. The memory that it gives is spoilt, so that no test passes by luck."""
    with torch.device("meta"):
        model = type(saved)(saved.config).eval()
    for module in (*model.model.layers, model):
        shard(module)
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(3)
    return model


@pytest.mark.parametrize("way", ["load_into", "sync"])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3_text"])
def test_after_to_empty_they_are_computed_in_place(family, way, tmp_path):
    saved = tiny_model(family)
    saved.save_pretrained(tmp_path)
    model = emptied(saved)
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    if way == "sync":
        WeightSync(model, from_tensors(saved.state_dict(), saved.config)).run()
    else:
        load_into(model, tmp_path)
    assert_close(dict(model.named_buffers()), dict(saved.named_buffers()), tolerance=0)
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


def test_one_that_only_a_module_above_it_computes(tmp_path):
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4}
    saved = tiny_model("falcon_h1", ssm_multipliers=[0.5, 2.0, 1.0, 0.25, 4.0], **sizes)
    saved.save_pretrained(tmp_path)
    load_into(model := emptied(saved), tmp_path)
    for found in (model, load(tmp_path)):
        assert_close(dict(found.named_buffers()), dict(saved.named_buffers()), tolerance=0)


def sharded_on_rank(rank, folder):
    saved, world = tiny_model("qwen3_moe"), dist.group.WORLD
    loaded, synced = emptied(saved, fully_shard), emptied(saved, fully_shard)
    load_into(loaded, folder, group=world)
    WeightSync(synced, from_tensors(loaded, loaded.config, group=world), group=world).run()
    return [model(TOKENS).logits.detach() for model in (loaded, synced)]


def test_so_they_are_under_fsdp2(tmp_path):
    saved = tiny_model("qwen3_moe")
    saved.save_pretrained(tmp_path)
    for found in on_ranks(2, sharded_on_rank, tmp_path):
        assert all(error_of(logits, saved(TOKENS).logits.detach()) <= 1e-5 for logits in found)


def test_the_initialiser_touches_neither_weights_that_are_not_loaded_nor_the_random_state():
    model = tiny_model("gemma3_text")  # its embedding has a buffer too
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    source, random = (
        from_tensors({"model.norm.weight": before["model.norm.weight"]}, model.config),
        torch.get_rng_state(),
    )
    load_into(model, source, strict=False)
    assert_close(model.state_dict(), before, tolerance=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_dynamic_rope_grows_again_and_a_buffer_of_the_users_stays(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=4)
    model.model.norm.register_buffer("own", torch.ones(2), persistent=False)
    model.save_pretrained(tmp_path)
    with torch.inference_mode():
        expected = model(TOKENS).logits
    load_into(model, tmp_path)
    assert torch.equal(model(TOKENS).logits, expected)
    assert model.model.norm.own.tolist() == [1, 1]
