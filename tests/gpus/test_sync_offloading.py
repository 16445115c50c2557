"""Between runs, a sync leaves a GPU's memory to its owner. A model that was offloaded and is back syncs again."""

import gc
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from shardload import Layout, LayoutError, WeightSync, from_tensors, load_shard
from tests.support.checking import assert_same_weights
from tests.support.clusters import simulator, with_gpus
from tests.support.gpu_syncing import assert_model_like, contents, new_model, on_device, own_model, release_of
from tests.support.syncing import exported, train

SOURCES = {
    "a model": lambda model: model,
    "its parameters": lambda model: from_tensors(dict(model.named_parameters()), model.config),
    "its state dict": lambda model: from_tensors(model.state_dict(), model.config),
    "a checkpoint of it": lambda model: from_tensors(model, model.config),
}
BLOCK_BYTES = 512  # torch rounds each allocation up to this


def small_model():
    return new_model(num_hidden_layers=1, num_experts=2)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("offloading"), small_model()
    release_of(model, root / "release", "w4a16")
    for step in range(2):
        train(model.state_dict(), step)
        exported(model.state_dict(), model.config, root / f"dense-{step}", "bf16")
        exported(model.state_dict(), model.config, root / f"packed-{step}", root / "release")
    return root


def scales_bytes(release):
    """What a trainer keeps of the reference, and one block for a constant."""
    tensors = load_shard(release, Layout(), rank=0, packed=True, device="cpu").tensors
    sizes = [tensor.nbytes for name, tensor in tensors.items() if name.endswith("weight_scale")]
    return sum(size + -size % BLOCK_BYTES for size in sizes) + BLOCK_BYTES


def bring_back(model):
    """Other tensors take the old addresses, so that a stale pointer would find them."""
    others = [torch.full((tensor.numel(),), 7, dtype=tensor.dtype, device="cuda") for tensor in model.parameters()]
    model.to("cuda")
    return others


def assert_untouched(others):
    assert all(bool((tensor == 7).all()) for tensor in others)


def colocated(rank, root):
    """Rank 0 trains and rank 1 serves. Both leave the GPU between runs."""
    warnings.simplefilter("ignore")
    for number, source_of in enumerate(SOURCES.values()):
        gc.collect()
        start, packed = torch.cuda.memory_allocated(), number % 2 == 0
        model = own_model(root / "release", packed=packed, device="cuda") if rank else small_model().cuda()
        ends = (model, {}) if rank else (None, source_of(model))
        sync = WeightSync(*ends, group=dist.group.WORLD)
        del ends
        for step in range(2):
            model.to("cpu")
            may_stay = scales_bytes(root / "release") if packed and rank == 0 else 0
            has_tables = packed and rank == 1 and simulator() is None  # real GPUs have Triton
            assert has_tables or torch.cuda.memory_allocated() - start <= may_stay
            if rank == 0:
                train(model.state_dict(), step)
            before = contents(model)
            with pytest.raises(LayoutError, match=r"on cuda:\d, and is .* on cpu. Bring .* wrote nothing"):
                sync.run()
            assert_same_weights(contents(model), before)
            others = bring_back(model)
            sync.run()
            assert_untouched(others)
            del others
            if rank:
                assert_model_like(model, root / f"{'packed' if packed else 'dense'}-{step}", packed)
        del sync, model
    return True


def test_both_models_are_offloaded_between_runs(root):
    with_gpus(2).run(colocated, root)


def with_adapters(model):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))


def wrapped_trainers(rank, root):
    """Each rank has a half of the trainer, and a whole server on the CPU."""
    warnings.simplefilter("ignore")
    mesh, group = DeviceMesh("cuda", [0, 1]), dist.group.WORLD
    torch.ones(8, 8, device="cuda").matrix_power(2)  # cuBLAS keeps its workspace
    for has_adapters, is_sharded, source in [
        (True, False, "a model"),
        (True, True, "a model"),
        (False, True, "its state dict"),
    ]:
        gc.collect()
        start = torch.cuda.memory_allocated()
        model, twin = (with_adapters(small_model()) if has_adapters else small_model() for _ in range(2))
        model.cuda()
        if is_sharded:
            fully_shard(model, mesh=mesh)
        shard = load_shard(root / "release", Layout(), rank=0, device="cpu")
        sync = WeightSync(shard, SOURCES[source](model), group=group)
        for step in range(2):
            sync.run()
            model.to("cpu")
            assert torch.cuda.memory_allocated() == start
            others = bring_back(model)
            with torch.no_grad():
                for parameter in (*model.parameters(), *twin.parameters()):
                    parameter.mul_(2 + step)
            del others
        sync.run()
        twin = twin.merge_and_unload() if has_adapters else twin
        expected = load_shard(from_tensors(twin, twin.config), Layout(), rank=0, device="cpu", stack_experts=True)
        for name in expected.tensors.keys() & shard.tensors.keys():
            torch.testing.assert_close(shard.tensors[name], expected.tensors[name])
        del sync, model, parameter
    return True


def test_peft_and_fsdp2_trainers_are_offloaded(root):
    with_gpus(2).run(wrapped_trainers, root)


def offloaded_shard(rank, root):
    """The kernels have the destination's addresses in their tables."""
    model = small_model().cuda()
    shard = load_shard(root / "release", Layout(), rank=0, packed=True, device="cuda")
    sync = WeightSync(shard, model, select="*.q_proj.*")
    sync.run()
    old = dict(shard.tensors)
    before = on_device(old, "cpu")
    shard.tensors.update(on_device(old, "cuda"))
    train(state := on_device(model.state_dict(), "cpu"), 0)
    model.load_state_dict(state)
    sync.run()
    assert_same_weights(on_device(old, "cpu"), before)
    expected = load_shard(root / "packed-0", Layout(), rank=0, packed=True, device="cpu").tensors
    assert_same_weights(on_device(shard.tensors, "cpu"), before | {n: t for n, t in expected.items() if "q_proj" in n})
    return True


def test_triton_writes_where_a_shard_is_now(root):
    pytest.importorskip("triton")
    with_gpus(1, simulated={"triton": True}).run(offloaded_shard, root)
