"""Fused projections, which are cut section by section unless `cut_all` is False."""

import warnings

import pytest
import torch

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    load_shard,
    plan_shard,
    save_snapshot,
)
from shardload.sharding.snapshot_v1 import checksum
from tests.families.shapes import (
    ATTN,
    CONFIG,
    DENSE,
    KEEP_FUSED,
    LAYER,
    STACKED,
    TP,
    assert_halved,
    experts,
    made,
    mlp,
    without,
)
from tests.support.making import edited_json, named, packed_config, random_packed, write


@pytest.mark.parametrize("family", ["qwen3_moe", "new"])
def test_experts_of_half_the_configs_width_are_refused(family, tmp_path):
    shapes, config = experts(f"{LAYER}.mlp.experts"), {"model_type": family, "moe_intermediate_size": 96}
    with pytest.raises(CheckpointError, match=r"is 48 wide, but the config makes it 96\..*one rank's slice"):
        made(tmp_path, shapes, **config)
    for stated in ({"per_layer_config": {"1": {"moe_intermediate_size": 48}}}, {"moe_intermediate_size": [96, 48]}):
        assert len(made(tmp_path, shapes, **config | stated).weights) == len(shapes)


@pytest.mark.parametrize(
    ("shapes", "family"),
    [
        (DENSE | mlp(f"{LAYER}.mlp", 48), "llama"),
        (STACKED["new"], "olmoe"),
        (experts(f"{LAYER}.mlp.experts"), "mixtral"),
    ],
)
def test_other_mlps_of_half_the_configs_width_are_refused(shapes, family, tmp_path):
    with pytest.raises(CheckpointError, match="one rank's slice"):
        made(tmp_path, shapes, model_type=family)


def test_mimos_fused_qkv_is_cut_only_between_its_chunks(tmp_path):
    """The sliding layer has 4 KV heads, but the model's 2 chunks."""
    shapes = {f"{ATTN}.qkv_proj.weight": (384, 128), f"{ATTN}.o_proj.weight": (128, 128)}
    checkpoint = made(tmp_path, shapes, model_type="mimo_v2", swa_num_key_value_heads=4, hybrid_layer_pattern=[0, 1])
    assert set(plan_shard(checkpoint, KEEP_FUSED, 0).replicated) == shapes.keys()
    assert_halved(checkpoint, TP, f"{ATTN}.qkv_proj.weight")
    with pytest.raises(LayoutError, match=r"tp=4 does not suit .* 2 chunks of qkv_proj"):
        plan_shard(checkpoint, Layout(tp=4), 0)


QKV = f"{ATTN}.qkv_proj.weight"
FUSED = without(without(without(DENSE, f"{ATTN}.q_"), f"{ATTN}.k_"), f"{ATTN}.v_") | {QKV: (256, 128)}


def test_a_fused_qkv_is_cut_unless_cut_all_is_false(tmp_path):
    checkpoint = made(tmp_path, FUSED, model_type="phi3")
    with warnings.catch_warnings(action="error"):
        assert set(plan_shard(checkpoint, KEEP_FUSED, 1).replicated) == {QKV, f"{ATTN}.o_proj.weight"}
        plan = plan_shard(checkpoint, TP, 1)
        plan_shard(checkpoint, Layout(pp=2), 1)
        # The order within an unknown family's fused QKV is not guessed.
        unknown = made(tmp_path / "unknown", FUSED, model_type="new")
        assert plan_shard(unknown, TP, 1).replicated == plan_shard(unknown, KEEP_FUSED, 1).replicated != ()
    assert (plan.regions[QKV][0], plan.replicated) == ((range(64, 128), range(160, 192), range(224, 256)), ())


def test_a_fused_snapshot_whose_manifest_has_no_cut_all_loads_as_saved(tmp_path):
    checkpoint = made(tmp_path / "in", FUSED, model_type="phi3")
    save_snapshot([load_shard(checkpoint, KEEP_FUSED, rank=rank) for rank in range(2)], tmp_path / "old")
    with pytest.raises(LayoutError, match=r"saved for Layout\(tp=2, cut_all=False\), not Layout\(tp=2\)"):
        load_shard(tmp_path / "old", TP, rank=0)
    with edited_json(tmp_path / "old" / "shardload-snapshot.json") as manifest:
        del manifest["layout"]["cut_all"]
        manifest["sha256"] = checksum(manifest)
    save_snapshot([load_shard(tmp_path / "old", TP, rank=rank) for rank in range(2)], tmp_path / "again")
    assert "cut_all" not in (tmp_path / "again" / "shardload-snapshot.json").read_text()
    for folder in ("old", "again"):
        for layout in (TP, KEEP_FUSED):
            assert torch.equal(load_shard(tmp_path / folder, layout, rank=1).tensors[QKV], checkpoint.read(QKV))


@pytest.mark.parametrize(
    ("family", "module", "rows"),
    [
        ("phi3", "model.layers.1.self_attn.qkv_proj", [(96, 128), (160, 192), (224, 256)]),
        ("internlm2", "model.layers.1.attention.wqkv", [(160, 256)]),
    ],
)
def test_a_fused_qkv_stays_packed_and_is_saved(family, module, rows, tmp_path):
    parts, settings, values = random_packed(torch.Generator().manual_seed(0), (256, 128), 4, "group", 32, False)
    config = CONFIG | {"model_type": family, "quantization_config": packed_config(**settings)}
    source, layout = write(tmp_path / "in", named(module, parts), **config), Layout(tp=4)
    options = {"packed": True, "dtype": torch.float32, "allow": "incomplete_model"}
    save_snapshot((load_shard(source, layout, rank=rank, **options) for rank in range(4)), tmp_path / "saved")
    for folder in (source, tmp_path / "saved"):
        shard = load_shard(folder, layout, rank=3, **options)
        assert torch.equal(shard.decode(f"{module}.weight"), torch.cat([values[slice(*run)] for run in rows]))
        words = torch.cat([parts["weight_packed"][slice(*run)] for run in rows])
        assert torch.equal(shard.tensors[f"{module}.weight_packed"], words)
    with pytest.raises(LayoutError, match=r"saved for Layout\(tp=4\), not Layout\(tp=4, cut_all=False\)"):
        load_shard(tmp_path / "saved", Layout(tp=4, cut_all=False), rank=3, **options)
