"""For any placements, layouts and formats, a sync and an export give the bits of one process's export."""

import random
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from shardload import (
    Layout,
    LayoutError,
    WeightSync,
    export_checkpoint,
    from_tensors,
    load_into,
    load_shard,
    open_checkpoint,
)
from shardload.families.names import is_activation_scale
from shardload.sharding.shard import origin_of
from tests.support.checking import assert_same_weights, read_all, stored_tensors
from tests.support.making import QUANTIZED, REFERENCES
from tests.support.ranks import on_ranks
from tests.support.syncing import addresses, assert_as_loaded, exported, trainer, with_experts

RANKS = 4
MESHES = ([0], [0, 1], [1, 3, 2], [[0, 1], [2, 3]], [0, 1, 2, 3])
FAMILIES = ("qwen3_moe", "mixtral", "gpt_oss", "llama4_text", "granitemoe", "llama")
FORMATS = [
    *((name, {}) for name in ("bf16", "fp8_dynamic", "fp8_pc_pt", "fp8_block", "nvfp4", "mxfp4", "mxfp8")),
    *((f"w{bits}a16", {"group_size": 32, "symmetric": bits == 4}) for bits in (3, 4, 5, 8)),
    ("w3a16", {"group_size": -1, "symmetric": False, "include": ["*lm_head"]}),
]
LAYOUTS = [
    *(Layout(), Layout(tp=2), Layout(tp=2, ep=2), Layout(pp=2), Layout(tp=4, ep=2), Layout(tp=2, pp=2)),
    *(Layout(etp=3), Layout(tp=2, vocab_multiple=20), Layout(ep=2, expert_map=[[3, 0, 3], [1, 2, 0]])),
]


def placements(draw, tensor, mesh):
    if mesh.ndim == 2 and len(tensor) % 4 == 0 and draw.random() < 0.2:
        return [_StridedShard(0, split_factor=2), Shard(0)]
    return [draw.choice([Replicate(), *map(Shard, range(tensor.ndim))]) for _ in range(mesh.ndim)]


def spread(state, draw, meshes):
    """Return this rank's part of a state dict, and a function that brings it up to date."""
    stages, placed = [draw.choice(meshes) for _ in range(2)], {}
    for name, tensor in state.items():
        mesh = stages[".layers.1." in name]
        where, is_plain = placements(draw, tensor, mesh), draw.random() < 0.1
        if mesh.get_coordinate() is not None:
            placed[name] = None if is_plain else (mesh, where)

    def parts():
        own = {name: state[name].clone() for name in placed}
        for name, placement in placed.items():
            if placement:
                own[name] = distribute_tensor(own[name], *placement, src_data_rank=None)
        return own

    def update():
        for name, tensor in parts().items():
            held[name].copy_(tensor)

    held = parts()
    return held, update


def destination(draw, folder, rank):
    """Return this rank's shard, or None, and how it was loaded. Layouts that do not suit the model are redrawn."""
    while True:
        layout, packed = draw.choice(LAYOUTS), draw.random() < 0.85
        options = {"packed": packed, "regrid": packed, "stack_experts": draw.random() < 0.5}
        servers = draw.sample(range(RANKS), draw.randint(1, RANKS))
        try:
            shards = [load_shard(folder, layout, rank=index, **options) for index in range(layout.world_size)]
        except LayoutError:
            continue
        position = servers.index(rank) % layout.world_size if rank in servers else None
        return None if position is None else shards[position], layout, options | {"rank": position}


def step_on(state, step, draw):
    """Leave some rows, tune some by a little or by about a step, and rewrite the others."""
    generator = torch.Generator().manual_seed(step)
    for tensor in state.values():
        if tensor.is_floating_point() and tensor.ndim:
            sizes = torch.tensor(draw.choice([[0], [0.003], [0.1], [0, 0.01], [0, 0.01, 0.1, 3], [3]]))
            by_row = sizes[torch.randint(len(sizes), (*tensor.shape[:-1], 1), generator=generator)]
            tensor.add_(torch.randn(tensor.shape, generator=generator) * by_row * tensor.float().abs().mean())


def exported_by_all(source, folder, form, **options):
    with warnings.catch_warnings(action="ignore"):
        export_checkpoint(source, folder, form, group=dist.group.WORLD, overwrite=True, **options)
    return stored_tensors(folder)


