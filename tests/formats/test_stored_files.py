"""Files and tensors that are easily mistaken for weights, or for damage."""

import re

import pytest
import torch
from safetensors.torch import save_file

from shardload import (
    export_checkpoint,
    open_checkpoint,
)
from shardload.cli.main import main
from tests.formats.helpers import (
    AWQ,
    CODES,
    EXPERTS,
    quietly,
    refused,
)
from tests.support.checking import assert_same_weights, read_all
from tests.support.making import (
    copy_of,
    named,
    split_in_two,
    write,
)


@pytest.mark.parametrize(
    "name", ["experts.gate_up_proj_packed", "mlp.w1_codes", "q_proj.W_q", "q_proj.weight._data", "q_proj.trellis", "w2"]
)
def test_integers_where_a_weight_belongs_are_refused(name, tmp_path):
    write(tmp_path, {f"model.layers.0.{name}": torch.zeros(4, 8, 8, dtype=torch.int32)})
    refused(tmp_path, re.escape(name))
    assert main(["check", str(tmp_path)]) == 1


def test_integer_tables_pass_and_other_integers_are_reported(tmp_path):
    tables = {"layers.0.ffn.gate.tid2eid": torch.int32, "h.0.attn.bias": torch.uint8, "rope.position_ids": torch.int64}
    tensors = {name: torch.ones(4, 2, dtype=dtype) for name, dtype in tables.items()}
    assert_same_weights(read_all(quietly(write(tmp_path, tensors))), tensors)
    with pytest.warns(UserWarning, match=r"the integer tensor layers\.0\.lut"):
        open_checkpoint(write(tmp_path, {"layers.0.lut": torch.ones(4, 2, dtype=torch.uint8)}))


def test_a_file_that_the_index_omits_is_named(tmp_path):
    folder = split_in_two(copy_of(AWQ, tmp_path))
    for name in ("adapter_model", "consolidated"):
        save_file({name: torch.ones(2)}, folder / f"{name}.safetensors")
    quietly(folder)
    save_file({"mtp.fc.weight": torch.ones(2)}, folder / "mtp.safetensors")
    with pytest.warns(UserWarning, match=r": mtp\.safetensors is not in the index"):
        open_checkpoint(folder)


def test_one_of_two_copies_is_read(tmp_path):
    write(tmp_path, {"model.norm.weight": torch.ones(2)})
    save_file({"norm.weight": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    assert list(quietly(tmp_path).weights) == ["model.norm.weight"]
    (tmp_path / "params.json").write_text('{"dim": 2}')
    assert (list(quietly(tmp_path).weights), quietly(tmp_path).config) == (["model.norm.weight"], {})
    assert quietly(tmp_path / "consolidated.safetensors").config == {"dim": 2}


@pytest.mark.parametrize("pattern", ["model-00001-TP-00{}", "consolidated.0{}", "model-rank-{}-part-0", "model{}-mp2"])
def test_files_that_are_split_per_rank_are_called_so(pattern, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for rank in range(2):
        save_file({f"{EXPERTS}.0.w1.weight": torch.ones(2, 2)}, tmp_path / f"{pattern.format(rank)}.safetensors")
    refused(tmp_path, "split per rank")


def test_transformers_name_for_an_input_scale_is_known(tmp_path):
    parts = {"weight": CODES, "weight_scale_inv": torch.tensor(0.5), "activation_scale": torch.tensor(0.123)}
    write(tmp_path / "in", named("x", parts), dtype="bfloat16", quantization_config={"quant_method": "fp8"})
    assert torch.equal(open_checkpoint(tmp_path / "in").read("x.activation_scale"), parts["activation_scale"])
    with pytest.warns(UserWarning, match="1 scales for activations"):
        export_checkpoint(tmp_path / "in", tmp_path / "out", "bf16")
