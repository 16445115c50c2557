"""The kernel alone, on one core: one layer's experts, from bytes in memory into touched memory."""

from pathlib import Path

import torch
from measuring import best_runs

from shardload import Layout, open_checkpoint, plan_shard
from shardload.kernels import dispatch
from shardload.loading.fills import fills_for
from shardload.loading.memory import allocate
from shardload.planning.schedule import schedule
from shardload.storage.fetching import Fetcher

_BATCHES = 8


def decoding_speed(folder: Path, stack_experts: bool) -> float:
    """In bytes of bf16 a second."""
    plan = plan_shard(open_checkpoint(folder), Layout(), 0, stack_experts=stack_experts)
    wanted = [each for name, each in plan.tensors.items() if "layers.0.mlp.experts" in name]
    tensors = allocate([(each.shape, each.dtype) for each in wanted], torch.device("cpu"))
    fills = [fill for each, tensor in zip(wanted, tensors, strict=True) for fill in fills_for(each.moves, tensor)]
    batches, prepared, nbytes = schedule([fill.request for fill in fills]), [], 0
    for batch in batches[:: len(batches) // _BATCHES]:
        staged = torch.zeros(batch.nbytes + dispatch.STAGING_SLACK, dtype=torch.uint8)
        Fetcher().read(
            [(each.file, each.offset, staged.numpy().data[each.staged_at :][: each.nbytes]) for each in batch.reads]
        )
        work = [(band, piece, fills[piece.request].stored_view()) for band in batch.bands for piece in band.pieces]
        prepared.append((dispatch.prepare(work), staged))
        nbytes += sum(2 * len(piece.rows) * len(piece.columns) for _, piece, _ in work)
    (run,) = best_runs({"kernel": lambda: [decode(staged) for decode, staged in prepared]}, rounds=5).values()
    return nbytes / run.seconds
