"""Each way in which a trainer gives its source works with each way in which a server says that it has none."""

import itertools

import torch
import torch.distributed as dist

from shardload import WeightSync, from_tensors
from tests.support.checking import assert_same_weights
from tests.support.ranks import on_ranks
from tests.support.syncing import SIZES, tiny_model


def send_in_every_way(rank):
    model, group = tiny_model("llama", **SIZES), dist.group.WORLD
    senders = (
        lambda: model,
        lambda: from_tensors(model.state_dict(), model.config),
        lambda: from_tensors(model, model.config, group=group),
    )
    receivers = (dict, lambda: from_tensors({}, None, group=group))
    for sender, receiver in itertools.product(senders, receivers):
        if rank == 0:
            WeightSync(None, sender(), group=group, timeout=60).run()
            continue
        state = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
        WeightSync(state, receiver(), group=group, timeout=60).run()
        assert_same_weights(state, model.state_dict())
    return True


def test_all_pairs():
    assert all(on_ranks(2, send_in_every_way))
