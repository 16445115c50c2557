"""Weights beside a block's projections: known ones are cut with it, and unknown ones may keep it whole."""

import pytest

from shardload import (
    LayoutError,
    plan_shard,
)
from tests.families.shapes import (
    ATTN,
    DENSE,
    EP,
    LAYER,
    TP,
    assert_halved,
    experts,
    made,
)


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("laguna", "self_attn.g_proj.weight", (4, 128)),
        ("step3p5", "self_attn.g_proj.weight", (4, 128)),
        ("afmoe", "self_attn.gate_proj.weight", (128, 128)),
        ("afmoe", "self_attn.gate_proj.bias", (128,)),
        ("mimo_v2_flash", "self_attn.attention_sink_bias", (4,)),
        ("bitnet", "self_attn.attn_sub_norm.weight", (128,)),
        ("bitnet", "mlp.ffn_sub_norm.weight", (96,)),
    ],
)
def test_a_partner_is_cut_with_its_block(family, name, shape, tmp_path):
    checkpoint = made(tmp_path, DENSE | {f"{LAYER}.{name}": shape}, model_type=family)
    assert_halved(checkpoint, TP, f"{LAYER}.{name}")
    assert_halved(checkpoint, TP, f"{ATTN}.q_proj.weight")
    assert plan_shard(checkpoint, TP, 0).replicated == ()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("self_attn.novel_proj.weight", (128, 128)),
        ("self_attn.temperature", (4,)),
        ("self_attn.novel_norm.weight", (64,)),
        ("self_attn.g_proj.weight", (32, 128)),
        ("self_attn.k_proj.offset", (64,)),
        ("self_attn.o_proj.input_scale", (128,)),
        ("mlp.novel_norm.weight", (96,)),
        ("mlp.down_proj.smoothing", (96,)),
        ("mlp.novel_proj.weight", (96, 128)),
    ],
)
def test_an_unknown_weight_keeps_its_block_whole(name, shape, tmp_path):
    shapes = DENSE | {f"{LAYER}.{name}": shape}
    plan, block = plan_shard(made(tmp_path, shapes), TP, 1), f"{LAYER}.{name.partition('.')[0]}."
    assert {name: plan.tensors[name].shape for name in plan.replicated} == {
        member: shapes[member] for member in shapes if block in member
    }


@pytest.mark.parametrize(
    ("name", "shape"),
    [("self_attn.scale", (1,)), ("self_attn.head_norm.weight", (32,)), ("mlp.output_norm.weight", (128,))],
)
def test_an_unknown_weight_that_no_cut_concerns_is_only_listed(name, shape, tmp_path):
    assert plan_shard(made(tmp_path, DENSE | {f"{LAYER}.{name}": shape}), TP, 1).replicated == (f"{LAYER}.{name}",)


def test_an_unknown_weight_among_an_experts_weights_forbids_only_etp(tmp_path):
    unknown = {f"{LAYER}.mlp.experts.{expert}.novel_norm.weight": (48,) for expert in range(4)}
    checkpoint = made(tmp_path, experts(f"{LAYER}.mlp.experts") | unknown, model_type="new")
    assert unknown.keys() & plan_shard(checkpoint, EP, 0).tensors.keys() == set(list(unknown)[:2])
    with pytest.raises(LayoutError, match=r"experts\.0\.novel_norm\.weight \(48,\)\. Use etp=1"):
        plan_shard(checkpoint, TP, 0)
