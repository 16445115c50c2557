"""vLLM's weight loading, with its default loader and with shardload's.

tests/engines/vllm/setup.sh && .venv/vllm/bin/python benchmarks/engine.py [FOLDER] [--models ...] [--layouts ...]
"""

import argparse
import gc
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))

from tests.engines.vllm import ranks, rig  # isort: skip (it sets vLLM's environment)
import torch
import torch.distributed as dist
from floors import CORES, cold_floor
from making import checkpoint_of, granite
from measuring import evict, table, touch_free_memory, warm

from shardload.collector import collector_paused

LOADERS, MODELS, CACHES = ("auto", "shardload"), ("granite", "4-bit"), ("warm", "cold")
FLOOR = "direct read"


class Timing(NamedTuple):
    contender: str
    seconds: float
    checksum: list[int]


def checksum(model: torch.nn.Module) -> list[int]:
    return [zlib.crc32(parameter.data.view(torch.uint8).numpy()) for parameter in model.parameters()]


def seconds_of(work: Callable[[], object], config, cache: str, nbytes: int) -> float:
    """Time some work that fills `nbytes` on each rank, until the slowest is done."""
    gc.collect()
    dist.barrier()
    if dist.get_rank() == 0:
        (evict if cache == "cold" else warm)(Path(config.model_config.model))
    touch_free_memory(nbytes * (5 if cache == "cold" else 3) // 2)
    dist.barrier()
    with collector_paused():  # for both loaders, since shardload pauses it for its own work
        started = time.perf_counter()
        _result = work()
        dist.barrier()
        return time.perf_counter() - started


def timed(config, contenders: list[str], cache: str) -> list[Timing]:
    """Time `load_weights` on a new model for each loader, opening included."""
    torch.set_num_threads(max(1, CORES // dist.get_world_size()))
    timings = []
    for contender in contenders:
        config.compilation_config.static_forward_context.clear()
        model = ranks.built(config)
        nbytes = sum(parameter.nbytes for parameter in model.parameters())
        if contender == FLOOR:
            timings.append(Timing(contender, seconds_of(partial(read_directly, config), config, cache, nbytes), []))
        else:
            load = partial(ranks.loader_for(contender).load_weights, model, config.model_config)
            timings.append(Timing(contender, seconds_of(load, config, cache, nbytes), checksum(model)))
        model = load = None
    return timings


def read_directly(config) -> object:
    return cold_floor(Path(config.model_config.model), direct=True) if dist.get_rank() == 0 else None


def best_times(folder: Path, layout: str, cache: str, args: argparse.Namespace) -> dict[str, float]:
    """The contenders take turns. Each load is its processes' first, as at a server's start.

    A later model would get pages that an earlier one has touched, or the huge pages that shardload asked for.
    """
    turns = [*LOADERS, *([FLOOR] if cache == "cold" else [])] * args.rounds
    times, sums = defaultdict(list), set()
    for contenders in [turns] if args.one_process else [[contender] for contender in turns]:
        by_rank, _ = ranks.on_vllm_ranks(timed, folder, contenders, cache, **rig.LAYOUTS[layout])
        for timings in zip(*by_rank, strict=True):
            times[timings[0].contender].append(timings[0].seconds)
            sums.add(tuple(crc for timing in timings for crc in timing.checksum))
    if len(sums - {()}) > 1:
        raise SystemExit("The loaders disagree.")
    return {contender: min(seconds) for contender, seconds in times.items()}


def folder_of(model: str, root: Path) -> Path:
    if model == "granite":
        return granite()
    return checkpoint_of(model, root / "many", num_experts=128, num_hidden_layers=9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--layouts", nargs="+", choices=rig.LAYOUTS, default=rig.LAYOUTS)
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one-process", action="store_true", help="make all of a row's loads in the same processes")
    args = parser.parse_args()
    rig.LIMIT_SECONDS, rows = 3600, []
    for model, layout, cache in product(args.models, args.layouts, args.caches):
        times = best_times(folder_of(model, args.folder), layout, cache, args)
        theirs, ours = (times[loader] for loader in LOADERS)
        floor = f"{times[FLOOR]:.2f} s" if FLOOR in times else ""
        rows.append((model, layout, cache, f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.2f}x", floor))
        print(*rows[-1], file=sys.stderr)
    print(table(("Model", "Layout", "Cache", "Default loader", "shardload", "Speed-up", "A direct read"), rows))
