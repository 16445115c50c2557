"""Every call and command takes a store at any version, and gives what the export of that step gives."""

import json
import pickle
import re
import shutil
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zstandard

import shardload
from shardload import CheckpointError, Layout, LayoutError, export_checkpoint, load_shard, open_checkpoint
from shardload.stores import changes, deltas
from tests.fuzzing.store import forge_frame, manifest_in
from tests.support.checking import assert_same_weights, decoded, read_all, stored_tensors
from tests.support.commands import call, problems_of
from tests.support.ranks import caught, on_ranks
from tests.support.steps import flipped, publish_steps
from tests.support.syncing import exported, trainer

LAYOUT = Layout(tp=2, ep=2)
# Versions 1 and 4 are whole.
VERSIONS = pytest.mark.parametrize("version", [1, 3, 4, None])
NEWEST = 5


class Run(NamedTuple):
    store: object
    exports: dict

    def at(self, version):
        """Return the open version, and its export."""
        return open_checkpoint(self.store, revision=version and str(version)), self.exports[version or NEWEST]


@pytest.fixture(scope="module")
def run(demo_moe, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("run"), shardload.from_pretrained(demo_moe, device="cpu")
    like = shutil.copytree(demo_moe, folder / "like")
    (like / "generation_config.json").write_text('{"max_new_tokens": 7}')
    config = model.config.to_dict()
    config.pop("_name_or_path")
    return Run(
        folder / "store", publish_steps(model.state_dict(), config, like, folder / "store", folder, 5, full_every=3)
    )


@pytest.fixture
def store(run, tmp_path):
    """A copy to damage."""
    return shutil.copytree(run.store, tmp_path / "store")


@VERSIONS
def test_reads_streams_plans_and_shards(run, version):
    checkpoint, export = run.at(version)
    assert_same_weights(dict(checkpoint.stream()), stored_tensors(export))
    assert_same_weights(read_all(checkpoint, dtype=torch.float32), decoded(export))
    for options in ({}, {"packed": True, "stack_experts": True}):
        shard, expected = (load_shard(source, LAYOUT, rank=1, **options) for source in (checkpoint, export))
        assert_same_weights(shard.tensors, expected.tensors)
        assert shardload.plan_shard(checkpoint, LAYOUT, 1, **options).regions == expected.regions


def test_load_into_and_the_storage_reader(run):
    checkpoint, export = run.at(3)
    expected = decoded(export)
    filled, read = ({name: torch.zeros_like(tensor) for name, tensor in expected.items()} for _ in range(2))
    shardload.load_into(filled, checkpoint)
    dcp.load(read, storage_reader=shardload.StorageReader(checkpoint), no_dist=True)
    assert_same_weights(filled, expected)
    assert_same_weights(read, expected)


def test_a_model_keeps_its_tokenizer_and_its_adapters_keep_the_version(run, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoTokenizer

    model = shardload.from_pretrained(run.store, revision="3", device="cpu")
    assert_same_weights(model.state_dict(), shardload.from_pretrained(run.exports[3], device="cpu").state_dict())
    assert model.generation_config.max_new_tokens == 7
    export_checkpoint(model, tmp_path / "again", run.at(3)[0])
    assert_same_weights(stored_tensors(tmp_path / "again"), stored_tensors(run.exports[3]))
    export_checkpoint(model, tmp_path / "dense", "bf16")
    folders = run.exports[3], model.name_or_path, tmp_path / "dense"
    assert len({tuple(AutoTokenizer.from_pretrained(folder).encode("a store")) for folder in folders}) == 1
    for source, revision in ((run.store, "5"), (run.at(2)[0], "2")):
        adapted = get_peft_model(shardload.from_pretrained(source, device="cpu"), LoraConfig(target_modules=["q_proj"]))
        assert adapted.peft_config["default"].revision == revision
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    export_checkpoint(tmp_path / "adapter", tmp_path / "merged", "bf16")
    export_checkpoint(run.exports[2], tmp_path / "base", "bf16")
    assert_same_weights(stored_tensors(tmp_path / "merged"), stored_tensors(tmp_path / "base"))


def test_an_open_version_is_not_taken_for_another(run):
    with pytest.raises(CheckpointError, match="open already, at version 2"):
        open_checkpoint(run.at(2)[0], revision="3")


def test_snapshots_and_pickles(run, tmp_path):
    shards = [load_shard(run.at(3)[0], LAYOUT, rank=rank, packed=True) for rank in range(2)]
    shardload.save_snapshot(pickle.loads(pickle.dumps(shards)), tmp_path / "snapshot")
    saved, expected = (
        load_shard(path, LAYOUT, rank=1, packed=True) for path in (tmp_path / "snapshot", run.exports[3])
    )
    assert_same_weights(saved.tensors, expected.tensors)
    with pytest.raises(LayoutError, match="different models"):
        shardload.save_snapshot([shards[0], load_shard(run.at(2)[0], LAYOUT, rank=1, packed=True)], tmp_path / "mixed")


def load_together(rank, run, barely_changed):
    group = dist.group.WORLD
    checkpoint = open_checkpoint(run.store, revision="3", group=group)
    shards = [load_shard(checkpoint, Layout(tp=2), group=group, exchange=mode) for mode in ("always", "never")]
    for shard in shards:
        assert_same_weights(shard.tensors, load_shard(run.exports[3], Layout(tp=2), rank=rank).tensors)
    own = open_checkpoint(barely_changed, revision=str(rank + 1))
    return [shard.report.bytes_read for shard in shards], caught(load_shard, own, Layout(tp=2), group=group)


def test_ranks_exchange_one_version_and_refuse_two_that_differ_in_one_word(run, tmp_path):
    state, config = trainer(vocab_size=4096)
    like = exported(state, config, tmp_path / "like", "bf16")
    publisher = shardload.WeightPublisher(shardload.from_tensors(state, config), tmp_path / "store", like)
    for _ in range(2):
        publisher.publish()
        state["model.embed_tokens.weight"][100, 0] += 1
    counts, errors = zip(*on_ranks(2, load_together, run, tmp_path / "store"), strict=True)
    exchanged, apart = map(sum, zip(*counts, strict=True))
    assert exchanged < apart
    assert all("have different weights" in str(error) for error in errors)


@pytest.mark.parametrize("place", [".", "data", "versions/new", "../link"])
def test_nothing_else_writes_in_a_store(run, store, place, capsys):
    (store.parent / "link").symlink_to(next(store.glob("data/00000001-*")))
    before, source = sorted(store.rglob("*")), run.exports[1]
    with pytest.raises(LayoutError, match="a version store"):
        export_checkpoint(source, store / place, "bf16", overwrite=True)
    with pytest.raises(LayoutError, match="a version store"):
        shardload.save_snapshot(load_shard(source, Layout(), rank=0), store / place, overwrite=True)
    assert "a version store" in call(capsys, "load", store, "--save", store / place, "--overwrite")[2]
    assert sorted(store.rglob("*")) == before


def test_an_export_leaves_a_store_below_it_alone_and_does_not_become_one(run, store, capsys):
    for _ in range(2):
        export_checkpoint(open_checkpoint(run.exports[1], config=store), store.parent, "bf16", overwrite=True)
    assert not (store.parent / "shardload-store.json").exists()
    assert problems_of(capsys, store, "--deep") == []


def test_inspect_lists_the_versions_with_their_sizes(store, capsys):
    (store / "versions/00000005.json").write_text("{")
    found = json.loads(call(capsys, "inspect", store, "--revision", 2, "--json")[1])
    sizes = [sum(path.stat().st_size for path in store.glob(f"data/0000000{number}-*/*")) for number in range(1, 5)]
    assert found["version"] == 2
    assert [row["stored_bytes"] for row in found["versions"]] == [*sizes, None]
    text = call(capsys, "inspect", store, "--revision", 2)[1]
    assert re.findall(r"(\d) +(whole|delta|unreadable)", text) == list(
        zip("12345", ["whole", "delta", "delta", "whole", "unreadable"], strict=True)
    )


def test_export_diff_and_plan(run, tmp_path, capsys):
    def document(*argv):
        return json.loads(call(capsys, *argv, "--json")[1])

    document("export", run.store, tmp_path / "best", "--revision", 3, "--format", "bf16")
    assert_same_weights(stored_tensors(tmp_path / "best"), read_all(open_checkpoint(run.exports[3])))
    document("export", tmp_path / "best", tmp_path / "like", "--like", run.store, "--revision-like", 3)
    assert_same_weights(stored_tensors(tmp_path / "like"), stored_tensors(run.exports[3]))
    assert (tmp_path / "like/tokenizer.json").read_bytes() == (run.store / "tokenizer.json").read_bytes()

    found = document("diff", run.store, run.store, "--revision", 2)
    assert (found["version_a"], found["version_b"], found["agree"]) == (2, 5, False)
    assert found["weights"] == document("diff", run.exports[2], run.exports[5])["weights"]
    status, text, _ = call(capsys, "diff", run.exports[3], run.store, "--revision-b", 3)
    assert (status, f"B is {run.store}, at version 3" in text) == (0, True)

    ours = document("plan", run.store, "--revision", 3, "--tp", 2, "--ep", 2)
    assert ours | {"source": ""} == document("plan", run.exports[3], "--tp", 2, "--ep", 2) | {"source": ""}


@VERSIONS
def test_verify_reads_a_version_by_itself(run, version, capsys):
    flags = ["--revision", version] if version else []
    status, text, _ = call(capsys, "load", run.store, *flags, "--tp", 2, "--rank", 1, "--verify", "--json")
    assert (status, json.loads(text)["verified"]) == (0, True)


def test_verify_notices_a_reader_that_drops_the_changes(run, capsys):
    with (
        mock.patch.object(deltas, "add_changes"),
        mock.patch("shardload.stores.version_files.wrong_tiles", return_value=[]),
    ):
        status, text, _ = call(capsys, "load", run.store, "--verify", "--json")
    assert (status, json.loads(text)["verified"]) == (1, False)


def test_check_names_any_damaged_file_that_the_version_needs(store, capsys):
    needed = [*store.glob("data/0000000[123]-*/*"), *store.glob("versions/0000000[12].json")]
    assert problems_of(capsys, store, "--revision", "3", "--deep") == []
    for path in needed:
        data = path.read_bytes()
        flips = [
            flipped(data, at) for at in (0, len(data) // 2, -3, *((9, 17, 21, 24) if path.suffix == ".delta" else ()))
        ]
        for damaged in (*flips, data[:-2], None):
            path.write_bytes(damaged) if damaged else path.unlink()
            problems = problems_of(capsys, store, "--revision", "3", *["--deep"] * (damaged in flips))
            assert problems, path
            assert all(str(path) in problem for problem in problems), problems
        path.write_bytes(data)
    for path in needed:
        path.unlink()
    assert problems_of(capsys, store, "--deep") == []


@pytest.mark.parametrize("claim", [{"count": 1 << 31}, {"count": 4097, "word_bytes": 4}, {"gap_bytes": 255}])
def test_a_delta_that_claims_more_than_its_base_holds_is_refused_before_it_is_expanded(store, claim):
    assert manifest_in(store, NEWEST)["tile_bytes"] <= 4 * 4096
    fields = {"count": 1, "word_bytes": 1, "gap_bytes": 1, "difference_bytes": 1} | claim
    bomb = zstandard.compress(bytes(1 << 24))
    path = forge_frame(store, NEWEST, 0, bomb, **fields)
    with (
        mock.patch.object(changes, "_expanded", wraps=changes._expanded) as expanded,
        pytest.raises(CheckpointError, match=f"{path} is damaged"),
    ):
        dict(open_checkpoint(store).stream())
    assert not [one for one in expanded.call_args_list if bomb in one.args[0].tobytes()]
