"""What this process is within its job: its rank, its share of the node, its default group."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from shardload.errors import LayoutError
from shardload.ranks.peers import Group

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def default_group() -> Group:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def default_rank() -> int | None:
    group = default_group()
    return _count_in("RANK") if group is None else group.rank()


def default_device() -> torch.device:
    """This rank's accelerator, or the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, (_count_in("LOCAL_RANK") or 0) % torch.accelerator.device_count())


def thread_share(ranks_on_node: int = 1) -> int:
    """This rank's fair share of the node's cores. `ranks_on_node` is a count known from elsewhere."""
    if chosen := _count_in("SHARDLOAD_THREADS"):
        return chosen
    ranks = max(ranks_on_node, next(filter(None, map(_count_in, _LOCAL_SIZE_VARIABLES)), 1))
    own = _cores_of(0)
    # A rank pinned to cores of its own has its share already: divide what its launcher may use.
    node = min(len(own | _cores_of(os.getppid())), _core_quota())
    return max(1, min(len(own), int(node // ranks)))


@contextmanager
def launched_group() -> Iterator[Group]:
    """The default group of a command that torchrun started, or None for a process on its own."""
    started = default_group() is None
    group = join_launched_job()
    try:
        yield group
    finally:
        if started and group is not None:
            dist.destroy_process_group()


def join_launched_job() -> Group:
    """The default group, which is first started if a launcher has set this process up for one."""
    if default_group() is None and "MASTER_ADDR" in os.environ and "RANK" in os.environ:
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    return default_group()


def wait_for_first_rank(group: Group, seconds: float) -> None:
    """Hold the others until rank 0 gets here too. Unlike a barrier, it is safe after a failure."""
    if group is None:
        return
    with suppress(RuntimeError):
        store = group.get_group_store()
        if group.rank() == 0:
            store.set("shardload/first rank is done", "")
        store.wait(["shardload/first rank is done"], timedelta(seconds=seconds))


def _count_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise LayoutError(f"The environment variable {variable} must be a whole number, not {text!r}.")
    return int(text) if text else None


def _cores_of(pid: int) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def _core_quota() -> float:
    """A container's CPU limit, which affinity does not show."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return math.inf
