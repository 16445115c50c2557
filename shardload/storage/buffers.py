"""Between tensors, buffers, and the plain addresses that tables of reads and the C code use."""

import ctypes
from collections.abc import Sequence
from mmap import mmap

import numpy as np
import torch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of a contiguous tensor's bytes. `view` alone trips over the strides of axes of length one."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def address_of(buffer: memoryview | mmap) -> int:
    """The buffer must be writable, and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def addresses_of(buffers: Sequence[memoryview]) -> np.ndarray:
    return np.array(list(map(address_of, buffers)), np.int64)


def memory_at(address: int, nbytes: int) -> memoryview:
    """The caller must keep the memory alive."""
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
