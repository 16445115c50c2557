"""A program: what compiling some copies gives, and a runner runs."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardload.core.batch import Batch
from shardload.core.expectations import Expectations
from shardload.core.quantized import QuantizedTensor
from shardload.core.rounds import Round
from shardload.core.sharing import Footprint
from shardload.core.sources import Sources
from shardload.kernels.jobs import Operation
from shardload.ranks.links import Links
from shardload.storage.files import File, LocalFile
from shardload.storage.memory import TensorFile


@dataclass
class Program:
    """Flat tables of reads and jobs. A `Runner` runs them, any number of times, and plans nothing."""

    operations: list[Operation]
    sources: Sources[QuantizedTensor]
    destinations: list[Any]
    files: list[File]
    staging_bytes: int
    batch_bytes: int
    prologue: np.ndarray = field(init=False)
    """The jobs that read nothing. They run before all others."""
    footprint: Footprint = field(init=False)
    batches: list[Batch] = field(default_factory=list)
    """The batches that this rank reads for itself."""
    rounds: list[Round] = field(default_factory=list)
    received: list[Batch] = field(default_factory=list)
    """The batches that this rank receives from other ranks, in the order of the rounds."""
    links: Links | None = None
    bytes_read: int = 0
    remote: bool = False
    expectations: Expectations | None = None

    @property
    def gpu(self) -> torch.device | None:
        """The GPU of the destinations, if all that are not on the CPU are on one."""
        accelerators = {operation.device for operation in self.operations if operation.device.type != "cpu"}
        if len(accelerators) != 1:
            return None
        (device,) = accelerators
        return device if device.type == "cuda" else None

    @property
    def resident_sources(self) -> list[torch.Tensor]:
        """The tensor of each file, if all are contiguous and on the destinations' one device. Else there are none."""
        tensors = [file.tensor for file in self.files if isinstance(file, TensorFile) and file.tensor.is_contiguous()]
        used_devices = {operation.device for operation in self.operations} | {tensor.device for tensor in tensors}
        return tensors if len(tensors) == len(self.files) and len(used_devices) == 1 and not self.rounds else []

    @cached_property
    def buffer_bytes(self) -> int:
        """The size of a staging buffer that holds any of its own batches."""
        return max([1, *(batch.staged_bytes + batch.uncut_bytes for batch in self.batches)])

    @property
    def is_local(self) -> bool:
        """Whether all its files are on this host's file systems."""
        return all(isinstance(file, LocalFile) for file in self.files)

    @property
    def crosses_a_bus(self) -> bool:
        is_on_host = all(operation.device.type in ("cpu", "meta") for operation in self.operations)
        return not is_on_host and not self.resident_sources
