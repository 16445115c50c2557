"""`load_into` runs a sync to quantize dense weights for packed experts. Its options still count."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardload import LayoutError, from_pretrained, from_tensors, load_into
from tests.support.checking import assert_same_weights
from tests.support.ranks import caught, on_ranks
from tests.support.syncing import exported, train, trainer


def packed_model(state, config, folder):
    return from_pretrained(exported(state, config, folder, "w4a16", group_size=32), packed=True, device="cpu")


def test_meta_tensors_get_their_memory_on_the_given_device(tmp_path, monkeypatch):
    state, config = trainer()
    model = packed_model(state, config, tmp_path / "old")
    model.model.norm.to("meta")
    train(state, 0)
    with pytest.raises(LayoutError, match="The device 'nowhere' cannot be used"):
        load_into(model, from_tensors(state, config), device="nowhere")
    monkeypatch.setattr("shardload.sync.destination_kinds.default_device", lambda: torch.device("cuda", 99))
    load_into(model, from_tensors(state, config), device="cpu")
    expected = from_pretrained(exported(state, config, tmp_path / "new", tmp_path / "old"), packed=True, device="cpu")
    assert_same_weights(model.state_dict(), expected.state_dict())


def load_with_each_exchange(rank, root):
    state, config = trainer()
    group = dist.group.WORLD
    model = packed_model(state, config, root / f"packed-{rank}")
    if rank == 0:
        exported(state, config, root / "dense", "bf16")
    dist.barrier()
    mesh = DeviceMesh("cpu", [0, 1])
    sharded = {name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) for name, tensor in state.items()}
    scattered = from_tensors(sharded, config, group=group)
    always = caught(load_into, model, root / "dense", group=group, exchange="always")
    never = caught(load_into, model, scattered, group=group, exchange="never")
    report = load_into(model, root / "dense", group=group, exchange="never")
    assert load_into(model, scattered, group=group).bytes_received > 0
    return str(always), str(never), report.bytes_received


def test_an_exchange_is_honoured_or_refused(tmp_path):
    for always, never, bytes_received in on_ranks(2, load_with_each_exchange, tmp_path):
        assert "exchange='always' cannot be used" in always
        assert "exchange='never' needs every rank to see all" in never
        assert bytes_received == 0
