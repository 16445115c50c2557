"""The reference's scales reach the ranks that quantize, wherever its files are, and also if they are gone."""

import gc
import os
import shutil
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    WeightSync,
    export_checkpoint,
    from_pretrained,
    from_tensors,
    load_into,
    load_shard,
    save_snapshot,
)
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.making import REFERENCES, copy_of
from tests.support.ranks import on_ranks
from tests.support.syncing import assert_as_loaded, exported, train, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMATS = [("w3a16", {"group_size": 32, "symmetric": False}), ("fp8_dynamic", {}), ("fp8_block", {}), ("nvfp4", {})]
TP = Layout(tp=2)


def tuned_from(release, state, seed=0):
    load_into(state, release)
    generator = torch.Generator().manual_seed(seed)
    for tensor in state.values():
        tensor += torch.randn(tensor.shape, generator=generator) * tensor.std() / 100


@pytest.mark.parametrize(("form", "settings"), FORMATS)
@pytest.mark.parametrize("lost", ["in a snapshot", "deleted"])
def test_a_shard_without_its_files_keeps_the_scales_that_it_was_loaded_with(lost, form, settings, tmp_path):
    state, config = trainer(dtype=torch.float32)
    release = exported(state, config, tmp_path / "release", form, **settings)
    options = {"packed": True, "regrid": True, "stack_experts": True}
    shards = [load_shard(copy_of(release, tmp_path / str(rank)), TP, rank=rank, **options) for rank in range(2)]
    if lost == "in a snapshot":
        save_snapshot([load_shard(release, TP, rank=rank, **options) for rank in range(2)], tmp_path / "snapshot")
        shards = [load_shard(tmp_path / "snapshot", TP, rank=rank, **options) for rank in range(2)]
    for rank in range(2):
        shutil.rmtree(tmp_path / str(rank))
    train(state, 0)  # this replaces the scales in the shards
    for shard in shards:
        WeightSync(shard, from_tensors(state, config)).run()
    tuned_from(release, state)
    expected = exported(state, config, tmp_path / "tuned", release)
    for rank, shard in enumerate(shards):
        WeightSync(shard, from_tensors(state, config)).run()
        assert_as_loaded(shard, expected, TP, rank=rank, **options)


def test_a_packed_model_without_its_files_is_refused(tmp_path):
    state, config = trainer()
    model = from_pretrained(exported(state, config, tmp_path / "release", "w4a16"), packed=True, device="cpu")
    shutil.rmtree(tmp_path / "release")
    with pytest.raises(LayoutError, match=r"A sync keeps the scales that .* Load the destination again"):
        WeightSync(model, from_tensors(state, config))


def into_two_releases(rank, root):
    """Rank 0 trains. The servers run two releases of one format, which have other scales."""
    state, config = trainer(dtype=torch.float32)
    own = exported(state, config, root / str(rank), "w4a16", group_size=32, search_scales=rank == 1)
    shard = load_shard(own, Layout(), rank=0, packed=True) if rank else None
    dist.barrier()
    tuned_from(root / "1", state)
    WeightSync(shard, from_tensors({} if rank else state, config, group=dist.group.WORLD), group=dist.group.WORLD).run()
    if rank:
        assert_as_loaded(shard, exported(state, config, root / f"tuned-{rank}", own), Layout(), rank=0, packed=True)
    return True


def test_each_server_keeps_its_own_releases_scales(tmp_path):
    on_ranks(3, into_two_releases, tmp_path)


def split_between_hosts(folder, root):
    """Put a checkpoint's codes in one file on host 0, and all else in another on host 1."""
    tensors = stored_tensors(folder)
    files = {name: f"model-0000{1 if name.endswith('_packed') else 2}-of-00002.safetensors" for name in tensors}
    for host, file in enumerate(sorted(set(files.values()))):
        (own := root / str(host) / folder.name).mkdir(parents=True)
        shutil.copy(folder / "config.json", own)
        (own / "model.safetensors.index.json").write_text(str({"weight_map": files}).replace("'", '"'))
        save_file({name: tensors[name] for name in tensors if files[name] == file}, own / file)


def export_on_host(rank, root, source, form):
    os.chdir(root / str(rank))
    options = {"group_size": 32, "symmetric": False} if form == "w4a16" else {}
    export_checkpoint(source, root / f"out-{form[-5:]}", form, group=dist.group.WORLD, **options)
    return True


def test_an_export_works_where_no_host_has_all_files(tmp_path):
    state, config = trainer(dtype=torch.float32)
    release = exported(state, config, tmp_path / "w3a16", "w3a16", group_size=32, symmetric=False)
    split_between_hosts(release, tmp_path)
    tuned_from(release, state)
    dense = exported(state, config, tmp_path / "dense", "bf16")
    for source, form in ((dense, "./w3a16"), ("./w3a16", "w4a16"), ("./w3a16", "nvfp4")):
        on_ranks(2, export_on_host, tmp_path, source, form)
        options = {"group_size": 32, "symmetric": False} if form == "w4a16" else {}
        plain = [release if name == "./w3a16" else name for name in (source, form)]
        export_checkpoint(plain[0], tmp_path / "plain", plain[1], overwrite=True, **options)
        assert_same_weights(stored_tensors(tmp_path / f"out-{form[-5:]}"), stored_tensors(tmp_path / "plain"))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_a_nan_in_an_unquantized_weight_stops_a_sync_before_it_writes(stored, packed, tmp_path):
    state, config = trainer()
    shard = load_shard(exported(state, config, tmp_path / "release", "w4a16"), Layout(), packed=packed)
    before = {name: tensor.clone() for name, tensor in shard.tensors.items()}
    train(state, 0)
    state["model.norm.weight"][3] = torch.nan
    source = from_tensors(state, config)
    if stored:
        config.save_pretrained(source := tmp_path / "step")
        save_file(state, source / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"model.norm.weight has a NaN or an infinity.* wrote nothing"):
        WeightSync(shard, source).run()
    assert_same_weights(shard.tensors, before)


def test_a_dropped_sync_lets_go_of_the_trainers_memory_at_once():
    release = REFERENCES["modelopt-llama4-nvfp4"]
    model = from_pretrained(release, device="cpu")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sync = WeightSync(load_shard(release, Layout(), packed=True), from_tensors(state, model.config))
    sync.run()
    gc.collect()
    gc.disable()
    try:
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in state.values()]
        del sync, state
        assert [storage for storage in storages if storage() is not None] == []
    finally:
        gc.enable()


def with_other_defaults(rank, root):
    """Rank 0 trains, and has changed torch's default dtype, as trainers do."""
    state, config = trainer()
    train(state, 0)
    shard = load_shard(root / "old", Layout(), rank=0, packed=True) if rank else None
    torch.set_default_dtype(torch.float32 if rank else torch.bfloat16)
    WeightSync(shard, {} if rank else from_tensors(state, config), group=dist.group.WORLD).run()
    if rank:
        assert_as_loaded(shard, root / "new", Layout(), rank=0, packed=True)
    else:
        exported(state, config, root / "again", root / "old")
    return True


def test_torchs_default_dtype_changes_no_bit(tmp_path):
    state, config = trainer()
    old = exported(state, config, tmp_path / "old", "nvfp4")
    train(state, 0)
    new = exported(state, config, tmp_path / "new", old)
    on_ranks(2, with_other_defaults, tmp_path)
    assert_same_weights(stored_tensors(tmp_path / "again"), stored_tensors(new))
