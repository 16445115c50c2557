"""A Megatron trainer's rank for the test in vLLM's environment, whose own process must not import Megatron."""

import torch.distributed as dist

from shardload import Servers, from_tensors, load_into
from tests.engines.megatron.twins import STEP


def train_and_update(rank, architecture, release, url):
    from tests.engines.megatron.rig import build, lay_out, tensors_of

    lay_out(tp=2, ep=2, etp=1)
    chunks, world = build(architecture, "plain"), dist.group.WORLD
    load_into(chunks, release, group=world)
    with Servers(from_tensors(chunks, architecture, group=world), url, group=world, timeout=60) as servers:
        for tensor in tensors_of(chunks):
            tensor += STEP
        return servers.update().failed
