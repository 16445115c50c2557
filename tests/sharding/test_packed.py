"""Packed shards: read back by decoders that are not ours, they give the dense shard's values."""

import json
import re
from itertools import product

import pytest
import torch

from shardload import CheckpointError, Layout, LayoutError, Target, load_into, load_shard, open_checkpoint, plan_shard
from shardload.verify.oracle import Oracle
from shardload.versions import has_version
from tests.support.checking import assert_same_weights, same_bits, stored_tensors
from tests.support.making import (
    COMMITTED,
    DOWN,
    EXPERT,
    QUANTIZED,
    REFERENCES,
    copy_of,
    edited_json,
    edited_tensors,
    named,
    packed_config,
    random_packed,
    write,
    write_moe,
)

EXPERTS = EXPERT.removesuffix(".0")
LAYOUTS = [Layout(tp=tp, ep=ep, etp=etp) for tp, ep, etp in ((1, 1, 1), (2, 1, 2), (4, 2, 2), (2, 2, 1), (1, 1, 3))]
LAYOUTS += [Layout(tp=2, align="group"), Layout(ep=2, expert_map=[[3, 0, 0], [1, 2]])]


def shards_of(checkpoint, layout, **options):
    """The last rank's and the first's, packed and dense; none if the cuts or the expert count do not allow them."""
    for rank in {0, layout.world_size - 1}:
        try:
            plan = plan_shard(checkpoint, layout, rank, packed=True, regrid=True, **options)
        except LayoutError as error:
            if not any(reason in str(error) for reason in ("fp4", "fp6", "mxfp8", "too few", "expert_map")):
                raise
            return
        packed = load_shard(checkpoint, layout, rank=rank, packed=True, regrid=True, **options)
        assert {name: (tensor.shape, tensor.dtype) for name, tensor in packed.tensors.items()} == {
            name: (info.shape, info.dtype) for name, info in plan.tensors.items()
        }
        assert packed.report.bytes_read == plan.bytes_read
        yield packed, load_shard(checkpoint, layout, rank=rank, **options)


def assert_decodes_to(packed, dense):
    assert (packed.regions, packed.experts) == (dense.regions, dense.experts)
    assert_same_weights({name: packed.decode(name) for name in packed.regions}, dense.tensors)


def assert_others_read_it(packed, dense, folder):
    """The tensors and the config alone are a checkpoint for the independent decoders."""
    oracle, decoders = Oracle(str(write(folder, packed.tensors, **packed.config))), set()
    for name, expected in dense.tensors.items():
        values, decoder = oracle.decode(name, expected.shape, expected.dtype)
        # Formats with no weight_shape show the padding of their last word.
        assert torch.equal(values[tuple(map(slice, expected.shape))], expected), name
        decoders.add(decoder)
    return decoders


@pytest.mark.parametrize("name", QUANTIZED)
def test_packed_shards_hold_the_dense_shards_values(name, tmp_path):
    checkpoint, decoders, tried = open_checkpoint(REFERENCES[name]), set(), 0
    for layout in LAYOUTS:
        for packed, dense in shards_of(checkpoint, layout):
            assert_decodes_to(packed, dense)
            tried += 1
            decoders |= assert_others_read_it(packed, dense, tmp_path / str(tried))
    assert tried >= 3
    too_new = ("block-ragged" in name or "mxfp6" in name) and not has_version("compressed-tensors", "0.20")
    too_new |= bool(re.search("-w[3567]a", name)) and not has_version("compressed-tensors", "0.18")
    if name.startswith("ct-") and "gidx" not in name and not too_new:
        assert any(decoder.startswith("compressed-tensors") for decoder in decoders)


@pytest.mark.parametrize("name", [name for name in REFERENCES if "mixed-w2" not in name])  # its experts differ
def test_stacked_packed_shards_decode_to_the_stacked_dense_ones(name):
    checkpoint = open_checkpoint(REFERENCES[name])
    pairs = [pair for layout in LAYOUTS[::2] for pair in shards_of(checkpoint, layout, stack_experts=True)]
    assert pairs
    for packed, dense in pairs:
        assert_decodes_to(packed, dense)


@pytest.mark.parametrize("name", [name for name in QUANTIZED if "aligned" not in name])
def test_one_rank_gets_the_stored_tensors_unchanged(name):
    shard = load_shard(REFERENCES[name], Layout(), packed=True)
    stored = stored_tensors(REFERENCES[name])
    assert shard.tensors.keys() == stored.keys()
    weights = open_checkpoint(REFERENCES[name]).weights.values()
    parts = [part.name for weight in weights if "/" in weight.format for part in weight.parts.values()]
    assert [key for key in parts if not same_bits(shard.tensors[key], stored[key])] == []


