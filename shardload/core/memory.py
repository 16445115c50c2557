"""Allocating quickly. Page faults, not arithmetic, bound a load, and huge pages take a third as long."""

import ctypes
import gc
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from shardload.boxes import Shape, ceil_div

HUGE_PAGE = 2 << 20
_SHARED_MAPPING = (64 << 20) - HUGE_PAGE  # the most that one small tensor can keep alive
_ALIGNMENT = 64
_LIBC = ctypes.CDLL(None)


def allocate(specs: Sequence[tuple[Shape, torch.dtype]], device: torch.device) -> list[torch.Tensor]:
    """Return uninitialised, contiguous tensors, each with a storage of its own. Neighbours may share a mapping."""
    # Tiny tensors stay out of the mappings. They are written first, so one thread would fault in every huge page.
    sizes = {spec: _mapped_bytes(*spec) if device.type == "cpu" else 0 for spec in set(specs)}
    tensors: list[torch.Tensor] = []
    group: list[tuple[Shape, torch.dtype, int | None]] = []
    size = 0
    for spec in specs:
        nbytes = sizes[spec]
        if size + nbytes > _SHARED_MAPPING:
            tensors += _carve(group, size, device)
            group, size = [], 0
        group.append((*spec, size if nbytes else None))
        size += nbytes
    return tensors + _carve(group, size, device)


def huge_buffer(nbytes: int) -> memoryview:
    """Return private, zeroed memory that starts on a huge page. It is unmapped when its last user goes."""
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(mapping)) % HUGE_PAGE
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


def _mapped_bytes(shape: Shape, dtype: torch.dtype) -> int:
    nbytes = math.prod(shape) * dtype.itemsize
    return ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT if nbytes > _ALIGNMENT else 0


def _carve(group: list[tuple[Shape, torch.dtype, int | None]], size: int, device: torch.device) -> list[torch.Tensor]:
    """Return tensors at their offsets in one mapping of `size` bytes. One with no offset gets memory from torch."""
    memory = huge_buffer(size) if size >= HUGE_PAGE else None
    tensors = []
    for shape, dtype, offset in group:
        if memory is None or offset is None:
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
        else:
            flat = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset)
            tensors.append(flat.resize_(shape))  # a view would keep a second tensor alive as its base
    return tensors


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector while many lasting objects are made. It would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
