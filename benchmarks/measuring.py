"""Timing contenders side by side, on Linux."""

import ctypes
import gc
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardload.collector import collector_paused
from shardload.core.memory import huge_buffer

MIB = 1 << 20
_HOPELESS = 5


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    """Above the memory that was in use before."""
    disk_bytes: int


def counter(file: str, field: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"{field}:")[1].split()[0])


def measure(work: Callable[[], Any]) -> Run:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    memory, disk, started = counter("status", "VmRSS"), counter("io", "read_bytes"), time.perf_counter()
    with collector_paused():  # as shardload pauses it for itself
        result = work()
        seconds = time.perf_counter() - started
    run = Run(seconds, 1024 * (counter("status", "VmHWM") - memory), counter("io", "read_bytes") - disk)
    del result
    return run


def best_runs(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, before: Callable[[], None] = lambda: None
) -> dict[str, Run]:
    """They take turns, so that the machine's noise falls on all. One that is far behind stops after two rounds."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, work in contenders.items():
            if turn < 2 or min(runs[name]).seconds < _HOPELESS * min(next(iter(runs.values()))).seconds:
                before()
                runs[name].append(measure(work))
    # Later runs may reuse memory that Python kept, so the peak is the worst of all.
    return {name: min(own)._replace(peak_bytes=max(run.peak_bytes for run in own)) for name, own in runs.items()}


def touch_free_memory(nbytes: int) -> None:
    """A virtual machine gives free memory back to its host, and the next touch of it is several times as slow."""
    np.frombuffer(huge_buffer(nbytes), np.uint8)[::4096] = 1


def evict(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    """Bring a checkpoint into the page cache. A cold load does not, since it reads directly."""
    buffer = huge_buffer(8 * MIB)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def write_and_sync(path: Path, nbytes: int) -> None:
    """Start the disk on each piece at once, and sync at the end."""
    piece = os.urandom(8 * MIB)
    path.parent.mkdir(exist_ok=True)
    with path.open("wb", buffering=0) as file:
        for _ in range(round(nbytes / len(piece))):
            file.write(piece)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.fsync(file.fileno())


def table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    titles = list(columns)
    lines = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", *lines])
