"""What is written from GPUs, and read back onto them, equals what the CPU gives, bit for bit."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shardload import (
    Layout,
    StorageReader,
    export_checkpoint,
    from_tensors,
    load_shard,
    open_checkpoint,
    save_snapshot,
)
from tests.support.checking import assert_same_weights, decoded, stored_tensors
from tests.support.clusters import GLOO_AND_NCCL, Cluster, several_hosts, with_gpus
from tests.support.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*quantizes activations")

FORMS = {"bf16": {}, "w4a16": {"group_size": 32, "search_scales": False}, "fp8_dynamic": {}}
LAYOUT = Layout(tp=2, ep=2)


def llama():
    model = tiny_model("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=96).bfloat16()
    return model.state_dict(), model.config


def on_gpus(state):
    """DTensors that are cut by rows, by columns, or not at all."""
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    spread = {}
    for number, (name, tensor) in enumerate(state.items()):
        placement = Replicate() if tensor.ndim == 1 else Shard(number % 2)
        spread[name] = distribute_tensor(tensor.cuda(), mesh, [placement], src_data_rank=None)
    return spread


def on_cpu(tensors):
    assert all(tensor.is_cuda for tensor in tensors.values())
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def export_after_a_step(rank, root, uses_side_stream):
    warnings.simplefilter("ignore")
    if uses_side_stream:
        torch.cuda.set_stream(torch.cuda.Stream())
    state, config = llama()
    spread = on_gpus(state)
    source = from_tensors(spread, config, group=dist.group.WORLD)
    for form, options in FORMS.items():
        for tensor in spread.values():
            tensor.to_local().mul_(2)
        export_checkpoint(source, root / form, form, group=dist.group.WORLD, **options)
    return True


@pytest.mark.parametrize(("backend", "uses_side_stream"), [(GLOO_AND_NCCL, False), ("nccl", True)])
def test_an_export_of_dtensors_has_the_last_steps_values(backend, uses_side_stream, tmp_path):
    with_gpus(2, backend=backend).run(export_after_a_step, tmp_path, uses_side_stream)
    state, config = llama()
    assert_same_weights(stored_tensors(tmp_path / "bf16"), {name: tensor * 2 for name, tensor in state.items()})
    for form, options in FORMS.items():
        state = {name: tensor * 2 for name, tensor in state.items()}
        export_checkpoint(from_tensors(state, config), tmp_path / "cpu" / form, form, **options)
        assert_same_weights(stored_tensors(tmp_path / form), stored_tensors(tmp_path / "cpu" / form))


def save_and_load_dcp(rank, root, quantized):
    world, (state, config) = dist.group.WORLD, llama()
    expected = load_shard(from_tensors(state, config), Layout(tp=2), rank=rank).tensors
    for name, options in (("together", {}), ("alone", {"use_collectives": False})):
        dcp.save({"model": on_gpus(state)}, checkpoint_id=root / name, **options)
        checkpoint = open_checkpoint(root / name, config=config, group=world)
        assert_same_weights(on_cpu(load_shard(checkpoint, Layout(tp=2), group=world, device="cuda").tensors), expected)
    destination = on_gpus({name: torch.zeros(tensor.shape) for name, tensor in state.items()})
    dcp.load(destination, storage_reader=StorageReader(quantized))
    return on_cpu({name: tensor.full_tensor() for name, tensor in destination.items()})


def test_dcp_saves_from_gpus_and_loads_onto_them(tmp_path):
    export_checkpoint(from_tensors(*llama()), tmp_path / "w4a16", "w4a16", group_size=32)
    for loaded in with_gpus(2).run(save_and_load_dcp, tmp_path, tmp_path / "w4a16"):
        assert_same_weights(loaded, decoded(tmp_path / "w4a16"))


def save_and_load_snapshots(rank, source, root):
    torch.cuda.set_stream(torch.cuda.Stream())
    world = dist.group.WORLD
    for packed in (False, True):
        folder, options = root / str(packed), {"group": world, "device": "cuda", "packed": packed}
        save_snapshot(load_shard(source, LAYOUT, **options), folder, group=world)
        for position in (rank, 1 - rank):
            restored = load_shard(folder, LAYOUT, rank=position, **options)
            expected = load_shard(source, LAYOUT, rank=position, packed=packed)
            assert_same_weights(on_cpu(restored.tensors), expected.tensors)
    return True


def test_snapshots_of_gpu_shards(moe, tmp_path):
    with_gpus(2).run(save_and_load_snapshots, moe, tmp_path)


def test_snapshots_of_gpu_shards_on_each_hosts_own_disk(moe):
    with several_hosts(2) as hosts:
        Cluster([0, 1], hosts, gpus=1, backend="nccl").run(save_and_load_snapshots, moe, hosts.disk)
