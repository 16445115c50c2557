"""Layouts that other loaders have got wrong: cuts inside groups, uneven experts, and impossible ones."""

import json
import re

import pytest
import torch

from shardload.cli.main import main
from tests.cli.running import refusal_of, reports_of
from tests.support.making import COMMITTED, EXPERT, write, write_moe

EXPERTS = EXPERT.removesuffix(".0")


def block_fp8(folder, width):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for role, shape in {"gate": (width, 128), "up": (width, 128), "down": (128, width)}.items():
        tensors[f"{EXPERT}.{role}_proj.weight"] = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
        tensors[f"{EXPERT}.{role}_proj.weight_scale_inv"] = torch.rand(
            [-(-size // 128) for size in shape], generator=generator
        )
    return write(folder, tensors, quantization_config={"quant_method": "FP8", "weight_block_size": [128, 128]})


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


def test_thirty_experts_on_eight_ranks(tmp_path, capsys):
    assert main(["plan", str(write_moe(tmp_path, num_experts=30, num_hidden_layers=1)), "--ep=8", "--json"]) == 0
    assert [len(rank["experts"][EXPERTS]) for rank in json.loads(capsys.readouterr().out)["ranks"]] == [4] * 6 + [3] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--tp=3"], "tp can be 1, 2, 4"), (["--ep=2", "--expert-map=[[0],[1,2]]"], "omits expert 3")],
)
def test_an_impossible_layout_is_explained(flags, message, moe, capsys):
    assert message in refusal_of(capsys, "plan", moe, *flags)
