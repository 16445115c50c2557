"""Per-rank snapshots."""

import json
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardload import CheckpointError, Layout, LayoutError, load_shard, open_checkpoint, save_snapshot
from shardload.cli.main import main
from shardload.sharding.snapshot_v1 import checksum
from tests.support.checking import assert_same_weights
from tests.support.making import COMMITTED, ROOT, edited_json
from tests.support.ranks import on_ranks

LAYOUT = Layout(tp=2, ep=2)
FORMS = [{}, {"stack_experts": True}, {"packed": True}, {"packed": True, "stack_experts": True}]


def snapshot_of(source, folder, layout=LAYOUT, **options):
    save_snapshot((load_shard(source, layout, rank=rank, **options) for rank in range(layout.world_size)), folder)
    return folder


def assert_same_shard(first, second):
    assert_same_weights(first.tensors, second.tensors)
    assert (first.regions, first.experts, first.config) == (second.regions, second.experts, second.config)
    assert_same_weights(*({name: shard.decode(name) for name in shard.regions} for shard in (first, second)))


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("name", sorted(path.name for path in COMMITTED.iterdir() if path.is_dir()))
def test_a_snapshot_gives_back_the_shard(name, options, tmp_path):
    layout = Layout(tp=2, align="group" if "fp4" in name else 1, vocab_multiple=96)
    options = options | {"regrid": "packed" in options}
    snapshot_of(COMMITTED / name, tmp_path, layout, **options)
    (tmp_path / "shard-pp0-tp0-ep0-etp0.safetensors").unlink()
    restored = load_shard(tmp_path, layout, rank=1, **options)
    assert_same_shard(restored, load_shard(COMMITTED / name, layout, rank=1, **options))
    assert restored.report.bytes_read == sum(tensor.nbytes for tensor in restored.tensors.values())


def save_and_load(rank, source, folder):
    shard = load_shard(source, LAYOUT, group=dist.group.WORLD, packed=True)
    save_snapshot(shard, folder, group=dist.group.WORLD)
    assert_same_shard(load_shard(folder, LAYOUT, group=dist.group.WORLD, packed=True), shard)
    return True


