"""Loads from the disk, against the cold floor."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from floors import cold_floor
from measuring import MIB, Run, best_runs, evict, table, touch_free_memory, warm

from shardload import Layout, load_shard

DIRECT, BUFFERED = "direct reads", "buffered reads"


def cold_runs(folder: Path, contenders: Mapping[str, Callable[[], Any]], nbytes: int, rounds: int) -> dict[str, Run]:
    """Time the contenders and both ways of the floor, each on evicted files. `nbytes` is the result's size."""

    def prepare() -> None:
        evict(folder)
        touch_free_memory(nbytes + sum(path.stat().st_size for path in folder.glob("*.safetensors")))

    floors = {DIRECT: partial(cold_floor, folder, direct=True), BUFFERED: partial(cold_floor, folder, direct=False)}
    return best_runs({**contenders, **floors}, rounds, prepare)


def against_the_cold_floor(four_bit: Path, bf16: Path, rounds: int) -> str:
    loads = {
        "4-bit, packed": (four_bit, {"packed": True}),
        "bf16": (bf16, {}),
        "4-bit, decoded to bf16": (four_bit, {}),
    }
    rows = []
    for name, (folder, options) in loads.items():
        load = partial(load_shard, folder, Layout(), **options)
        nbytes = sum(tensor.nbytes for tensor in load().tensors.values())
        ours, direct, buffered = cold_runs(folder, {name: load}, nbytes, rounds).values()
        warm(folder)
        times = (f"{1000 * run.seconds:.0f} ms" for run in (ours, direct, buffered))
        ratio = ours.seconds / min(direct, buffered).seconds
        sizes = (f"{size / MIB:.0f} MiB" for size in (ours.disk_bytes, max(0, ours.peak_bytes - nbytes)))
        rows.append((name, *times, f"{ratio:.2f}x", *sizes))
    columns = ("shardload", "Direct reads", "Buffered reads", "Against the floor", "Read", "Peak above the result")
    return table(("Cold, one rank", *columns), rows)
