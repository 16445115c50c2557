"""Granite 3.1 1B-A400M in a version store: the bytes and times of a step, and loading version 100.

python benchmarks/versions.py [--table steps|chains] [--small]
"""

import argparse
import json
import os
import shutil
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from making import granite
from measuring import MIB, best_runs, measure, table, touch_free_memory
from safetensors import safe_open

from shardload import (
    Layout,
    WeightFollower,
    WeightPublisher,
    export_checkpoint,
    from_tensors,
    load_shard,
    open_checkpoint,
)
from shardload.stores import changes

FORMATS = {"bf16": "bf16", "Block FP8": "fp8_block", "int4": "w4a16"}
LAYOUT, MOVED_SHARE, STEPS = Layout(tp=2, ep=2), 0.01, 5
FRESH_COPIES = {"export": 1, "whole": 2, "first fetch": 1}
"""The calls that fill new memory or page cache, and with how many copies of the checkpoint."""


class Trainer:
    """Granite's weights in memory. A `fraction` of 8 keeps an eighth of its layers, and of its vocabulary."""

    def __init__(self, fraction: int = 1) -> None:
        config = json.loads((granite() / "config.json").read_text())
        config["num_hidden_layers"] //= fraction
        config["vocab_size"] //= fraction
        with safe_open(granite() / "model.safetensors", "pt") as file:
            self._state = {
                name: file.get_tensor(name)[: config["vocab_size"] if "embed" in name else None].clone()
                for name in file.offset_keys()
                if "layers" not in name or int(name.split(".")[2]) < config["num_hidden_layers"]
            }
        self.source, self._random = from_tensors(self._state, config), np.random.default_rng(0)
        self.weights = sum(tensor.numel() for tensor in self._state.values())

    def step(self) -> None:
        """Move 1% of the values by one unit, up or down."""
        for tensor in self._state.values():
            words = tensor.view(torch.int16).numpy().ravel()
            places = self._random.geometric(MOVED_SHARE, int(1.1 * MOVED_SHARE * len(words)) + 20).cumsum() - 1
            places = places[places < len(words)]
            moves = self._random.integers(2, size=len(places), dtype=np.int16) * 2 - 1
            words[places] += np.where(words[places] & 0x7FFF, moves, 1)  # below a zero is a NaN
            torch.autograd.graph.increment_version(tensor)


def shard_of(source: Path, layout: Layout = LAYOUT):
    return load_shard(source, layout, rank=0, packed=True, device="cpu")


def check_equal(shard, expected) -> None:
    for name, tensor in expected.tensors.items():
        assert torch.equal(shard.tensors[name].view(torch.uint8), tensor.view(torch.uint8)), name


def bytes_in(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern))


