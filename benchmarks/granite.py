"""Granite 3.1 1B-A400M: quantizing and exporting it, and its experts kept packed.

python benchmarks/granite.py [FOLDER]
"""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from making import granite
from measuring import MIB, best_runs, table
from quantizing import save_quantized, weight_only_scheme
from safetensors import safe_open
from shardload.quantize.quantize import FixedScales, quantize
from transformers import AutoTokenizer

import shardload
from shardload.exporting.presets import _encoding, preset_named
from shardload.quantize.scales import Quantizer

ROOT, PROMPT = Path(__file__).parents[1], "The capital of France is"
STACKS = {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)}


def export(folder: Path, *flags: str) -> dict:
    command = [ROOT / "examples/quantize_granite.sh", folder, "--json", "--overwrite", *flags]
    return json.loads(subprocess.check_output(command, env=os.environ | {"MODEL": str(granite())}))


def per_expert_weights():
    with safe_open(granite() / "model.safetensors", "pt") as file:
        for name in file.offset_keys():
            prefix, _, stack = name.partition(".block_sparse_moe.")
            if stack not in STACKS:
                yield name, file.get_tensor(name)
                continue
            for expert, fused in enumerate(file.get_tensor(name)):
                for projection, weight in zip(STACKS[stack], fused.chunk(len(STACKS[stack])), strict=True):
                    yield f"{prefix}.block_sparse_moe.experts.{expert}.{projection}.weight", weight


def export_speed(root: Path) -> str:
    """Both times leave out imports. Ours includes syncing the files to disk, and the library's does not."""
    rows = []
    for bits in (8, 4, 3):
        ours, theirs = [], []
        for _ in range(3):
            ours.append(export(root / "ours", f"--format=w{bits}a16"))
            started = time.perf_counter()
            save_quantized(root / "theirs", {}, per_expert_weights(), weight_only_scheme(bits, 128))
            theirs.append(time.perf_counter() - started)
            shutil.rmtree(root / "theirs")
            shutil.rmtree(root / "ours")
        best, peak = min(report["seconds"] for report in ours), max(max(report["peak_memory"]) for report in ours)
        rows.append(
            (
                f"`w{bits}a16`",
                f"{best:.1f} s",
                f"{peak / MIB:.0f} MiB",
                f"{min(theirs):.1f} s",
                f"{min(theirs) / best:.1f}x",
            )
        )
    return table(("Format", "shardload, 2 ranks", "Peak a rank", "compressed-tensors", "Ratio"), rows)


def quantizer_speed() -> str:
    """On one core, from the experts' weights in memory, in the chunks that an export works on."""
    experts = [weight for name, weight in per_expert_weights() if ".experts." in name and weight.shape[1] == 1024]
    chunks, threads = torch.cat(experts).split(2048), torch.get_num_threads()

    def quantize_all(form: str) -> None:
        quantizer = Quantizer(_encoding(preset_named(form, 128, True), torch.bfloat16, 2), torch.bfloat16)
        for chunk in chunks:
            quantize(chunk, quantizer, FixedScales())

    torch.set_num_threads(1)
    runs = best_runs({form: partial(quantize_all, form) for form in ("w4a16", "fp8_dynamic", "fp8_block")}, rounds=7)
    torch.set_num_threads(threads)
    nbytes = sum(chunk.nbytes for chunk in chunks)
    return table(
        ("Quantizing", "GB/s of bf16"), ((f"`{x}`", f"{nbytes / run.seconds / 1e9:.1f}") for x, run in runs.items())
    )


@torch.no_grad()
def packed_against_dense(folder: Path) -> str:
    export(folder, "--format=w4a16")
    models = {
        name: shardload.from_pretrained(folder, device="cpu", packed=name == "packed") for name in ("dense", "packed")
    }
    prompt, count = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt"), 32
    logits = {name: model(**prompt).logits for name, model in models.items()}
    sizes = {
        name: sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
        for name, model in models.items()
    }
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    runs = best_runs({name: partial(model.generate, **prompt, **options) for name, model in models.items()}, rounds=3)
    rows = (
        (
            name,
            f"{sizes[name] / MIB:.0f} MiB",
            f"{sizes[name] / sizes['dense']:.1%}",
            f"{count / runs[name].seconds:.1f}",
            float((logits[name] - logits["dense"]).abs().max()),
        )
        for name in models
    )
    return table(("Experts", "Tensors", "Share", "Tokens a second", "Largest difference in logits"), rows)


if __name__ == "__main__":
    scratch = Path(sys.argv[1] if sys.argv[1:] else "build/benchmark/granite")
    for section in (
        quantizer_speed,
        partial(export_speed, scratch),
        partial(packed_against_dense, scratch / "w4a16"),
    ):
        print(section(), end="\n\n", flush=True)
