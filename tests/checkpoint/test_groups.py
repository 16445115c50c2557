"""Shape authority, loading and failing on real gloo ranks."""

import os
import signal
import threading
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardload import CheckpointError, Layout, LayoutError, RankError, load_shard, open_checkpoint, resolve_shapes
from shardload.core.run import Runner
from tests.support.checking import assert_same_weights
from tests.support.making import (
    DOWN,
    EXPERT,
    edited_json,
    named,
    packed_config,
    random_packed,
    split_in_two,
    write,
    write_moe,
)
from tests.support.ranks import COLLECTIVES, as_among_many_ranks, fault_at, on_ranks, outcomes

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Four 3-bit experts of (2048, 512), and a config that gives none of their sizes."""
    generator, tensors, expected = torch.Generator().manual_seed(0), {}, []
    for expert in range(4):
        parts, settings, values = random_packed(generator, (2048, 512), 3, "group", 128)
        tensors |= named(f"{EXPERTS}.{expert}.down_proj", parts)
        expected.append(values.bfloat16())
    config = {"model_type": "qwen3_moe", "dtype": "bfloat16", "quantization_config": packed_config(**settings)}
    return write(tmp_path_factory.mktemp("wide"), tensors, **config), tensors, config, torch.stack(expected)


def multiply_on_rank(rank, source, tensors, config, tokens):
    held = {name: tensor[:0] if name.endswith("shape") and rank != 2 else tensor for name, tensor in tensors.items()}
    resolved = resolve_shapes(held, config, group=dist.group.WORLD)
    checkpoint = open_checkpoint(source, group=dist.group.WORLD)
    shard = load_shard(checkpoint, Layout(tp=4, ep=2), group=dist.group.WORLD, stack_experts=True)
    slots, _, (columns,) = shard.regions[f"{EXPERTS}.down_proj"]
    own = tokens[slots[0].start : slots[0].stop, :, columns.start : columns.stop].flatten(0, 1).contiguous()
    product = torch.zeros(4, 8, 2048)
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    partial = torch._grouped_mm(own, shard.tensors[f"{EXPERTS}.down_proj"].mT, offs=offsets)
    product[list(shard.experts[EXPERTS])] = partial.unflatten(0, (2, 8)).float()
    dist.all_reduce(product)
    return resolved, {name: (weight.shape, weight.authority) for name, weight in checkpoint.weights.items()}, product


def test_a_shape_that_one_rank_holds_reaches_all_and_gives_the_right_product(wide):
    source, tensors, config, expected = wide
    assert tensors[f"{DOWN}_packed"].shape == (2048, 48)
    tokens = torch.randn(4, 8, 512, generator=torch.Generator().manual_seed(1)).bfloat16()
    exact = tokens.float() @ expected.float().mT
    names = [f"{EXPERTS}.{expert}.down_proj.weight" for expert in range(4)]
    for resolved, opened, product in on_ranks(4, multiply_on_rank, source, tensors, config, tokens):
        assert resolved == dict.fromkeys(names, (2048, 512))
        assert opened == {name: ((2048, 512), rank) for rank, name in enumerate(names)}
        torch.testing.assert_close(product, exact, rtol=0, atol=2**-7 * exact.abs().max())


def resolve_on_rank(rank, states, config):
    return resolve_shapes(states[rank], config, group=dist.group.WORLD)


def test_resolve_shapes_returns_the_union_of_all_ranks_weights(wide):
    _, tensors, config, _ = wide
    states = [{name: tensor for name, tensor in tensors.items() if f".{rank}.down" in name} for rank in range(2)] + [{}]
    expected = {f"{EXPERTS}.{expert}.down_proj.weight": (2048, 512) for expert in range(2)}
    assert on_ranks(3, resolve_on_rank, states, config) == [expected] * 3


def test_copies_that_disagree_are_an_error_on_every_rank(wide):
    states = [{f"{DOWN}_shape": torch.tensor([2048, width])} for width in (512, 510)]
    for error in outcomes(2, resolve_on_rank, states, wide[2]):
        assert isinstance(error, CheckpointError)
        assert f"{DOWN} is (2048, 512) on rank 0 and (2048, 510) on rank 1" in str(error)


def test_pieces_of_plain_copies_are_not_joined(wide):
    states = [{f"{DOWN}_shape": torch.tensor([size])} for size in (2048, 512)]
    assert all("cannot be derived" in str(error) for error in outcomes(2, resolve_on_rank, states, wide[2]))
    config = wide[2] | {"hidden_size": 2048, "moe_intermediate_size": 512}
    assert on_ranks(2, resolve_on_rank, states, config) == [{DOWN: (2048, 512)}] * 2


def resolve_dtensors_on_rank(rank, tensors, config):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    results = []
    for mesh_shape, placements in (((4,), [Shard(0)]), ((2, 2), [Replicate(), Shard(0)]), ((2, 2), [Shard(0)] * 2)):
        mesh = init_device_mesh("cpu", mesh_shape)
        state = {
            name: distribute_tensor(tensor, mesh, placements) for name, tensor in tensors.items() if EXPERT in name
        }
        results.append(resolve_shapes(state, config, group=dist.group.WORLD))
    # A DTensor's shape is exact, so a sibling can settle the width.
    del state[f"{DOWN}_shape"]
    state[f"{EXPERT}.up_proj.weight"] = distribute_tensor(torch.zeros(512, 2048), mesh, placements)
    return [*results, resolve_shapes(state, config, group=dist.group.WORLD)]


def test_a_dtensors_pieces_are_joined(wide):
    assert on_ranks(4, resolve_dtensors_on_rank, wide[1], wide[2]) == [[{DOWN: (2048, 512)}] * 4] * 4


def open_on_rank(rank, source):
    as_among_many_ranks()
    with (
        fault_at(COLLECTIVES, None, None, None) as collectives,
        mock.patch.object(os, "preadv", wraps=os.preadv) as read,
    ):
        checkpoint = open_checkpoint(source, group=dist.group.WORLD)
    authorities = {
        name: weight.authority for name, weight in checkpoint.weights.items() if weight.shape_source == "stored"
    }
    return authorities, len(collectives), read.call_count


def test_authorities_are_spread_and_publish_in_a_fixed_number_of_collectives(own_moe, tmp_path):
    few = on_ranks(3, open_on_rank, split_in_two(own_moe))
    many = on_ranks(3, open_on_rank, split_in_two(write_moe(tmp_path / "many", num_experts=24)))
    assert many[0][0] == many[1][0] == many[2][0]
    assert Counter(many[0][0].values()) == {0: 51, 1: 51, 2: 50}
    assert len({collectives for _, collectives, _ in few + many}) == 1
    assert many[2][2] < many[0][2] <= 6  # the third rank reads neither of the two headers


def load_on_last_two(rank, source, with_group):
    group = dist.new_group([2, 3])
    if rank < 2:
        return {}
    return load_shard(source, Layout(tp=2, ep=2), group=group if with_group else None).tensors


@pytest.mark.parametrize("with_group", [True, False])
def test_ranks_outside_the_load_are_not_needed(moe, with_group):
    for rank, tensors in enumerate(on_ranks(4, load_on_last_two, moe, with_group)[2:]):
        assert_same_weights(tensors, load_shard(moe, Layout(tp=2, ep=2), rank=rank).tensors)


def load_on_rank(rank, sources, layouts):
    return load_shard(sources[rank], layouts[rank], group=dist.group.WORLD).experts


def test_ranks_that_disagree_all_find_out(moe, own_moe):
    for error in outcomes(2, load_on_rank, [moe, moe], [Layout(tp=2), Layout(ep=2)]):
        assert isinstance(error, LayoutError)
        assert "disagree on the layout" in str(error)
    with edited_json(own_moe / "config.json") as config:
        config["dtype"] = "float16"
    assert all(
        "disagree on the config" in str(error) for error in outcomes(2, load_on_rank, [moe, own_moe], [Layout()] * 2)
    )


def misbehave_on_rank_one(rank, source, fault, timeout=None):
    """Rank 1 meets its fault when it starts to decode. The group is then used again, if it can be."""
    faults = {
        "raise": lambda: 1 / 0,
        "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "stall": lambda: time.sleep(3),
    }
    run = Runner.run
    faulty = lambda *args: (faults[fault]() if rank == 1 else None, run(*args))  # noqa: E731
    with mock.patch.object(Runner, "run", faulty):
        try:
            outcome = load_shard(source, Layout(ep=3), group=dist.group.WORLD, timeout=timeout).experts
        except (RankError, ZeroDivisionError) as error:
            outcome = error
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardload")]
    if fault != "die":
        assert load_shard(source, Layout(ep=3), group=dist.group.WORLD).tensors
    return [outcome]


@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [
        ("raise", None, "Rank 1 failed: ZeroDivisionError"),
        ("die", None, "Rank 1 was lost"),
        ("stall", 1.5, "Rank 1 did not arrive within 1.5 s"),
    ],
)
def test_a_fault_on_one_rank_is_named_on_the_others(moe, fault, timeout, message):
    first, _, third = outcomes(3, misbehave_on_rank_one, moe, fault, timeout)
    for (error,) in (first, third):
        assert isinstance(error, RankError)
        assert (error.rank, message in str(error)) == (1, True)


def test_a_slow_rank_is_waited_for(moe):
    results = on_ranks(3, misbehave_on_rank_one, moe, "stall")
    assert [experts[EXPERTS] for (experts,) in results] == [(0, 1), (2,), (3,)]
