"""Telling formats and packings apart, and refusing what cannot be decoded correctly."""

import pytest
import torch

from shardload import CheckpointError, Layout, load_shard, open_checkpoint
from shardload.verify.oracle import Oracle
from tests.support.checking import assert_same_weights, read_all, same_bits
from tests.support.making import (
    COMMITTED,
    DOWN,
    copy_of,
    edited_json,
    edited_tensors,
    named,
    packed_config,
    random_packed,
    write,
)

HADAMARD = {"config_groups": {"r3": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"format": "marlin-24", "config_groups": {"W4A16": ["Linear"]}}, "marlin-24"),
        ({"config_groups": {"g": {"targets": ["Linear"], "format": "lut-b", "weights": {}}}}, "lut-b"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"transform_config": HADAMARD}, "run-time transform 'r3'"),
        ({"moe_sparsity_config": {"num_experts": [3, 4]}}, "pruned experts"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "format": "bitblas"}, "bitblas"),
        ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMV", "format": None}, "gemv"),
    ],
)
def test_other_formats_are_refused_by_name(own_moe, change, name):
    with edited_json(own_moe / "config.json") as config:
        config["quantization_config"] |= change
    with pytest.raises(CheckpointError, match=name):
        open_checkpoint(own_moe)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{DOWN}_scale", None, "lacks its weight_scale"),
        (f"{DOWN}_zero_point", None, "lacks its weight_zero_point"),
        (f"{DOWN}_packed", None, "lacks its weight_packed"),
        (f"{DOWN}_twist", torch.ones(1), "weight_twist is no part of"),
        (f"{DOWN}_global_scale", torch.ones(1), "weight_global_scale is no part of"),
        (f"{DOWN}_scale", torch.ones(128, 2), r"weight_scale would be \(128, 3\), but it is \(128, 2\)"),
        (f"{DOWN}_packed", torch.ones(128, 9), "weight_packed is float32"),
        ("lm_head.weight", torch.ones(259, 128).to(torch.float8_e4m3fn), "lm_head.weight is stored quantized"),
        ("model.norm.weight_twist", torch.ones(1), "model.norm"),
    ],
)
def test_no_part_is_missed_or_dropped(own_moe, name, tensor, message):
    with edited_tensors(own_moe) as tensors:
        tensors.pop(name) if tensor is None else tensors.update({name: tensor})
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(own_moe)


def test_quantized_tensors_are_not_passed_through_for_lack_of_a_config(own_moe):
    with edited_json(own_moe / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(CheckpointError, match="no quantization_config says how"):
        open_checkpoint(own_moe)


def test_what_is_stored_decides_whether_a_weight_is_quantized(moe, own_moe):
    with edited_json(own_moe / "config.json") as config:
        config["quantization_config"]["ignore"] = []
    assert_same_weights(read_all(open_checkpoint(own_moe)), read_all(open_checkpoint(moe)))


def test_names_beat_patterns_which_go_alphabetically_and_beat_classes(tmp_path):
    bits_by_target = {"Linear": 2, "re:b.*": 3, "re:.*b": 4, "bb": 5}
    tensors, expected = {}, {}
    for module, bits in {"a": 2, "ba": 4, "bb": 5}.items():
        parts, _, expected[f"{module}.weight"] = random_packed(torch.Generator(), (4, 64), bits, "channel")
        tensors |= named(module, parts)
    groups = {
        key: {"targets": [key], "weights": {"num_bits": bits, "group_size": -1}} for key, bits in bits_by_target.items()
    }
    source = write(tmp_path, tensors, quantization_config=packed_config() | {"config_groups": groups})
    assert_same_weights(read_all(open_checkpoint(source), dtype=torch.float32), expected)


def word_aligned(values, bits):
    """As compressed-tensors packed rows before 0.18."""
    per_word = 32 // bits
    padded = torch.nn.functional.pad(values + (1 << bits - 1), (0, -values.shape[1] % per_word))
    return (padded.unflatten(1, (-1, per_word)) << bits * torch.arange(per_word)).sum(-1).int()


def aligned_parts(bits, columns):
    values = torch.randint(-(1 << bits - 1), 1 << bits - 1, (6, columns), generator=torch.Generator().manual_seed(0))
    parts = {"weight_packed": word_aligned(values, bits), "weight_scale": torch.ones(6, 1)}
    return parts | {"weight_shape": torch.tensor(values.shape)}, values.float()


def read_x(folder, tensors, bits, version):
    config = packed_config(version, num_bits=bits, strategy="channel")
    return open_checkpoint(write(folder, tensors, quantization_config=config)).read("x.weight", dtype=torch.float32)


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_the_stored_width_shows_word_aligned_packing_whatever_the_version(bits, kernel, tmp_path):
    parts, expected = aligned_parts(bits, 2100)
    assert same_bits(read_x(tmp_path, named("x", parts), bits, "0.21.0"), expected)


def test_a_width_that_fits_both_packings_is_settled_by_evidence_or_refused(tmp_path):
    parts, expected = aligned_parts(3, 100)  # ten words either way
    doubtful = named("x", parts)
    assert same_bits(read_x(tmp_path / "version", doubtful, 3, "0.17.1"), expected)
    assert same_bits(read_x(tmp_path / "sibling", doubtful | named("y", aligned_parts(3, 128)[0]), 3, None), expected)
    for version in (None, "0.17.2.dev3+g1234", "0.18.0a20260101"):
        with pytest.raises(CheckpointError, match=r"10 words a row in both .* quantization_config\.version"):
            read_x(tmp_path / str(version), doubtful, 3, version)
    dense, _, expected = random_packed(torch.Generator(), (6, 100), 3, "channel")
    assert same_bits(read_x(tmp_path / "spare bits", named("x", dense), 3, None), expected)


@pytest.mark.parametrize(
    ("shape", "scale_shape", "broadcast"),
    [
        ((4, 4, 4), (4,), (4, 1, 1)),
        ((4, 32, 32), (4, 32), (4, 1, 32)),
        ((4, 32, 64), (4, 32), (4, 32, 1)),
        ((4, 32, 64), (), ()),
    ],
)
def test_axes_of_bmm_scales(shape, scale_shape, broadcast, kernel, tmp_path):
    codes, scale = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(scale_shape)
    name = "model.layers.0.feed_forward.experts.down_proj"
    write(tmp_path, {name: codes, f"{name}_weight_scale": scale}, model_type="llama4_text")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "fp8_per_channel_per_token"}}')
    shard = load_shard(tmp_path, Layout(ep=2), rank=1, dtype=torch.float32, stack_experts=True)
    assert same_bits(shard.tensors[name], (codes.float() * scale.view(broadcast))[2:].mT)


