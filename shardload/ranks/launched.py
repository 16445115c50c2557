"""Starting the default group of a job that a launcher has set up."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch.distributed as dist

from shardload import devices
from shardload.errors import RankError
from shardload.ranks.process import default_group, default_rank


@contextmanager
def launched_group(seconds: float | None) -> Iterator["dist.ProcessGroup | None"]:
    """Yield the default group of a command that a launcher started, or None for a process on its own."""
    started = default_group() is None
    group = join_launched_job(seconds)
    try:
        yield group
    finally:
        if started and group is not None:
            dist.destroy_process_group()


def join_launched_job(seconds: float | None) -> "dist.ProcessGroup | None":
    """Return the default group. If a launcher has set this process up for one, first start it, within `seconds`."""
    if default_group() is not None or "MASTER_ADDR" not in os.environ or default_rank() is None:
        return default_group()
    usual = dist.constants.default_pg_timeout
    limit = timedelta(seconds=min(seconds or math.inf, usual.total_seconds()))
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if devices.has_cuda() else "gloo", timeout=limit)
    except RuntimeError as error:
        dist.distributed_c10d._world.group_count = 0  # or a retry would give the group another name than other ranks do
        raise RankError(
            f"The job's ranks did not all connect within {limit.total_seconds():g} s: {str(error).splitlines()[0]}"
        ) from error
    group = cast(dist.ProcessGroup, default_group())
    group.set_timeout(usual)  # the limit was only for connecting
    group.get_group_store().set_timeout(usual)
    return group
