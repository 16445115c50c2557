"""Loading onto a GPU, in each format and against the bus: python benchmarks/gpu.py [FOLDER]"""

import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from making import checkpoint_of
from measuring import best_runs, table
from peers import with_fastsafetensors, with_instanttensor
from safetensors.torch import load_file

from shardload import Layout, load_shard


def on_gpu(folder: Path, kernel: str = "") -> dict[str, torch.Tensor]:
    with mock.patch.dict(os.environ, SHARDLOAD_KERNEL=kernel):
        return load_shard(folder, Layout(), device="cuda").tensors


def through_cpu(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.cuda() for name, tensor in load_shard(folder, Layout()).tensors.items()}


def undecoded(folder: Path) -> dict[str, torch.Tensor]:
    return load_file(folder / "model.safetensors", device="cuda")


def finished(work, folder: Path):
    result = work(folder)
    torch.cuda.synchronize()
    return result


CONTENDERS = {
    "Triton": on_gpu,
    "torch on the GPU": partial(on_gpu, kernel="torch"),
    "decoded on the CPU, then copied": through_cpu,
    "safetensors, not decoded": undecoded,
}


def against_the_bus(folder: Path) -> str:
    """Compare stored bytes a second with one copy of as many bytes from pinned memory."""
    nbytes = (folder / "model.safetensors").stat().st_size
    pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    contenders = {
        "shardload, packed": lambda folder: load_shard(folder, Layout(), device="cuda", packed=True),
        "shardload, decoded": on_gpu,
        "safetensors": undecoded,
        "A copy from pinned memory": lambda folder: pinned.cuda(non_blocking=True),
    }
    if find_spec("fastsafetensors"):
        contenders["fastsafetensors"] = partial(with_fastsafetensors, device="cuda:0")
    if find_spec("instanttensor"):
        contenders["InstantTensor"] = with_instanttensor
    runs = best_runs({key: partial(finished, work, folder) for key, work in contenders.items()}, rounds=5)
    rows = ((key, f"{nbytes / run.seconds / 1e9:.1f}") for key, run in runs.items())
    return table((f"4-bit, {nbytes / 1e9:.1f} GB", "Stored GB/s"), rows)


if __name__ == "__main__":
    root, rows = Path(sys.argv[1] if sys.argv[1:] else "build/benchmark"), []
    for name in ("3-bit", "4-bit", "block FP8", "NVFP4", "gpt-oss MXFP4", "GPTQ", "bf16"):
        folder = checkpoint_of(name, root)
        ours, expected = on_gpu(folder), through_cpu(folder)
        if different := [key for key in ours if not torch.equal(ours[key], expected[key])]:
            raise SystemExit(f"{name}: the GPU and the CPU disagree on {different[:3]}")
        del ours, expected
        runs = best_runs({key: partial(finished, work, folder) for key, work in CONTENDERS.items()}, rounds=5)
        rows.append((name, *(f"{run.seconds:.3f} s" for run in runs.values())))
        print(*rows[-1], file=sys.stderr)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{table(('Format', *CONTENDERS), rows)}")
    print(f"\n{against_the_bus(checkpoint_of('4-bit', root / 'large', num_hidden_layers=104))}")
