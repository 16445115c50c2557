"""vLLM's weight loading, with its default loader and with shardload's.

tests/engines/vllm/setup.sh && .venv/vllm/bin/python benchmarks/engine.py [FOLDER] [--models ...] [--layouts ...]
"""

import argparse
import ctypes
import gc
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.engines.vllm import ranks, rig  # isort: skip (it sets vLLM's environment)
import torch
import torch.distributed as dist
from floors import CORES, cold_floor
from making import checkpoint_of, granite
from measuring import evict, table, touch_free_memory, warm

from shardload.core.memory import collector_paused

LOADERS, MODELS, CACHES = ("auto", "shardload"), ("granite", "4-bit"), ("warm", "cold")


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


def new_model(config, reuses_memory: bool) -> torch.nn.Module:
    """At a server's start, no parameter has been touched. Here, malloc would hand out the last model's pages."""
    config.compilation_config.static_forward_context.clear()
    gc.collect()
    if not reuses_memory:
        ctypes.CDLL(None).malloc_trim(0)
    return ranks.built(config)


def read_floor(config) -> object:
    return cold_floor(Path(config.model_config.model), direct=True) if dist.get_rank() == 0 else None


def best_times(config, args: argparse.Namespace) -> dict[tuple[str, str], float]:
    """Time `load_weights`, opening included. The loaders take turns, and their first parameters are compared."""
    torch.set_num_threads(max(1, CORES // dist.get_world_size()))
    times, sums = defaultdict(list), []
    for cache, turn in product(args.caches, range(args.rounds)):
        for load_format in LOADERS:
            model = new_model(config, args.reuse_memory)
            load = partial(ranks.loader_for(load_format).load_weights, model, config.model_config)
            nbytes = sum(parameter.nbytes for parameter in model.parameters())
            times[cache, load_format].append(seconds_of(load, config, cache, nbytes))
            if turn == 0:
                sums.append(checksum(model))
            del model, load
        if cache == "cold":
            times[cache, "floor"].append(seconds_of(partial(read_floor, config), config, cache, nbytes))
    if any(own != sums[0] for own in sums):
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
    parser.add_argument("--reuse-memory", action="store_true", help="let a model have pages that the last one touched")
    args = parser.parse_args()
    rig.LIMIT_SECONDS, rows = 3600, []
    for model in args.models:
        folder = folder_of(model, args.folder)
        for layout in args.layouts:
            (times, *_), _ = ranks.on_vllm_ranks(best_times, folder, args, **rig.LAYOUTS[layout])
            for cache in args.caches:
                theirs, ours = (times[cache, loader_name] for loader_name in LOADERS)
                floor = f"{times[cache, 'floor']:.2f} s" if cache == "cold" else ""
                rows.append((model, layout, cache, f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.2f}x", floor))
                print(*rows[-1], file=sys.stderr)
    print(table(("Model", "Layout", "Cache", "Default loader", "shardload", "Speed-up", "A direct read"), rows))
