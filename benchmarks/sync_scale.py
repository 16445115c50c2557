"""One rank's building of a sync of a trillion weights, from 256 trainers to 128 servers.

python benchmarks/sync_scale.py

The other ranks' messages are made beforehand, from their real tensors and plans. No tensor's memory is ever touched.
"""

import math
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from exchanging import AmongMany, Enough
from measuring import table
from sparse import write_sparse
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard as Cut
from torch.distributed.tensor import empty
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardload import Layout, Shard, from_tensors, open_checkpoint, plan_shard
from shardload.collector import collector_paused
from shardload.ranks.communicator import Communicator
from shardload.sharding.shard import Origin, Unpickled
from shardload.sync.budget import GPU_STAGING_BYTES
from shardload.sync.build import BuiltSync, build

TRAINERS, LAYOUT, LINK_BYTES_A_SECOND = 256, Layout(tp=8, ep=128), 400e9 / 8
RANKS = TRAINERS + LAYOUT.world_size


class Recording(Communicator):
    """A rank that is alone. It records what it holds, leaves out and wants."""

    def __init__(self) -> None:
        super().__init__()
        self.sent = []

    def gather(self, message, kind, step=None):
        self.sent += [message] if kind is bytes else []
        return [True if kind is bool else message]


class Replaying(AmongMany):
    def __init__(self, rank: int, recorded: list[list[bytes]]) -> None:
        super().__init__()
        self.rank, self.size, self._replies = rank, RANKS, []
        for digests, texts in zip(*[iter(zip(*recorded, strict=True))] * 2, strict=True):
            self._replies += digests, [text * (digests.index(digests[at]) == at) for at, text in enumerate(texts)]

    def gather(self, message, kind, step=None):
        return self._replies.pop(0) if kind is bytes else super().gather(kind is bool or message, kind)


@contextmanager
def trainers_source(checkpoint, rank: int, trainers: int = TRAINERS):
    """FSDP2 over all ranks. The experts are shared out 64 ways, and each is then cut among the rest."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=trainers)
    dense, sparse = init_device_mesh("cpu", (trainers,)), init_device_mesh("cpu", (64, trainers // 64))
    state = {}
    for name, weight in checkpoint.weights.items():
        if weight.role.expert is None:
            state[name] = empty(weight.shape, dtype=torch.bfloat16, device_mesh=dense, placements=[Cut(0)])
        elif weight.role.expert == 0 and weight.role.module != "up":
            leaf, rows = ("gate_up", 2) if weight.role.module == "gate" else ("down", 1)
            shape = (checkpoint.expert_counts[weight.role.block], rows * weight.shape[0], weight.shape[1])
            stack = empty(shape, dtype=torch.bfloat16, device_mesh=sparse, placements=[Cut(0), Cut(1)])
            state[f"{weight.role.block}.{leaf}_proj"] = stack
    yield from_tensors(
        state, {key: setting for key, setting in checkpoint.config.items() if key != "quantization_config"}
    )
    dist.destroy_process_group()


def servers_shard(checkpoint, rank: int) -> Shard:
    plan = plan_shard(checkpoint, LAYOUT, rank, packed=True, stack_experts=True)
    tensors = {name: torch.empty(info.shape, dtype=info.dtype) for name, info in plan.tensors.items()}
    origin = Origin(checkpoint.source, checkpoint.config, {}, LAYOUT, plan, {}, Unpickled(checkpoint), ())
    return Shard(tensors, plan.regions, plan.experts, checkpoint.config, None, origin)


def timed_build(checkpoint, nothing, rank: int, comm: Communicator) -> tuple[BuiltSync, float] | None:
    """`nothing` is a source with no tensors of its own."""
    with trainers_source(checkpoint, rank) if rank < TRAINERS else nullcontext(nothing) as source, suppress(Enough):
        shard = None if rank < TRAINERS else servers_shard(checkpoint, rank - TRAINERS)
        with collector_paused():
            started = time.perf_counter()
            return build(comm, shard, source, None, rank >= TRAINERS, GPU_STAGING_BYTES), time.perf_counter() - started
    return None


if __name__ == "__main__":
    folder = tempfile.TemporaryDirectory()  # building reads the scales, so the files must stay
    checkpoint = open_checkpoint(write_sparse(Path(folder.name)))
    with trainers_source(checkpoint, 0) as nothing:
        nothing.state, nothing.slices = {}, {}
    recorded, rows = [], []
    for rank in range(RANKS):
        with patch("shardload.sync.announcements._Merger", side_effect=Enough):
            timed_build(checkpoint, nothing, rank, comm := Recording())
        recorded.append(comm.sent)
    for name, rank in {"A trainer": 0, "A server": TRAINERS}.items():
        built, seconds = timed_build(checkpoint, nothing, rank, Replaying(rank, recorded))
        rows.append((name, f"{seconds:.1f} s", len(built.pipeline.steps)))
    weights = sum(math.prod(weight.shape) for weight in checkpoint.weights.values())
    print(table((f"Building a sync of {weights / 1e12:.2f} trillion weights", "Time", "Steps"), rows), end="\n\n")
    sent, received = built.pipeline.schedule.bytes_sent, built.pipeline.schedule.bytes_received
    links = {
        "A trainer sends": max(sent[:TRAINERS]),
        "A server receives": max(received[TRAINERS:]),
        "A server passes on": max(sent[TRAINERS:]),
    }
    rows = [(name, f"{nbytes / 1e9:.1f} GB", f"{nbytes / LINK_BYTES_A_SECOND:.2f} s") for name, nbytes in links.items()]
    print(table(("The busiest link", "Bytes", "At 400 Gbit/s, projected"), rows))