def drawn_syncs(rank, root, seeds):
    meshes = [DeviceMesh("cpu", ranks) for ranks in MESHES]
    for seed in seeds:
        draw, folder = random.Random(seed), root / f"{rank}-{seed}"
        family, (form, settings) = draw.choice(FAMILIES), draw.choice(FORMATS)
        dtype = draw.choice([torch.bfloat16, torch.float32])
        state, config = trainer(family, dtype, hidden_size=draw.choice([64, 160]))
        if draw.random() < 0.3:  # a module for each expert
            state = read_all(open_checkpoint(exported(state, config, folder, "w8a16", group_size=32)))
        release = exported(state, config, folder, form, **settings)
        shard, layout, options = destination(draw, release, rank)
        if seed % 2:  # the servers are of two kinds
            other = destination(draw, release, rank)
            shard, layout, options = other if rank % 2 and other[0] else (shard, layout, options)
        held, update = spread(state, draw, meshes)
        source = from_tensors(held, config, group=dist.group.WORLD)
        case = f"{seed=} {family} {form} {layout} {options}"
        with patch("shardload.exporting.write.STAGING_BYTES", draw.choice([100_000, 1 << 27])):
            by_all = exported_by_all(source, root / "all", form, **with_experts(config, form, settings))
        assert_same_weights(by_all, stored_tensors(release))
        if draw.random() < 0.8:  # the trainer began from the release
            load_into(state, release, strict=False)
        how = {"rounding": draw.choice(["dithered"] * 4 + ["nearest"])}
        staging_bytes = draw.choice([None, 100_000, 400_000])
        sync = WeightSync(shard, source, group=dist.group.WORLD, staging_bytes=staging_bytes, **how)
        before = shard and addresses(shard.tensors)
        for step in range(2):
            step_on(state, step, draw)
            update()
            sync.run()
            trained = exported(state, config, root / f"{rank}-{seed}-trained", release, **how)
            if shard is not None:
                dense = exported(state, config, root / f"{rank}-{seed}-dense", "bf16")
                check(shard, trained if options["packed"] else dense, layout, options, case)
                assert addresses(shard.tensors) == before
        assert_same_weights(exported_by_all(source, root / "all", root / f"0-{seed}", **how), stored_tensors(trained))
    return True


def check(shard, folder, layout, options, case):
    try:
        if options["packed"]:
            return assert_as_loaded(shard, folder, layout, **options)
        # An unquantized export may name and stack its experts otherwise.
        like = folder.with_name(f"{folder.name}-dense")
        checkpoint = origin_of(shard).checkpoint.value
        names = read_all(checkpoint)
        config = {key: setting for key, setting in checkpoint.config.items() if key != "quantization_config"}
        source = open_checkpoint(folder)
        exported(read_all(source), source.config, like, from_tensors(names, config))
        return assert_as_loaded(shard, like, layout, **options)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


@pytest.mark.parametrize("first", range(0, 48, 8))
@pytest.mark.slow
def test_drawn_placements_layouts_and_formats(first, tmp_path):
    on_ranks(RANKS, drawn_syncs, tmp_path, range(first, first + 8))


def assert_decodes_as(shard, expected):
    assert [name for name in shard.regions if not torch.equal(shard.decode(name), expected.decode(name))] == []


def synced_references(rank, root, names):
    meshes = [DeviceMesh("cpu", ranks) for ranks in MESHES[1:]]
    for name in names:
        draw, checkpoint = random.Random(name), open_checkpoint(REFERENCES[name])
        config = {key: setting for key, setting in checkpoint.config.items() if key != "quantization_config"}
        state = {key: tensor for key, tensor in read_all(checkpoint).items() if not is_activation_scale(key)}
        shard, layout, options = destination(draw, checkpoint, rank)
        while not options["packed"]:
            shard, layout, options = destination(draw, checkpoint, rank)
        held, update = spread(state, draw, meshes)
        source = from_tensors(held, config, group=dist.group.WORLD)
        sync = WeightSync(shard, source, group=dist.group.WORLD, staging_bytes=300_000, allow="stale_scales")
        sync.run()
        if shard is not None:  # nobody has trained anything yet
            assert_decodes_as(shard, load_shard(checkpoint, layout, **options))
        step_on({key: tensor for key, tensor in state.items() if "norm" not in key}, 0, draw)
        update()
        sync.run()
        folder = exported(state, config, root / f"{rank}-{name}", checkpoint, allow="stale_scales")
        if shard is not None:
            check(shard, folder, layout, options, f"{name} {layout} {options}")
        by_all = exported_by_all(source, root / "all", REFERENCES[name], allow="stale_scales")
        assert_same_weights(by_all, stored_tensors(folder))
    return True


@pytest.mark.parametrize("third", range(3))
def test_the_format_of_every_reference(third, tmp_path):
    on_ranks(RANKS, synced_references, tmp_path, QUANTIZED[third::3])


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("packed", [False, True])
def test_a_quantized_source_arrives_as_a_load_gives_it(name, packed):
    options = {"rank": 1, "packed": packed}
    shard, expected = (load_shard(REFERENCES[name], Layout(ep=2), **options) for _ in range(2))
    for key, tensor in shard.tensors.items():
        if key.endswith(("weight", "packed", "weight_scale", "scales", "qzeros", "_proj", "blocks")):
            tensor.view(-1).view(torch.uint8).fill_(0x5A)
    report = WeightSync(shard, REFERENCES[name]).run()
    assert_same_weights(shard.tensors, expected.tensors)
    assert report.bytes_read > 0 == report.bytes_sent
