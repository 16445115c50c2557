"""Inputs that other loaders have got wrong, through the command line too. The rest are with their topics."""

import json
import os
import re
from unittest import mock

import pytest
import torch

from shardload import Layout, LayoutError, load_shard, open_checkpoint
from shardload.cli.main import main
from shardload.core import staging
from tests.support.checking import assert_same_weights, same_bits
from tests.support.folders import linked_like_a_hub_cache, saved_on_windows, spelled_otherwise, with_stale_files
from tests.support.making import COMMITTED, DOWN, EXPERT, edited_json, edited_tensors, split_in_two, write, write_moe

EXPERTS = EXPERT.removesuffix(".0")


def block_fp8(folder, width):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for role, shape in {"gate": (width, 128), "up": (width, 128), "down": (128, width)}.items():
        tensors[f"{EXPERT}.{role}_proj.weight"] = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
        tensors[f"{EXPERT}.{role}_proj.weight_scale_inv"] = torch.rand(
            [-(-size // 128) for size in shape], generator=generator
        )
    return write(folder, tensors, quantization_config={"quant_method": "FP8", "weight_block_size": [128, 128]})


def reports_of(capsys, source, ranks, *flags):
    """Each rank's report of a verified load."""
    reports = []
    for rank in range(ranks):
        status = main(["load", str(source), f"--rank={rank}", "--verify", "--json", "--device=cpu", *flags])
        printed, complaint = capsys.readouterr()
        assert status == 0, complaint
        assert json.loads(printed)["verified"]
        reports += json.loads(printed)["ranks"]
    return reports


def refusal_of(capsys, *argv):
    assert main(list(map(str, argv))) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: block_fp8(folder, 384),
        lambda folder: block_fp8(folder, 576),
        lambda folder: write_moe(folder, 4, 128, head_dim=64, moe_intermediate_size=384),
        lambda folder: write_moe(folder, 3, 4, moe_intermediate_size=44),
    ],
    ids=["three blocks", "a short block", "three groups", "inside a word"],
)
def test_a_cut_inside_a_block_or_group(make, tmp_path, capsys):
    source = make(tmp_path)
    assert re.search("--align group.*--regrid", refusal_of(capsys, "plan", source, "--tp=2", "--packed"))
    dense, *packed = (
        reports_of(capsys, source, 2, "--tp=2", *flags)
        for flags in ([], ["--packed", "--regrid"], ["--packed", "--align=group"])
    )
    assert packed[0][0]["bytes_resident"] < dense[0]["bytes_resident"]
    assert main(["plan", str(source), "--tp=2", "--packed", "--regrid", "--json"]) == 0
    for planned, loaded in zip(json.loads(capsys.readouterr().out)["ranks"], packed[0], strict=True):
        assert [planned[key] for key in ("bytes_read", "bytes_resident")] == [
            loaded["bytes_read"],
            loaded["bytes_resident"],
        ]


def test_fused_projections_keep_their_own_scales(tmp_path):
    codes, scales = torch.ones(4, 8).to(torch.float8_e4m3fn), {"gate": 0.001, "up": 300.0, "down": 1.0}
    tensors = {f"{EXPERT}.{role}_proj.weight": (codes.T if role == "down" else codes).clone() for role in scales}
    tensors |= {f"{EXPERT}.{role}_proj.weight_scale": torch.tensor(scale) for role, scale in scales.items()}
    source = write(tmp_path, tensors, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    dense, packed = (
        load_shard(source, Layout(), stack_experts=True, packed=each, dtype=torch.float32) for each in (False, True)
    )
    assert same_bits(dense.tensors[f"{EXPERTS}.gate_up_proj"][0, :, 0], torch.tensor([0.001] * 4 + [300.0] * 4))
    assert {role: packed.tensors[f"{EXPERTS}.{role}_proj.weight_scale"].item() for role in scales} == pytest.approx(
        scales
    )


def test_a_gibibyte_tensor_keeps_to_the_staging_budget(tmp_path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [1 << 14] * 2, "data_offsets": [0, 1 << 30]}}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + (1 << 30))
    layout = Layout(tp=64, rules={"x": "rowwise"})
    with mock.patch.object(staging, "huge_buffer", wraps=staging.huge_buffer) as buffers:
        shard = load_shard(path, layout, rank=3, staging_bytes=64 << 20)
    assert shard.report.bytes_read == 1 << 30
    assert 0 < sum(call.args[0] for call in buffers.call_args_list) <= (64 << 20) + 4096


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("ct-qwen3_moe-w3a16-g32-asym-aligned-old", 4, ["--tp=4", "--ep=2"]),
        ("ct-qwen3_moe-w3a16-g32-asym-aligned-old", 2, ["--tp=2", "--packed", "--regrid"]),
        ("ct-qwen3_moe-w4a16-g32-asym-gidx-old", 2, ["--tp=2", "--packed"]),
        ("ct-glm_moe_dsa-w3a16-g32-asym", 2, ["--tp=2", "--vocab-multiple=96"]),
        ("mxfp4-gptoss", 2, ["--tp=2"]),
        ("mxfp4-gptoss", 2, ["--tp=2", "--packed", "--align=group"]),
        ("modelopt-llama4sq-fp8_pc_pt", 2, ["--tp=2"]),
        ("modelopt-llama4-nvfp4", 2, ["--ep=2", "--expert-map=[[0,2,2],[1,3,0]]"]),
    ],
    ids=str,
)
def test_hard_cuts_verify(name, ranks, flags, capsys):
    assert len(reports_of(capsys, COMMITTED / name, ranks, *flags)) == ranks


