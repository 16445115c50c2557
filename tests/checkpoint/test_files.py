"""Files as they turn up: split, linked, saved by editors, or damaged."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import save_file

from shardload import CheckpointError, Layout, load_shard, open_checkpoint
from tests.support.checking import assert_same_weights, read_all
from tests.support.folders import linked_like_a_hub_cache, saved_on_windows, spelled_otherwise, with_stale_files
from tests.support.making import DOWN, EXPERT, edited_json, edited_tensors, split_in_two

SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    "change",
    [
        split_in_two,
        lambda folder: split_in_two(folder, index=False),
        lambda folder: split_in_two(folder) / "model.safetensors.index.json",
        lambda folder: str(folder / "model.safetensors"),
        linked_like_a_hub_cache,
        saved_on_windows,
        spelled_otherwise,
        with_stale_files,
    ],
)
def test_other_forms_give_the_same_shard(moe, own_moe, change):
    shards = [load_shard(source, Layout(tp=2, ep=2), rank=1) for source in (change(own_moe), moe)]
    assert_same_weights(*(shard.tensors for shard in shards))


def test_the_index_decides_between_copies(moe, own_moe):
    save_file({"model.norm.weight": torch.zeros(128), "unlisted": torch.ones(1)}, own_moe / "patch.safetensors")
    names = [part.name for weight in open_checkpoint(moe).weights.values() for part in weight.parts.values()]
    index = dict.fromkeys(names, "model.safetensors") | {"model.norm.weight": "patch.safetensors"}
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight is in both .* no index"):
        open_checkpoint(own_moe)
    (own_moe / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    patched = {"model.norm.weight": torch.zeros(128).bfloat16(), "unlisted": torch.ones(1).bfloat16()}
    assert_same_weights(read_all(open_checkpoint(own_moe)), read_all(open_checkpoint(moe)) | patched)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: os.truncate(path, 100), "is truncated"),
        (lambda path: os.truncate(path, 0), "is truncated"),
        (lambda path: os.truncate(path, path.stat().st_size + 1), "is damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "is a Git LFS"),
        (lambda path: path.write_text("\n<!DOCTYPE html><html></html>"), "is an HTML page"),
        (lambda path: path.write_bytes(b"\xff" * 100), "is not a safetensors file"),
    ],
)
def test_a_bad_file_is_named_with_the_likely_cause(own_moe, damage, message):
    damage(split_in_two(own_moe) / SECOND)
    with pytest.raises(CheckpointError, match=f"{SECOND} {message}"):
        open_checkpoint(own_moe)


def entry(start, stop, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, "b overlaps"),
        ({"a": entry(0, 8), "b": entry(12, 16, [1])}, "b follows a hole"),
        ({"a": entry(0, 16)}, "takes 8 bytes, not 16"),
        ({"a": entry(0, 16, [-2, -2])}, "entry of a is malformed"),
        ({"a": entry(0, 16, [32], "Q4")}, "a has dtype Q4"),
        ({"a": 1}, "entry of a is malformed"),
        ([], "not a JSON object"),
    ],
)
def test_a_bad_header_is_refused(header, message, tmp_path):
    text = json.dumps(header).encode()
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(16))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path / "x.safetensors")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (SECOND, f"puts ghost in .*{SECOND} of .*, which lacks it"),
        ("../x", "outside"),
        ("/x", "outside"),
        (1, "weight_map"),
    ],
)
def test_a_bad_index_is_refused(own_moe, file, message):
    with edited_json(split_in_two(own_moe) / "model.safetensors.index.json") as index:
        index["weight_map"]["ghost"] = file
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(own_moe)


def test_a_missing_file_is_noticed_without_an_index(own_moe):
    (split_in_two(own_moe, index=False) / SECOND).unlink()
    with pytest.raises(CheckpointError, match=f"is missing {SECOND}"):
        open_checkpoint(own_moe)


@pytest.mark.parametrize("absent", [f"{EXPERT}.", "model.layers.1.mlp.experts.3.", f"{EXPERT}.up_proj."])
def test_an_absent_expert_is_named(own_moe, absent):
    with edited_tensors(own_moe) as tensors:
        for name in [name for name in tensors if name.startswith(absent)]:
            del tensors[name]
    with pytest.raises(CheckpointError, match=f"has 4 experts, but the checkpoint lacks {absent}"):
        open_checkpoint(own_moe)


def test_what_is_no_checkpoint_is_said_so(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        open_checkpoint(tmp_path / "nowhere")
    (tmp_path / "pytorch_model.bin").write_bytes(b"x")
    with pytest.raises(CheckpointError, match=r"only pytorch_model\.bin"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"), [("", "is empty"), ("{", "not valid JSON"), ("[]", "JSON object"), ('{"a":1,"a":2}', "twice")]
)
def test_a_bad_config_is_refused(own_moe, text, message):
    (own_moe / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=f"config.json.*{message}"):
        open_checkpoint(own_moe)


def test_a_file_that_changes_after_opening_is_an_error(own_moe):
    checkpoint = open_checkpoint(own_moe)
    os.truncate(own_moe / "model.safetensors", 1000)
    with pytest.raises(CheckpointError, match="has changed since the checkpoint was opened"):
        checkpoint.read(DOWN)
