"""Settings and zero points that contradict each other. Every way in gives the right values, or refuses."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist

from shardload import (
    CheckpointError,
    Layout,
    export_checkpoint,
    from_tensors,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from shardload.cli.main import main
from shardload.core.loader import Loader
from shardload.engines.misreadings import check_group_indexes, misreading
from shardload.engines.schemes import EngineCuts
from shardload.ranks.communicator import Communicator
from shardload.verify.oracle import Oracle
from tests.formats.helpers import (
    decodes_to,
    refused,
)
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import (
    MORE,
    REFERENCES,
    copy_of,
    edited_json,
    edited_tensors,
    named,
    write,
)
from tests.support.ranks import outcomes
from tests.support.releases import gptq, write_release

V1 = REFERENCES["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"]
SYMMETRIC = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
SIZES = {"num_hidden_layers": 4, "num_experts": 12, "hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 64}
UNSAMPLED = "model.layers.1.self_attn.v_proj"


def reason_for(checkpoint):
    return misreading(checkpoint, EngineCuts(), lambda weight: True)


@pytest.fixture
def v2(tmp_path):
    """An asymmetric checkpoint that stores its zero points as they are, and its values."""
    folder = tmp_path / "v2"
    settings = SYMMETRIC | {"sym": False, "checkpoint_format": "gptq_v2"}
    expected = write_release(folder, lambda name: partial(gptq, stored_zero=8) if "_proj" in name else None, settings)
    name = "model.layers.0.mlp.experts.0.up_proj"
    with edited_tensors(folder) as tensors:
        tensors[f"{name}.qzeros"][0, 0] += 3
        expected[f"{name}.weight"][0, :32] -= 3 * tensors[f"{name}.scales"][0, 0].float()
    return folder, expected


def assert_right_everywhere(folder, expected, tmp_path):
    """Dense, verified, as a packed shard that is saved with its config, from a snapshot, and exported."""
    assert_same_weights(read_all(open_checkpoint(folder), dtype=torch.float32), expected)
    assert (main(["check", str(folder), "--deep"]), main(["load", str(folder), "--verify"])) == (0, 0)
    shard = load_shard(folder, Layout(), packed=True, dtype=torch.float32)
    save_snapshot([shard], tmp_path / "snapshot")
    again = load_shard(tmp_path / "snapshot", Layout(), packed=True, dtype=torch.float32)
    assert_same_weights({name: again.decode(name) for name in expected}, expected)
    assert again.config == shard.config
    export_checkpoint(folder, tmp_path / "like", folder)
    for copy in (write(tmp_path / "shard", dict(shard.tensors), **shard.config), tmp_path / "like"):
        checkpoint = open_checkpoint(copy)
        assert_same_weights(read_all(checkpoint, dtype=torch.float32), expected)
        assert reason_for(checkpoint) is None
    return shard.config["quantization_config"]


@pytest.mark.parametrize(
    "key", ["checkpoint_fromat", "checkpointFormat", "chekpoint_frmt", "qzeros_mode", "weight_layout", "gptq_version"]
)
def test_a_setting_that_may_change_the_values_is_refused(key, v2, tmp_path, capsys):
    folder, _ = v2
    with edited_json(folder / "config.json") as config:
        config["quantization_config"][key] = config["quantization_config"].pop("checkpoint_format")
    for call in (partial(load_shard, folder, Layout()), partial(export_checkpoint, folder, tmp_path / "out", "bf16")):
        with pytest.raises(CheckpointError, match=rf"{key}.*unknown_settings"):
            call()
    assert main(["check", str(folder)]) == 1
    assert key in capsys.readouterr().out
    with pytest.warns(UserWarning, match=key):
        assert load_shard(folder, Layout(), allow=["unknown_settings"]).tensors


@pytest.mark.filterwarnings("error")
def test_settings_of_other_things_load(v2):
    folder, expected = v2
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] |= {"wandb_project": "mine", "enable_torch_compile": True}
    assert_same_weights(read_all(open_checkpoint(folder), dtype=torch.float32), expected)
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] |= {"package": "mine", "recorder": "on", "loss_scale": 1000}
    with pytest.warns(UserWarning, match="package"):
        open_checkpoint(folder)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kept", [(), ("sym",), ("desc_act",)])
def test_the_side_file_fills_in_what_the_config_leaves_out(kept, v2, tmp_path):
    folder, expected = v2
    with edited_json(folder / "config.json") as config:
        side = config["quantization_config"]
        config["quantization_config"] = {key: side[key] for key in ("quant_method", "bits", "group_size", *kept)}
    (folder / "quantize_config.json").write_text(json.dumps(side))
    assert assert_right_everywhere(folder, expected, tmp_path)["checkpoint_format"] == "gptq_v2"
    assert "omits a setting" in reason_for(open_checkpoint(folder))
    side["checkpoint_fromat"] = side.pop("checkpoint_format")
    (folder / "quantize_config.json").write_text(json.dumps(side))
    with pytest.raises(CheckpointError, match="checkpoint_fromat"):
        open_checkpoint(folder)


@pytest.mark.filterwarnings("ignore:The config says")
@pytest.mark.parametrize(
    ("source", "key", "false", "true"),
    [(V1, "sym", True, False), (REFERENCES["awq-qwen3_moe-w4-g32-asym"], "zero_point", False, True)],
    ids=["gptq", "awq"],
)
def test_a_false_claim_of_symmetry_is_corrected(source, key, false, true, tmp_path):
    expected, folder = read_all(open_checkpoint(source), dtype=torch.float32), copy_of(source, tmp_path)
    with edited_json(folder / "config.json") as config:
        config["quantization_config"][key] = false
    with pytest.warns(UserWarning, match="not symmetric"):
        assert "mislabels" in reason_for(open_checkpoint(folder))
    assert assert_right_everywhere(folder, expected, tmp_path)[key] is true


@pytest.mark.filterwarnings("error")
def test_true_claims_stand():
    checkpoint = open_checkpoint(MORE["autoround-qwen3_moe-w4-sym-mixed"])
    check_group_indexes(checkpoint, Loader(Communicator(), checkpoint.files))
    assert reason_for(checkpoint) is None
    assert load_shard(checkpoint, Layout(), packed=True).config["quantization_config"]["sym"]


def symmetric_model(folder):
    return write_release(folder, lambda name: gptq if "_proj" in name else None, SYMMETRIC, **SIZES)


def test_each_weights_zero_points_are_checked(tmp_path):
    expected = symmetric_model(tmp_path)
    assert_same_weights(dict(load_shard(tmp_path, Layout(), dtype=torch.float32).tensors), expected)
    path = tmp_path / "model.safetensors"
    sound = path.read_bytes()
    zeros = [
        weight.parts["qzeros"] for weight in open_checkpoint(tmp_path).weights.values() if "qzeros" in weight.parts
    ]
    assert len(zeros) == 160
    for number, part in enumerate(zeros):
        path.write_bytes(sound[: part.offset] + b"\x88" * part.nbytes + sound[part.offset + part.nbytes :])
        with pytest.raises(CheckpointError, match=part.name):
            load_shard(tmp_path, Layout(), packed=number % 2 == 0)


def load_with_exchange(rank, folder):
    return len(load_shard(folder, Layout(tp=2), group=dist.group.WORLD, exchange="always", packed=True).tensors)


def test_one_weight_under_the_other_label_is_refused_by_every_reader(kernel, tmp_path):
    symmetric_model(folder := tmp_path / "in")
    with edited_tensors(folder) as tensors:
        tensors[f"{UNSAMPLED}.qzeros"].view(torch.uint8).fill_(0x88)
    checkpoint = open_checkpoint(folder)
    for read in (
        lambda: checkpoint.read(f"{UNSAMPLED}.weight"),
        lambda: load_shard(folder, Layout(tp=2), rank=1, packed=True, staging_bytes=4096),
        lambda: load_shard(from_tensors(stored_tensors(folder), checkpoint.config), Layout()),
        lambda: export_checkpoint(folder, tmp_path / "out", "bf16"),
        lambda: list(checkpoint.stream()),
        lambda: check_group_indexes(checkpoint, Loader(Communicator(), checkpoint.files)),
    ):
        with pytest.raises(CheckpointError, match=f"{UNSAMPLED}.qzeros are one step off"):
            read()
    assert main(["check", str(folder)]) == 1


def test_zero_points_that_other_ranks_send_are_checked(tmp_path):
    symmetric_model(tmp_path)
    assert outcomes(2, load_with_exchange, tmp_path) == [len(stored_tensors(tmp_path))] * 2
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{UNSAMPLED}.qzeros"].view(torch.uint8).fill_(0x88)
    assert all(UNSAMPLED in str(outcome) for outcome in outcomes(2, load_with_exchange, tmp_path))


def test_one_asymmetric_zero_point_is_decoded_but_not_passed_on_as_symmetric(tmp_path):
    expected, name = symmetric_model(tmp_path), f"{UNSAMPLED}.weight"
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{UNSAMPLED}.qzeros"][1, -1] -= 2
        expected[name][-8, 32:] += 2 * tensors[f"{UNSAMPLED}.scales"][1, -8].float()
    assert torch.equal(load_shard(tmp_path, Layout(), dtype=torch.float32).tensors[name], expected[name])
    with pytest.raises(CheckpointError, match=f"{UNSAMPLED}.qzeros are not symmetric"):
        load_shard(tmp_path, Layout(), packed=True)


def symmetric_gptq(folder, bits, stored_zeros, **settings):
    """Modules whose codes count from 0 down each column. Returns their true values."""

    def words(values):
        stream = sum(value << bits * at for at, value in enumerate(values)).to_bytes(len(values) * bits // 8, "little")
        return torch.frombuffer(bytearray(stream), dtype=torch.int32)

    codes, tensors = [at % (1 << bits) for at in range(32)], {}
    for module, zero in stored_zeros.items():
        parts = {"qweight": words(codes)[:, None].repeat(1, 64), "qzeros": words([zero] * 64)[None]}
        tensors |= named(module, parts | {"scales": torch.full((1, 64), 0.5, dtype=torch.float16)})
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": True} | settings
    write(folder, tensors, dtype="float32", quantization_config=config)
    return ((torch.tensor(codes) - (1 << bits - 1)) * 0.5).expand(64, 32)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("less_one", "settings"),
    [
        (False, {"checkpoint_format": "gptq"}),
        (False, {}),
        (True, {"checkpoint_format": "gptq_v2"}),
        (False, {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
        (True, {"quant_method": "auto-round", "packing_format": "auto_round"}),
    ],
)
def test_sym_fixes_the_zero_whatever_the_label(bits, less_one, settings, tmp_path):
    expected = symmetric_gptq(tmp_path, bits, dict.fromkeys("xy", (1 << bits - 1) - less_one), **settings)
    with pytest.warns(UserWarning, match="follows `sym`"):
        checkpoint = open_checkpoint(tmp_path)
    assert torch.equal(checkpoint.read("x.weight"), expected)
    assert torch.equal(Oracle(str(tmp_path)).decode("x.weight", (64, 32), torch.float32)[0], expected)
    assert "mislabels" in misreading(checkpoint, EngineCuts(), lambda weight: True)
    shard = load_shard(checkpoint, Layout(), packed=True)
    decodes_to(write(tmp_path / "shard", dict(shard.tensors), **shard.config), {"x.weight": expected})
    save_snapshot([shard], snapshot := tmp_path.with_name(f"{tmp_path.name}-snapshot"))
    assert torch.equal(load_shard(snapshot, Layout(), packed=True).decode("x.weight"), expected)


def test_zero_points_under_both_labels_are_refused_and_asymmetric_ones_are_believed(tmp_path):
    expected = symmetric_gptq(tmp_path, 4, {"x": 7, "y": 8})
    refused(tmp_path, r"x\.qzeros holds GPTQ v1's zero points and y\.qzeros holds v2's")
    symmetric_gptq(tmp_path, 4, {"x": 7, "y": 8}, sym=False)
    decodes_to(tmp_path, {"x.weight": expected, "y.weight": expected - 0.5})


@pytest.mark.parametrize("side_file_is_beside", ["the weights", "the config"])
def test_a_given_config_is_completed_by_the_side_file_too(side_file_is_beside, v2, tmp_path):
    folder, expected = v2
    config = json.loads((folder / "config.json").read_text())
    settings = config["quantization_config"]
    config["quantization_config"] = {key: settings[key] for key in ("quant_method", "bits", "group_size")}
    (given := tmp_path / "given").mkdir()
    (given / "config.json").write_text(json.dumps(config))
    (folder if side_file_is_beside == "the weights" else given).joinpath("quantize_config.json").write_text(
        json.dumps(settings)
    )
    for location in (given, given / "config.json"):
        assert_same_weights(read_all(open_checkpoint(folder, config=location), dtype=torch.float32), expected)
