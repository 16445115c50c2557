"""Each option of torch's DCP writers gives a folder that loads bit for bit, or that is refused by the option's name."""

import os
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shardload import CheckpointError, Layout, export_checkpoint, load_shard, open_checkpoint
from tests.checkpoint.training_steps import weights_in
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WRITERS = {
    "plain": {},
    "a file for each tensor": {"single_file_per_rank": False},
    "threads": {"thread_count": 3, "sync_files": False},
    "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    "safetensors in threads": {"serialization_format": SerializationFormat.SAFETENSORS, "thread_count": 2},
}
ALONE = {"use_collectives": False}


def state_at(step):
    return {name: tensor + step for name, tensor in tiny_model("llama").state_dict().items()}


def spread(state, ranks, replicates_vectors=True):
    mesh = DeviceMesh.from_group(ranks, "cpu")
    spread_state = {}
    for number, (name, tensor) in enumerate(state.items()):
        placement = Replicate() if replicates_vectors and tensor.ndim == 1 else Shard(number % tensor.ndim)
        spread_state[name] = distribute_tensor(tensor, mesh, [placement], src_data_rank=None)
    return spread_state


def save_in_every_way(rank, root):
    warnings.simplefilter("ignore")
    world, pair = dist.group.WORLD, dist.new_group([0, 1])
    whole = state_at(0)
    state = spread(whole, world)
    nested = {"model": state, "step": 7, "data": {"position": rank}}
    for name, options in WRITERS.items():
        dcp.save(nested, storage_writer=dcp.FileSystemWriter(root / name, **options))
        dcp.save(nested, storage_writer=dcp.FileSystemWriter(root / f"{name}, alone", **options), **ALONE)
    dcp.async_save(nested, checkpoint_id=root / "async").result()
    dcp.async_save(nested, checkpoint_id=root / "async, alone", **ALONE).result()
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    dcp.save(state, checkpoint_id=root / "planner", planner=planner)
    dcp.save(whole, checkpoint_id=root / "replicas", **ALONE)
    dcp.save(dict(list(whole.items())[rank::3]), checkpoint_id=root / "stages", **ALONE)
    dcp.save(spread(state_at(1), world), checkpoint_id=root / "twice", **ALONE)
    dcp.save(state, checkpoint_id=root / "twice", **ALONE)
    for name, joins in (("consolidated", True), ("distributed", False)):
        writer = dcp.HuggingFaceStorageWriter(root / name, save_distributed=True, enable_consolidation=joins)
        dcp.save(state, storage_writer=writer)

    for step in range(2):
        sharded = spread(state_at(step), world, replicates_vectors=False)
        optimizer = {"state": {"lm_head.weight": {"step": torch.tensor(float(step))}}}
        kinds = {
            "replicated": spread(state_at(step), world),
            "counted": {"model": sharded, "step": step},
            "optimized": {"model": sharded, "optimizer": optimizer},
            "bare": sharded,
        }
        for kind, saved in kinds.items():
            dcp.save(saved, checkpoint_id=root / f"{kind}-{step}", **ALONE)
    dcp.save(spread(state_at(1), world, replicates_vectors=False), checkpoint_id=root / "fewer", **ALONE)
    if rank < 2:
        fewer = spread(whole, pair, replicates_vectors=False)
        dcp.save(fewer, checkpoint_id=root / "fewer", process_group=pair, **ALONE)
    dcp.save(state, checkpoint_id=root / "both")
    dcp.save(state, checkpoint_id=root / "both", **ALONE)

    checkpoint = open_checkpoint(root / "plain, alone", config=tiny_model("llama").config, group=world)
    assert_same_weights(load_shard(checkpoint, Layout(), group=world, dtype=torch.float32).tensors, whole)
    return True


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")
    on_ranks(3, save_in_every_way, root)
    return root


def loaded(folder):
    return weights_in(open_checkpoint(folder, config=tiny_model("llama").config), dtype=torch.float32)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}{suffix}" for name in (*WRITERS, "async") for suffix in ("", ", alone")),
        *("planner", "replicas", "stages", "twice", "consolidated", "bare-0", "counted-0", "optimized-0"),
    ],
)
def test_it_loads_bit_for_bit(name, saves):
    assert_same_weights(loaded(saves / name), state_at(0))


def test_an_export_leaves_the_ranks_metadata_behind(saves, tmp_path):
    folder = shutil.copytree(saves / "safetensors, alone", tmp_path / "saved")
    tiny_model("llama").config.save_pretrained(folder)
    export_checkpoint(folder, tmp_path / "out", "bf16")
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    expected = {name: tensor.bfloat16() for name, tensor in state_at(0).items()}
    assert_same_weights(stored_tensors(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("bare-0", "__1.metadata", "lacks a finished __1.metadata"),
        ("bare-0", "__2.metadata", "lacks a finished __2.metadata"),
        ("bare-0", "__0*", "lacks a finished __0.metadata"),
        ("bare-0", "__2*", "leave gaps. A rank's files may be missing"),
        ("bare-0", "__2_0.distcp", "__2_0.distcp is missing"),
        ("stages", "__2*", "incomplete_model"),
        ("fewer", "nothing", "overlap or leave gaps.*left from an earlier save"),
        ("both", "nothing", "with and without `use_collectives=False`"),
        ("distributed", "nothing", "`save_distributed=True`"),
        ("distributed", "shard-0000[23]*", "slice|config"),
    ],
)
def test_an_incomplete_or_ambiguous_folder_is_refused(name, lost, message, saves, tmp_path):
    folder = shutil.copytree(saves / name, tmp_path / "copy")
    for path in folder.glob(lost):
        path.unlink()
    with pytest.raises(CheckpointError, match=message):
        loaded(folder)


@pytest.mark.parametrize(
    ("kind", "age", "message"),
    [
        ("replicated", 0, "norm.weight differs between"),
        ("counted", 0, "^step differs between"),
        ("optimized", 0, "weight.step differs between"),
        ("bare", 600, "s before .* may be from different saves"),
    ],
)
def test_a_rank_that_missed_the_last_save_is_found(kind, age, message, saves, tmp_path):
    folder = shutil.copytree(saves / f"{kind}-1", tmp_path / "copy", copy_function=shutil.copyfile)
    for path in (saves / f"{kind}-0").glob("__1*"):
        stale = shutil.copyfile(path, folder / path.name)
        os.utime(stale, (stale.stat().st_mtime - age,) * 2)
    with pytest.raises(CheckpointError, match=message):
        loaded(folder)


class Unchanged(StreamTransformExtension):
    """A stand-in for torch's ZStandard, which needs a package of its own."""

    registry_name = get_descriptor = staticmethod(lambda: "stream.mine/1")
    from_descriptor = transform_from = None

    def transform_to(self, output):
        return output


def test_one_process_writers(tmp_path):
    state = state_at(0)
    files = {name: 1 + number % 2 for number, name in enumerate(state)}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(tmp_path / "whole", files))
    dcp.save(state, checkpoint_id=tmp_path / "alone", no_dist=True, **ALONE)
    for name in ("whole", "alone"):
        assert_same_weights(loaded(tmp_path / name), state)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "extended", _extensions=[Unchanged()]))
    with pytest.raises(CheckpointError, match=r"through stream\.mine/1.*`_extensions`"):
        loaded(tmp_path / "extended")
