"""A snapshot holds one model."""

import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardload import Layout, LayoutError, ShardloadError, from_tensors, load_shard, open_checkpoint, save_snapshot
from shardload.sharding import provenance
from tests.support.checking import assert_same_weights
from tests.support.making import edited_tensors, split_in_two, write
from tests.support.ranks import on_ranks

LAYOUT = Layout(tp=2)
UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
CONFIG = {"dtype": "float32"}


def weights():
    return {UP: torch.arange(2.0**14).view(256, 64), DOWN: -torch.arange(2.0**14).view(64, 256)}


@pytest.fixture
def sources(tmp_path):
    """A, a copy of it, and B, which differs from A in one element."""
    a, copy, b = (write(tmp_path / name, weights(), **CONFIG) for name in ("A", "copy", "B"))
    with edited_tensors(b) as tensors:
        tensors[UP][201, 33] = 0.5
    return a, copy, b


def halves(first, second):
    return [load_shard(source, LAYOUT, rank=rank) for rank, source in enumerate((first, second))]


def assert_saved(shards, folder):
    save_snapshot(shards, folder, overwrite=True)
    for rank, shard in enumerate(shards):
        assert_same_weights(load_shard(folder, LAYOUT, rank=rank).tensors, shard.tensors)


def assert_refused(shards, folder, match):
    with pytest.raises(LayoutError, match=match):
        save_snapshot(shards, folder)
    assert not folder.exists()


def hashing():
    return mock.patch.object(provenance, "sha256_of", wraps=provenance.sha256_of)


def test_copies_are_accepted_and_another_model_is_not(sources, tmp_path):
    a, copy, b = sources
    assert_refused(halves(a, b), tmp_path / "out", "different models.*model.safetensors")
    assert_refused(iter(halves(b, a)), tmp_path / "out", "different models")
    assert_saved(halves(a, copy), tmp_path / "out")
    (copy / "model.safetensors").rename(copy / "renamed.safetensors")
    assert_saved(halves(a, copy / "renamed.safetensors"), tmp_path / "out")
    assert_refused(halves(a, split_in_two(b)), tmp_path / "other", "differ in the names, sizes")


def test_one_source_is_not_read_again_and_may_be_gone(sources, tmp_path):
    (tmp_path / "alias").symlink_to(sources[0])
    shards = halves(sources[0], tmp_path / "alias")
    shutil.rmtree(sources[0])
    assert_saved(shards, tmp_path / "out")


@pytest.mark.parametrize("how", ["replaced", "in place", "with its time set back", "gone"])
def test_a_source_that_changed_between_the_loads_is_refused(how, sources, tmp_path):
    a, _, b = sources
    first, path = load_shard(a, LAYOUT, rank=0), a / "model.safetensors"
    status = path.stat()
    if how == "gone":
        path.unlink()
    elif how == "replaced":
        (b / path.name).replace(path)
    while how not in ("gone", "replaced") and path.stat().st_ctime_ns == status.st_ctime_ns:
        shutil.copyfile(b / path.name, path)
    if how == "with its time set back":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = load_shard(b if how == "gone" else a, LAYOUT, rank=1)
    assert_refused([first, second], tmp_path / "out", "has changed or gone")


def test_shards_of_snapshots(sources, tmp_path):
    a, _, b = sources
    for source, name in ((a, "of-a"), (b, "of-b")):
        save_snapshot(halves(source, source), tmp_path / name)
    assert_refused(halves(tmp_path / "of-a", tmp_path / "of-b"), tmp_path / "out", "one model")
    assert_refused(halves(tmp_path / "of-a", b), tmp_path / "out", "one model")
    assert_saved(halves(tmp_path / "of-a", shutil.copytree(tmp_path / "of-a", tmp_path / "again")), tmp_path / "out")


def test_shards_of_state_dicts(sources, tmp_path):
    a, b = weights(), load_file(sources[2] / "model.safetensors")
    assert_refused(halves(from_tensors(a, CONFIG), from_tensors(b, CONFIG)), tmp_path / "out", f"{UP} differ")
    assert_saved(halves(from_tensors(a, CONFIG), from_tensors(weights(), CONFIG)), tmp_path / "out")
    with torch.inference_mode():
        frozen = from_tensors({name: tensor.mT.contiguous().mT for name, tensor in weights().items()}, CONFIG)
    assert_saved(halves(frozen, frozen), tmp_path / "out")
    shards = halves(from_tensors(a, CONFIG), from_tensors(a, CONFIG))
    a[UP] += 1  # Training may go on once all shards are loaded.
    assert_saved(shards, tmp_path / "out")


@pytest.mark.parametrize("train", [lambda tensor: tensor[201, 33].zero_(), lambda tensor: tensor.data.add_(0.25)])
def test_a_state_dict_that_was_trained_between_the_loads_is_refused(train, tmp_path):
    live = from_tensors(tensors := weights(), CONFIG)
    first = load_shard(live, LAYOUT, rank=0)
    train(tensors[UP])
    assert_refused([first, load_shard(live, LAYOUT, rank=1)], tmp_path / "out", f"{UP}, and it has changed")


def save_each_way(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    group, results = dist.group.WORLD, {}

    def load(source):
        return load_shard(source, LAYOUT, group=group)

    def save(case, shard):
        with hashing() as chunks:
            try:
                save_snapshot(shard, folder / "saved" / case, group=group)
                results[case] = chunks.call_count
            except ShardloadError as error:
                results[case] = str(error)

    save("same", load(folder / "A"))
    save("copies", load(folder / ("A", "copy")[rank]))
    save("two models", load_shard(folder / "AB"[rank], LAYOUT, rank=rank))
    parts = [load(open_checkpoint(folder / f"{name}{rank}", group=group)) for name in "AB"]
    save("parts", parts[0])
    save("parts of two models", parts[rank])
    mesh = init_device_mesh("cpu", (2,))
    placements = {UP: [Shard(1)], DOWN: [Replicate()]}
    tensors = {name: distribute_tensor(tensor, mesh, placements[name]) for name, tensor in weights().items()}
    live = from_tensors(tensors, CONFIG, group=group)
    before = load(live)
    save("dtensors", (before, load(live))[rank])
    tensors[UP].mul_(2)
    save("trained dtensors", (before, load(live))[rank])
    return results


def test_ranks_compare_their_sources(sources, tmp_path):
    for name in "AB":
        for rank in range(2):
            part = split_in_two(shutil.copytree(tmp_path / name, tmp_path / f"{name}{rank}"))
            (part / f"model-0000{rank + 1}-of-00002.safetensors").unlink()
    for results in on_ranks(2, save_each_way, tmp_path):
        hashed = {case: results.pop(case) for case in ("same", "copies", "parts", "dtensors")}
        assert hashed == {"same": 0, "copies": 1, "parts": 0, "dtensors": 1}
        assert [case for case, message in results.items() if "one model" not in str(message)] == []
    assert sorted(os.listdir(tmp_path / "saved")) == ["copies", "dtensors", "parts", "same"]
