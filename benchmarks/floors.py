"""What a load cannot do without, on all cores and with nothing else."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from shardload.core.memory import huge_buffer

CORES = len(os.sched_getaffinity(0))
_READ_BYTES = 2 << 20
_COLD_READ_BYTES, _COLD_THREADS = 8 << 20, 8


def _read_share(path: Path, index: int, shares: int) -> None:
    buffer, size = huge_buffer(_READ_BYTES), path.stat().st_size
    with path.open("rb", buffering=0) as file:
        for offset in range(size * index // shares, size * (index + 1) // shares, _READ_BYTES):
            os.preadv(file.fileno(), [buffer], offset)


def floor(folder: Path, result_bytes: int) -> list[memoryview]:
    """Read the stored bytes, and fill fresh huge pages of the result's size."""

    def share(index: int) -> memoryview:
        _read_share(folder / "model.safetensors", index, CORES)
        memory = huge_buffer(result_bytes // CORES)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        # In pieces, since the system has just zeroed each page into the cache.
        for start in range(0, len(memory), _READ_BYTES):
            ctypes.memset(address + start, 1, min(_READ_BYTES, len(memory) - start))
        return memory

    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(share, range(CORES)))


def packed_floor(folder: Path) -> list[memoryview]:
    """Read the stored bytes straight into fresh huge pages, with one `pread` on each core."""
    path = folder / "model.safetensors"
    size = path.stat().st_size // CORES

    def share(index: int) -> memoryview:
        with path.open("rb", buffering=0) as file:
            os.preadv(file.fileno(), [memory := huge_buffer(size)], index * size)
        return memory

    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(share, range(CORES)))


def cold_floor(folder: Path, direct: bool) -> list[memoryview]:
    """Read the files into fresh huge pages, 8 MiB at a time on eight threads. The floor is the faster of both ways."""
    results = []
    with ExitStack() as stack:
        reads = []
        for path in folder.glob("*.safetensors"):
            descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
            stack.callback(os.close, descriptor)
            offsets = range(0, path.stat().st_size, _COLD_READ_BYTES)
            results.append(memory := huge_buffer(len(offsets) * _COLD_READ_BYTES))
            reads += [(descriptor, [memory[offset : offset + _COLD_READ_BYTES]], offset) for offset in offsets]
        with ThreadPoolExecutor(_COLD_THREADS) as pool:
            list(pool.map(lambda read: os.preadv(*read), reads))
    return results
