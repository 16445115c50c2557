"""Routed experts under unusual names are shared out, or the layout is refused."""

import pytest
import torch

from shardload import (
    Layout,
    LayoutError,
    load_shard,
    plan_shard,
)
from tests.families.shapes import (
    DENSE,
    EP,
    LAYER,
    STACKED,
    assert_halved,
    experts,
    made,
)


@pytest.mark.parametrize(
    ("family", "prefix", "names"),
    [
        ("nemotron_h", "backbone.layers.1.mixer.experts", ("up_proj", "down_proj")),
        ("deepseek_v4", "mtp.0.ffn.experts", ("w1", "w3", "w2")),
        ("new", "transformer.h.1.moe.local_experts", ("linear", "linear_1")),
    ],
)
def test_ep_splits_experts_under_other_prefixes(family, prefix, names, tmp_path):
    checkpoint = made(tmp_path, experts(prefix, names=names), model_type=family, n_routed_experts=4)
    for rank, own in enumerate(("01", "23")):
        assert {name.split(".")[-3] for name in plan_shard(checkpoint, EP, rank).tensors} == set(own)


@pytest.mark.parametrize("family", STACKED)
def test_ep_splits_stacks_under_other_names(family, tmp_path):
    checkpoint = made(tmp_path, STACKED[family], model_type=family, moe_num_experts=4, intermediate_size=48)
    for name in STACKED[family]:
        assert_halved(checkpoint, EP, name)
    *inputs, down = map(checkpoint.read, STACKED[family])
    if family == "dbrx":
        *inputs, down = (matrix.view(4, 48, 128) for matrix in (*inputs, down))
        down = down.mT
    if len(inputs) == 1:
        inputs = (inputs[0][:, ::2], inputs[0][:, 1::2]) if family == "gpt_oss" else inputs[0].chunk(2, 1)
    shard = load_shard(checkpoint, Layout(tp=4, ep=2), rank=3, stack_experts=True)
    (module,) = shard.experts
    assert torch.equal(shard.tensors[f"{module}.gate_up_proj"], torch.cat([stack[2:, 24:] for stack in inputs], 1))
    assert torch.equal(shard.tensors[f"{module}.down_proj"], down[2:, :, 24:])


@pytest.mark.parametrize(
    "shapes",
    [
        {f"{LAYER}.mlp.experts.fc1.weight": (4, 128, 96)},
        {f"{LAYER}.mlp.up_proj.weight": (4, 96, 128)},
        {f"{LAYER}.moe.gate.weight": (4, 128), f"{LAYER}.moe.kernel": (4 * 96, 128)},
        {f"net.stages.1.ffn.pool.{expert}.weight": (96, 128) for expert in range(4)},
        experts("decoder.stages.1.ffn.experts"),
        experts(f"{LAYER}.mlp.experts") | {f"{LAYER}.mlp.experts.novel.weight": (4, 128)},
    ],
    ids=lambda shapes: list(shapes)[-1],
)
def test_experts_that_cannot_be_split_are_refused(shapes, tmp_path):
    checkpoint = made(tmp_path, shapes, model_type="new", num_experts=4)
    with pytest.raises(LayoutError, match=r"seems to belong to routed experts.*Use ep=1"):
        plan_shard(checkpoint, EP, 0)
    assert plan_shard(checkpoint, Layout(), 0).tensors.keys() == shapes.keys()


def test_ep_takes_the_projections_around_latent_experts(tmp_path):
    shapes = experts(f"{LAYER}.mlp.experts") | {f"{LAYER}.mlp.routed_expert_down_proj.weight": (64, 128)}
    assert plan_shard(made(tmp_path, shapes, model_type="new"), EP, 1).replicated == (list(shapes)[-1],)


def test_ep_leaves_a_dense_model_and_a_towers_experts_alone(tmp_path):
    shapes = DENSE | experts("vision_tower.layers.0.mlp.experts")
    assert plan_shard(made(tmp_path, shapes), EP, 1).tensors.keys() == shapes.keys()
