"""Quark's integers and algorithms."""

import pytest
import torch

from shardload import (
    Layout,
    load_shard,
    open_checkpoint,
)
from tests.formats.helpers import (
    QUARK,
)
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import MORE, named, write


@pytest.mark.parametrize("order", ["order", "reorder"])
def test_quarks_integers_per_channel_are_not_transposed(order, kernel, tmp_path):
    def packed(values):
        slots = [0, 2, 4, 6, 1, 3, 5, 7] if order == "reorder" else range(8)
        return sum((values[..., slot::8] & 15) << 4 * at for at, slot in enumerate(slots)).int()

    codes, zeros, scales = torch.randint(16, (16, 64)), torch.randint(16, (16,)), torch.rand(16)
    parts = {"weight": packed(codes), "weight_zero_point": packed(zeros), "weight_scale": scales}
    settings = {"global_quant_config": {"weight": {"dtype": "uint4", "qscheme": "per_channel", "ch_axis": 0}}}
    settings |= {"quant_method": "quark", "export": {"pack_method": order}}
    write(tmp_path, named("x", parts), quantization_config=settings)
    expected = (codes - zeros[:, None]) * scales[:, None]
    assert torch.equal(open_checkpoint(tmp_path).read("x.weight"), expected)
    shard = load_shard(tmp_path, Layout(tp=4, rules={"x": "colwise"}), rank=1, packed=True)
    assert torch.equal(shard.decode("x.weight"), expected[4:8])


def test_quarks_last_word_of_outputs_may_be_partly_filled(kernel, tmp_path):
    module, source = "model.layers.0.self_attn.k_proj", open_checkpoint(MORE[QUARK])
    tensors = {key: tensor for key, tensor in stored_tensors(MORE[QUARK]).items() if key.startswith(module)}
    tensors[f"{module}.weight_scale"] = tensors[f"{module}.weight_scale"][:, :60]
    write(tmp_path, tensors, quantization_config=source.config["quantization_config"])
    assert torch.equal(open_checkpoint(tmp_path).read(f"{module}.weight"), source.read(f"{module}.weight")[:60])


def test_quarks_folded_algorithms_load():
    config = open_checkpoint(MORE[QUARK]).config
    config["quantization_config"]["algo_config"] = [{"name": "awq"}, {"name": "rotation", "r1": True, "r2": True}]
    assert_same_weights(read_all(open_checkpoint(MORE[QUARK], config=config)), read_all(open_checkpoint(MORE[QUARK])))
