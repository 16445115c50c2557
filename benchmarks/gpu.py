"""Loading onto a GPU, against other loaders and the bus: python benchmarks/gpu.py [FOLDER]"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from making import checkpoint_of
from measuring import best_runs, table, warm
from peers import FILE, with_fastsafetensors, with_instanttensor
from safetensors.torch import load_file

from shardload import Layout, load_shard

Loaders = Mapping[str, Callable[[Path], object]]
LARGE = {
    "wide": {"num_hidden_layers": 12, "hidden_size": 7168, "moe_intermediate_size": 2048},
    "deep": {"num_hidden_layers": 104},
}
"""Two 4-bit models of about one size, whose experts are as large as DeepSeek-V3's and as small as Qwen3-30B's."""


def on_gpu(folder: Path, **options: bool) -> dict[str, torch.Tensor]:
    return load_shard(folder, Layout(), device="cuda", **options).tensors


def undecoded(folder: Path) -> dict[str, torch.Tensor]:
    return load_file(folder / FILE, device="cuda")


def best_seconds(loaders: Loaders, folder: Path) -> dict[str, float]:
    """Each run gets its memory from the driver, as a process's first load does."""

    def finished(load: Callable[[Path], object]) -> object:
        result = load(folder)
        torch.cuda.synchronize()
        return result

    warm(folder)
    contenders = {name: partial(finished, load) for name, load in loaders.items()}
    runs = best_runs(contenders, rounds=3, before=torch.cuda.empty_cache)
    return {name: run.seconds for name, run in runs.items()}


def against_the_bus(root: Path) -> str:
    """The bus alone is one copy of as many bytes from pinned memory."""
    folders = {name: checkpoint_of("4-bit", root / name, **changes) for name, changes in LARGE.items()}
    sizes = {folder: (folder / FILE).stat().st_size for folder in folders.values()}
    pinned = torch.empty(max(sizes.values()), dtype=torch.uint8, pin_memory=True)
    loaders = {
        "shardload, packed": partial(on_gpu, packed=True),
        "shardload, packed and stacked": partial(on_gpu, packed=True, stack_experts=True),
        "shardload, decoded": on_gpu,
        "shardload, decoded and stacked": partial(on_gpu, stack_experts=True),
        "safetensors": undecoded,
        "A copy from pinned memory": lambda folder: pinned[: sizes[folder]].cuda(non_blocking=True),
    }
    if find_spec("fastsafetensors"):
        loaders["fastsafetensors"] = partial(with_fastsafetensors, device="cuda:0")
    if find_spec("instanttensor"):
        loaders["InstantTensor"] = with_instanttensor
    columns = {}
    for name, folder in folders.items():
        best = best_seconds(loaders, folder)
        cells = [f"{seconds:.2f} s, {best['safetensors'] / seconds:.2f}x" for seconds in best.values()]
        columns[f"{name.title()}, {sizes[folder] / 1e9:.1f} GB"] = cells
    return table(("Time, and speed-up over safetensors", *columns), zip(loaders, *columns.values(), strict=True))


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else "build/benchmark")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"\n{against_the_bus(root)}")
