"""The kernel alone, on one core: one layer's experts, from bytes in memory into touched memory."""

from pathlib import Path

import torch
from measuring import best_runs

from shardload import Layout, open_checkpoint, plan_shard
from shardload.core.compile import compile_copies
from shardload.core.memory import allocate
from shardload.kernels.dispatch import Kernels
from shardload.kernels.jobs import STAGING_SLACK
from shardload.sharding.plan import contents_of

_BATCHES = 8


def decoding_speed(folder: Path, stack_experts: bool) -> float:
    """Return bytes of bf16 a second."""
    plan = plan_shard(open_checkpoint(folder), Layout(), 0, stack_experts=stack_experts)
    wanted = [
        single
        for copy in contents_of(plan).copies
        for single in copy.one_by_one()
        if "layers.0.mlp.experts" in single.dst.name
    ]
    tensors = allocate([(copy.dst.shape, copy.dst.dtype) for copy in wanted], torch.device("cpu"))
    program = compile_copies(copy._replace(dst=tensor) for copy, tensor in zip(wanted, tensors, strict=True))
    kernels, prepared, nbytes = Kernels(program.operations, program.destinations), [], 0
    for batch in program.batches[:: len(program.batches) // _BATCHES]:
        staged = torch.zeros(batch.staged_bytes + STAGING_SLACK, dtype=torch.uint8)
        for file, offset, size, _, at in batch.reads.tolist():
            program.files[file].read_into([(offset, staged.numpy().data[at : at + size])])
        prepared += [(launch, staged) for _, launch in kernels.prepare([batch.jobs])[0]]
        nbytes += 2 * batch.jobs["count"].prod(1).sum()
    (run,) = best_runs({"kernel": lambda: [launch(staged) for launch, staged in prepared]}, rounds=5).values()
    return nbytes / run.seconds
