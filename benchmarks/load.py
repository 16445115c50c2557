"""Loading 1.3 billion weights, packed and to bf16: shardload, the floor, and every peer that can do the same work.

pip install '.[benchmark]' && python benchmarks/load.py [FORMAT ...] [--table NAME] [--write]

Linux only. The first run writes 18 GB of checkpoints and downloads Granite. --write draws docs/load.svg again.
With --table, only those tables are measured, as in `--table cold --table packed` or `4-bit --table formats`.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Container, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from charts import bar_chart
from cold import BUFFERED, DIRECT, against_the_cold_floor, cold_runs
from decoding import decoding_speed
from floors import CORES, floor
from making import FORMATS, checkpoint_of, granite
from measuring import MIB, Run, best_runs, evict, table, touch_free_memory, warm
from packed import against_the_floor, against_the_plain_loop
from peers import PEERS
from two_ranks import two_ranks_against_one

from shardload import Layout, from_pretrained, load_shard
from shardload.verify.oracle import Oracle

DOCS = Path(__file__).parents[1] / "docs"
OURS, FLOOR, MODEL = "shardload", "the floor", "shardload's from_pretrained"
TABLES = ("plain loop", "packed", "cold", "peers", "formats", "two ranks", "start-up")


class Result(NamedTuple):
    nbytes: int
    warm: dict[str, Run]
    cold: dict[str, Run]
    kernel_speed: float


def with_shardload(folder: Path) -> dict[str, torch.Tensor]:
    return load_shard(folder, Layout(), dtype=torch.bfloat16, stack_experts="transposed" in folder.name).tensors


def as_model(folder: Path) -> dict[str, torch.Tensor]:
    return dict(from_pretrained(folder, dtype=torch.bfloat16, device="cpu").state_dict())


def check_agreement(name: str, folder: Path, peers: Mapping[str, Callable[[Path], dict[str, torch.Tensor]]]) -> int:
    """With every peer on every weight, and with the independent decoders on a few. Returns the result's size."""
    ours, oracle = load_shard(folder, Layout(), dtype=torch.bfloat16).tensors, Oracle(str(folder))
    for key in [key for key in ours if "experts" in key][:2]:
        if not torch.equal(ours[key], oracle.decode(key, ours[key].shape, torch.bfloat16)[0]):
            raise SystemExit(f"{name}: the independent decoder disagrees on {key}")
    for peer, load in peers.items():
        expected, theirs = as_model(folder) if peer == "transformers" else ours, load(folder)
        if different := [key for key in expected if not torch.equal(expected[key], theirs[key])]:
            raise SystemExit(f"{name}: {peer} disagrees on {different[:3]}")
    return sum(tensor.nbytes for tensor in ours.values())


def measured(name: str, folder: Path, rounds: int, with_peers: bool) -> Result:
    warm(folder)
    loaders = PEERS.get(name, {}) if with_peers else {}
    nbytes = check_agreement(name, folder, loaders)
    ours = {OURS: partial(with_shardload, folder)}
    with_floor = ours | {FLOOR: partial(floor, folder, nbytes)}
    peers = {peer: partial(load, folder) for peer, load in loaders.items()}
    runs = best_runs(with_floor, rounds, partial(touch_free_memory, nbytes))
    if peers:
        # The peers' large allocations disturb what follows them, so the floor comes right after shardload.
        in_turns = best_runs(with_floor | {MODEL: partial(as_model, folder)} | peers, rounds)
        runs = {key: min(run, runs.get(key, run)) for key, run in in_turns.items()}
    speed = decoding_speed(folder, "transposed" in name) if name != "bf16" else 0
    cold = {}
    if with_peers and name in PEERS:
        cold = cold_runs(folder, ours | peers, nbytes, rounds)
        cold[FLOOR] = min(cold.pop(DIRECT), cold.pop(BUFFERED))
    if with_peers:
        evict(folder)  # all formats together would fill the memory
    return Result(nbytes, runs, cold, speed)


