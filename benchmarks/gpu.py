"""Loading onto a GPU, in each format and against the bus: python benchmarks/gpu.py [FOLDER]"""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from making import checkpoint_of
from measuring import best_runs, table, warm
from peers import FILE, with_fastsafetensors, with_instanttensor
from safetensors.torch import load_file

from shardload import Layout, load_shard

Loaders = Mapping[str, Callable[[Path], object]]
FORMATS = ("3-bit", "4-bit", "block FP8", "NVFP4", "gpt-oss MXFP4", "GPTQ", "bf16")
LARGE = {
    "wide": {"num_hidden_layers": 12, "hidden_size": 7168, "moe_intermediate_size": 2048},
    "deep": {"num_hidden_layers": 104},
}
"""Two 4-bit models of about one size, whose experts are as large as DeepSeek-V3's and as small as Qwen3-30B's."""


def on_gpu(folder: Path, kernel: str = "", **options: bool) -> dict[str, torch.Tensor]:
    with mock.patch.dict(os.environ, SHARDLOAD_KERNEL=kernel):
        return load_shard(folder, Layout(), device="cuda", **options).tensors


def through_cpu(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.cuda() for name, tensor in load_shard(folder, Layout()).tensors.items()}


def undecoded(folder: Path) -> dict[str, torch.Tensor]:
    return load_file(folder / FILE, device="cuda")


def best_seconds(loaders: Loaders, folder: Path) -> list[float]:
    """Each run gets its memory from the driver, as a process's first load does."""

    def finished(load: Callable[[Path], object]) -> object:
        result = load(folder)
        torch.cuda.synchronize()
        return result

    warm(folder)
    contenders = {name: partial(finished, load) for name, load in loaders.items()}
    seconds = [run.seconds for run in best_runs(contenders, rounds=3, before=torch.cuda.empty_cache).values()]
    print(folder, *(f"{figure:.3f}" for figure in seconds), file=sys.stderr)
    return seconds


def check_against_the_cpu(folder: Path) -> None:
    ours, expected = on_gpu(folder), through_cpu(folder)
    if different := [name for name in ours if not torch.equal(ours[name], expected[name])]:
        raise SystemExit(f"{folder}: the GPU and the CPU disagree on {different[:3]}")


def by_format(root: Path) -> str:
    loaders = {
        "Triton": on_gpu,
        "torch on the GPU": partial(on_gpu, kernel="torch"),
        "Decoded on the CPU, then copied": through_cpu,
        "safetensors, not decoded": undecoded,
    }
    rows = []
    for name in FORMATS:
        folder = checkpoint_of(name, root)
        check_against_the_cpu(folder)
        rows.append((name, *(f"{seconds:.3f} s" for seconds in best_seconds(loaders, folder))))
    return table(("Format", *loaders), rows)


def against_the_bus(root: Path) -> str:
    """Compare stored bytes a second with one copy of as many bytes from pinned memory."""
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
        gigabytes = sizes[folder] / 1e9
        rates = [f"{gigabytes / seconds:.1f}" for seconds in best_seconds(loaders, folder)]
        columns[f"{name.title()}, {gigabytes:.1f} GB"] = rates
    return table(("Stored GB/s", *columns), zip(loaders, *columns.values(), strict=True))


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else "build/benchmark")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"\n{against_the_bus(root)}")
    print(f"\n{by_format(root)}")
