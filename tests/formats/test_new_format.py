"""A new quantization method takes one class and one entry in the list."""

import pytest
import torch

from shardload import CheckpointError, Layout, LayoutError, load_shard, open_checkpoint, plan_shard, save_snapshot
from shardload.cli.main import main
from shardload.formats.encoding import COLUMNS, Encoding, Field, Role
from shardload.formats.method import QuantizationMethod
from shardload.formats.registry import METHODS
from tests.support.making import edited_json, edited_tensors, named, write


class Toy(QuantizationMethod):
    """Four 2-bit codes in a byte, and a step for each group. A value is (code - its module's offset) * step."""

    names = ("toy",)
    code_parts, other_parts = ("crumbs",), ("steps",)

    def encoding(self, name, parts):
        offset, cell = self.settings["offsets"][name], (1, self.settings["group_size"])
        codes = Field(Role.CODES, "crumbs", (torch.uint8,), packed_bits=2, packed_axis=COLUMNS, offset=offset)
        return Encoding("toy/int2", (codes, Field(Role.SCALE, "steps", (torch.float32,), cell=cell)))


SETTINGS = {"quant_method": "toy", "group_size": 6, "offsets": {"x.weight": 1, "y.weight": 0}}
# The rows' codes are 0123 3210 1133 and 2222 0033 1023. The first of each four is in the lowest bits.
CRUMBS = [[0b11_10_01_00, 0b00_01_10_11, 0b11_11_01_01], [0b10_10_10_10, 0b11_11_00_00, 0b11_10_00_01]]
STEPS = [[0.5, 2], [1, -0.25]]
X = torch.tensor([[-0.5, 0, 0.5, 1, 1, 0.5, 0, -2, 0, 0, 4, 4], [1, 1, 1, 1, -1, -1, -0.5, -0.5, 0, 0.25, -0.25, -0.5]])
Y = torch.tensor([[0, 0.5, 1, 1.5, 1.5, 1, 2, 0, 2, 2, 6, 6], [2, 2, 2, 2, 0, 0, -0.75, -0.75, -0.25, 0, -0.5, -0.75]])
HALVES, THIRDS = (Layout(tp=tp, rules={"x": "rowwise"}) for tp in (2, 3))


@pytest.fixture
def toy(tmp_path):
    parts = {"crumbs": torch.tensor(CRUMBS, dtype=torch.uint8), "steps": torch.tensor(STEPS)}
    tensors = named("x", parts) | named("y", {part: tensor.clone() for part, tensor in parts.items()})
    METHODS.append(Toy)
    yield write(tmp_path / "toy", tensors, dtype="float32", quantization_config=SETTINGS)
    METHODS.remove(Toy)


def test_it_loads_dense_with_each_modules_own_settings(toy, kernel):
    tensors = load_shard(toy, Layout()).tensors
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "x.weight": X.tolist(),
        "y.weight": Y.tolist(),
    }


def test_it_can_be_cut_inside_a_group(toy, kernel):
    for rank in range(3):
        assert torch.equal(load_shard(toy, THIRDS, rank=rank).tensors["x.weight"], X[:, 4 * rank : 4 * rank + 4])


def test_it_stays_packed_when_cut_inside_a_byte_and_in_a_snapshot(toy, kernel, tmp_path):
    shards = [load_shard(toy, HALVES, rank=rank, packed=True) for rank in range(2)]
    save_snapshot(shards, tmp_path / "snapshot")
    for shard in (shards[1], load_shard(tmp_path / "snapshot", HALVES, rank=1, packed=True)):
        assert shard.tensors["x.crumbs"].tolist() == [[0b01_01_00_01, 0b11_11], [0b00_01_11_11, 0b11_10]]
        assert shard.tensors["x.steps"].tolist() == [[2], [-0.25]]
        assert shard.config["quantization_config"] == SETTINGS
        assert torch.equal(shard.decode("x.weight"), X[:, 6:])


@pytest.mark.parametrize("regrid", [False, True])
def test_it_is_not_regridded_because_its_config_would_not_say_so(toy, regrid):
    with pytest.raises(LayoutError, match=r"x\.weight .* inside a group of 6") as caught:
        plan_shard(open_checkpoint(toy), THIRDS, 0, packed=True, regrid=regrid)
    assert "regrid" not in str(caught.value).rpartition("Use")[2]


def test_a_method_that_claims_to_regrid_must_update_its_config(toy, monkeypatch):
    monkeypatch.setattr(Toy, "can_regrid", True)
    with pytest.raises(NotImplementedError, match="Toy sets can_regrid"):
        load_shard(toy, THIRDS, rank=0, packed=True, regrid=True)


def test_a_missing_part_or_config_is_refused(toy):
    with edited_tensors(toy) as tensors:
        del tensors["y.steps"]
    with pytest.raises(CheckpointError, match=r"y\.weight lacks its steps"):
        open_checkpoint(toy)
    with edited_json(toy / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(CheckpointError, match="no quantization_config says how"):
        open_checkpoint(toy)


def test_verify_says_that_it_has_no_decoder_for_it(toy, capsys):
    assert main(["load", str(toy), "--verify", "--device=cpu"]) == 2
    assert "no independent decoder for 'toy' weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "traits"),
    [
        (torch.int32, {"packed_bits": 2, "packed_axis": COLUMNS}),
        (torch.int16, {"packed_bits": 2, "packed_axis": COLUMNS, "code": "uint"}),
        (torch.int32, {"code": "int"}),
    ],
)
def test_an_encoding_that_the_kernels_cannot_read_is_refused(dtype, traits, toy, monkeypatch):
    fields = (Field(Role.CODES, "crumbs", (dtype,), **traits), Field(Role.SCALE, "steps", (torch.float32,)))
    monkeypatch.setattr(Toy, "encoding", lambda *args: Encoding("toy/wide", fields))
    with edited_tensors(toy) as tensors:
        tensors["x.crumbs"] = tensors["x.crumbs"].to(dtype)
    with pytest.raises(CheckpointError, match=r"x\.crumbs is int\d+, which the kernels cannot read"):
        open_checkpoint(toy)
