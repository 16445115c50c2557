"""`shardload check`."""

import os

import pytest
import torch

from shardload.cli.main import main
from tests.support.commands import problems_of
from tests.support.making import DOWN, EXPERT, REFERENCES, edited_json, edited_tensors, split_in_two, write_moe

LAYER = "model.layers.1"


def assert_each_is_found_once(problems, *expected):
    assert [sum(phrase in problem for problem in problems) for phrase in expected] == [1] * len(expected), problems
    assert len(problems) == len(expected), problems


@pytest.mark.parametrize("name", REFERENCES)
def test_the_producers_files_have_no_problems(name, capsys):
    assert problems_of(capsys, REFERENCES[name], "--deep") == []


def test_every_problem_with_the_weights_is_listed(own_moe, capsys):
    with edited_tensors(own_moe) as tensors:
        del tensors[f"{DOWN}_scale"]
        tensors[f"{EXPERT}.up_proj.weight_shape"][1] = 999
        tensors[f"{EXPERT}.gate_proj.weight_mystery"] = torch.zeros(1)
        for name in [name for name in tensors if name.startswith(f"{LAYER}.mlp.experts.2.")]:
            del tensors[name]
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:100]
        tensors[f"{LAYER}.self_attn.q_proj.weight_scale"][3, 1] = torch.nan
        tensors["model.norm.weight"][:2] = torch.inf
    with edited_json(own_moe / "config.json") as config:
        config["num_hidden_layers"] = 3
    shallow = ("lacks its weight_scale", "(96, 999)", "weight_mystery", "experts.2.down_proj", "(100, 128)", "layer 2")
    assert_each_is_found_once(problems_of(capsys, own_moe), *shallow)
    deep = ("q_proj.weight has 32 values that are NaN", "model.norm.weight has 2 values")
    assert_each_is_found_once(problems_of(capsys, own_moe, "--deep"), *shallow, *deep)
    assert main(["check", str(own_moe)]) == 1
    assert capsys.readouterr().out.endswith(": 6 problems in its configs, headers and shapes.\n")


@pytest.mark.filterwarnings("ignore:.*not in the index")
def test_every_problem_with_the_files_is_listed_without_its_consequences(tmp_path, capsys):
    folder = split_in_two(write_moe(tmp_path))
    os.truncate(folder / "model-00001-of-00002.safetensors", 30_000)
    (folder / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with edited_json(folder / "model.safetensors.index.json") as index:
        index["weight_map"] |= {
            "a": "gone.safetensors",
            "b": "pointer.safetensors",
            "ghost": "model-00002-of-00002.safetensors",
        }
    expected = ("is truncated", "gone.safetensors is missing", "Git LFS pointer", "puts ghost in")
    assert_each_is_found_once(problems_of(capsys, folder, "--deep"), *expected)
    (folder / "config.json").write_text("{")
    assert_each_is_found_once(problems_of(capsys, folder), *expected, "not valid JSON")
