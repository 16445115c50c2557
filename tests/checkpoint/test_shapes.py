"""True shapes in one process: stored, derived, or refused."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shardload import CheckpointError, open_checkpoint, resolve_shapes
from tests.support.checking import assert_same_weights, read_all, same_bits
from tests.support.making import COMMITTED, DOWN, EXPERT, edited_tensors, named, packed_config, random_packed, write


@pytest.mark.parametrize(
    "spoil",
    [None, lambda copy: copy[:0], lambda copy: copy[1:], torch.Tensor.bfloat16],
    ids=["gone", "empty", "part", "float"],
)
def test_shapes_are_derived_where_no_copy_is_complete(moe, own_moe, spoil):
    with edited_tensors(own_moe) as tensors:
        for name in [name for name in tensors if name.endswith("weight_shape")]:
            tensors.update({name: spoil(tensors[name])}) if spoil else tensors.pop(name)
    derived, stored = open_checkpoint(own_moe), open_checkpoint(moe)
    assert_same_weights(read_all(derived), read_all(stored))
    sources = [
        weight.shape_source
        for weight in (derived.weights[DOWN], stored.weights[DOWN], stored.weights["lm_head.weight"])
    ]
    assert sources == ["derived", "stored", "header"]
    assert stored.weights[DOWN].authority is None


def test_a_shape_that_suits_one_projection_is_still_checked_for_the_next(tmp_path):
    parts, settings, _ = random_packed(torch.Generator(), (16, 72), 3, "channel")
    tensors = named(f"{EXPERT}.down_proj", parts) | named(f"{EXPERT}.up_proj", {k: v.clone() for k, v in parts.items()})
    config = {"hidden_size": 16, "moe_intermediate_size": 72, "quantization_config": packed_config(**settings)}
    with pytest.raises(CheckpointError, match=r"up_proj.weight is \(16, 72\), but the config makes it \(72, 16\)"):
        open_checkpoint(write(tmp_path, tensors, **config))


def in_72(folder, sibling=False, stored=None, **config):
    """Seven 3-bit words a row hold 65 to 74 values."""
    parts, settings, expected = random_packed(torch.Generator(), (16, 72), 3, "channel")
    parts.pop("weight_shape") if stored is None else parts.update(weight_shape=torch.tensor(stored))
    tensors = named(f"{EXPERT}.down_proj", parts)
    if sibling:
        tensors[f"{EXPERT}.up_proj.weight"] = torch.zeros(72, 16)
    config |= {"model_type": "qwen3_moe", "intermediate_size": 70, "quantization_config": packed_config(**settings)}
    return open_checkpoint(write(folder, tensors, **config)), expected


@pytest.mark.parametrize("evidence", [{"moe_intermediate_size": 72}, {"sibling": True}], ids=str)
def test_the_width_comes_from_the_config_or_a_sibling(evidence, tmp_path):
    checkpoint, expected = in_72(tmp_path, **evidence)
    assert same_bits(checkpoint.read(DOWN, dtype=torch.float32), expected)


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({}, "65 to 74"),
        ({"moe_intermediate_size": 70, "sibling": True}, r"disagree, giving \(16, 70\), \(16, 72\)"),
        ({"moe_intermediate_size": 96}, r"\(16, 96\) does not fit"),
        ({"moe_intermediate_size": 72, "stored": (16, 71)}, r"is \(16, 71\), but the config makes it \(16, 72\)"),
        ({"stored": (16, 96)}, r"is \(16, 96\).*would be \(16, 9\), but it is \(16, 7\)"),
        ({"stored": (15, 72)}, r"is \(15, 72\)"),
        ({"stored": (16, -72)}, "sizes are positive"),
    ],
    ids=str,
)
def test_a_shape_is_never_guessed(evidence, message, tmp_path):
    with pytest.raises(CheckpointError, match=f"{DOWN}.*{message}"):
        in_72(tmp_path, **evidence)


@pytest.mark.parametrize("spoil", [lambda copy: copy[:0], lambda copy: copy[:1], lambda copy: copy.to("meta")])
def test_resolve_shapes_derives_a_whole_mla_model_from_slices(spoil):
    source = COMMITTED / "ct-glm_moe_dsa-w3a16-g32-asym"
    state = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    state = {
        name: spoil(tensor) if name.endswith("shape") else tensor[: len(tensor) // 2] for name, tensor in state.items()
    }
    expected = json.loads(source.with_name(f"{source.name}.expected.json").read_text())
    shapes = resolve_shapes(state, json.loads((source / "config.json").read_text()))
    assert shapes == {name: tuple(facts["shape"]) for name, facts in expected.items()}


def test_plain_tensors_bound_a_shape_but_never_settle_it():
    parts, settings, _ = random_packed(torch.Generator(), (64, 512), 3, "group", 128)
    config = {"quantization_config": packed_config(**settings)}

    def resolve(*shape):
        return resolve_shapes(
            named(f"{EXPERT}.down_proj", parts | {"weight_shape": torch.tensor(shape).long()}), config
        )

    assert resolve(128, 1024) == {DOWN: (128, 1024)}
    with pytest.raises(CheckpointError, match=r"is \(64, 448\).*but it is \(64, 48\)"):
        resolve(64, 448)
    with pytest.raises(CheckpointError, match="its tensors may be slices"):
        resolve()
