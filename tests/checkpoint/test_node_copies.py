"""Nodes that each have their own copy of a checkpoint must hold the same weights."""

import json
import socket

import pytest
import torch
import torch.distributed as dist

from shardload import (
    CheckpointError,
    Layout,
    ShardloadError,
    export_checkpoint,
    from_pretrained,
    load_shard,
    open_checkpoint,
)
from tests.checkpoint.training_steps import SINGLE
from tests.support.checking import stored_tensors
from tests.support.making import copy_of, edited_tensors, write
from tests.support.ranks import caught, on_ranks, outcomes


def use_own_copy(rank, folders, out):
    own, group = folders[rank], dist.group.WORLD
    calls = [
        lambda: load_shard(own, Layout(tp=2), group=group).report,
        lambda: load_shard(open_checkpoint(own), Layout(tp=2), group=group).report,
        lambda: len(list(open_checkpoint(own).stream(group=group))),
        lambda: export_checkpoint(own, out, "bf16", group=group),
        lambda: from_pretrained(own, Layout(tp=2)).num_parameters(),
    ]
    return [caught(call) for call in calls]


@pytest.mark.parametrize("tuned", ["", "layers.1.self_attn.v_proj", "layers.0.mlp.experts.2.up_proj", "nothing"])
def test_nodes_must_hold_the_same_step(steps, tuned, tmp_path):
    other = copy_of(steps[0], tmp_path)
    with edited_tensors(other) as tensors:
        tensors |= {name: tensor for name, tensor in stored_tensors(steps[1]).items() if tuned in name}
    first = write(tmp_path / "first", stored_tensors(steps[0]), **json.loads((other / "config.json").read_text()))
    for results in on_ranks(2, use_own_copy, [first, other], tmp_path / "out"):
        for result in results:
            if tuned == "nothing":
                assert not isinstance(result, BaseException), result
            else:
                assert isinstance(result, CheckpointError), result
                assert f"{socket.gethostname()}, have different weights in {SINGLE}" in str(result)
    assert (tmp_path / "out").exists() == (tuned == "nothing")


def verify_own_copy(rank, folders):
    from shardload.cli import load
    from shardload.cli.arguments import parser

    args = parser().parse_args(["load", str(folders[rank]), "--tp", "2", "--verify", "--device", "cpu"])
    args.group = dist.group.WORLD
    return load.run(args)


def test_verify_sees_one_value_that_differs_between_nodes(tmp_path):
    table = torch.zeros(1024, 256)
    folders = [write(tmp_path / name, {"model.embed_tokens.weight": table}) for name in "ab"]
    assert on_ranks(2, verify_own_copy, folders) == [0, 0]
    table[100, 100] = 1
    write(folders[1], {"model.embed_tokens.weight": table})
    for result in outcomes(2, verify_own_copy, folders):
        assert isinstance(result, ShardloadError)
        assert "different models" in str(result)


def open_own_copies(rank, first, others):
    return [
        caught(lambda other=other: repr(open_checkpoint((first, other)[rank], group=dist.group.WORLD)))
        for other in others
    ]


def test_the_samples_reach_both_ends_of_a_large_tensor_and_of_many_experts(tmp_path):
    table, last_expert = "model.embed_tokens.weight", "layers.0.experts.9.scores"  # the last by name
    tensors = {table: torch.zeros(4096, 64)} | {
        f"layers.0.experts.{number}.scores": torch.zeros(512) for number in range(40)
    }
    changes = {
        "first rows": (table, slice(2)),
        "new tokens": (table, slice(-2, None)),
        "expert": (last_expert, slice(None)),
    }
    others = [write(tmp_path / "equal", tensors)]
    for title, (name, rows) in changes.items():
        tuned = tensors[name].clone()
        tuned[rows] = 1
        others.append(write(tmp_path / title, tensors | {name: tuned}))
    for equal, *different in on_ranks(2, open_own_copies, write(tmp_path / "first", tensors), others):
        assert "41 weights" in equal
        assert ["have different weights" in str(result) for result in different] == [True] * 3