@pytest.mark.parametrize(
    "change", [split_in_two, linked_like_a_hub_cache, saved_on_windows, spelled_otherwise, with_stale_files]
)
def test_other_forms_of_the_files_verify(change, own_moe, capsys):
    assert reports_of(capsys, change(own_moe), 1)[0]["tensors"] == 45


def test_thirty_experts_on_eight_ranks(tmp_path, capsys):
    assert main(["plan", str(write_moe(tmp_path, num_experts=30, num_hidden_layers=1)), "--ep=8", "--json"]) == 0
    assert [len(each["experts"][EXPERTS]) for each in json.loads(capsys.readouterr().out)["ranks"]] == [4] * 6 + [3] * 2


def without(prefix):
    def damage(folder):
        with edited_tensors(folder) as tensors:
            for name in [name for name in tensors if name.startswith(prefix)]:
                del tensors[name]

    return damage


def with_tensor(name, tensor):
    def damage(folder):
        with edited_tensors(folder) as tensors:
            tensors[name] = tensor

    return damage


def with_ghost_in_index(folder):
    with edited_json(split_in_two(folder) / "model.safetensors.index.json") as index:
        index["weight_map"]["ghost"] = index["weight_map"]["lm_head.weight"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: (split_in_two(folder) / "model-00002-of-00002.safetensors").unlink(),
            "00002.safetensors is missing",
        ),
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "is truncated"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
            "Git LFS",
        ),
        (lambda folder: (folder / "model.safetensors").write_text("<!DOCTYPE html><html>"), "an HTML page"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "unpickles nothing"),
        (lambda folder: (folder / "again.safetensors").hardlink_to(folder / "model.safetensors"), "is in both"),
        (with_ghost_in_index, "puts ghost in"),
        (without(f"{EXPERTS}.2."), f"lacks {EXPERTS}.2."),
        (without(f"{DOWN}_scale"), "lacks its weight_scale"),
        (with_tensor(f"{DOWN}_mystery", torch.zeros(1)), "weight_mystery is no part of"),
        (with_tensor(f"{DOWN}_shape", torch.tensor([128, 200])), "(128, 200), which does not fit"),
    ],
)
def test_a_damaged_checkpoint_is_named_by_every_command(damage, message, own_moe, tmp_path, capsys):
    damage(own_moe)
    for command in (["inspect"], ["plan"], ["load"], ["export", tmp_path / "out", "--format=bf16"]):
        assert message in refusal_of(capsys, command[0], own_moe, *command[1:])
    assert main(["check", str(own_moe)]) == 1
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--tp=3"], "tp can be 1, 2, 4"), (["--ep=2", "--expert-map=[[0],[1,2]]"], "omits expert 3")],
)
def test_an_impossible_layout_is_explained(flags, message, moe, capsys):
    assert message in refusal_of(capsys, "plan", moe, *flags)


def packed_by_hand(codes, bits):
    """Python's integers as the stream, along the last axis."""
    rows = [sum(code << at * bits for at, code in enumerate(row)) for row in codes.tolist()]
    data = b"".join(row.to_bytes(codes.shape[1] * bits // 8, "little") for row in rows)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), -1)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_of_every_width_with_overrides_and_a_short_group(version, kernel, tmp_path):
    generator, tensors, expected = torch.Generator().manual_seed(0), {}, {}
    for bits, size in ((2, 32), (3, 64), (4, 128), (8, 704)):
        groups = torch.arange(704) // size
        codes, zeros = (torch.randint(1 << bits, (rows, 64), generator=generator) for rows in (704, groups[-1] + 1))
        scales = torch.rand(zeros.shape, generator=generator).half()
        stored = packed_by_hand(zeros, bits)
        if version == "gptq":  # less one: from each value at 3 bits, and else from the whole word
            stored = (
                packed_by_hand((zeros - 1) % 8, 3)
                if bits == 3
                else stored - packed_by_hand(torch.ones_like(zeros), bits)
            )
        parts = {"qweight": packed_by_hand(codes.T, bits).T, "qzeros": stored, "scales": scales, "g_idx": groups.int()}
        tensors |= {f"x{bits}.{part}": each for part, each in parts.items()}
        expected[f"x{bits}.weight"] = ((codes - zeros[groups]) * scales.float()[groups]).T
    dynamic = {
        "+:x2": {"bits": 2, "group_size": 32},
        "+:.*3": {"bits": 3, "group_size": 64},
        "x8": {"bits": 8, "group_size": -1},
    }
    settings = {"quant_method": "gptq", "checkpoint_format": version, "bits": 4, "group_size": 128, "dynamic": dynamic}
    checkpoint = open_checkpoint(write(tmp_path, tensors, dtype="float32", quantization_config=settings))
    assert_same_weights(load_shard(checkpoint, Layout()).tensors, expected)

    layout = Layout(tp=2, rules={"x*": "rowwise"})
    with pytest.raises(LayoutError, match="inside a group"):
        load_shard(checkpoint, layout, rank=1, packed=True)
    shard = load_shard(checkpoint, layout, rank=1, packed=True, regrid=True)
    again = open_checkpoint(write(tmp_path / "shard", shard.tensors, **shard.config))
    assert_same_weights(load_shard(again, Layout()).tensors, {name: each[:, 352:] for name, each in expected.items()})
