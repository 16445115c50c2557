"""A folder that torch.distributed.checkpoint saved, as a source."""

import json
import os
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from shardload import CheckpointError, Layout, export_checkpoint, from_tensors, load_shard, open_checkpoint
from shardload.cli.main import main
from tests.support.checking import assert_same_weights, read_all
from tests.support.models import dense_model, tiny_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_on_rank(rank, root):
    draw, mesh, state = (
        random.Random(0),
        DeviceMesh("cpu", [[0, 1], [2, 3]]),
        tiny_model("gpt_oss", vocab_size=61).state_dict(),
    )
    for name, tensor in state.items():
        placements = [draw.choice([Replicate(), *map(Shard, range(tensor.ndim))]) for _ in range(2)]
        state[name] = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    dcp.save({"app": {"model": state, "optimizer": {"state": state}}, "step": 20}, checkpoint_id=root / "cut")
    strided = distribute_tensor(
        torch.ones(8, 2), mesh, [_StridedShard(0, split_factor=2), Replicate()], src_data_rank=None
    )
    try:
        dcp.save({"a.weight": strided}, checkpoint_id=root / "strided")
    except dcp.CheckpointException:
        return False
    return True


def test_any_cuts_are_read_in_one_process(tmp_path):
    saves_strided = on_ranks(4, save_on_rank, tmp_path)[0]
    model = tiny_model("gpt_oss", vocab_size=61)
    checkpoint = open_checkpoint(tmp_path / "cut", config=model.config.to_dict())
    assert_same_weights(read_all(checkpoint, dtype=torch.float32), model.state_dict())
    for rank in range(2):
        sources = (checkpoint, from_tensors(model.state_dict(), model.config))
        assert_same_weights(
            *(load_shard(source, Layout(tp=2), rank=rank, dtype=torch.float32).tensors for source in sources)
        )
    file, expected = checkpoint.files["lm_head.weight"], model.lm_head.weight.detach().numpy().tobytes()
    file.read_into([(3, buffer := memoryview(bytearray(len(expected) - 5)))])
    assert buffer == expected[3:-2]
    if saves_strided:
        with pytest.raises(CheckpointError, match="overlap or leave gaps"):
            open_checkpoint(tmp_path / "strided", config={})


@pytest.fixture
def trained(moe, tmp_path):
    state = dense_model(moe, tmp_path / "dense").state_dict()
    state["lm_head.weight"] = state["lm_head.weight"].T.contiguous().T
    dcp.save({f"module._orig_mod.{name}": tensor for name, tensor in state.items()}, checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_command_makes_a_release_of_it(trained, own_moe, tmp_path, capsys):
    (own_moe / "tokenizer.json").write_text("{}")
    config = ["--config", str(own_moe)]
    assert main(["export", str(trained), str(tmp_path / "out"), "--like", str(own_moe), *config]) == 0
    assert_same_weights(read_all(open_checkpoint(tmp_path / "out")), read_all(open_checkpoint(own_moe)))
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    for command in (["inspect"], ["check", "--deep"], ["plan", "--ep", "2"], ["load"]):
        assert main([*command, str(trained), *config]) == 0
    assert main(["inspect", str(trained)]) == 2
    assert "DCP folder, which has no config" in " ".join(capsys.readouterr().err.split())


def test_a_config_takes_the_place_of_a_folders_own(own_moe, moe, tmp_path):
    (own_moe / "config.json").rename(tmp_path / "elsewhere.json")
    for config in (tmp_path / "elsewhere.json", moe, json.loads((moe / "config.json").read_text())):
        assert_same_weights(read_all(open_checkpoint(own_moe, config=config)), read_all(open_checkpoint(moe)))
    for config, message in ((tmp_path / "absent", "does not exist"), (3, "must be config.json as a dict")):
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(own_moe, config=config)


@pytest.mark.parametrize("count", [1, 100_000], ids=["one frame", "many frames"])
def test_the_plans_that_megatron_adds_are_not_read(count, trained, moe, tmp_path):
    expected = read_all(open_checkpoint(trained, config=moe))
    metadata = pickle.loads((trained / ".metadata").read_bytes())
    metadata.all_local_plans = [MakesAFolder(str(tmp_path / "ran")), *range(count)]
    (trained / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same_weights(read_all(open_checkpoint(trained, config=moe)), expected)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_its_pickle_runs_nothing(trained, moe, tmp_path):
    (trained / ".metadata").write_bytes(pickle.dumps(MakesAFolder(str(tmp_path / "ran"))))
    with pytest.raises(CheckpointError, match="mkdir, which is none of DCP's own classes"):
        open_checkpoint(trained, config=moe)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (".metadata", None, "is missing"),
        (".metadata", lambda data: data[:200], "is not the metadata"),
        ("__0_0.distcp", lambda data: data[:-2000], "too few for its .metadata"),
        ("__0_0.distcp", lambda data: bytes(len(data)), "as its .metadata says"),
    ],
)
def test_a_damaged_folder_is_refused(name, damage, message, trained, moe, tmp_path):
    path = trained / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(CheckpointError, match=message):
        export_checkpoint(open_checkpoint(trained, config=moe), tmp_path / "out", "bf16")
    assert not (tmp_path / "out").exists()


def test_two_models_in_one_folder_are_not_chosen_between(tmp_path):
    state = tiny_model("llama").state_dict()
    dcp.save({"actor": state, "critic": state}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="several models: 'actor', 'critic'"):
        open_checkpoint(tmp_path, config={})
