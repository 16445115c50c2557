"""Warm loads of this tree against those of an earlier commit. Two processes take turns, so noise falls on both."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from making import checkpoint_of
from measuring import table

ROOT = Path(__file__).parents[1]
LOADS = {
    "Packed 4-bit, whole": ("4-bit", "Layout(), packed=True"),
    "Packed 4-bit, `tp=2`": ("4-bit", "Layout(tp=2), packed=True"),
    "Packed 4-bit, `tp=8, ep=8`": ("4-bit", "Layout(tp=8, ep=8), packed=True"),
    "Packed GPTQ, whole": ("GPTQ", "Layout(), packed=True"),
    "4-bit to bf16, `tp=2`": ("4-bit", "Layout(tp=2)"),
}
WORKER = """
import gc, sys, time
from shardload import Layout, load_shard
for call in sys.stdin:
    gc.collect()
    started = time.perf_counter()
    shard = eval(call)
    seconds = time.perf_counter() - started
    del shard
    print(seconds, flush=True)
"""


def worker(tree: Path) -> subprocess.Popen:
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tree}
    return subprocess.Popen([sys.executable, "-c", WORKER], env=os.environ | {"PYTHONPATH": str(tree)}, **options)


def seconds_of(process: subprocess.Popen, call: str) -> float:
    print(call, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(before: subprocess.Popen, now: subprocess.Popen, call: str, rounds: int) -> tuple[str, ...]:
    times = {before: [], now: []}
    for turn in range(rounds):
        for process in (before, now) if turn % 2 else (now, before):
            times[process].append(seconds_of(process, call))
    ratio = statistics.median(new / old for old, new in zip(times[before], times[now], strict=True))
    return *(f"{1000 * min(runs):.1f} ms" for runs in times.values()), f"{ratio:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="it must have the same C sources, since it borrows this tree's kernel")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(
            ["git", "archive", args.commit, "shardload"], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        for kernel in ROOT.glob("shardload/kernels/_native*.so"):
            shutil.copy(kernel, Path(earlier, "shardload/kernels"))
        with worker(Path(earlier)) as before, worker(ROOT) as now:
            for title, (form, arguments) in LOADS.items():
                call = f"load_shard({str(checkpoint_of(form, args.folder).resolve())!r}, {arguments}, rank=0)"
                rows.append((title, *compare(before, now, call, args.rounds)))
    print(table(("Rank 0", "Best before", "Best now", "Median ratio"), rows))


if __name__ == "__main__":
    main()
