"""The sizes that a config gives each layer, and the weights that contradict them."""

import pytest

from shardload import (
    Layout,
    LayoutError,
    plan_shard,
)
from tests.families.shapes import (
    ATTN,
    CONFIG,
    DENSE,
    LAYER,
    TP,
    assert_halved,
    attention,
    experts,
    made,
    without,
)

SLIDING_LAST = {"layer_types": ["full_attention", "sliding_attention"]}
GEMMA4 = {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 64}


@pytest.mark.parametrize(
    ("sizes", "config"),
    [
        ((2, 1, 32), {"per_layer_config": {"1": {"num_attention_heads": 2, "num_key_value_heads": 1}}}),
        ((4, 1, 64), {"per_layer_config": {"01": {"num_key_value_heads": 1, "head_dim": 64}}}),
        ((6, 2, 32), {"model_type": "laguna", "num_attention_heads_per_layer": [4, 6]}),
        ((4, 1, 32), {"num_key_value_heads_per_layer": [2, 1]}),
        ((4, 4, 32), {"model_type": "mimo_v2_flash", "swa_num_key_value_heads": 4, "hybrid_layer_pattern": [0, 1]}),
        (
            (6, 1, 32),
            {"model_type": "step3p5", "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 1}}
            | SLIDING_LAST,
        ),
        ((4, 1, 64), GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ((4, 2, 64), GEMMA4 | {"attention_k_eq_v": False, "num_global_key_value_heads": 1}),
    ],
    ids=str,
)
def test_each_layer_is_cut_by_its_own_heads(sizes, config, tmp_path):
    (heads, kv_heads, size), shapes = sizes, DENSE | attention(*sizes)
    checkpoint = made(
        tmp_path, without(shapes, f"{ATTN}.v_proj") if config.get("attention_k_eq_v") else shapes, **config
    )
    regions = plan_shard(checkpoint, TP, 1).regions
    assert regions[f"{ATTN}.q_proj.weight"][0] == (range(heads // 2 * size, heads * size),)
    assert regions[f"{ATTN}.k_proj.weight"][0] == (range(kv_heads // 2 * size, kv_heads * size),)
    assert regions["model.layers.0.self_attn.k_proj.weight"][0] == (range(32, 64),)


def test_fewer_heads_than_the_config_says_are_not_cut_in_half(tmp_path):
    with pytest.raises(LayoutError, match=r"layers\.1\.self_attn .* is not made of 4 query heads and 2 KV heads"):
        plan_shard(made(tmp_path, DENSE | attention(2, 1)), TP, 0)


def test_an_mtp_layer_is_cut_like_the_layers_that_it_resembles(tmp_path):
    shapes = DENSE | attention(4, 4) | attention(4, 4, prefix="model.mtp.layers.0.self_attn")
    checkpoint = made(tmp_path, shapes, model_type="mimo_v2_flash", **SLIDING_LAST)
    assert plan_shard(checkpoint, Layout(tp=4), 3).regions["model.mtp.layers.0.self_attn.k_proj.weight"][0] == (
        range(96, 128),
    )


@pytest.mark.parametrize(
    ("prefix", "config"),
    [
        ("thinker.", {"thinker_config": {"text_config": CONFIG}}),
        ("language_model.", {"llm_config": CONFIG}),
        ("language_model.", {"language_config": CONFIG}),
    ],
)
def test_sizes_are_found_in_nested_configs(prefix, config, tmp_path):
    checkpoint = made(tmp_path, {prefix + name: shape for name, shape in DENSE.items()}, base=config, model_type="omni")
    assert_halved(checkpoint, TP, f"{prefix}{ATTN}.k_proj.weight")


def test_experts_in_a_latent_space_are_not_taken_for_slices(tmp_path):
    shapes = {
        name: tuple(32 if size == 128 else size for size in shape)
        for name, shape in experts(f"{LAYER}.mixer.experts").items()
    }
    checkpoint = made(tmp_path, shapes, model_type="nemotron_h", moe_intermediate_size=48, moe_latent_size=32)
    assert plan_shard(checkpoint, TP, 0).tensors[f"{LAYER}.mixer.experts.0.down_proj.weight"].shape == (32, 24)


def test_a_tp_that_does_not_suit_a_block_says_how_to_keep_it_whole(tmp_path):
    fused = {"h.0.attn.c_attn.weight": (128, 384), "h.0.attn.c_proj.weight": (128, 128)}
    checkpoint = made(tmp_path / "gpt2", fused, model_type="gpt2")
    with pytest.raises(LayoutError, match=r"tp=3 does not suit .* cut_all=False \(--no-cut-all\)"):
        plan_shard(checkpoint, Layout(tp=3), 0)
    assert set(plan_shard(checkpoint, Layout(tp=3, cut_all=False), 0).replicated) == fused.keys()

    separate = {f"h.0.attn.{module}_proj.weight": (128, 128) for module in ("q", "k", "v", "out")}
    checkpoint = made(tmp_path / "gptj", separate, model_type="gptj", num_key_value_heads=4)
    with pytest.raises(LayoutError, match=r"tp=3 does not suit .* rules=\{'h\.\*\.attn': 'replicate'\}"):
        plan_shard(checkpoint, Layout(tp=3), 0)
    plan = plan_shard(checkpoint, Layout(tp=3, rules={"h.*.attn": "replicate"}), 0)
    assert {name: info.shape for name, info in plan.tensors.items()} == separate