def test_older_compressed_tensors_configs(tmp_path):
    """A preset's name for a group, under `compression_config`, with zero points that are not packed."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    parts, _, expected = random_packed(torch.Generator(), (9, 256), 4, "group", 128, symmetric=False)
    parts["weight_zero_point"] = unpack_from_int32(parts["weight_zero_point"], 4, (9, 2), packed_dim=0)
    config = {"format": "pack-quantized", "config_groups": {"W4A16_ASYM": ["Linear"]}}
    checkpoint = open_checkpoint(write(tmp_path, named("x", parts), compression_config=config))
    assert same_bits(checkpoint.read("x.weight", dtype=torch.float32), expected)


def test_a_group_index_of_minus_one_means_ordinary_groups(kernel, tmp_path):
    parts, settings, expected = random_packed(torch.Generator(), (9, 128), 4, "group", 32)
    parts["weight_g_idx"] = torch.full((128,), -1, dtype=torch.int32)
    source = write(tmp_path, named("x", parts), quantization_config=packed_config(**settings, actorder="group"))
    assert same_bits(open_checkpoint(source).read("x.weight", dtype=torch.float32), expected)


def test_weights_that_were_never_compressed_are_not_scaled(tmp_path):
    parts = {"weight": torch.randn(4, 8), "weight_scale": torch.full((4, 1), 3.0)}
    config = packed_config(strategy="channel")
    with pytest.raises(CheckpointError, match=r"x\.weight is float32"):
        open_checkpoint(write(tmp_path, named("x", parts), quantization_config=config))
    source = write(tmp_path, named("x", parts), quantization_config=config | {"format": "dense"})
    assert same_bits(open_checkpoint(source).read("x.weight"), parts["weight"])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_block_fp8_with_exponents_for_scales(dtype, kernel, tmp_path):
    codes, exponents = torch.randn(200, 130).to(torch.float8_e4m3fn), torch.tensor([[120, 127], [130, 1]]).byte()
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    source = write(tmp_path, {"x.weight": codes, "x.scale": exponents.view(dtype)}, quantization_config=config)
    scales = (2.0 ** (exponents.double() - 127)).repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :130]
    assert same_bits(open_checkpoint(source).read("x.weight", dtype=torch.float32), (codes.double() * scales).float())


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"group_size": 17}, {"group_size": 17}, "NVFP4 in groups of 17"),  # has as many scales as groups of 16
        (
            {"group_size": 16},
            {"group_size": 32},
            "For group_size, config.json says 16 and hf_quant_config.json says 32",
        ),
        ({"quant_algo": "MXFP4"}, {}, "For quant_algo, config.json says MXFP4"),
        ({"config_groups": {"group_0": []}}, {}, "malformed"),
    ],
)
def test_model_optimizer_settings_that_cannot_be_right(first, second, message, tmp_path):
    folder = copy_of(COMMITTED / "modelopt-llama4-nvfp4", tmp_path)
    with edited_json(folder / "config.json") as config, edited_json(folder / "hf_quant_config.json") as side:
        config["quantization_config"] |= first
        side["quantization"] |= second
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("modelopt-llama4-nvfp4", "config_groups"), ("gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", "dynamic")],
)
def test_a_null_entry_counts_as_absent_in_a_packed_shard_too(name, setting, tmp_path):
    folder, options = copy_of(COMMITTED / name, tmp_path), {"rank": 0, "packed": True, "regrid": True}
    with edited_json(folder / "config.json") as config:
        config["quantization_config"][setting] = {"unused": None}
    layout = Layout(tp=4 if "gptq" in name else 1)
    shard, original = (load_shard(source, layout, **options) for source in (folder, COMMITTED / name))
    assert_same_weights(shard.tensors, original.tensors)


def test_flat_channel_scales_of_a_square_weight_belong_to_its_rows(tmp_path):
    parts, _, expected = random_packed(torch.Generator(), (32, 32), 4, "channel")
    parts["weight_scale"] = parts["weight_scale"].flatten()
    write(tmp_path, named("layer", parts), quantization_config=packed_config(num_bits=4, strategy="channel"))
    assert torch.equal(open_checkpoint(tmp_path).read("layer.weight", dtype=torch.float32), expected)
    assert torch.equal(Oracle(str(tmp_path)).decode("layer.weight", (32, 32), torch.float32)[0], expected)
