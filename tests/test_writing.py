"""The safetensors writer, and publishing a folder whole or not at all."""

import os
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from shardload import LayoutError
from shardload.storage.header import TensorInfo
from shardload.storage.publishing import Publication
from shardload.storage.writer import TensorWriter, save_tensors
from tests.checking import assert_same_weights

OLD = {"config.json": "old", "a.safetensors": "old", "b.safetensors": "old", "notes.txt": "mine"}
NEW = {"config.json": "new", "a.safetensors": "new", "c.safetensors": "new"}


def filled(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def publish(destination, overwrite=True, **options):
    with Publication(destination, "config.json", overwrite, ["*.safetensors"], **options) as publication:
        filled(publication.folder, NEW)
        publication.publish()


def test_safetensors_reads_what_is_saved(tmp_path):
    values = torch.arange(24.0).view(2, 3, 4)
    tensors = {"é": values.mT, "fp8": values.to(torch.float8_e4m3fn)[0, 0, :3], "scalar": torch.tensor(7)}
    tensors |= {"empty": torch.ones(0, 3), "bf16": values.bfloat16()[:, 1], "flags": values > 3}
    save_tensors(tmp_path / "file", tensors)
    assert_same_weights(load_file(tmp_path / "file"), tensors)


def test_pieces_go_in_any_order_and_none_may_be_left_out(tmp_path):
    described, values = [TensorInfo("x", torch.int64, (2, 3))], torch.arange(6).view(2, 3)
    with TensorWriter(tmp_path / "whole", described) as writer:
        writer.write("x", values[1], 3)
        writer.write("x", values[0])
    assert torch.equal(load_file(tmp_path / "whole")["x"], values)
    with pytest.raises(ValueError, match="x was not written"), TensorWriter(tmp_path / "half", described) as writer:
        writer.write("x", values[1], 3)


@pytest.mark.parametrize("others", [{}, {".git/HEAD": "mine"}], ids=["files", "folders"])
def test_overwriting_needs_the_flag_and_keeps_what_is_no_part_of_the_checkpoint(tmp_path, others):
    destination = filled(tmp_path / "out", OLD | others)
    with pytest.raises(LayoutError, match="--overwrite"):
        publish(destination, overwrite=False)
    assert contents(destination) == OLD | others
    publish(destination)
    assert contents(destination) == NEW | {"notes.txt": "mine"} | others
    assert os.listdir(tmp_path) == ["out"]


def test_the_current_folder_stays_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(".", overwrite=False)
    assert set(os.listdir()) == set(NEW)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_between_any_two_renames_is_undone(tmp_path):
    before = OLD | {".git/HEAD": "mine"}  # a folder to keep, so the files move one by one
    for survived in count():
        destination = filled(tmp_path / str(survived), before)
        if (child := os.fork()) == 0:
            calls, rename = count(), os.rename
            os.rename = lambda *paths: os._exit(9) if next(calls) == survived else rename(*paths)  # noqa: B023
            try:
                publish(destination)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        assert "config.json" not in contents(destination) or contents(destination) == before
        with Publication(destination, "config.json", overwrite=True):
            pass
        assert contents(destination) == before
    assert survived > 6
    assert contents(destination)["config.json"] == "new"


def test_a_second_writer_is_refused(tmp_path):
    with Publication(tmp_path / "out", "config.json") as first:
        with pytest.raises(LayoutError, match="Another process"):
            publish(tmp_path / "out")
        filled(first.folder, OLD)
        first.publish()
    assert contents(tmp_path / "out") == OLD


@pytest.mark.parametrize("destination", ["source", "source/inner", ".", "alias", "blobs"])
def test_the_destination_may_not_overlap_the_source(tmp_path, destination):
    source, blobs = filled(tmp_path / "source", OLD), filled(tmp_path / "blobs", OLD)
    (tmp_path / "alias").symlink_to(source)
    (source / "link").symlink_to(blobs / "a.safetensors")
    with pytest.raises(LayoutError, match="overlaps"):
        publish(tmp_path / destination, sources=[str(source), str(source / "link")])