def test_replicas_save_each_shard_once(moe, tmp_path):
    on_ranks(4, save_and_load, moe, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2


def test_another_request_is_refused_with_the_one_that_it_was_saved_for(moe, tmp_path):
    snapshot_of(moe, tmp_path, packed=True)
    with pytest.raises(LayoutError, match=r"saved for Layout\(tp=2, ep=2\), not Layout\(tp=2\)"):
        load_shard(tmp_path, Layout(tp=2), rank=0, packed=True)
    with pytest.raises(LayoutError, match=r"saved with dtype=torch\.bfloat16, stack_experts=False, packed=True"):
        load_shard(tmp_path, LAYOUT, rank=0)
    with pytest.raises(CheckpointError, match="is a snapshot"):
        open_checkpoint(tmp_path)


def test_an_incomplete_or_mixed_snapshot_is_not_saved(moe, tmp_path):
    first = load_shard(moe, LAYOUT, rank=0)
    with pytest.raises(LayoutError, match="needs them all, but it was given 1"):
        save_snapshot([first, first], tmp_path / "out")
    with pytest.raises(LayoutError, match="the same options"):
        save_snapshot([first, load_shard(moe, LAYOUT, rank=1, packed=True)], tmp_path / "out")
    with pytest.raises(LayoutError, match="overlaps"):
        save_snapshot(load_shard(moe, Layout()), moe, overwrite=True)
    assert not os.listdir(tmp_path)


def test_bad_arguments_are_refused_by_name(moe, tmp_path):
    shard = load_shard(moe, Layout(), packed=np.True_, stack_experts=0)
    assert shard.tensors.keys() == load_shard(moe, Layout(), packed=True).tensors.keys()
    for shards in (None, [], "shard", shard.tensors, torch.tensor(1), [shard, None]):
        with pytest.raises(LayoutError, match="`shards`"):
            save_snapshot(shards, tmp_path / "out")
    with pytest.raises(LayoutError, match="`overwrite`"):
        save_snapshot(shard, tmp_path / "out", overwrite="false")
    assert not os.listdir(tmp_path)
    wrong = [("out", torch.zeros(3)), ("out", [torch.zeros(3)]), ("out", {0: torch.zeros(3)}), ("dtype", "bfloat16")]
    wrong += [(name, "false") for name in ("packed", "stack_experts", "regrid", "device", "exchange", "staging_bytes")]
    for name, value in [*wrong, ("rank", "0"), ("packed", torch.ones(2))]:
        with pytest.raises(LayoutError, match=name):
            load_shard(moe, Layout(), **{name: value})


def test_damage_is_found(moe, tmp_path, capsys):
    first, second = sorted(snapshot_of(moe, tmp_path).glob("*.safetensors"))
    assert main(["check", str(tmp_path), "--deep"]) == 0
    first.write_bytes(first.read_bytes()[:-2] + b"\xff\xff")
    assert (main(["check", str(tmp_path)]), main(["check", str(tmp_path), "--deep"])) == (0, 1)
    assert all(map(capsys.readouterr().out.count, ("has the SHA-256", "1 values that are NaN")))
    first.replace(second)
    with pytest.raises(CheckpointError, match="is not the file that the manifest describes"):
        load_shard(tmp_path, LAYOUT, rank=1)
    with edited_json(tmp_path / "shardload-snapshot.json") as manifest:
        manifest["ranks"][1]["file"] = "../model.safetensors"
    with pytest.raises(CheckpointError, match="has changed since it was saved"):
        load_shard(tmp_path, LAYOUT, rank=1)
    with edited_json(tmp_path / "shardload-snapshot.json") as manifest:
        manifest["sha256"] = checksum(manifest)
    with pytest.raises(CheckpointError, match="outside its folder"):
        load_shard(tmp_path, LAYOUT, rank=1)
    with edited_json(tmp_path / "shardload-snapshot.json") as manifest:
        manifest["version"] = 2
    with pytest.raises(CheckpointError, match="has version 2, and this shardload reads 1"):
        load_shard(tmp_path, LAYOUT, rank=1)


@pytest.mark.parametrize("stray", ["first/shard-pp0-tp0-ep0-etp0", "second/shard-pp0-tp1-ep0-etp1"])
def test_a_file_of_another_rank_or_snapshot_is_refused_though_its_shapes_are_the_same(stray, moe, tmp_path):
    first, _ = (snapshot_of(moe, tmp_path / name, Layout(tp=2)) for name in ("first", "second"))
    (tmp_path / f"{stray}.safetensors").replace(first / "shard-pp0-tp1-ep0-etp1.safetensors")
    with pytest.raises(CheckpointError, match="is not the file that the manifest describes"):
        load_shard(first, Layout(tp=2), rank=1)


def test_the_command_saves_and_loads(moe, tmp_path, capsys):
    flags = ["--packed", "--json", "--device=cpu"]
    assert main(["load", str(moe), f"--save={tmp_path}", "--verify", *flags]) == 0
    saved = json.loads(capsys.readouterr().out)
    assert main(["load", str(tmp_path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["ranks"][0]["bytes_read"] == saved["ranks"][0]["bytes_resident"]
    assert main(["load", str(moe), f"--save={tmp_path}", *flags]) == 2
    assert "is not empty" in capsys.readouterr().err


def test_a_snapshot_of_version_1_still_opens():
    """It was saved by the first release, and is never saved again."""
    folder, options = ROOT / "tests" / "stored", {"stack_experts": True, "packed": True, "regrid": True}
    for rank in range(2):
        assert_same_shard(
            *(load_shard(folder / saved, Layout(tp=2), rank=rank, **options) for saved in ("snapshot-1", "export-1"))
        )