def peers_table(results: dict[str, Result]) -> str:
    def cells(result: Result, who: str) -> list[str]:
        run, cold = result.warm[who], result.cold.get(who)
        figures = [f"{run.seconds:.2f} s", f"{run.seconds / result.warm[OURS].seconds:.1f}x"]
        figures += [f"{cold.seconds:.2f} s", f"{cold.disk_bytes / MIB:.0f} MiB"] if cold else ["", ""]
        return [*figures, f"{max(0, run.peak_bytes - result.nbytes) / MIB:.0f} MiB"]

    rows = [(name, who, *cells(result, who)) for name, result in results.items() if result.cold for who in result.warm]
    return table(
        ("Format", "Loader", "Warm", "Against shardload", "Cold", "Read when cold", "Peak above the result"), rows
    )


def formats_table(results: dict[str, Result]) -> str:
    rows = [
        (
            name,
            f"{(ours := result.warm[OURS].seconds):.2f} s",
            f"{result.warm[FLOOR].seconds:.2f} s",
            f"{ours / result.warm[FLOOR].seconds:.2f}x",
            f"{result.nbytes / ours / CORES / 1e9:.1f}",
            f"{result.kernel_speed / 1e9:.1f}" if result.kernel_speed else "",
        )
        for name, result in results.items()
    ]
    return table(("Format", "Warm", "Floor", "Ratio", "Whole load, GB/s a core", "Decoding alone, GB/s a core"), rows)


def start_up_table(rounds: int) -> str:
    commands = {
        "`import torch`": ["-c", "import torch"],
        "`import shardload`": ["-c", "import shardload"],
        "`from shardload import load_shard`": ["-c", "from shardload import load_shard"],
        "`shardload --help`": ["-m", "shardload", "--help"],
    }
    work = {
        name: partial(subprocess.check_output, [sys.executable, *arguments]) for name, arguments in commands.items()
    }
    return table(
        ("A new process", "Time"), ((name, f"{run.seconds:.2f} s") for name, run in best_runs(work, rounds).items())
    )


def write_chart(results: Mapping[str, Result]) -> None:
    bars = {}
    for name, result in results.items():
        bars[name] = {who: run.seconds for who, run in result.warm.items() if who != MODEL}
    (DOCS / "load.svg").write_text(bar_chart("Seconds to load 1.3 billion weights to bf16, warm", bars, OURS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"by default all: {'; '.join(FORMATS)}")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--table", action="append", choices=TABLES, help="by default all")
    args = parser.parse_args()
    wanted, rounds = args.table or TABLES, args.rounds

    @cache
    def result_of(name: str) -> Result:
        folder = granite() if name == "bf16" else checkpoint_of(name, args.folder)
        result = measured(name, folder, rounds, with_peers=args.write or "peers" in wanted)
        print(name, {who: round(run.seconds, 2) for who, run in result.warm.items()}, file=sys.stderr)
        return result

    def results(names: Container[str]) -> dict[str, Result]:
        return {name: result_of(name) for name in args.formats or FORMATS if name in names}

    four_bit = partial(checkpoint_of, "4-bit", args.folder)
    makers = {
        "plain loop": lambda: against_the_plain_loop(four_bit(), 3 * rounds),
        "packed": lambda: against_the_floor(four_bit(), 3 * rounds),
        "cold": lambda: against_the_cold_floor(four_bit(), granite(), rounds),
        "peers": lambda: peers_table(results(PEERS)),
        "formats": lambda: formats_table(results(FORMATS)),
        "two ranks": lambda: two_ranks_against_one(four_bit(), rounds),
        "start-up": lambda: start_up_table(rounds),
    }
    for name in wanted:
        print(makers[name](), end="\n\n", flush=True)
    if args.write:
        write_chart(results(PEERS))


if __name__ == "__main__":
    main()
