"""bitsandbytes: its stated shapes, its parts and its state dicts."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shardload import (
    CheckpointError,
    Layout,
    from_tensors,
    load_shard,
    open_checkpoint,
)
from shardload.verify.oracle import Oracle
from tests.formats.helpers import (
    FP4,
    INT8,
    NF4,
    saved,
)
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import (
    MORE,
    copy_of,
    edited_tensors,
    write,
)

DOWN = "model.layers.0.mlp.experts.0.down_proj"
STATE = "weight.quant_state.bitsandbytes__fp4"


def as_bytes(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize("style", ["colwise", "rowwise"])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_a_slice_of_bitsandbytes_states_its_own_shape(storage, style, kernel, tmp_path):
    module = "model.layers.0.self_attn.q_proj"
    tensors = {key: tensor for key, tensor in stored_tensors(MORE[FP4]).items() if key.startswith(module)}
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"].flatten().view(storage)[:, None]
    settings = {"quant_method": "bitsandbytes", "bnb_4bit_quant_storage": str(storage).removeprefix("torch.")}
    folder = write(tmp_path / "one", tensors, dtype="bfloat16", quantization_config=settings)
    expected = open_checkpoint(MORE[FP4]).read(f"{module}.weight").chunk(2, int(style == "rowwise"))[1]
    shard = load_shard(folder, Layout(tp=2, rules={module: style}), rank=1, packed=True)
    state = json.loads(bytes(shard.tensors[f"{module}.weight.quant_state.bitsandbytes__fp4"].tolist()))
    assert state["shape"] == list(expected.shape)
    assert shard.config["quantization_config"]["bnb_4bit_quant_storage"] == "uint8"
    alone = Oracle(str(saved(shard, tmp_path / "shard")))
    assert torch.equal(alone.decode(f"{module}.weight", expected.shape, torch.bfloat16)[0], expected)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        (INT8, "weight_format", torch.tensor(2, dtype=torch.uint8), "tiled order"),
        (FP4, STATE, None, "lacks its quant_state"),
        (FP4, STATE, as_bytes("{"), "not bitsandbytes' JSON"),
        (FP4, STATE, as_bytes('{"blocksize": 64, "shape": [128, 128]}'), r"would be \(8192, 1\)"),
        (FP4, STATE, as_bytes(" " * 5000), "5,000 bytes"),
        (FP4, "weight.quant_map", torch.zeros(15), r"would be \(16,\)"),
        (NF4, "weight.nested_absmax", torch.zeros(1), r"would be \(2,\)"),
    ],
)
def test_bad_parts_of_bitsandbytes_are_refused(name, part, tensor, message, tmp_path):
    with edited_tensors(folder := copy_of(MORE[name], tmp_path)) as tensors:
        del tensors[f"{DOWN}.{part}"]
        tensors |= {} if tensor is None else {f"{DOWN}.{part}": tensor}
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


def test_a_state_dict_of_bitsandbytes_is_a_source():
    source = open_checkpoint(MORE[NF4])
    live = from_tensors(load_file(MORE[NF4] / "model.safetensors"), source.config)
    assert_same_weights(read_all(live), read_all(source))
