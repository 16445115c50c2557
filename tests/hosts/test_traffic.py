"""Bytes cross to a host once. The switch's own counters say what a host received."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardload import Layout, WeightSync, export_checkpoint, from_tensors, load_shard, open_checkpoint
from tests.support.checking import assert_same_weights, on_cpu
from tests.support.clusters import GLOO_AND_NCCL, Cluster, several_hosts
from tests.support.models import wide_moe

MOST = 1.25


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A bf16 MoE, its 4-bit export, and the export of another step."""
    folder = tmp_path_factory.mktemp("traffic")
    model = wide_moe()
    model.save_pretrained(folder / "old")
    export_checkpoint(folder / "old", folder / "old-w4", "w4a16", group_size=32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.neg_()
    model.save_pretrained(folder / "new")
    export_checkpoint(folder / "new", folder / "new-w4", folder / "old-w4")
    return folder


def received_during(hosts, host, action):
    dist.barrier()
    _, before = hosts.traffic(host)
    dist.barrier()
    result = action()
    dist.barrier()
    return result, hosts.traffic(host)[1] - before


def distinct_bytes(shards):
    """Ranks hold the same bytes of a tensor, or none in common. Its values are random."""
    tensors = [tensor for shard in shards for tensor in shard.tensors.values()]
    return sum(map(len, {tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors}))


def assert_crosses_once(record, what, received, shards):
    ratio = received / distinct_bytes(shards)
    record(what, round(ratio, 3))
    assert 0.99 < ratio <= MOST, what


def load_from_host_0(rank, hosts, host_of, source, layouts, device):
    counts = []
    for layout in layouts:

        def load(layout=layout):
            return load_shard(hosts.disk / "model", layout, group=dist.group.WORLD, packed=True, device=device)

        shard, received = received_during(hosts, host_of[rank], load)
        assert_same_weights(on_cpu(shard.tensors), load_shard(source, layout, rank=rank, packed=True).tensors)
        counts.append(received)
    return counts


@pytest.mark.parametrize(
    ("placement", "layouts", "gpus"),
    [
        ([0] * 4 + [1] * 4, [Layout(tp=8), Layout(ep=8), Layout(tp=2, ep=2), Layout()], 0),
        ([0, 1, 1, 2], [Layout(tp=4), Layout(tp=2), Layout()], 2),
    ],
)
def test_a_load_crosses_to_a_host_once(models, placement, layouts, gpus, record_property):
    source = models / "old-w4"
    with several_hosts(max(placement) + 1) as hosts:
        shutil.copytree(source, hosts.disk_of(0) / "model")
        cluster = Cluster(placement, hosts, gpus, GLOO_AND_NCCL if gpus else "gloo")
        counts = cluster.run(load_from_host_0, hosts, placement, source, layouts, "cuda" if gpus else "cpu")
    for host in set(placement) - {0}:
        ranks = [rank for rank, own in enumerate(placement) if own == host]
        for layout, received in zip(layouts, counts[ranks[0]], strict=True):
            shards = [load_shard(source, layout, rank=rank, packed=True) for rank in ranks]
            assert_crosses_once(record_property, f"{layout} on host {host}", received, shards)


def sync_from_the_first_ranks(rank, hosts, host_of, models, trainers, cases):
    state = load_file(models / "new" / "model.safetensors") if rank < trainers else {}
    source = from_tensors(state, open_checkpoint(models / "new").config, group=dist.group.WORLD)
    counts = []
    for places in cases:
        layout, position = places[rank - trainers]
        shard = None if rank < trainers else load_shard(models / "old-w4", layout, rank=position, packed=True)
        sync = WeightSync(shard, source, group=dist.group.WORLD)
        counts.append(received_during(hosts, host_of[rank], sync.run)[1])
        if shard is not None:
            expected = load_shard(models / "new-w4", layout, rank=position, packed=True)
            assert_same_weights(shard.tensors, expected.tensors)
    return counts


def test_a_sync_crosses_to_a_host_once(models, record_property):
    placement = [0, 1, 2, 1, 2, 1, 2, 1, 2]
    cases = [
        [(layout, rank % layout.world_size) for rank in range(8)] for layout in (Layout(), Layout(ep=8), Layout(tp=4))
    ]
    with several_hosts(3) as hosts:
        counts = Cluster(placement, hosts).run(sync_from_the_first_ranks, hosts, placement, models, 1, cases)
    for host in (1, 2):
        for places, received in zip(cases, counts[host], strict=True):
            own = places[host - 1 :: 2]
            shards = [load_shard(models / "new-w4", layout, rank=rank, packed=True) for layout, rank in own]
            assert_crosses_once(record_property, f"{own[0][0]} on host {host}", received, shards)


def test_servers_of_two_layouts_on_one_host_share_what_they_both_need(models, record_property):
    places = [(Layout(), 0), (Layout(tp=2), 1), (Layout(tp=4), 2), (Layout(ep=2), 0)]
    placement = [0, 1, 1, 1, 1]
    with several_hosts(2) as hosts:
        counts = Cluster(placement, hosts).run(sync_from_the_first_ranks, hosts, placement, models, 1, [places])
    whole = load_shard(models / "new-w4", Layout(), packed=True)
    assert_crosses_once(record_property, "four layouts", counts[1][0], [whole])


def test_a_host_with_a_whole_trainer_of_its_own_receives_no_weights(models):
    placement, cases = [0, 1, 0, 1], [[(Layout(), 0)] * 2]
    with several_hosts(2) as hosts:
        counts = Cluster(placement, hosts).run(sync_from_the_first_ranks, hosts, placement, models, 2, cases)
    assert max(max(counts)) < (models / "new-w4" / "model.safetensors").stat().st_size / 100
