"""This process's place in its job: its rank, its device, and its share of the node's cores."""

import math
import os
from pathlib import Path

import torch
import torch.distributed as dist

from shardload import devices
from shardload.errors import LayoutError, warn

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_JOB_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
# Each launcher's variables for a process's rank on its node and in the job. Slurm is last, as it may start the others.
_LAUNCHERS = (
    ("LOCAL_RANK", None),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_RANK"),
    ("MPI_LOCALRANKID", "PMI_RANK"),
    ("SLURM_LOCALID", "SLURM_PROCID"),
)


def default_group() -> "dist.ProcessGroup | None":
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def default_rank() -> int | None:
    group = default_group()
    return _rank_in("RANK") if group is None else group.rank()


def job_size() -> int:
    """Return the number of ranks in this process's job, or 1 if nothing says."""
    group = default_group()
    if group is not None:
        return group.size()
    return max(_rank_in(variable) or 1 for variable in _JOB_SIZE_VARIABLES)


def default_device() -> torch.device:
    """Return the accelerator that the user has chosen, else this rank's own, else the CPU."""
    accelerator = devices.accelerator()
    if accelerator is None:
        return torch.device("cpu")
    count = devices.count()
    index = _chosen_index(accelerator) if count > 1 else 0
    if index is None:
        index = _local_rank() % count
    return torch.device(accelerator.type, index)


def rank_device(device: torch.device | str | int | None) -> torch.device | str | int:
    """Return `device`, or the default device where it is None or an accelerator's type with no index."""
    default = default_device()
    if device is not None and str(device) != default.type:
        return device
    if (own := passed_over_device(device)) is not None:
        warn(
            f"This process has already used {default}, so it loads there, though its rank's own is {own}. Call "
            f'`set_device({own.index})` before anything else touches a GPU, or pass device="{default}" if that '
            "is meant."
        )
    return default


def passed_over_device(device: torch.device | str | int | None) -> torch.device | None:
    """Return the rank's own device, if `device` would mean device 0 only because this process has used that one."""
    default = default_device()
    if (device is not None and str(device) != default.type) or default.index != 0 or _bound_index() is not None:
        return None
    own = _local_rank() % devices.count()
    return torch.device(default.type, own) if own else None


def thread_share(ranks_on_node: int = 1) -> int:
    """Return this rank's fair share of the node's cores. `ranks_on_node` is a count known from elsewhere."""
    if chosen := _count_in("SHARDLOAD_THREADS"):
        return chosen
    ranks = max(ranks_on_node, local_size())
    own = _cores_of(0)
    # A rank pinned to cores of its own has its share already: divide what its launcher may use.
    node = min(len(own | _cores_of(os.getppid())), _core_quota())
    return max(1, min(len(own), int(node // ranks)))


def _chosen_index(accelerator: torch.device) -> int | None:
    """Return the device that the user gave to `set_device` or `init_process_group`, if any."""
    index = devices.chosen_index(accelerator)
    bound = _bound_index()
    # Device 0 may merely have been used.
    return index if index or bound is None else bound


def _bound_index() -> int | None:
    group = default_group()
    return None if group is None or group.bound_device_id is None else group.bound_device_id.index


def local_size() -> int:
    """Return the number of ranks on this node, as the launcher states it, or else 1."""
    for variable in _LOCAL_SIZE_VARIABLES:
        if size := _count_in(variable):
            return size
    return 1


def _local_rank() -> int:
    """Return this process's rank on its node, or else its rank in the job."""
    rank = default_rank()
    for local_variable, job_variable in _LAUNCHERS:
        local = _rank_in(local_variable)
        launched_as = _rank_in(job_variable) if job_variable else None
        # The children of mp.spawn inherit the variables of the one task that started them all.
        if local is not None and (rank is None or launched_as in (None, rank)):
            return local
    return rank or 0


def _rank_in(variable: str) -> int | None:
    """Return None for -1 too, by which accelerate and transformers mean that no launcher started the process."""
    return None if os.environ.get(variable) == "-1" else _count_in(variable)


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
    """Return a container's CPU limit, which affinity does not show."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return math.inf
