"""Buffers that only a run needs. A GPU gets their memory back in between, since a trainer may need it."""

import torch

from shardload.boxes import Shape


class RunMemory:
    """The buffers and their views stay as they are bound. Only the memory under them comes and goes."""

    def __init__(self) -> None:
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    def empty(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return a buffer whose values last until `free`."""
        return self.adopt(torch.empty(shape, dtype=dtype, device=device))

    def adopt(self, buffer: torch.Tensor) -> torch.Tensor:
        if buffer.is_cuda:
            storage = buffer.untyped_storage()
            self._storages.append((storage, storage.nbytes()))
        return buffer

    def allocate(self) -> None:
        for storage, nbytes in self._storages:
            storage.resize_(nbytes)

    def free(self) -> None:
        """No other stream may still be using the buffers."""
        for storage, _ in self._storages:
            storage.resize_(0)
