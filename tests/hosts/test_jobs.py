"""Loads and syncs whose values are spread over several hosts are exact."""

import shutil

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardload import Layout, WeightSync, from_tensors, load_shard, open_checkpoint
from tests.support.checking import assert_same_weights, on_cpu, stored_tensors
from tests.support.clusters import GLOO_AND_NCCL, Cluster, several_hosts
from tests.support.making import split_in_two
from tests.support.syncing import exported, train, trainer

TRAINERS, LAYOUT = 2, Layout(tp=2, ep=2)
OPTIONS = {"packed": True, "regrid": True}


def load_and_sync(rank, folder, release, state, config, trained, device):
    """The first two hosts each have one of the files, and half of the trainer. The third serves."""
    group, trainers = dist.group.WORLD, dist.new_group(range(TRAINERS))
    checkpoint = open_checkpoint(folder, group=group)
    assert_same_weights(on_cpu(dict(checkpoint.stream(group=group, device=device))), stored_tensors(release))
    shard = load_shard(checkpoint, LAYOUT, group=group, device=device, **OPTIONS)
    assert_same_weights(on_cpu(shard.tensors), load_shard(release, LAYOUT, rank=rank, **OPTIONS).tensors)

    held = {}
    if rank < TRAINERS:
        mesh = DeviceMesh.from_group(trainers, device)
        held = {name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) for name, tensor in state.items()}
    shard = None if held else load_shard(release, LAYOUT, rank=rank, device=device, **OPTIONS)
    WeightSync(shard, from_tensors(held, config, group=group), group=group).run()
    if shard is not None:
        assert_same_weights(on_cpu(shard.tensors), load_shard(trained, LAYOUT, rank=rank, **OPTIONS).tensors)
    return True


@pytest.mark.parametrize(("device", "gpus", "backend"), [("cpu", 0, "gloo"), ("cuda", 2, GLOO_AND_NCCL)])
def test_from_two_hosts_to_a_third(tmp_path, device, gpus, backend):
    state, config = trainer()
    release = exported(state, config, tmp_path / "release", "w4a16", group_size=32)
    train(state, 1)
    trained = exported(state, config, tmp_path / "trained", release)
    halves = split_in_two(shutil.copytree(release, tmp_path / "halves"))
    with several_hosts(3) as hosts:
        for host, lacking in enumerate(("*-00002-of-*", "*-00001-of-*")):
            shutil.copytree(halves, hosts.disk_of(host) / "model", ignore=shutil.ignore_patterns(lacking))
        cluster = Cluster([0, 1, 2, 2], hosts, gpus, backend)
        cluster.run(load_and_sync, hosts.disk / "model", release, state, config, trained, device)
