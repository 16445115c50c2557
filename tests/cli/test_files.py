"""Checkpoints whose files are unusual, very large or damaged."""

import json
import os
from unittest import mock

import pytest
import torch

from shardload import Layout, load_shard
from shardload.cli.main import main
from shardload.core import staging
from tests.cli.running import refusal_of, reports_of
from tests.support.folders import linked_like_a_hub_cache, saved_on_windows, spelled_otherwise, with_stale_files
from tests.support.making import DOWN, EXPERT, edited_json, edited_tensors, split_in_two

EXPERTS = EXPERT.removesuffix(".0")


@pytest.mark.parametrize(
    "change", [split_in_two, linked_like_a_hub_cache, saved_on_windows, spelled_otherwise, with_stale_files]
)
def test_other_forms_of_the_files_verify(change, own_moe, capsys):
    assert reports_of(capsys, change(own_moe), 1)[0]["tensors"] == 45


def test_a_gibibyte_tensor_keeps_to_the_staging_budget(tmp_path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [1 << 14] * 2, "data_offsets": [0, 1 << 30]}}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + (1 << 30))
    layout = Layout(tp=64, rules={"x": "rowwise"})
    with mock.patch.object(staging, "huge_buffer", wraps=staging.huge_buffer) as buffers:
        shard = load_shard(path, layout, rank=3, staging_bytes=64 << 20)
    assert shard.report.bytes_read == 1 << 30
    assert 0 < sum(call.args[0] for call in buffers.call_args_list) <= (64 << 20) + 4096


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
