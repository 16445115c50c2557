"""Lifting a refusal with `allow`, such as that of an incomplete folder."""

import re

import pytest

from shardload import (
    CheckpointError,
    LayoutError,
    open_checkpoint,
)
from shardload.allow import REFUSALS
from shardload.cli.main import main
from tests.checkpoint.training_steps import SINGLE, weights_in
from tests.support.checking import assert_same_weights
from tests.support.making import ROOT, copy_of, edited_tensors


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


def test_the_manual_lists_every_refusal_that_can_be_lifted():
    manual = (ROOT / "docs/api.md").read_text().partition("## Lifting a refusal")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE) == list(REFUSALS)
