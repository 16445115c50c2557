"""Granite 3.1 1B-A400M: exporting it, its perplexity, and its experts kept packed.

python benchmarks/granite.py TEXT_FILE [FOLDER]

The first 256 tokens of the file are scored, in float32.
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
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardload
from shardload.verify.oracle import Oracle

ROOT, TOKENS, PROMPT = Path(__file__).parents[1], 256, "The capital of France is"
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
        best, peak = min(each["seconds"] for each in ours), max(max(each["peak_memory"]) for each in ours)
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


def fp8_by_hand(module: str, weight: torch.Tensor) -> torch.Tensor:
    scale = weight.abs().amax(-1, keepdim=True) / 448
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def decoded_by_library(oracle: Oracle, module: str, weight: torch.Tensor) -> torch.Tensor:
    return oracle.decode(f"{module}.weight", weight.shape, torch.float32)[0]


@torch.no_grad()
def reference(tokens: torch.Tensor, change=None) -> float:
    """In transformers and one process, with `change` applied to each projection."""
    model = AutoModelForCausalLM.from_pretrained(granite(), dtype=torch.float32)
    for name, parameter in model.named_parameters() if change else ():
        module, _, leaf = name.rpartition(".")
        if name.endswith("_proj.weight"):
            parameter.copy_(change(module, parameter))
        for expert, matrix in enumerate(parameter) if leaf.endswith("_proj") else ():
            roles = leaf.removesuffix("_proj").split("_")
            for role, rows in zip(roles, matrix.chunk(len(roles)), strict=True):
                rows.copy_(change(f"{module}.{expert}.{role}_proj", rows))
    return model(tokens, labels=tokens).loss.exp().item()


def perplexities(root: Path, text: Path) -> str:
    tokens = AutoTokenizer.from_pretrained(granite())(text.read_text(), return_tensors="pt").input_ids[:, :TOKENS]
    rows = [("unquantized", "", f"{reference(tokens):.4f}", "")]
    for flags in ("fp8_pc_pt", "w8a16", "w4a16", "w3a16 --group-size 32 --asymmetric"):
        folder = root / flags.split()[0]
        export(folder, "--format", *flags.split())
        options = ["--tp=2", "--ep=2", "--dtype=float32", "--json", f"--max-tokens={TOKENS}", "--max-new-tokens=4"]
        ours = json.loads(
            subprocess.check_output(
                [ROOT / "launch/one_node.sh", "2", folder, *options, "--perplexity", text, "--generate", PROMPT]
            )
        )
        expected = reference(
            tokens, fp8_by_hand if "fp8" in flags else partial(decoded_by_library, Oracle(str(folder)))
        )
        rows.append((f"`{flags}`", f"{ours['perplexity']:.4f}", f"{expected:.4f}", repr(ours["generated"])))
    return table(("Export", "2 ranks", "Reference", "Continues with"), rows)


@torch.no_grad()
def packed_against_dense(folder: Path) -> str:
    models = {
        name: shardload.from_pretrained(folder, device="cpu", packed=name == "packed") for name in ("dense", "packed")
    }
    prompt, count = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt"), 32
    logits = {name: model(**prompt).logits for name, model in models.items()}
    sizes = {
        name: sum(each.nbytes for each in chain(model.parameters(), model.buffers())) for name, model in models.items()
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
    scratch = Path(sys.argv[2] if sys.argv[2:] else "build/benchmark/granite")
    for section in (
        partial(export_speed, scratch),
        partial(perplexities, scratch, Path(sys.argv[1])),
        partial(packed_against_dense, scratch / "w4a16"),
    ):
        print(section(), end="\n\n", flush=True)
