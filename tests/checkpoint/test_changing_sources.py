"""Files and live tensors that change after they were opened."""

import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    export_checkpoint,
    from_tensors,
    load_shard,
    open_checkpoint,
)
from tests.checkpoint.training_steps import SINGLE, backdate, trained
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import copy_of


@pytest.mark.parametrize("replace", [os.replace, shutil.copy2])
def test_a_file_that_is_replaced_by_one_of_the_same_time_is_noticed(steps, replace, tmp_path):
    folder, newer = copy_of(steps[0], tmp_path), copy_of(steps[1], tmp_path / "newer")
    backdate(folder)
    backdate(newer)
    checkpoint = open_checkpoint(folder)
    load_shard(checkpoint, Layout(tp=2), rank=0)
    time.sleep(0.02)  # the clock of change times ticks only every few milliseconds
    replace(newer / SINGLE, folder / SINGLE)
    with pytest.raises(CheckpointError, match="has changed since"):
        load_shard(checkpoint, Layout(tp=2), rank=1)


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o400), lambda path: os.link(path, f"{path}.backup")])
def test_a_file_whose_bytes_stay_is_still_read(steps, change, tmp_path):
    folder = copy_of(steps[0], tmp_path)
    checkpoint = open_checkpoint(folder)
    change(folder / SINGLE)
    assert_same_weights(read_all(checkpoint), load_file(steps[0] / SINGLE))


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
