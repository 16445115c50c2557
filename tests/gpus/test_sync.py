"""Syncs on GPUs give the bits of an export and a load on the CPU, and touch no GPU but their own."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from shardload import Layout, WeightSync, from_pretrained, from_tensors, load_into, load_shard
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.clusters import simulator, with_gpus
from tests.support.gpu_syncing import (
    PRESETS,
    assert_like,
    assert_model_like,
    dense_state,
    new_model,
    on_device,
    own_model,
    release_of,
    tuned,
)
from tests.support.making import REFERENCES
from tests.support.syncing import exported, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OTHERS = (
    "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel",
    "awq-qwen3_moe-w4-g32-asym",
    "ct-qwen3_moe-w4a16-g32-asym-gidx-old",
)
SMALL_STEPS = {"staging_bytes": 256 << 10}


def values_of(release, stage):
    """A tuning that is dithered, or one that has left the release's grid."""
    state, config = dense_state(release)
    if stage == "trained":
        train(state, 0)
    return tuned(state), config


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It has a folder for each format, with a release, and with an export of each stage that is like it."""
    root = tmp_path_factory.mktemp("formats")
    for form in (*PRESETS, *OTHERS):
        release = root / form / "release"
        if form in OTHERS:
            release.parent.mkdir()
            release.symlink_to(REFERENCES[form])
        else:
            release_of(new_model(num_hidden_layers=1, num_experts=2), release, form)
        for stage in ("tuned", "trained"):
            exported(*values_of(release, stage), root / form / stage, release)
    exported(*values_of(root / "w4a16/release", "tuned"), root / "dense", "bf16")
    return root


def assert_uses_only(*gpus):
    assert simulator() is None or simulator().contexts() <= set(gpus)
    return True


def every_format(rank, root):
    warnings.simplefilter("ignore")
    torch.cuda.set_stream(torch.cuda.Stream())
    for form in (*PRESETS, *OTHERS):
        release = root / form / "release"
        state, config = dense_state(release)
        state = {} if rank else on_device(state, "cuda")
        shard = load_shard(release, Layout(), rank=0, packed=True, device="cuda") if rank else None
        sync = WeightSync(shard, from_tensors(state, config, group=dist.group.WORLD), group=dist.group.WORLD)
        # A run takes the shortcuts that suited the last one. The second may, and the others must find out.
        for stage in ("tuned", "tuned", "trained", "tuned") if form in PRESETS else ("tuned", "trained"):
            if rank == 0:
                for name, values in on_device(values_of(release, stage)[0], "cuda").items():
                    state[name].copy_(values)
            sync.run()
            if rank:
                assert_like(shard, root / form / stage)
    return assert_uses_only(rank)


def test_every_format_under_a_side_stream(root):
    with_gpus(2).run(every_format, root)


def sharded_trainers(rank, root):
    """Ranks 0 and 1 train, and ranks 2 and 3 serve."""
    warnings.simplefilter("ignore")
    mesh, layout = DeviceMesh("cuda", [0, 1]), Layout(tp=2, ep=2)
    trainers = dist.new_group([0, 1])
    for kind in ("FSDP2", "TP"):
        shard, source = None, {}
        if rank >= 2:
            shard = load_shard(root / "w4a16/release", layout, rank=rank - 2, packed=True, device="cuda")
        elif kind == "TP":
            source = from_pretrained(root / "dense", Layout(tp=2), group=trainers)
        else:
            source = own_model(root / "dense", device="cuda")
            for module in (*source.model.layers, source):
                fully_shard(module, mesh=mesh)
        WeightSync(shard, source, group=dist.group.WORLD, **SMALL_STEPS).run()
        if shard:
            assert_like(shard, root / "w4a16/tuned", layout, rank - 2)
    return assert_uses_only(rank)


def test_from_fsdp2_and_from_tensor_parallel_trainers(root):
    with_gpus(4).run(sharded_trainers, root)


def placed(rank, root, form, devices):
    """Rank 0 trains, and the others are replicas of a server. Return the bytes that this rank sent."""
    warnings.simplefilter("ignore")
    release, shard = root / form / "release", None
    state, config = values_of(release, "tuned")
    if rank:
        shard = load_shard(release, Layout(), rank=0, packed=True, device=devices[rank])
    source = from_tensors({} if rank else on_device(state, devices[0]), config, group=dist.group.WORLD)
    sync = WeightSync(shard, source, group=dist.group.WORLD, **SMALL_STEPS)
    for _ in range(2):
        report = sync.run()
        if rank:
            assert_like(shard, root / form / "tuned")
    assert_uses_only(rank)
    return report.bytes_sent


def replicas(rank, root):
    placements = [["cuda"] * 4, ["cpu", "cuda", "cuda", "cuda"], ["cuda", "cuda", "cpu", "cuda"]]
    return [
        placed(rank, root, form, own) for form, own in zip(("w4a16", "nvfp4", "fp8_block"), placements, strict=True)
    ]


def test_replicas_relay_also_with_a_trainer_or_a_server_on_the_cpu(root):
    assert all(sent > 0 for of_rank in with_gpus(4).run(replicas, root) for sent in of_rank)


def scatter(tensors, devices):
    """Deal the modules out to the devices."""
    modules = sorted({name.rpartition(".")[0] for name in tensors})
    for name, tensor in tensors.items():
        tensors[name] = tensor.to(devices[modules.index(name.rpartition(".")[0]) % len(devices)])
    return tensors


def one_rank(rank, root):
    warnings.simplefilter("ignore")
    torch.cuda.set_device(1)
    for form in ("w4a16", OTHERS[2]):
        state, config = values_of(root / form / "release", "tuned")
        shard = load_shard(root / form / "release", Layout(), rank=0, packed=True, device="cpu")
        scatter(shard.tensors, ["cuda:2", "cpu", "cuda:1"])
        sync = WeightSync(shard, from_tensors(scatter(state, ["cuda:1", "cuda:2"]), config), **SMALL_STEPS)
        for _ in range(2):
            sync.run()
            assert_like(shard, root / form / "tuned")
    return assert_uses_only(1, 2)


def test_one_rank_with_tensors_on_two_gpus_and_the_cpu(root):
    with_gpus(1, gpus=3, backend=None, sets_device=False).run(one_rank, root)


def quantizing_load(rank, root, scratch):
    warnings.simplefilter("ignore")
    state, config = values_of(root / "w4a16/release", "tuned")
    state = on_device(state, "cuda")
    for source in (root / "dense", from_tensors(state, config)):
        model = own_model(root / "w4a16/release", packed=True, device="cuda")
        load_into(model, source)
        assert_model_like(model, root / "w4a16/tuned")
    exported(state, config, scratch / "export", root / "w4a16/release")
    assert_same_weights(stored_tensors(scratch / "export"), stored_tensors(root / "w4a16/tuned"))
    return assert_uses_only(0)


def test_load_into_and_an_export_quantize_on_a_gpu(root, tmp_path):
    with_gpus(1, gpus=2).run(quantizing_load, root, tmp_path)
