"""Handing each job to the fastest kernel that can run it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Protocol

import numpy as np
import torch

from shardload.kernels import native, reference
from shardload.kernels.jobs import Operation

TRITON = "triton"
Launch = Callable[[torch.Tensor], None]
"""Runs some jobs on staged bytes that are on their device."""
Launches = list[tuple[torch.device, Launch]]


class Findings(Protocol):
    """The bad values that a kernel on a GPU has found. The other kernels raise at once."""

    def flags(self) -> list[torch.Tensor]:
        """Return scalars on the GPU, without waiting for it. One is true if `check` would raise."""

    def check(self) -> None:
        """Wait for the GPU, and raise for the first job that failed."""


class Kernels:
    """A program's operations, bound to destinations that must stay where they are."""

    def __init__(self, operations: Sequence[Operation], destinations: Sequence[torch.Tensor]) -> None:
        self._operations, self._destinations = operations, destinations
        self.addresses = np.array([tensor.data_ptr() for tensor in destinations], np.int64)
        default = _chosen_kernel()
        chosen = [(_kernel_for(operation, default), operation.device) for operation in operations]
        self._kernels = list(dict.fromkeys(chosen))
        self._kernel_of = np.array([self._kernels.index(kernel) for kernel in chosen])
        self._described = b"".join(map(native.describe, operations))
        self._faults = reference.Faults()
        self.findings: list[Findings] = [self._faults]
        names = {name for name, _ in self._kernels} or {default}
        self.name = max(names - {native.TORCH}, default=native.TORCH)

    def prepare(self, batches: Sequence[np.ndarray]) -> list[Launches]:
        """Return the launches for each table of jobs. They may be called any number of times."""
        launches: list[Launches] = [[] for _ in batches]
        for number, (name, device) in enumerate(self._kernels):
            own = batches
            if len(self._kernels) > 1:
                own = [jobs[self._kernel_of[jobs["operation"]] == number] for jobs in batches]
            for found, more in zip(launches, self._launches_of(name, device, own), strict=True):
                found += [(device, launch) for launch in more]
        return launches

    def _launches_of(
        self, name: str, device: torch.device, batches: Sequence[np.ndarray]
    ) -> Sequence[Sequence[Launch]]:
        if name == TRITON and any(map(len, batches)):
            from shardload.kernels import gpu

            table = gpu.JobTable(self._operations, batches, self.addresses, device)
            self.findings.append(table)
            return table.launches
        return [[self._launch(name, jobs)] if len(jobs) else [] for jobs in batches]

    def _launch(self, name: str, jobs: np.ndarray) -> Launch:
        if name == native.TORCH:
            return partial(reference.run, self._operations, jobs, self._destinations, self._faults)
        return partial(native.run, name, self._described, jobs, self.addresses)


def _chosen_kernel() -> str:
    return native.chosen_kernel(TRITON) if _has_triton() else native.chosen_kernel()


def default_kernel() -> str:
    """Return the kernel for all work but jobs. Only the decoder has a kernel for AVX-512."""
    chosen = _chosen_kernel()
    return native.AVX2 if chosen == native.AVX512 else chosen


def kernel_on(device: torch.device, default: str) -> str:
    if default == TRITON or (device.type == "cuda" and default != native.TORCH and _has_triton()):
        from shardload.kernels import gpu  # Triton is slow to import

        return TRITON if gpu.reaches(device) and (default == TRITON or gpu.can_launch(device)) else native.TORCH
    return default if device.type == "cpu" else native.TORCH


def runs_in_c(values: torch.Tensor) -> bool:
    return values.is_cpu and default_kernel() in native.C_KERNELS


def runs_in_triton(values: torch.Tensor) -> bool:
    return kernel_on(values.device, default_kernel()) == TRITON


def _kernel_for(operation: Operation, default: str) -> str:
    return kernel_on(operation.device, default) if native.has_dtypes(operation) else native.TORCH


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
