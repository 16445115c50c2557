"""Folders that hold more than one model, or less: a load gives the user's own weights, or refuses."""

import json
import os
import re
import shutil
import socket

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    ShardloadError,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.allow import REFUSALS
from shardload.cli.main import main
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import COMMITTED, ROOT, copy_of, edited_json, edited_tensors, split_in_two, write
from tests.support.models import tiny_model
from tests.support.ranks import caught, on_ranks, outcomes
from tests.support.servers import COMMIT, point_hub_at, web_server

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def trained(step):
    model = tiny_model("qwen3_moe")
    for parameter in model.parameters():
        parameter.data += step
    return model


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Two steps of one run, whose sizes and headers are equal."""
    folders = [tmp_path_factory.mktemp("step") for _ in range(2)]
    for step, folder in enumerate(folders):
        trained(step).save_pretrained(folder)
    return folders


def weights_in(source, **options):
    return load_shard(source, Layout(), **options).tensors


def backdate(folder, seconds=1_000_000_000):
    for path in folder.iterdir():
        os.utime(path, (seconds, seconds))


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


def halve_attention(tensors):
    for name in tensors:
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight")):
            tensors[name] = tensors[name].chunk(2, int("o_proj" in name))[0].contiguous()


def drop_last_layer(tensors):
    for name in [name for name in tensors if ".layers.1." in name]:
        del tensors[name]


@pytest.mark.parametrize(
    ("damage", "message"),
    [(halve_attention, "the config makes it"), (drop_last_layer, "nothing is stored for layer 1")],
)
def test_an_incomplete_folder_is_refused_and_a_single_file_is_not(steps, damage, message, tmp_path):
    folder = copy_of(steps[0], tmp_path)
    with edited_tensors(folder) as tensors:
        damage(tensors)
    checkpoint = open_checkpoint(folder)
    for load in (lambda: weights_in(folder), lambda: weights_in(checkpoint), lambda: list(checkpoint.stream())):
        with pytest.raises(CheckpointError, match=rf'{message}.* allow=\["incomplete_model"\]'):
            load()
    with pytest.raises(CheckpointError, match=message), checkpoint.lazy_tensors():
        pass
    assert main(["load", str(folder)]) == 2
    assert main(["load", str(folder), "--allow", "incomplete_model"]) == main(["inspect", str(folder)]) == 0
    assert_same_weights(weights_in(folder / SINGLE), tensors)
    assert_same_weights(weights_in(folder, allow="incomplete_model"), tensors)
    assert_same_weights(dict(open_checkpoint(folder, allow=["incomplete_model"]).stream()), tensors)


@pytest.mark.parametrize("allow", [["incomplete"], [1], 1, True])
def test_allow_takes_only_the_names_of_refusals(steps, allow):
    with pytest.raises(LayoutError, match=r"`allow` takes any of .*incomplete_model"):
        weights_in(steps[0], allow=allow)


def use_own_copy(rank, folders, out):
    own, group = folders[rank], dist.group.WORLD
    calls = [
        lambda: load_shard(own, Layout(tp=2), group=group).report,
        lambda: load_shard(open_checkpoint(own), Layout(tp=2), group=group).report,
        lambda: len(list(open_checkpoint(own).stream(group=group))),
        lambda: export_checkpoint(own, out, "bf16", group=group),
        lambda: from_pretrained(own, Layout(tp=2)).num_parameters(),
    ]
    return [caught(call) for call in calls]


@pytest.mark.parametrize("tuned", ["", "layers.1.self_attn.v_proj", "layers.0.mlp.experts.2.up_proj", "nothing"])
def test_nodes_must_hold_the_same_step(steps, tuned, tmp_path):
    other = copy_of(steps[0], tmp_path)
    with edited_tensors(other) as tensors:
        tensors |= {name: tensor for name, tensor in stored_tensors(steps[1]).items() if tuned in name}
    first = write(tmp_path / "first", stored_tensors(steps[0]), **json.loads((other / "config.json").read_text()))
    for results in on_ranks(2, use_own_copy, [first, other], tmp_path / "out"):
        for result in results:
            if tuned == "nothing":
                assert not isinstance(result, BaseException), result
            else:
                assert isinstance(result, CheckpointError), result
                assert f"{socket.gethostname()}, have different weights in {SINGLE}" in str(result)
    assert (tmp_path / "out").exists() == (tuned == "nothing")


def verify_own_copy(rank, folders):
    from shardload.cli import load
    from shardload.cli.arguments import parser

    args = parser().parse_args(["load", str(folders[rank]), "--tp", "2", "--verify", "--device", "cpu"])
    args.group = dist.group.WORLD
    return load.run(args)


def test_verify_sees_one_value_that_differs_between_nodes(tmp_path):
    table = torch.zeros(1024, 256)
    folders = [write(tmp_path / name, {"model.embed_tokens.weight": table}) for name in "ab"]
    assert on_ranks(2, verify_own_copy, folders) == [0, 0]
    table[100, 100] = 1
    write(folders[1], {"model.embed_tokens.weight": table})
    for result in outcomes(2, verify_own_copy, folders):
        assert isinstance(result, ShardloadError)
        assert "different models" in str(result)


@pytest.mark.parametrize("replace", [os.replace, shutil.copy2])
def test_a_file_that_is_replaced_by_one_of_the_same_time_is_noticed(steps, replace, tmp_path):
    folder, newer = copy_of(steps[0], tmp_path), copy_of(steps[1], tmp_path / "newer")
    backdate(folder)
    backdate(newer)
    checkpoint = open_checkpoint(folder)
    load_shard(checkpoint, Layout(tp=2), rank=0)
    replace(newer / SINGLE, folder / SINGLE)
    with pytest.raises(CheckpointError, match="has changed since"):
        load_shard(checkpoint, Layout(tp=2), rank=1)


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o400), lambda path: os.link(path, f"{path}.backup")])
def test_a_file_whose_bytes_stay_is_still_read(steps, change, tmp_path):
    folder = copy_of(steps[0], tmp_path)
    checkpoint = open_checkpoint(folder)
    change(folder / SINGLE)
    assert_same_weights(read_all(checkpoint), load_file(steps[0] / SINGLE))


def test_the_names_that_transformers_takes_and_that_shardload_prints(steps, tmp_path, monkeypatch):
    expected = stored_tensors(steps[0])
    assert_same_weights(weights_in(steps[0] / "config.json"), expected)
    with web_server(steps[0]) as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        printed = open_checkpoint("org/model").source
        assert printed == f"org/model@{COMMIT[:12]}"
        for source in ("org/model/", "model", f"{server.url}/files/config.json"):
            assert_same_weights(weights_in(source), expected)
        server.push(steps[1], "b" * 40)
        for source in (printed, f"org/model@{COMMIT}", f"hf://org/model@{COMMIT}/"):
            assert_same_weights(weights_in(source), expected)
        assert_same_weights(weights_in("org/model@refs/pr/1"), stored_tensors(steps[1]))
        with pytest.raises(CheckpointError, match="Give only one"):
            open_checkpoint(printed, revision="main")
        with pytest.raises(CheckpointError, match="The format is none of"):
            export_checkpoint(steps[0], tmp_path / "out", "model")
        open_checkpoint(printed, cache=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_weights(weights_in(printed), expected)


def test_input_that_is_too_large_or_of_the_wrong_kind_gets_one_line(steps, tmp_path, capsys):
    (tmp_path / "__0_0.distcp").touch()
    with (tmp_path / ".metadata").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(CheckpointError, match=r"\.metadata has 3,221,225,472 bytes, and the limit is"):
        open_checkpoint(tmp_path, config=steps[0])
    assert main(["load", str(steps[0]), "--vocab-multiple", "1000000000000"]) == 2
    assert "vocab_multiple must be at most" in capsys.readouterr().err
    with pytest.raises(LayoutError, match="name of one weight, not the list"):
        load_shard(steps[0], Layout()).decode(["lm_head.weight"])


def test_a_live_source_follows_tensors_that_were_replaced(steps, tmp_path):
    model = trained(0)
    live = from_tensors(model, model.config)
    for parameter in model.parameters():
        parameter.data = parameter.data + 1
    export_checkpoint(live, tmp_path / "out", format=steps[0])
    assert_same_weights(stored_tensors(tmp_path / "out"), stored_tensors(steps[1]))


def test_tensors_that_are_trained_during_their_export_are_refused(tmp_path):
    model = trained(0)

    def step(done, total):
        with torch.no_grad():
            model.lm_head.weight += 1

    with pytest.raises(LayoutError, match=r"lm_head\.weight changed during the export"):
        export_checkpoint(from_tensors(model, model.config), tmp_path / "out", "bf16", progress=step)
    assert not (tmp_path / "out").exists()


def test_the_manual_lists_every_refusal_that_can_be_lifted():
    manual = (ROOT / "docs/api.md").read_text().partition("## Lifting a refusal")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE) == list(REFUSALS)
