"""A sender runs ahead of a slow receiver, and must not refill a buffer that is still to be sent."""

import os
import time

import torch
import torch.distributed as dist

from shardload import WeightSync, from_tensors
from tests.support.ranks import on_ranks

STEP_ROWS, COLUMNS = 512, 1024


def sync_slowly(rank):
    """Weights that are cast in a buffer lie between those that need none, and take from two to seven steps."""
    os.environ["SHARDLOAD_THREADS"] = "2"
    generator, state, group = torch.Generator().manual_seed(0), {}, dist.group.WORLD
    for layer in range(6):
        shape = 2 * STEP_ROWS << layer, COLUMNS >> layer  # like weights would be sent together
        state[f"layers.{layer}.cast"] = torch.randn(shape, generator=generator)
        state[f"layers.{layer}.direct"] = torch.randn((layer + 2) * STEP_ROWS, COLUMNS, generator=generator).bfloat16()
    # Transposed tensors take their values from a buffer, so the receiver asks for one step at a time.
    held = {name: torch.zeros(tensor.shape[::-1], dtype=torch.bfloat16).T for name, tensor in state.items() if rank}
    source = from_tensors({} if rank else state, {}, group=group)
    sync = WeightSync(held or None, source, group=group, staging_bytes=10 * STEP_ROWS * COLUMNS * 2)
    sync.run(progress=lambda done, total: time.sleep(0.03 * rank))
    return [name for name, tensor in held.items() if not tensor.equal(state[name].bfloat16())]


def test_a_slow_receiver_gets_every_value():
    assert on_ranks(2, sync_slowly) == [[], []]
