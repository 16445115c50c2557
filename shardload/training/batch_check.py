"""Checking that ranks which should share a batch were given the same one."""

import math
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from shardload import devices
from shardload.errors import LayoutError

_SAMPLED_BYTES = 1 << 16


class BatchCheck:
    """Creating it sends a checksum of the inputs, and waits for neither the device nor the other ranks."""

    def __init__(self, inputs: Iterable[Any], groups: list[dist.ProcessGroup], device: torch.device) -> None:
        """The ranks that share a batch lie on a grid, and `groups` has this rank's group along each axis."""
        checksum = torch.zeros((), dtype=torch.int64, device=device)
        for tensor in inputs:
            if type(tensor) is torch.Tensor:
                checksum += _checksum_of(tensor).to(device)
        self._groups, self._ends = groups, torch.stack([checksum, -checksum])
        for group in groups[:-1]:
            dist.all_reduce(self._ends, dist.ReduceOp.MAX, group)
        work: Any = dist.all_reduce(self._ends, dist.ReduceOp.MAX, groups[-1], async_op=True)
        self._wait = work.wait
        if device.type != "cpu":
            work.wait()  # only the stream waits
            self._ends = self._ends.to("cpu", non_blocking=True)
            self._wait = devices.mark_stream(device)

    def finish(self) -> None:
        """Raise, on all of those ranks, if their batches differ."""
        self._wait()
        if self._ends.sum():
            ranks = sorted({rank for group in self._groups for rank in dist.get_process_group_ranks(group)})
            raise LayoutError(
                f"Ranks {ranks} each hold a part of the model, so they need the same batch, but theirs differ. Divide "
                "the data by rank // tp, and give all stages the same. With accelerate, prepare the data loader with "
                "the model or after it."
            )


def _checksum_of(tensor: torch.Tensor) -> torch.Tensor:
    step = max(1, math.ceil(tensor.nbytes / _SAMPLED_BYTES))
    sample = tensor.detach().flatten()[::step].clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return (sample * _multipliers(tensor.device)[: len(sample)]).sum() + zlib.crc32(str(tensor.shape).encode())


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """Return a random number for each place of a sample, the same on every rank."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 1 << 31, (_SAMPLED_BYTES + 16,), generator=generator, device="cpu").to(device)