def warm_all(folder: Path) -> None:
    buffer = bytearray(8 * MIB)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict_all(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def step_figures(preset: str, folder: Path, trainer: Trainer) -> dict[str, str]:
    """Each time is the best of its kind, and each size the worst."""
    like, store, exported = folder / "like", folder / "store", folder / "export"
    export_checkpoint(trainer.source, like, preset, search_scales=False)
    runs, reports = defaultdict(list), defaultdict(list)

    def timed(name: str, work) -> None:
        if name in FRESH_COPIES:
            touch_free_memory(FRESH_COPIES[name] * bytes_in(like, "*.safetensors"))
        runs[name].append(measure(lambda: reports[name].append(work())))

    def export() -> None:
        shutil.rmtree(exported, ignore_errors=True)
        os.sync()
        timed("export", partial(export_checkpoint, trainer.source, exported, like))

    trainer.step()
    for _ in range(STEPS):
        export()
        shutil.rmtree(store, ignore_errors=True)
        os.sync()
        publisher = WeightPublisher(trainer.source, store, like)
        timed("whole", publisher.publish)
    follower = WeightFollower(shard := shard_of(like), store)
    timed("first fetch", follower.fetch)
    for _ in range(STEPS):
        trainer.step()
        timed("delta", publisher.publish)
    for _ in range(2):
        follower.update(1)
        for version in range(2, 2 + STEPS):
            timed("fetch", partial(follower.fetch, version))
            timed("update", partial(follower.update, version))
    shutil.rmtree(exported)
    export_checkpoint(trainer.source, exported, like)
    warm_all(exported)
    check_equal(shard, shard_of(exported))
    load = best_runs({"load": partial(shard_of, exported)}, rounds=2 * STEPS)["load"].seconds

    seconds = {name: min(own).seconds for name, own in runs.items()}
    peaks = {name: max(run.peak_bytes for run in own) / MIB for name, own in runs.items()}
    written = [report.bytes_written for report in reports["delta"]]
    shares = [report.bytes_read / nbytes for report, nbytes in zip(reports["fetch"], written, strict=False)]
    return {
        "A step, for a billion weights": f"{max(written) / trainer.weights * 1e3:.1f} MB",
        "The share of it that a rank reads": f"{max(shares):.2f}",
        "An export": f"{seconds['export']:.2f} s",
        "`publish`, a whole version": f"{seconds['whole']:.2f} s, {seconds['whole'] / seconds['export']:.2f}x",
        "`publish`, a delta": f"{seconds['delta']:.2f} s, {seconds['delta'] / seconds['export']:.2f}x",
        "A warm load of the shard": f"{load * 1e3:.0f} ms",
        "`update` after `fetch`": f"{seconds['update'] * 1e3:.0f} ms, {seconds['update'] / load:.2f}x",
        "`fetch`, a step": f"{seconds['fetch']:.2f} s",
        "`fetch`, the first": f"{seconds['first fetch']:.2f} s",
        "The checkpoint": f"{reports['whole'][0].bytes_written / MIB:,.0f} MiB",
        "The publisher's peak, at first + in a step": f"{peaks['whole']:,.0f} + {peaks['delta']:.0f} MiB",
        "The shard": f"{sum(tensor.nbytes for tensor in shard.tensors.values()) / MIB:,.0f} MiB",
        "The follower's peak, at first + in a step": f"{peaks['first fetch']:,.0f} + {peaks['fetch']:.0f} MiB",
    }


def write_chain(preset: str, folder: Path, trainer: Trainer, last_version: int) -> None:
    export_checkpoint(trainer.source, folder / "like", preset, search_scales=False)
    publisher = WeightPublisher(trainer.source, folder / "store", folder / "like")
    for _ in range(last_version):
        trainer.step()
        publisher.publish()
    export_checkpoint(trainer.source, folder / "export", folder / "like")


def cpu_seconds(load) -> tuple[float, float, float]:
    """Return the CPU time of a load, and that of its two inner loops: expanding the frames, and adding the changes."""
    expanding, adding = [], []

    def timed(seconds: list[float], work, *arguments):
        started, result = time.thread_time(), work(*arguments)
        seconds.append(time.thread_time() - started)
        return result

    started = time.process_time()
    with (
        patch.object(changes, "_expanded", partial(timed, expanding, changes._expanded)),
        patch.object(changes._native, "add", partial(timed, adding, changes._native.add)),
    ):
        load()
    return time.process_time() - started, sum(expanding), sum(adding)


def chain_figures(folder: Path, last_version: int) -> dict[str, str]:
    store, whole = folder / "store", Layout()

    def version(number: int):
        return shard_of(open_checkpoint(store, revision=str(number)), whole)

    loads = {"last": partial(version, last_version), "first": partial(version, 1)}
    loads["plain"] = partial(shard_of, folder / "export", whole)
    check_equal(loads["last"](), loads["plain"]())
    whole_bytes, delta_bytes = bytes_in(store, "*.safetensors"), bytes_in(store, "*.delta")
    figures = {"The whole version, and all deltas": f"{whole_bytes / 1e6:.0f} + {delta_bytes / 1e6:.0f} MB"}
    warm_all(folder)
    spent = min(cpu_seconds(loads["last"]) for _ in range(2))
    figures[f"CPU time for version {last_version}: all, zstd, adding"] = ", ".join(f"{own:.2f}" for own in spent) + " s"
    for cache, before in {"Warm": partial(touch_free_memory, 512 * MIB), "Cold": partial(evict_all, folder)}.items():
        last, first, plain = (run.seconds for run in best_runs(loads, 3, before).values())
        figures |= {
            f"{cache}: a plain folder": f"{plain * 1e3:.0f} ms",
            f"{cache}: the whole version": f"{first * 1e3:.0f} ms",
            f"{cache}: version {last_version}": f"{last * 1e3:.0f} ms",
            f"{cache}: against the whole version, and the folder": f"{last / first:.1f}x, {last / plain:.1f}x",
        }
    return figures


def steps(preset: str, folder: Path, is_small: bool) -> dict[str, str]:
    return step_figures(preset, folder, Trainer(fraction=24 if is_small else 1))


def chains(preset: str, folder: Path, is_small: bool) -> dict[str, str]:
    fraction, last_version = (24, 4) if is_small else (8, 100)
    write_chain(preset, folder, Trainer(fraction), last_version)
    return chain_figures(folder, last_version)


def main() -> None:
    tables = {"steps": steps, "chains": chains}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", action="append", choices=tables, help="by default both")
    parser.add_argument("--small", action="store_true", help="one layer and four versions, to see that it runs")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    Path("build").mkdir(exist_ok=True)
    for name in args.table or tables:
        columns = []
        for preset in FORMATS.values():
            with tempfile.TemporaryDirectory(dir="build") as scratch:  # /tmp may be in memory
                columns.append(tables[name](preset, Path(scratch), args.small))
        rows = ((title, *(column[title] for column in columns)) for title in columns[0])
        print(table(("Stored as", *FORMATS), rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