@pytest.mark.parametrize(("bits", "symmetric"), list(product(range(2, 9), (True, False))))
def test_a_cut_inside_a_word_is_repacked_as_compressed_tensors_packs(bits, symmetric, tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    parts, settings, _ = random_packed(torch.Generator().manual_seed(bits), (301, 75), bits, "group", 5, symmetric)
    folder = write(tmp_path, named("x", parts), quantization_config=packed_config(**settings))
    codes = unpack_from_int32(parts["weight_packed"], bits, (301, 75))
    for style, rank, budget in product(("colwise", "rowwise"), range(3), (None, 700)):
        shard = load_shard(folder, Layout(tp=3, rules={"x": style}), rank=rank, packed=True, staging_bytes=budget)
        rows, columns = (slice(run.start, run.stop) for (run,) in shard.regions["x.weight"])
        groups = slice(columns.start // 5, columns.stop // 5)
        expected = {
            "weight_packed": pack_to_int32(codes[rows, columns], bits),
            "weight_scale": parts["weight_scale"][rows, groups],
            "weight_shape": torch.tensor(codes[rows, columns].shape),
        }
        if not symmetric:
            zeros = unpack_from_int32(parts["weight_zero_point"], bits, (301, 15), 0)
            expected["weight_zero_point"] = pack_to_int32(zeros[rows, groups], bits, 0)
        assert_same_weights(shard.tensors, named("x", expected))


@pytest.mark.parametrize("name", [name for name in QUANTIZED if name.startswith(("gptq", "awq")) or "old" in name])
def test_a_tiny_staging_budget_changes_no_packed_bit(name):
    options = {"rank": 1, "packed": True, "regrid": True}
    small, usual = (
        load_shard(REFERENCES[name], Layout(etp=3), staging_bytes=budget, **options) for budget in (600, None)
    )
    assert_same_weights(small.tensors, usual.tensors)


def test_a_cut_inside_a_group_names_the_ways_out(moe):
    for rank in range(2):
        with pytest.raises(
            LayoutError, match=r'down_proj.weight .* cut at 48 .* group of 32 .*align="group".*regrid=True'
        ):
            load_shard(moe, Layout(tp=2), rank=rank, packed=True)
    aligned = [load_shard(moe, Layout(tp=2, align="group"), rank=rank, packed=True) for rank in range(2)]
    assert [shard.tensors[f"{DOWN}_shape"].tolist() for shard in aligned] == [[128, 64], [128, 32]]
    assert aligned[0].config == json.loads((moe / "config.json").read_text())
    finer = load_shard(moe, Layout(tp=2), rank=1, packed=True, regrid=True)
    assert finer.config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] == 16
    assert finer.tensors[f"{DOWN}_scale"].shape == (128, 3)
    assert "quantization_config" not in load_shard(moe, Layout()).config
    with pytest.raises(LayoutError, match="regrid is for packed"):
        load_shard(moe, Layout(), regrid=True)


def test_a_fixed_grid_is_not_regridded():
    with pytest.raises(LayoutError, match=r'group of 32 .*mxfp4.*Use align="group" \(--align group\)\.$'):
        load_shard(COMMITTED / "mxfp4-gptoss", Layout(tp=2), rank=0, packed=True, regrid=True)
    layout = Layout(tp=2, align="group")
    shards = [load_shard(COMMITTED / "mxfp4-gptoss", layout, rank=rank, packed=True) for rank in range(2)]
    assert [shard.tensors[f"{EXPERTS}.down_proj_blocks"].shape[2] for shard in shards] == [3, 2]


def test_a_preset_is_written_out_when_it_is_regridded(tmp_path):
    folder = write_moe(tmp_path / "moe", 4, 128, True, moe_intermediate_size=128)
    with edited_json(folder / "config.json") as config:
        config["quantization_config"]["config_groups"] = {"W4A16": ["Linear"]}
    for packed, dense in shards_of(open_checkpoint(folder), Layout(tp=2)):
        assert packed.config["quantization_config"]["config_groups"]["W4A16"]["weights"]["group_size"] == 64
        assert "compressed-tensors 0." in " ".join(assert_others_read_it(packed, dense, tmp_path / "shard"))


def test_a_shuffle_that_the_config_does_not_announce_is_not_cut_as_ordinary_groups(tmp_path):
    folder = copy_of(COMMITTED / "ct-qwen3_moe-w4a16-g32-asym-gidx-old", tmp_path)
    with edited_json(folder / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = None
    assert_decodes_to(load_shard(folder, Layout(), packed=True), load_shard(folder, Layout()))
    with pytest.raises(LayoutError, match="shuffles its groups, but the config does not say so"):
        load_shard(folder, Layout(tp=2), rank=0, packed=True, regrid=True)
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}_g_idx"][3] = 99
    with pytest.raises(CheckpointError, match="g_idx of"):
        load_shard(folder, Layout(), packed=True)


def test_a_quantized_head_is_padded_with_zero_rows(tmp_path):
    parts, settings, _ = random_packed(torch.Generator().manual_seed(0), (70, 64), 3, "group", 32, symmetric=False)
    folder = write(tmp_path / "head", named("lm_head", parts), quantization_config=packed_config(**settings))
    for rank in range(4):
        options = {"layout": Layout(tp=4, vocab_multiple=128), "rank": rank}
        packed, dense = load_shard(folder, packed=True, **options), load_shard(folder, **options)
        assert packed.tensors["lm_head.weight_shape"].tolist() == [32, 64]
        assert_decodes_to(packed, dense)
        assert_others_read_it(packed, dense, tmp_path / str(rank))


def test_stacks_are_the_experts_parts_slots_first_and_fill_the_callers_tensors(moe):
    layout = Layout(ep=2, expert_map=[[3, 1, 3], [0, 2]])
    apart = load_shard(moe, layout, rank=0, packed=True).tensors
    fused = torch.zeros(3, 2 * 96, 12, dtype=torch.int32)
    out = {
        f"{EXPERTS}.{role}_proj.weight_packed": half
        for role, half in zip(("gate", "up"), fused.chunk(2, 1), strict=True)
    }
    stacked = load_shard(moe, layout, rank=0, packed=True, stack_experts=True, out=out).tensors
    for role, part in product(("gate", "up", "down"), ("packed", "scale", "zero_point", "shape")):
        expected = torch.stack([apart[f"{EXPERTS}.{expert}.{role}_proj.weight_{part}"] for expert in (3, 1, 3)])
        assert same_bits(stacked[f"{EXPERTS}.{role}_proj.weight_{part}"], expected)
    assert torch.equal(fused[1, 96:], apart[f"{EXPERTS}.1.up_proj.weight_packed"])


def test_experts_whose_encodings_differ_are_not_stacked(own_moe):
    with edited_tensors(own_moe) as tensors:
        for name in [name for name in tensors if name.startswith(f"{EXPERTS}.3.down_proj")]:
            del tensors[name]
        tensors[f"{EXPERTS}.3.down_proj.weight"] = torch.zeros(128, 96, dtype=torch.bfloat16)
    with pytest.raises(LayoutError, match=r"0.down_proj.weight is .*int3.* but .*3.down_proj.weight is bfloat16"):
        load_shard(own_moe, Layout(ep=2), rank=0, packed=True, stack_experts=True)


def test_targets_take_packed_parts(moe):
    expected = load_shard(moe, Layout(tp=2, align="group"), rank=1, packed=True).tensors
    views = {
        f"weight_{part}": torch.zeros_like(expected[f"{DOWN}_{part}"].T).T for part in ("packed", "scale", "zero_point")
    }
    box = (slice(None), slice(64, 96))
    for bad, message in (
        (Target(DOWN, (slice(None), slice(60, 92)), views), "inside a group of 32"),
        (Target(DOWN, box, {"weight_packed": views["weight_packed"]}), "needs views for weight_packed, weight_scale"),
        (Target(DOWN, box, views | {"weight_scale": views["weight_scale"].float()}), "never converted"),
        (Target("model.norm.weight", None, views), "is stored as bfloat16"),
    ):
        with pytest.raises(LayoutError, match=message):
            load_into([Target(DOWN, box, views), bad], moe, strict=False)
    assert not any(view.any() for view in views.values())
    assert load_into([Target(DOWN, box, views)], moe, strict=False).loaded == (DOWN,)
    assert all(same_bits(view, expected[f"{EXPERT}.down_proj.{part}"]) for part, view in views.items())


def test_decode_refuses_unknown_names_and_changed_tensors(moe):
    shard = load_shard(moe, Layout(), packed=True)
    with pytest.raises(LayoutError, match="has no weight"):
        shard.decode(f"{DOWN}_packed")
    shard.tensors[f"{DOWN}_scale"] = shard.tensors[f"{DOWN}_scale"][:1]
    with pytest.raises(LayoutError, match=r"weight_scale is \(1, 3\)"):
        shard.decode(DOWN)
