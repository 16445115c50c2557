"""Time and peak memory of loading a 1.3-billion-weight Qwen3-MoE to bf16, side by side with transformers.

python benchmarks/load.py [--folder build/benchmark] [--bits 3 4] [--rounds 5]

Linux only. The first run writes the checkpoints, 1.2 GB in all.
"""

import argparse
import gc
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers import CompressedTensorsConfig, Qwen3MoeForCausalLM

from shardload import Layout, from_pretrained, load_shard

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from make_tiny_moe import TINY, random_weights
from quantizing import save_quantized, weight_only_scheme

CONFIG = TINY | {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
}
MIB = 1 << 20
Tensors = dict[str, torch.Tensor]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", "You passed `quantization_config`")


def with_shardload(folder: Path) -> Tensors:
    return load_shard(folder, Layout(), dtype=torch.bfloat16, stack_experts=True).tensors


def with_shardload_model(folder: Path) -> Tensors:
    return dict(from_pretrained(folder, dtype=torch.bfloat16, device="cpu").state_dict())


def with_transformers(folder: Path) -> Tensors:
    dequantize = CompressedTensorsConfig(dequantize=True)
    model = Qwen3MoeForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=dequantize)
    return dict(model.state_dict())


CONTENDERS: dict[str, Callable[[Path], Tensors]] = {
    "load_shard": with_shardload,
    "from_pretrained": with_shardload_model,
    "transformers": with_transformers,
}


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def peak_above_result(contender: str, folder: Path) -> int:
    """For a fresh process, counted from the end of its imports."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    tensors = CONTENDERS[contender](folder)
    return memory("VmHWM") - before - sum(tensor.nbytes for tensor in tensors.values())


def check_agreement(folder: Path) -> int:
    """Returns the number of weights."""
    ours = with_shardload(folder)
    for load in (with_shardload_model, with_transformers):
        theirs = load(folder)
        if different := [name for name in ours if not torch.equal(ours[name], theirs[name])]:
            raise SystemExit(f"{load.__name__} disagrees on {different[:3]}")
    return sum(tensor.numel() for tensor in ours.values())


def best_seconds(folder: Path, rounds: int) -> dict[str, float]:
    """The contenders alternate, so that the machine's noise falls on both."""
    times: dict[str, list[float]] = {contender: [] for contender in CONTENDERS}
    for _ in range(rounds):
        for contender, load in CONTENDERS.items():
            gc.collect()
            started = time.perf_counter()
            tensors = load(folder)
            times[contender].append(time.perf_counter() - started)
            del tensors
    return {contender: min(each) for contender, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--bits", type=int, nargs="+", default=[3, 4])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print("| Bits | Weights | Loader | Best time | Against load_shard | Peak above the result |\n" + "|---" * 6 + "|")
    for bits in args.bits:
        folder = args.folder / f"w{bits}a16"
        if not (folder / "config.json").exists():
            save_quantized(folder, CONFIG, random_weights(CONFIG), weight_only_scheme(bits, group_size=128))
        weights = check_agreement(folder)  # this also warms the page cache
        seconds = best_seconds(folder, args.rounds)
        for contender, best in seconds.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(peak_above_result, contender, folder).result()
            ratio = best / seconds["load_shard"]
            print(
                f"| {bits} | {weights / 1e9:.2f} B | {contender} | {best:.2f} s | {ratio:.1f}x | {peak / MIB:.0f} MiB |"
            )


if __name__ == "__main__":
    main()
