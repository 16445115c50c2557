"""Loading the 1.3-billion-weight MoE onto a GPU, as bf16: python benchmarks/gpu.py [FOLDER]"""

import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from making import checkpoint_of
from measuring import best_runs, table
from safetensors.torch import load_file

from shardload import Layout, load_shard


def on_gpu(folder: Path, kernel: str = "") -> dict[str, torch.Tensor]:
    with mock.patch.dict(os.environ, SHARDLOAD_KERNEL=kernel):
        return load_shard(folder, Layout(), device="cuda").tensors


def through_cpu(folder: Path) -> dict[str, torch.Tensor]:
    return {name: each.cuda() for name, each in load_shard(folder, Layout()).tensors.items()}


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
