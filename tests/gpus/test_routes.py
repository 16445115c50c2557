"""In a sync, each pair of ranks takes its own best route. Each trainer has half of every weight's rows."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardload import Layout, WeightSync, from_tensors, load_shard
from tests.support.checking import assert_same_weights, on_cpu
from tests.support.clusters import needs_simulator, simulator, with_gpus
from tests.support.syncing import exported, train, trainer

TRAINERS = 2


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """A release, the weights after a step, and their export like the release."""
    folder, (state, config) = tmp_path_factory.mktemp("routes"), trainer()
    release = exported(state, config, folder / "release", "w4a16", group_size=32)
    train(state, 1)
    return release, state, config, exported(state, config, folder / "trained", release)


def sync_once(rank, release, state, config, trained, devices):
    device, trainers = devices[rank], dist.new_group(range(TRAINERS), backend="gloo")
    halves, shard = {}, None
    if rank < TRAINERS:
        mesh = DeviceMesh.from_group(trainers, torch.device(device).type)
        for name, tensor in state.items():
            halves[name] = DTensor.from_local(tensor.chunk(2)[rank].to(device), mesh, [Shard(0)], run_check=False)
    else:
        shard = load_shard(release, Layout(), packed=True, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        sync = WeightSync(shard, from_tensors(halves, config, group=dist.group.WORLD), group=dist.group.WORLD)
    before = simulator().counts() if simulator() else {}
    report = sync.run()
    after = simulator().counts() if simulator() else {}
    if shard is not None:
        assert_same_weights(on_cpu(shard.tensors), load_shard(trained, Layout(), packed=True).tensors)
    shares = [
        (after.get(key, 0) - before.get(key, 0)) / max(1, report.bytes_sent)
        for key in ("bytes over NCCL", "bytes to host")
    ]
    return shares, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("gpus", [1, 2, 4])
def test_trainers_and_servers_may_share_gpus(steps, gpus):
    results = with_gpus(4, gpus).run(sync_once, *steps, ["cuda"] * 4)
    assert not any(warned for _, warned in results)


@needs_simulator
def test_only_the_ranks_of_one_gpu_go_through_the_host(steps):
    results = with_gpus(4, 2).run(sync_once, *steps, ["cuda"] * 4)
    over_nccl, to_host = (
        sum(shares) / TRAINERS for shares in zip(*(shares for shares, _ in results[:TRAINERS]), strict=True)
    )
    assert 0.4 < over_nccl < 0.6
    assert 0.4 < to_host < 0.6


@needs_simulator
def test_a_rank_without_a_gpu_leaves_the_others_on_nccl(steps):
    results = with_gpus(4).run(sync_once, *steps, ["cuda", "cuda", "cuda", "cpu"])
    assert all(over_nccl > 0.2 for (over_nccl, _), _ in results[:TRAINERS])


@needs_simulator
def test_ranks_with_another_nccl_are_reached_over_gloo(steps):
    cluster = with_gpus(4, simulated_by_rank={3: {"nccl_version": (2, 30, 7)}})
    results = cluster.run(sync_once, *steps, ["cuda"] * 4)
    assert all(0.2 < over_nccl < 0.8 for (over_nccl, _), _ in results[:TRAINERS])
    assert [warned for _, warned in results[1:]] == [[]] * 3
    assert "NCCL 2.29.7 and 2.30.7" in results[0][1][0]


def test_a_group_without_nccl_is_warned_of(steps):
    results = with_gpus(4, 2, "gloo").run(sync_once, *steps, ["cuda"] * 4)
    assert results[0][1] == ["Weights will pass through the host. NCCL needs a group that has it."]


def load_and_sync_everywhere(rank, release, state, config, trained):
    group = dist.group.WORLD
    shard = load_shard(
        release, Layout(), group=group, packed=True, device="cuda", exchange="always", staging_bytes=1 << 18
    )
    assert_same_weights(on_cpu(shard.tensors), load_shard(release, Layout(), packed=True).tensors)
    own = {} if rank else {name: tensor.cuda() for name, tensor in state.items()}
    WeightSync(shard, from_tensors(own, config, group=group), group=group).run()
    assert_same_weights(on_cpu(shard.tensors), load_shard(trained, Layout(), packed=True).tensors)
    return True


def test_a_load_and_a_sync_on_every_gpu_of_the_machine(steps):
    with_gpus(torch.cuda.device_count() or 8, backend="nccl").run(load_and_sync_everywhere, *steps)
