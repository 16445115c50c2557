"""vLLM's weight loading, with its default loader and with shardload's.

tests/engines/vllm/setup.sh && .venv/vllm/bin/python benchmarks/engine.py [FOLDER]
"""

import gc
import json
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

LOADERS, ROUNDS = ("auto", "shardload"), 5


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
    started = time.perf_counter()
    loader.load_weights(model, config.model_config)
    dist.barrier()
    seconds = time.perf_counter() - started
    if sums is not None:
        sums.append(checksum(model))
    return seconds


def best_times(config) -> dict[tuple[bool, str], float]:
    """The loaders take turns. Their parameters are compared once."""
    torch.set_num_threads(max(1, CORES // dist.get_world_size()))
    times, sums = {}, []
    for is_cold in (True, False):
        for turn in range(ROUNDS):
            for load_format in LOADERS:
                seconds = seconds_to_load(config, load_format, is_cold, None if turn or is_cold else sums)
                times[is_cold, load_format] = min(seconds, times.get((is_cold, load_format), seconds))
    if sums[0] != sums[1]:
        raise SystemExit("The loaders disagree.")
    return times


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else "build/benchmark")
    experts = checkpoint_of("4-bit", root / "many", num_experts=128, num_hidden_layers=9)
    count = len(json.loads((experts / "model.safetensors.index.json").read_text())["weight_map"])
    rig.LIMIT_SECONDS, rows = 3600, []
    for name, folder in {"Granite, bf16": granite(), f"4-bit, {count:,} tensors": experts}.items():
        for layout, options in rig.LAYOUTS.items():
            (times, *_), _ = ranks.on_vllm_ranks(best_times, folder, **options)
            for is_cold in (False, True):
                theirs, ours = (times[is_cold, loader_name] for loader_name in LOADERS)
                figures = f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.1f}x"
                rows.append((name, layout, "cold" if is_cold else "warm", *figures))
                print(*rows[-1], file=sys.stderr)
    print(table(("Model", "Layout", "Cache", "Default loader", "shardload", "Speed-up"), rows))
