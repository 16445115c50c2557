"""Folders that hold more than one model: a load gives the user's own weights, or refuses."""

import os
import shutil

import pytest
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    export_checkpoint,
    from_pretrained,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.cli.main import main
from tests.checkpoint.training_steps import INDEX, SINGLE, backdate, trained, weights_in
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.making import COMMITTED, copy_of, edited_json, edited_tensors, split_in_two
from tests.support.servers import point_hub_at, web_server


def test_a_newer_single_file_beats_an_index_as_in_transformers(steps, tmp_path):
    folder = split_in_two(copy_of(steps[0], tmp_path))
    backdate(folder)
    shutil.copy(steps[1] / SINGLE, folder)
    assert_same_weights(weights_in(folder), stored_tensors(steps[1]))
    assert_same_weights(from_pretrained(folder).state_dict(), AutoModelForCausalLM.from_pretrained(folder).state_dict())
    assert_same_weights(weights_in(folder / INDEX), stored_tensors(steps[0]))
    assert main(["load", str(folder), "--verify"]) == main(["check", str(folder)]) == 0


def test_an_older_single_file_beside_an_index_is_refused(steps, tmp_path):
    folder = copy_of(steps[0], tmp_path)
    backdate(folder)
    trained(1).save_pretrained(folder, max_shard_size="40KB")
    with pytest.raises(CheckpointError, match=r"holds two models.*give the path"):
        weights_in(folder)
    assert_same_weights(weights_in(folder / INDEX), stored_tensors(steps[1]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_index_that_an_earlier_save_left_is_ignored(steps, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    trained(0).save_pretrained(folder, max_shard_size="40KB")
    index = (folder / INDEX).read_bytes()
    trained(1).save_pretrained(folder)
    (folder / INDEX).write_bytes(index)
    assert_same_weights(weights_in(folder), stored_tensors(steps[1]))
    assert main(["load", str(folder), "--verify"]) == main(["check", str(folder)]) == 0
    with web_server(folder) as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        for source, cache in ((f"{server.url}/files", False), ("org/model", False), ("org/model", True)):
            assert_same_weights(weights_in(open_checkpoint(source, cache=cache)), stored_tensors(steps[1]))


def test_the_file_that_a_config_names_is_the_one_that_is_read(steps, tmp_path):
    folder = copy_of(steps[0], tmp_path)
    shutil.copy(steps[1] / SINGLE, folder / "best.safetensors")
    with edited_json(folder / "config.json") as config:
        config["transformers_weights"] = "best.safetensors"
    assert_same_weights(weights_in(folder), stored_tensors(steps[1]))
    assert main(["load", str(folder), "--verify"]) == 0
    export_checkpoint(folder, tmp_path / "out", format=steps[0])
    for source in (folder, tmp_path / "out"):
        assert_same_weights(AutoModelForCausalLM.from_pretrained(source).state_dict(), trained(1).state_dict())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_part_that_the_index_omits_is_read(tmp_path):
    source = COMMITTED / "ct-qwen3_moe-w4a16-g32-asym-gidx-old"
    folder = split_in_two(copy_of(source, tmp_path))
    with edited_json(folder / INDEX) as index:
        index["weight_map"] = {name: file for name, file in index["weight_map"].items() if "g_idx" not in name}
    assert_same_weights(weights_in(folder), weights_in(source))
    assert main(["load", str(folder), "--verify"]) == 0


@pytest.mark.parametrize(
    ("file", "name_of"),
    [
        ("optimizer.safetensors", "state.{}.exp_avg"),
        ("adam.safetensors", "{}.m"),
        ("moments.safetensors", "exp_avg_sq.{}"),
        ("average.safetensors", "ema.{}"),
        ("model.optimizer.safetensors", "{}.exp_avg"),
        ("model.fp16.safetensors", "{}"),
        ("cache.safetensors", "image_embeddings"),
        ("calibration.safetensors", "model.layers.0.mlp.inputs"),
        ("adapters.safetensors", "model.layers.0.self_attn.q_proj.lora_a"),
    ],
)
def test_a_file_that_is_no_part_of_the_model_is_left_out(steps, file, name_of, tmp_path):
    folder, stored = copy_of(steps[0], tmp_path), stored_tensors(steps[0])
    save_file({name_of.format(name): tensor + 1 for name, tensor in stored.items()}, folder / file)
    export_checkpoint(folder, tmp_path / "out", format=steps[0])
    assert_same_weights(stored_tensors(tmp_path / "out"), stored)
    assert main(["load", str(folder), "--verify"]) == main(["check", str(folder)]) == 0


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("apart", ["lm_head.", "model.layers.1."])
def test_a_part_of_the_model_in_a_file_of_its_own_is_read(steps, apart, tmp_path):
    folder = copy_of(steps[0], tmp_path)
    with edited_tensors(folder) as tensors:
        rest = {name: tensors.pop(name) for name in list(tensors) if name.startswith(apart)}
    save_file(rest, folder / "rest.safetensors")
    assert_same_weights(weights_in(folder), stored_tensors(steps[0]))


def test_a_snapshot_is_refused_once_a_newer_model_lies_beside_it(steps, tmp_path):
    folder = tmp_path / "snapshot"
    save_snapshot(load_shard(steps[0], Layout()), folder)
    backdate(folder)
    trained(1).save_pretrained(folder)
    with pytest.raises(CheckpointError, match=r'may be newer.* allow=\["stale_snapshot"\]'):
        weights_in(folder)
    assert_same_weights(weights_in(open_checkpoint(folder)), stored_tensors(steps[1]))
    assert_same_weights(weights_in(folder, allow=["stale_snapshot"]), stored_tensors(steps[0]))
    os.utime(folder / SINGLE, (1, 1))  # as the first release left a snapshot that it saved beside a model
    assert_same_weights(weights_in(folder), stored_tensors(steps[0]))


def test_a_snapshot_is_not_saved_beside_a_checkpoint(steps, tmp_path, capsys):
    folder = copy_of(steps[0], tmp_path)
    with pytest.raises(LayoutError, match="holds a checkpoint"):
        save_snapshot(load_shard(steps[1], Layout()), folder, overwrite=True)
    assert main(["load", str(steps[1]), "--save", str(folder), "--overwrite"]) == 2
    assert "holds a checkpoint" in capsys.readouterr().err
    assert sorted(os.listdir(folder)) == sorted(os.listdir(steps[0]))
    assert_same_weights(weights_in(folder), stored_tensors(steps[0]))
