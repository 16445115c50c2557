"""Every version has the bits of that step's export, in every format and under any layouts."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardload import Layout, WeightFollower, WeightPublisher, from_pretrained, from_tensors, load_shard
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.gpu_syncing import dense_state
from tests.support.making import QUANTIZED, REFERENCES
from tests.support.publishing import Run, nudge, tensors_in
from tests.support.ranks import on_ranks
from tests.support.syncing import assert_as_loaded, exported, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PRESETS = [
    "bf16",
    "w2a16",
    "w3a16",
    "w4a16",
    "w8a16",
    "fp8_block",
    "fp8_dynamic",
    "fp8_pc_pt",
    "nvfp4",
    "mxfp4",
    "mxfp8",
]
SHARDS = [
    (Layout(tp=2, ep=2), {"rank": 1, "packed": True, "regrid": True}),
    (Layout(ep=2), {"rank": 1, "packed": True, "regrid": True, "stack_experts": True}),
    (Layout(tp=2), {"rank": 0, "stack_experts": True}),
]


def check_followed(run, shards):
    loaded = [load_shard(run.like, layout, **options) for layout, options in shards]
    followers = [WeightFollower(shard, run.store) for shard in loaded]
    for _ in range(2):
        version = run.publish().version
        for follower in followers:
            assert follower.update().version == follower.version == version
    for shard, (layout, options) in zip(loaded, shards, strict=True):
        assert_as_loaded(shard, run.exports[version], layout, **options)
    run.check()


@pytest.mark.parametrize("form", PRESETS)
def test_like_an_export(form, tmp_path):
    check_followed(Run(tmp_path, form), SHARDS)


@pytest.mark.parametrize("name", QUANTIZED)
def test_like_a_producers_checkpoint(name, tmp_path):
    run = Run(tmp_path, state_and_config=dense_state(REFERENCES[name]), like=REFERENCES[name])
    check_followed(run, [(Layout(), {"rank": 0, "packed": True}), (Layout(tp=2, ep=2), {"rank": 1})])


@pytest.mark.parametrize("options", [{}, {"packed": True}], ids=["dense", "packed"])
def test_from_a_peft_model_into_a_model(options, moe, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["down_proj"], init_lora_weights=False)
    model, server = peft.get_peft_model(from_pretrained(moe), lora), from_pretrained(moe, **options)
    publisher, follower = WeightPublisher(model, tmp_path / "store", moe), WeightFollower(server, tmp_path / "store")
    for step in range(2):
        nudge({name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}, step, 1)
        publisher.publish()
        follower.update()
    expected = from_pretrained(exported(model, model.config, tmp_path / "export", moe), **options)
    tokens = torch.arange(20)[None]
    assert server(tokens).logits.equal(expected(tokens).logits)


def publish_and_follow(rank, root):
    """Three ranks publish, and then two under another layout. All three follow."""
    (state, config), store, layout, sizes = trainer(), root / "store", Layout(ep=3), []
    shard = load_shard(root / "like", layout, rank=rank, packed=True)
    follower = WeightFollower(shard, store, group=dist.group.WORLD)
    for senders, axis in ((3, -1), (2, 0)):
        mesh = DeviceMesh("cpu", list(range(senders)))
        held, publisher = {}, None
        for _ in range(2):
            nudge(state, len(sizes))
            sizes.append(0)
            if rank < senders:
                for name, tensor in state.items():
                    held[name] = distribute_tensor(tensor, mesh, [Shard(axis % tensor.ndim)], src_data_rank=None)
                source = from_tensors(held, config, group=mesh.get_group())
                publisher = publisher or WeightPublisher(source, store, root / "like", group=mesh.get_group())
                sizes[-1] = publisher.publish().bytes_written
            dist.barrier()
            assert follower.update().version == len(sizes)
            with warnings.catch_warnings(action="ignore"):
                assert_as_loaded(shard, root / f"export-{len(sizes)}", layout, rank=rank, packed=True)
    return sizes


def test_any_layout_goes_on_from_any_other(tmp_path):
    state, config = trainer()
    like = exported(state, config, tmp_path / "like", "w3a16", group_size=32, symmetric=False)
    for step in range(4):
        nudge(state, step)
        exported(state, config, tmp_path / f"export-{step + 1}", like)
    by_rank = on_ranks(3, publish_and_follow, tmp_path)
    for version in range(1, 5):
        assert_same_weights(tensors_in(tmp_path / "store", version), stored_tensors(tmp_path / f"export-{version}"))
    whole, *deltas = map(sum, zip(*by_rank, strict=True))
    assert max(deltas) < whole / 4
    assert max(sizes[0] for sizes in by_rank) < whole / 2
    assert whole + sum(deltas) == sum(path.stat().st_size for path in (tmp_path / "store").glob("*/**/*.*"))
