"""Compare with the first release: its members, its results and its snapshots. See recording.py for the cases."""

import dataclasses
import json
import pickle
from collections.abc import Mapping

import pytest
import torch

import shardload
from shardload import Layout, Position, RankError, Target
from tests.support import recording
from tests.support.recording import SAVED, SNAPSHOTS, SOURCES, shards_of, summary

RELEASED = json.loads(recording.RESULTS.read_text())
NAMES = sorted(name for name in SOURCES if f"load {name}" in RELEASED)
GLM = SOURCES["ct-glm_moe_dsa-w3a16-g32-asym"]
EXPERTS = "model.layers.1.mlp.experts"
DOWN = f"{EXPERTS}.3.down_proj.weight"


def differences(case, now, released):
    """Name each aspect that differs. A rank may read fewer bytes than it did."""
    if "error" in now or "error" in released:
        if now != released:
            yield f"{case}: {now.get('error', 'no error')}, but the release gave {released.get('error', 'no error')}"
        return
    for aspect, before in released.items():
        if aspect == "bytes_read":
            if any(new > old for new, old in zip(now[aspect], before, strict=True)):
                yield f"{case}: bytes_read is {now[aspect]}, more than the release's {before}"
        elif now[aspect] != before:
            yield f"{case}: {aspect} changed"


def assert_as_released(now, released):
    assert now.keys() == released.keys()
    found = [difference for case in released for difference in differences(case, now[case], released[case])]
    assert not found, "\n".join(found)


def members(value, names):
    return tuple(getattr(value, name) for name in names.split())


@pytest.mark.parametrize("name", NAMES)
def test_loads_give_what_the_release_gave(name):
    assert_as_released(recording.loads(name), RELEASED[f"load {name}"])


@pytest.mark.parametrize("name", NAMES)
def test_exports_write_what_the_release_wrote(name, monkeypatch):
    """The release refused most references, and changed the values of integer ones. test_quantizer.py has those.

    It also rounded the weights that are now copied, which test_lossless.py has. Here they are rounded too.
    And it searched no scales.
    """
    monkeypatch.setattr("shardload.exporting.lossless.can_carry", lambda *_: False)
    now, released = recording.exports(name, search_scales=False), dict(RELEASED[f"export {name}"])
    if "error" in released["like itself"]:
        del now["like itself"], released["like itself"]
    elif name.startswith("ct-"):
        released["like itself"] = {
            aspect: digest for aspect, digest in released["like itself"].items() if aspect != "bytes"
        }
    assert_as_released(now, released)


@pytest.mark.parametrize("name", SAVED)
def test_a_snapshot_of_the_release_loads_and_can_be_saved_again(name, tmp_path):
    _, layout, options = SAVED[name]
    shards = shards_of(SNAPSHOTS / name, layout, options)
    assert_as_released({"stored": summary(shards)}, {"stored": RELEASED["snapshots"][name]})
    shardload.save_snapshot(shards, tmp_path)
    again = summary(shards_of(tmp_path, layout, options))
    assert_as_released({"saved again": again}, {"saved again": RELEASED["snapshots"][name]})


def test_the_commands_json_keeps_its_keys_and_their_types():
    assert RELEASED["commands"].items() - recording.command_keys().items() == set()


def test_the_members_of_a_checkpoint_and_its_weights():
    checkpoint = shardload.open_checkpoint(GLM)
    assert isinstance(checkpoint, shardload.Checkpoint)
    assert isinstance(checkpoint.weights, Mapping)
    assert type(checkpoint.config) is dict
    assert checkpoint.config == json.loads((GLM / "config.json").read_text())
    names = "shape format shape_source authority"
    assert members(checkpoint.weights[DOWN], names) == (
        (128, 64),
        "compressed-tensors/pack-int3-g32-asym",
        "stored",
        None,
    )
    assert members(checkpoint.weights["lm_head.weight"], names) == ((256, 128), "bfloat16", "header", None)


