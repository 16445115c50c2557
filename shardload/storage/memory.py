"""Reading a tensor in memory as a file of its row-major bytes. A rank may hold only a region of it."""

import hashlib
import math
import os
import socket
import uuid
import zlib
from collections.abc import Callable, Iterable

import torch

from shardload import devices
from shardload.boxes import Box, Region, Shape, ceil_div, region_shape
from shardload.errors import CheckpointError
from shardload.storage.files import File
from shardload.storage.writer import bytes_of

_SAMPLED_ELEMENTS = 1024


class TensorFile(File):
    """A file that reads a live tensor, and copies only the rows that are asked for, on the current stream."""

    visible = True

    def __init__(
        self, name: str, owner: torch.Tensor, values_in: Callable[[torch.Tensor], torch.Tensor] = lambda owner: owner
    ) -> None:
        """`owner` may be a DTensor or a parameter, in which `values_in` finds the plain tensor that is read."""
        tensor = values_in(owner)
        super().__init__(name, f"the tensor {name}", tensor.nbytes)
        self._owner, self._values_in, self._form = owner, values_in, (tensor.shape, tensor.dtype)
        self._held = None if isinstance(owner, torch.nn.Parameter) else tensor

    @property
    def tensor(self) -> torch.Tensor:
        """A parameter is read wherever it is now, so that the memory which it has left is free."""
        if self._held is not None:
            return self._held
        local = self._values_in(self._owner)
        if (local.shape, local.dtype) != self._form:
            raise CheckpointError(f"{self.name} has changed its shape or dtype. Call from_tensors again.")
        return local

    def _rows(self) -> torch.Tensor:
        tensor = self.tensor
        return tensor.view(-1) if tensor.is_contiguous() else tensor

    def stamp(self) -> str:
        """Digest the tensor's address and version counter, and a sample, since `.data` bypasses that counter."""
        tensor = self._rows()
        if not tensor.untyped_storage().nbytes():  # FSDP frees storage under its tensors
            return "empty"
        step = 1 + int((tensor.numel() / _SAMPLED_ELEMENTS) ** (1 / tensor.ndim))
        sample = zlib.crc32(bytes_of(tensor[(slice(None, None, step | 1),) * tensor.ndim]))
        place = (socket.gethostname(), os.getpid(), tensor.device, tensor.data_ptr(), tensor.stride())
        counters = [own for own in (self.tensor, self._owner) if not own.is_inference()]
        state = (*place, [counted._version for counted in counters], sample)
        return hashlib.blake2b(str(state).encode(), digest_size=12).hexdigest()

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        rows = self._rows()
        for offset, buffer in requests:
            tensor, size = rows, rows.element_size()
            while len(buffer):
                row_bytes = math.prod(tensor.shape[1:]) * size
                first, stop = offset // row_bytes, ceil_div(offset + len(buffer), row_bytes)
                offset -= first * row_bytes
                if stop - first > 1 or tensor.ndim == 1:
                    buffer[:] = bytes_of(tensor[first:stop])[offset : offset + len(buffer)]
                    break
                tensor = tensor[first]


class ComputedFile(File):
    """A vector, a matrix or a stack of matrices, of which only the rows that are read are computed."""

    visible = True

    def __init__(self, name: str, shape: Shape, dtype: torch.dtype, values: Callable[[Box], torch.Tensor]) -> None:
        super().__init__(name, f"the tensor {name}", math.prod(shape) * dtype.itemsize, uuid.uuid4().hex)
        self._shape, self._values, self._row_bytes = shape, values, shape[-1] * dtype.itemsize

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        *stack, height, width = self._shape if len(self._shape) > 1 else (1, *self._shape)
        for offset, buffer in requests:
            while len(buffer):
                row, skipped = divmod(offset, self._row_bytes)
                matrix, row = divmod(row, height)
                rows = range(row, min(height, row + ceil_div(skipped + len(buffer), self._row_bytes)))
                box = (*[range(matrix, matrix + 1)] * len(stack), rows, range(width))
                values = self._values(box[-len(self._shape) :])
                data = bytes_of(values)[skipped : skipped + len(buffer)]
                buffer[: len(data)] = data
                offset, buffer = offset + len(data), buffer[len(data) :]


class ScatteredFile(File):
    """A tensor of which this rank holds only `region`, in `local`.

    The region's bytes within any byte range of the whole are one byte range of `local`.
    """

    def __init__(self, name: str, shape: Shape, dtype: torch.dtype, region: Region, local: File) -> None:
        super().__init__(name, f"the tensor {name}", math.prod(shape) * dtype.itemsize)
        self.shape, self.region, self.local, self._size = shape, region, local, dtype.itemsize

    def bytes_before(self, region: Region, offset: int) -> int:
        """Return how many of the region's bytes come before `offset` in the whole."""
        element = offset // self._size
        held = region_shape(region)
        count = 0
        for axis, runs in enumerate(region):
            index, element = divmod(element, math.prod(self.shape[axis + 1 :]))
            count += sum(len(run[: max(0, index - run.start)]) for run in runs) * math.prod(held[axis + 1 :])
            if not any(index in run for run in runs):
                break
        return count * self._size


def devices_under(files: Iterable[File]) -> set[torch.device]:
    """Return the devices whose tensors these files may read."""
    held = [file.local if isinstance(file, ScatteredFile) else file for file in files]
    found = {file.tensor.device for file in held if isinstance(file, TensorFile)}
    if any(isinstance(file, ComputedFile) for file in held):
        found.update(devices.gpus_in_use())
    return found
