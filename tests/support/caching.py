"""Evicting real files, and seeing what is in the page cache."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import pytest


def cached_pages(path):
    """A flag for each page of the file."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapping:
        flags = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        arguments = map(ctypes.c_size_t, (address, len(mapping), flags.ctypes.data))
        assert ctypes.CDLL(None).mincore(*arguments) == 0
    return flags & 1 == 1


def cached_share(path, ranges=None):
    """Of the whole file, or of some (offset, length)."""
    flags = cached_pages(path)
    if ranges is not None:
        flags = np.concatenate([flags[at // mmap.PAGESIZE : (at + size) // mmap.PAGESIZE] for at, size in ranges])
    return flags.mean()


def evict(path, offset=0, length=0):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def skip_without_direct_reads(folder):
    path = Path(folder, "probe")
    path.write_bytes(bytes(1 << 16))
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
        evict(path)
        if cached_share(path):
            pytest.skip("needs a folder whose files can be evicted")
    except (AttributeError, OSError):
        pytest.skip("needs a file system with direct reads")
    finally:
        path.unlink()


def disk_bytes():
    """What this process has had from disks so far."""
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])