def test_the_members_of_a_layout():
    names = "tp ep pp etp expert_map align vocab_multiple stage_layers rules world_size"
    assert members(Layout(), names) == (1, 1, 1, 1, None, 1, None, None, None, 1)
    cuts = {"align": "group", "vocab_multiple": 64, "stage_layers": [1, 2], "rules": {"lm_head": "replicate"}}
    layout = Layout(tp=4, ep=2, pp=2, expert_map=[[0, 2], [1]], **cuts)
    assert members(layout, names) == (4, 2, 2, 2, ((0, 2), (1,)), "group", 64, (1, 2), {"lm_head": "replicate"}, 8)
    assert Layout(expert_map={"3": [[0]]}).expert_map == {3: ((0,),)}
    assert Layout(expert_map=[[[0]], [[0, 0]]]).expert_map == (((0,),), ((0, 0),))
    assert layout.position(rank=14) == layout.position(Position(1, 2, 1, 0)) == Position(pp=1, tp=2, ep=1, etp=0)
    assert {layout, pickle.loads(pickle.dumps(layout)), Layout(**dataclasses.asdict(layout))} == {layout}
    assert repr(dataclasses.replace(Layout(tp=2, ep=2), pp=3)) == "Layout(tp=2, ep=2, pp=3)"


def test_positions_and_targets_are_named_tuples():
    position, target = Position(1, 2, 3, 4), Target("name", None, {})
    assert members(position, "pp tp ep etp") == position == (1, 2, 3, 4)
    assert members(target, "name box into") == target == ("name", None, {})


@pytest.mark.parametrize("packed", [False, True])
def test_the_members_of_a_plan_and_a_shard(packed):
    checkpoint, layout = shardload.open_checkpoint(GLM), Layout(ep=4, etp=2)
    plan = shardload.plan_shard(checkpoint, layout, 3, packed=packed)
    shard = shardload.load_shard(checkpoint, layout, rank=3, packed=packed)
    assert (type(plan), type(shard), type(shard.report)) == (shardload.Plan, shardload.Shard, shardload.Report)
    name, spec = (f"{DOWN}_packed", ((128, 3), torch.int32)) if packed else (DOWN, ((128, 32), torch.bfloat16))
    assert members(plan.tensors[name], "shape dtype") == members(shard.tensors[name], "shape dtype") == spec
    assert members(plan.position, "pp tp ep etp") == (0, 0, 1, 1)
    assert plan.regions[DOWN] == shard.regions[DOWN] == ((range(128),), (range(32, 64),))
    assert plan.experts == shard.experts == {EXPERTS: (2, 3)}
    assert plan.bytes_resident == sum(tensor.nbytes for tensor in shard.tensors.values())
    assert members(plan, "bytes_read replicated") == members(shard.report, "bytes_read replicated")
    assert (type(shard.tensors), type(shard.config)) == (dict, dict)
    assert all(isinstance(member, Mapping) for member in members(plan, "tensors regions experts"))
    assert tuple(map(type, members(shard.report, "bytes_read seconds kernel replicated"))) == (int, float, str, tuple)


def test_the_members_of_the_report_of_load_into():
    report = shardload.load_into({DOWN: torch.empty(128, 64), "other": torch.empty(1)}, GLM, strict=False)
    assert members(report, "loaded elsewhere skipped missing") == ((DOWN,), (), {}, ("other",))
    assert type(report.unexpected) is tuple
    assert {DOWN, *report.unexpected} == shardload.open_checkpoint(GLM).weights.keys()


def test_the_members_of_the_report_of_an_export(tmp_path):
    source = shardload.open_checkpoint(SOURCES["bf16-llama4-modelopt-source"])
    options = {"group_size": 32, "include": recording.llama4_qkv(source), "search_scales": False}
    report = shardload.export_checkpoint(source, tmp_path, "w4a16", **options)
    assert members(report, "source_bytes bytes_written files") == (607872, 219872, ("model.safetensors",))
    assert type(report.seconds) is float
    errors = list(report.errors.values())
    assert errors == sorted(errors, reverse=True)
    assert (errors[0], errors[-1]) == pytest.approx((0.136863, 0.102274), rel=1e-4)


def test_a_rank_error_says_which_rank():
    assert (RankError("lost").rank, RankError("lost", 2).rank, str(RankError("lost", rank=2))) == (None, 2, "lost")
