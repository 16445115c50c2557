"""Allocating quickly. Page faults, not arithmetic, bound a load, and huge pages take a third as long."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import torch

from shardload.boxes import Shape, ceil_div
from shardload.storage.buffers import address_of

HUGE_PAGE = 2 << 20
_SHARED_MAPPING = (64 << 20) - HUGE_PAGE  # the most that one small tensor can keep alive
_SHORT_TAIL = 128 << 10  # a mapping's tail is on small pages, so a large mapping ends where that is short
_ALIGNMENT = 64
_LIBC = ctypes.CDLL(None)

Spec = tuple[Shape, torch.dtype]


class _Allocation(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    elements: int
    mapped_bytes: int

    @classmethod
    def of(cls, shape: Shape, dtype: torch.dtype, device: torch.device) -> Self:
        elements = math.prod(shape)
        nbytes = elements * dtype.itemsize
        is_mapped = device.type == "cpu" and nbytes > _ALIGNMENT
        return cls(shape, dtype, elements, ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT if is_mapped else 0)


def allocate(specs: Sequence[Spec], device: torch.device) -> list[torch.Tensor]:
    """Return uninitialised, contiguous tensors, each with a storage of its own. Neighbours may share a mapping."""
    # Tiny tensors stay out of the mappings. They are written first, so one thread would fault in every huge page.
    kinds = {spec: _Allocation.of(*spec, device) for spec in set(specs)}
    allocations = list(map(kinds.__getitem__, specs))
    tensors: list[torch.Tensor] = []
    first = size = 0
    for position, allocation in enumerate(allocations):
        is_full = size + allocation.mapped_bytes > _SHARED_MAPPING
        if is_full or (size > _SHARED_MAPPING // 2 and size % HUGE_PAGE < _SHORT_TAIL):
            tensors += _carve(allocations[first:position], size, device)
            first, size = position, 0
        size += allocation.mapped_bytes
    return tensors + _carve(allocations[first:], size, device)


def huge_buffer(nbytes: int) -> memoryview:
    """Return private, zeroed memory that starts on a huge page. It is unmapped when its last user goes."""
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -address_of(mapping) % HUGE_PAGE
    # The tail stays on small pages, so that nothing is resident but what was asked for.
    if hasattr(mmap, "MADV_HUGEPAGE") and nbytes >= HUGE_PAGE:
        with suppress(OSError):  # the system may have none
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // HUGE_PAGE * HUGE_PAGE)
    return memoryview(mapping)[start : start + nbytes]


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Ask for huge pages under a caller's own tensor, which may not have been touched yet."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.nbytes() >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ceil_div(storage.data_ptr(), HUGE_PAGE) * HUGE_PAGE
        stop = (storage.data_ptr() + storage.nbytes()) // HUGE_PAGE * HUGE_PAGE
        _LIBC.madvise(ctypes.c_size_t(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE)


def _carve(allocations: list[_Allocation], size: int, device: torch.device) -> list[torch.Tensor]:
    """Return tensors that follow each other in one mapping of `size` bytes. Those that map none get torch's memory."""
    memory = huge_buffer(size) if size >= HUGE_PAGE else None
    tensors = []
    offset = 0
    for shape, dtype, count, mapped_bytes in allocations:
        if memory is None or not mapped_bytes:
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
        else:
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
            tensors.append(flat.resize_(*shape))  # a view would keep a second tensor alive as its base
        offset += mapped_bytes
    return tensors
