"""Handing each job to the fastest kernel that can run it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch

from shardload.kernels import native, reference
from shardload.kernels.jobs import Operation

TRITON = "triton"
Check = Callable[[], None]
Launch = Callable[[torch.Tensor], Check | None]
"""Runs some jobs on staged bytes that are on their device. A GPU finds faults later, so it returns a check."""


class Kernels:
    """A program's operations, bound to destinations that must stay where they are."""

    def __init__(self, operations: Sequence[Operation], destinations: Sequence[torch.Tensor]) -> None:
        self._operations, self._destinations = operations, destinations
        self.addresses = np.array([tensor.data_ptr() for tensor in destinations], np.int64)
        default = default_kernel()
        chosen = [(_kernel_for(operation, default), operation.device) for operation in operations]
        self._kernels = list(dict.fromkeys(chosen))
        self._kernel_of = np.array([self._kernels.index(kernel) for kernel in chosen])
        self._described = b"".join(map(native.describe, operations))
        names = {name for name, _ in self._kernels} or {default}
        self.name = max(names - {native.TORCH}, default=native.TORCH)

    def prepare(self, jobs: np.ndarray) -> list[tuple[torch.device, Launch]]:
        """Return the launches that run `jobs`, in order. They may be called any number of times."""
        launches: list[tuple[torch.device, Launch]] = []
        for number, (name, device) in enumerate(self._kernels):
            own = jobs if len(self._kernels) == 1 else jobs[self._kernel_of[jobs["operation"]] == number]
            if not len(own):
                continue
            if name == TRITON:
                from shardload.kernels import gpu

                launches += ((device, launch) for launch in gpu.prepare(self._operations, own, self.addresses))
            elif name == native.TORCH:
                launches.append((device, partial(reference.run, self._operations, own, self._destinations)))
            else:
                launches.append((device, partial(native.run, name, self._described, own, self.addresses)))
        return launches


def default_kernel() -> str:
    return native.chosen_kernel(TRITON) if _has_triton() else native.chosen_kernel()


def kernel_on(device: torch.device, default: str) -> str:
    if default == TRITON or (device.type == "cuda" and default != native.TORCH and _has_triton()):
        from shardload.kernels import gpu  # Triton is slow to import

        return TRITON if gpu.reaches(device) and (default == TRITON or gpu.can_launch()) else native.TORCH
    return default if device.type == "cpu" else native.TORCH


def _kernel_for(operation: Operation, default: str) -> str:
    return kernel_on(operation.device, default) if native.has_dtypes(operation) else native.TORCH


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
