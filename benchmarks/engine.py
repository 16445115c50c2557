"""vLLM's weight loading, with its default loader and with shardload's.

tests/engines/vllm/setup.sh && .venv/vllm/bin/python benchmarks/engine.py [FOLDER] [--models ...] [--layouts ...]
"""

import argparse
import gc
import sys
import time
import zlib
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.engines.vllm import ranks, rig  # isort: skip (it sets vLLM's environment)
import torch
import torch.distributed as dist
from floors import CORES
from making import checkpoint_of, granite
from measuring import evict, table, touch_free_memory

from shardload.core.memory import collector_paused

LOADERS, MODELS, CACHES = ("auto", "shardload"), ("granite", "4-bit"), ("warm", "cold")


def checksum(model: torch.nn.Module) -> list[int]:
    return [zlib.crc32(parameter.data.view(torch.uint8).numpy()) for parameter in model.parameters()]


def seconds_to_load(config, load_format: str, is_cold: bool, sums: list[list[int]] | None) -> float:
    """Time `load_weights` on a new model, opening included, until the slowest rank is done."""
    config.compilation_config.static_forward_context.clear()
    model, loader = ranks.built(config), ranks.loader_for(load_format)
    gc.collect()
    dist.barrier()
    if is_cold and dist.get_rank() == 0:
        evict(Path(config.model_config.model))
    touch_free_memory(sum(parameter.nbytes for parameter in model.parameters()) * (5 if is_cold else 3) // 2)
    dist.barrier()
    with collector_paused():  # for both loaders, since shardload pauses it for its own work
        started = time.perf_counter()
        loader.load_weights(model, config.model_config)
        dist.barrier()
        seconds = time.perf_counter() - started
    if sums is not None:
        sums.append(checksum(model))
    return seconds


def best_times(config, caches: list[str], rounds: int) -> dict[tuple[str, str], float]:
    """The loaders take turns. Their parameters are compared once for each state of the cache."""
    torch.set_num_threads(max(1, CORES // dist.get_world_size()))
    times = {}
    for cache in caches:
        sums: list[list[int]] = []
        for turn in range(rounds):
            for load_format in LOADERS:
                seconds = seconds_to_load(config, load_format, cache == "cold", None if turn else sums)
                times[cache, load_format] = min(seconds, times.get((cache, load_format), seconds))
        if sums[0] != sums[1]:
            raise SystemExit("The loaders disagree.")
    return times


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
    args = parser.parse_args()
    rig.LIMIT_SECONDS, rows = 3600, []
    for model in args.models:
        folder = folder_of(model, args.folder)
        for layout in args.layouts:
            (times, *_), _ = ranks.on_vllm_ranks(best_times, folder, args.caches, args.rounds, **rig.LAYOUTS[layout])
            for cache in args.caches:
                theirs, ours = (times[cache, loader_name] for loader_name in LOADERS)
                rows.append((model, layout, cache, f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.2f}x"))
                print(*rows[-1], file=sys.stderr)
    print(table(("Model", "Layout", "Cache", "Default loader", "shardload", "Speed-up"), rows))
