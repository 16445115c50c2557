"""What an overwrite removes, and what a kill or an error at each of its steps leaves."""

import errno
import json
import os
import shutil
import signal
import sys
import traceback
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    ShardloadError,
    export_checkpoint,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.checkpoint import folder as finding
from shardload.storage.publishing import AtomicWrite
from tests.support.making import COMMITTED, copy_of, edited_json, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"
INDEX, MANIFEST = "model.safetensors.index.json", "shardload-snapshot.json"
SPLIT = {"max_file_bytes": 1}
USERS = {
    "logs/run.txt": b"log",
    "additional_chat_templates/mine.jinja": b"template",
    "shard-ppl.txt": b"perplexity",
    "recipe.yaml": b"recipe",
    "quant_config.json": b"{}",
    ".git/HEAD": b"head",
}
# os.replace raises the event of os.rename, and os.unlink that of os.remove.
STEPS = {"os.rename", "os.link", "os.symlink", "os.mkdir", "os.remove", "os.rmdir"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A and B, which differ in their weights, their configs and a template."""
    folders = {}
    for factor, name in enumerate("AB", start=1):
        tensors = {UP: factor * torch.arange(32.0).view(4, 8), NORM: factor * torch.ones(8)}
        folder = write(
            tmp_path_factory.mktemp(name), {key: tensor.bfloat16() for key, tensor in tensors.items()}, tag=name
        )
        folders[name] = filled(folder, {f"additional_chat_templates/{name}.jinja": b"", "vocab.txt": name.encode()})
    return folders


def filled(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def tree(folder):
    """Every entry: a file's bytes, a link's target, or None for a folder."""

    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(folder)): content(path) for path in folder.rglob("*")}


def export(source, destination, form="bf16", overwrite=True, **options):
    export_checkpoint(source, destination, form, overwrite=overwrite, **options)


def snapshot(source, destination, layout=Layout(), overwrite=True):  # noqa: B008
    shards = (load_shard(source, layout, rank=rank) for rank in range(layout.world_size))
    save_snapshot(shards, destination, overwrite=overwrite)


def loaded(folder):
    """What shardload makes of a folder, or None if it refuses it."""
    try:
        layout = (
            Layout(**json.loads((folder / MANIFEST).read_text())["layout"]) if (folder / MANIFEST).exists() else None
        )
        layout = layout or Layout()
        shards = [load_shard(folder, layout, rank=rank) for rank in range(layout.world_size)]
    except ShardloadError:
        return None
    return [(shard.config, {name: tensor.tolist() for name, tensor in shard.tensors.items()}) for shard in shards]


def visible(folder):
    """The files that any other program finds by their names."""
    paths = (path for path in folder.rglob("*") if path.is_file() and ".shardload-" not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def interrupted(step, action, interrupt=lambda: os.kill(os.getpid(), signal.SIGKILL), events=STEPS):
    """Run `action` in a child that calls `interrupt` before its file-system step number `step`. Return if it did."""
    if (child := os.fork()) == 0:
        steps, status = count(), 1
        try:
            sys.addaudithook(lambda event, _: interrupt() if event in events and next(steps) == step else None)
            action()
            status = 2 if next(steps) > step else 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 2, -signal.SIGKILL)
    return status != 0


def nothing(source, destination):
    pass


def as_it_is(source, destination):
    shutil.copytree(source, destination)


def linked(source, destination):
    """The Hub's cache holds relative links to its files."""
    destination.mkdir()
    for name in ("config.json", "model.safetensors"):
        (destination / name).symlink_to(os.path.relpath(source / name, destination))


CHANGES = {
    "one file to several": (as_it_is, partial(export, **SPLIT)),
    "several files to one": (partial(export, **SPLIT), export),
    "from modelopt": (partial(export, form="fp8_pc_pt"), export),
    "to modelopt": (export, partial(export, form="fp8_pc_pt")),
    "over links": (linked, export),
    "snapshot over snapshot": (partial(snapshot, layout=Layout(tp=2)), snapshot),
    "export over snapshot": (snapshot, export),
    "no checkpoint": (nothing, export),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_kill_before_each_step_leaves_the_old_checkpoint_or_the_new(change, models, tmp_path, monkeypatch):
    first, second = CHANGES[change]

    def old_folder(name):
        (tmp_path / name).mkdir()
        first(models["A"], tmp_path / name / "out")
        return filled(tmp_path / name / "out", USERS)

    calm = old_folder("calm")
    old, old_names = loaded(calm), visible(calm).keys()
    second(models["B"], calm)
    second(models["B"], tmp_path / "fresh")
    new, sides = loaded(tmp_path / "fresh"), []
    assert old != new == loaded(calm)
    for step in count():
        out = old_folder(str(step))
        before, files_before = tree(out), visible(out)
        monkeypatch.chdir(out if step % 2 else tmp_path)
        if not interrupted(step, partial(second, models["B"], out)):
            break
        sides.append([old, new].index(loaded(out)))
        assert visible(out).keys() == [old_names, visible(calm).keys()][sides[-1]]
        assert sides[-1] or visible(out) == files_before
        with pytest.raises(LayoutError, match="is not empty"):
            second(models["B"], out, overwrite=False)
        assert loaded(out) == [old, new][sides[-1]]
        assert tree(out).keys() == tree(calm).keys() if sides[-1] else tree(out) == before
        assert interrupted(step, partial(second, models["B"], old_folder(f"{step}-again")))
        out = tmp_path / f"{step}-again" / "out"
        second(models["B"], out)
        assert loaded(out) == new
        assert tree(out).keys() == tree(calm).keys()
        assert USERS.items() <= tree(out).items()
        assert not any(path.is_symlink() for path in out.rglob("*"))
        assert os.listdir(out.parent) == ["out"]
    assert sides == sorted(sides)
    assert min(sides.count(0), sides.count(1)) > 5


@pytest.mark.parametrize("write_to", [export, snapshot])
def test_a_killed_first_write_leaves_no_destination_or_a_whole_one(write_to, models, tmp_path):
    write_to(models["B"], tmp_path / "calm")
    for step in count():
        out = tmp_path / str(step) / "out"
        if not interrupted(step, partial(write_to, models["B"], out)):
            break
        assert not out.exists() or loaded(out) == loaded(tmp_path / "calm")
        write_to(models["B"], filled(out, USERS if step % 2 else {}))
        assert loaded(out) == loaded(tmp_path / "calm")
        assert os.listdir(out.parent) == ["out"]
    assert step > 5


def test_transformers_loads_the_old_model_or_the_new_after_each_kill(tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    def seen(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        return model.config.rms_norm_eps, {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    for name, eps in (("A", 1e-5), ("B", 1e-6)):
        config = LlamaConfig(**sizes, num_attention_heads=1, rms_norm_eps=eps)
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / name)
    both, sides = [seen(tmp_path / name) for name in "AB"], set()
    for step in count():
        out = shutil.copytree(tmp_path / "A", tmp_path / str(step))
        if not interrupted(step, partial(export, tmp_path / "B", out, max_file_bytes=700)):
            break
        sides.add(both.index(seen(out)))
    assert sides == {0, 1}


def test_a_repair_may_be_killed_too(models, tmp_path):
    def repair(out):
        with AtomicWrite(out, overwrite=True):
            pass

    export(models["A"], filled(tmp_path / "old", USERS), "fp8_pc_pt")
    killed = {}
    for step in count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        if not interrupted(step, partial(export, models["B"], out, **SPLIT)):
            break
        links = sum(path.is_symlink() for path in out.iterdir())
        killed[loaded(out)[0][0]["tag"], links] = out
    for tag in "AB":
        worst = killed[max(key for key in killed if key[0] == tag)]
        for step in count():
            out = shutil.copytree(worst, tmp_path / f"{tag}{step}", symlinks=True)
            finished = not interrupted(step, partial(repair, out))
            assert visible(out) == visible(worst)
            repair(out)
            assert {name: data for name, data in tree(out).items() if data is not None} == visible(worst)
            if finished:
                break
        assert step > 10


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
def test_an_error_at_each_step_leaves_the_old_checkpoint_or_the_new(error, models, tmp_path):
    def fail():
        raise error

    def attempt(out):
        try:
            export(models["B"], out)
        except (CheckpointError, KeyboardInterrupt):
            assert loaded(out) != loaded(tmp_path / "old") or visible(out) == visible(tmp_path / "old")
        else:
            assert loaded(out) == loaded(tmp_path / "new")

    export(models["A"], filled(tmp_path / "old", USERS), **SPLIT)
    export(models["B"], shutil.copytree(tmp_path / "old", tmp_path / "new"))
    for step in count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        if not interrupted(step, partial(attempt, out), fail):
            break
        assert visible(out) in (visible(tmp_path / "old"), visible(tmp_path / "new"))
        export(models["B"], out)
        assert tree(out) == tree(tmp_path / "new")
    assert step > 30


@pytest.mark.parametrize("lacking", ["link", "symlink"])
def test_without_links_a_kill_leaves_no_mixture_and_the_next_writer_undoes_it(lacking, models, tmp_path):
    export(models["A"], filled(tmp_path / "old", USERS), "fp8_pc_pt")
    export(models["B"], shutil.copytree(tmp_path / "old", tmp_path / "new"), **SPLIT)
    both, unloadable = [tmp_path / "old", tmp_path / "new"], 0
    for step in count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        with mock.patch.object(os, lacking, side_effect=OSError(errno.EPERM, "Operation not permitted")):
            if not interrupted(step, partial(export, models["B"], out, **SPLIT)):
                break
        assert loaded(out) in (None, *map(loaded, both))
        assert USERS.items() <= tree(out).items()
        unloadable += loaded(out) is None
        with pytest.raises(LayoutError, match="is not empty"):
            export(models["B"], out, overwrite=False)
        assert tree(out) in map(tree, both)
    assert unloadable
    assert tree(out) == tree(tmp_path / "new")


@pytest.mark.parametrize("workplace", [".out.shardload-partial", "out/.shardload-partial"])
def test_what_the_first_release_left_half_moved_is_put_back(workplace, models, tmp_path):
    out, workplace = tmp_path / "out", tmp_path / workplace
    export(models["A"], out)
    before = tree(filled(out, USERS | {"adapter_model.safetensors": b"adapter"}))
    new = ["additional_chat_templates", "config.json", "model.safetensors"]
    filled(workplace, {"journal": json.dumps(["f00d", new]).encode(), "lock": b"", "f00d/config.json": b"new"})
    (workplace / "old").mkdir()
    for name in (*new, "adapter_model.safetensors", "recipe.yaml"):
        (out / name).rename(workplace / "old" / name)
    added = {"additional_chat_templates/later.jinja": b"added after the kill"}
    filled(out, {"model.safetensors": b"new"} | added)
    with pytest.raises(LayoutError, match="is not empty"):
        export(models["B"], out, overwrite=False)
    assert tree(out) == before | added
    assert os.listdir(tmp_path) == ["out"]


def test_a_file_that_a_slower_rank_creates_during_the_clean_up_goes_too(tmp_path):
    def fail(out):
        with AtomicWrite(out) as atomic_write:
            (atomic_write.folder / "first.safetensors").touch()

    def straggle(out):
        for folder in out.glob(".shardload-partial/*/"):
            (folder / "late.safetensors").touch()

    for step in count():
        (out := tmp_path / str(step)).mkdir()
        if not interrupted(step, partial(fail, out), partial(straggle, out)):
            break
        assert tree(out) == {}
    assert step > 4


def test_files_that_are_added_at_any_step_stay(models, tmp_path):
    added = {
        "adapter_model.safetensors": b"late",
        "additional_chat_templates/late.jinja": b"late",
        "shard-pp.txt": b"late",
    }
    export(models["B"], tmp_path / "new")
    for first in (export, nothing):
        for step in count():
            first(models["A"], out := tmp_path / f"{first.__name__}{step}")
            if not interrupted(step, partial(export, models["B"], out), partial(filled, out, added)):
                break
            assert added.items() <= tree(out).items()
            assert loaded(out) == loaded(tmp_path / "new")
        assert step > 5


def test_a_reader_never_mixes_two_checkpoints(models, tmp_path):
    """The folder is overwritten before each file that the reader opens, in turn."""

    def read(out):
        assert loaded(out) in (None, *both)

    export(models["A"], tmp_path / "A")
    export(models["B"], tmp_path / "B")
    both = [loaded(folder) for folder in (models["A"], tmp_path / "A", tmp_path / "B")]
    for options in ({}, SPLIT):
        for step in count():
            out = shutil.copytree(models["A"], tmp_path / f"{len(options)}-{step}")
            if options:
                export(models["A"], out, **options)
            overwrite = partial(export, models["B"], out, **options)
            if not interrupted(step, partial(read, out), overwrite, {"open", "os.listdir"}):
                break
        assert step > 3


def test_a_reader_that_has_read_the_old_config_refuses_the_new_weights(models, tmp_path, monkeypatch):
    def overwrite_then_read(*args):
        monkeypatch.undo()
        export(models["B"], tmp_path, **SPLIT)
        return finding.read_index(*args)

    export(models["A"], tmp_path, **SPLIT)
    monkeypatch.setattr(finding, "read_index", overwrite_then_read)
    with pytest.raises(CheckpointError, match=r"config\.json changed while the checkpoint was being opened"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["one file", "several"])
def test_other_safetensors_files_stay_and_are_not_loaded(options, models, tmp_path):
    as_it_is(models["A"], out := tmp_path / "out")
    save_file({"lora_A.weight": torch.ones(2)}, out / "adapter_model.safetensors")
    save_file({NORM: torch.zeros(8)}, out / "ema.safetensors")
    (out / "other.safetensors.index.json").write_text('{"weight_map": {"a": "adapter_model.safetensors"}}')
    with (out / "log.txt").open("w") as log:
        export(models["B"], out, **options)
        log.write("still the same file")
    save_file({NORM: torch.zeros(8)}, out / "later.safetensors")
    assert loaded(out)[0][1] == loaded(models["B"])[0][1]
    assert load_file(out / "adapter_model.safetensors").keys() == {"lora_A.weight"}
    assert (out / "other.safetensors.index.json").exists()
    assert (out / "log.txt").read_text() == "still the same file"


@pytest.mark.parametrize(
    "named", ["../outside/x.safetensors", "ABSOLUTE", "link/x.safetensors", "logs/run.txt", "logs", 3]
)
def test_a_damaged_index_or_manifest_removes_nothing_of_the_users(named, models, tmp_path):
    outside, out = filled(tmp_path / "outside", {"x.safetensors": b"mine"}), filled(tmp_path / "out", USERS)
    named = str(outside / "x.safetensors") if named == "ABSOLUTE" else named
    (out / "link").symlink_to(outside)
    export(models["A"], out, **SPLIT)
    with edited_json(out / INDEX) as index:
        index["weight_map"][NORM] = named
    (out / MANIFEST).write_text(json.dumps({"ranks": [{"file": named, "record": named}, named]}))
    export(models["B"], out)
    assert loaded(out)[0][1] == loaded(models["B"])[0][1]
    assert USERS.items() <= tree(out).items()
    assert tree(outside) == {"x.safetensors": b"mine"}


def test_the_configs_of_gptq_go_with_its_weights(models, tmp_path):
    out = copy_of(COMMITTED / "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", tmp_path)
    export(models["B"], out)
    assert not (out / "quantize_config.json").exists()
    assert (out / "generation_config.json").exists()


@pytest.mark.parametrize(
    ("old", "obstacle"),
    [
        (export, "model-00001-of-00002.safetensors"),
        (export, "model-00001-of-00002.safetensors/inner"),
        (partial(export, **SPLIT), "model.safetensors"),
        (nothing, "hf_quant_config.json"),
        (nothing, "vocab.txt/inner"),
        (nothing, "additional_chat_templates"),
        (nothing, "LINK"),
    ],
)
def test_what_is_in_the_way_is_named_and_not_replaced(old, obstacle, models, tmp_path):
    old(models["A"], out := tmp_path / "out")
    if obstacle == "LINK":
        obstacle = "additional_chat_templates"
        (filled(out, {"notes": b""}) / obstacle).symlink_to(filled(tmp_path / "elsewhere", {"B.jinja": b"mine"}))
    else:
        filled(out, {obstacle: b"mine"})
    before = tree(tmp_path)
    with pytest.raises(LayoutError, match=obstacle.removesuffix("/inner")):
        export(models["B"], out, **SPLIT)
    assert tree(tmp_path) == before


def test_the_working_folder_stays_the_working_folder(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(models["A"], ".", overwrite=False)
    export(models["B"], ".")
    assert open_checkpoint(".").config["tag"] == "B"


def test_a_bad_destination_is_refused(models, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    for write_to in (export, snapshot):
        for destination in ("out", ".", "", None, 3, "a\0b", "s3://bucket/out"):
            with pytest.raises(LayoutError, match="`destination`"):
                write_to(models["A"], destination)
        write_to(models["A"], tmp_path / write_to.__name__)
    assert sorted(os.listdir(tmp_path)) == ["export", "snapshot"]


def test_a_failure_leaves_no_new_parents(tmp_path):
    with pytest.raises(CheckpointError, match="NaN"):
        export(write(tmp_path / "in", {NORM: torch.tensor([torch.nan])}), tmp_path / "a" / "b" / "out")
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_writer_is_refused(exists, models, tmp_path):
    out = filled(tmp_path / "out", USERS if exists else {})
    with AtomicWrite(out, overwrite=True) as first:
        for _ in range(2):
            with pytest.raises(LayoutError, match="Another process"):
                export(models["B"], out)
            filled(out, USERS)
        filled(first.folder, {"config.json": b"first"})
        first.publish()
    assert visible(out) == USERS | {"config.json": b"first"}


@pytest.mark.parametrize("destination", ["source", "source/inner", ".", "alias", "blobs"])
def test_the_destination_may_not_overlap_the_source(tmp_path, destination):
    source, blobs = filled(tmp_path / "source", USERS), filled(tmp_path / "blobs", {"blob": b""})
    (tmp_path / "alias").symlink_to(source)
    (source / "link").symlink_to(blobs / "blob")
    with pytest.raises(LayoutError, match="overlaps"):
        AtomicWrite(tmp_path / destination, True, [str(source), str(source / "link")])
