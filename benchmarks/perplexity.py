"""Granite's float32 perplexity on 2 ranks, beside the same weights decoded by compressed-tensors in one process.

python benchmarks/perplexity.py TEXT_FILE CKPT [CKPT ...]

Make each CKPT with examples/quantize_granite.py. The first 256 tokens of the file are scored.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.initialization import no_init_weights

TOKENS = 256
PROMPT = "The capital of France is"
LAUNCHER = Path(__file__).parents[1] / "launch" / "one_node.sh"


@torch.no_grad()
def reference(folder: Path, text: str) -> float:
    config, stored = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    scheme = QuantizationScheme(**config.quantization_config["config_groups"]["group_0"])
    del config.quantization_config

    def decoded(module: str) -> torch.Tensor:
        if f"{module}.weight" in stored:
            return stored[f"{module}.weight"]
        names = (f"weight_{part}" for part in ("packed", "scale", "shape", "zero_point"))
        parts = {name: stored[f"{module}.{name}"] for name in names if f"{module}.{name}" in stored}
        parts["weight_scale"] = parts["weight_scale"].float()
        return PackedQuantizationCompressor.decompress(parts, scheme)["weight"]

    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.tie_weights()
    for name, parameter in model.named_parameters():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight":
            parameter.copy_(decoded(module.replace(".router", ".router.layer")))
            continue
        for expert, matrix in enumerate(parameter):
            roles = leaf.removesuffix("_proj").split("_")
            matrix.copy_(torch.cat([decoded(f"{module}.{expert}.{role}_proj") for role in roles]))
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :TOKENS]
    return model(tokens, labels=tokens).loss.exp().item()


if __name__ == "__main__":
    text_file, *folders = map(Path, sys.argv[1:])
    print("| Checkpoint | 2 ranks | Reference | Difference | Generated |\n" + "|---" * 5 + "|")
    for folder in folders:
        flags = ["--tp=2", "--ep=2", "--dtype=float32", "--json", f"--max-tokens={TOKENS}", "--max-new-tokens=6"]
        command = [LAUNCHER, "2", folder, *flags, "--perplexity", text_file, "--generate", PROMPT]
        ours = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        perplexity, expected = ours["perplexity"], reference(folder, text_file.read_text())
        figures = f"{perplexity:.4f} | {expected:.4f} | {abs(perplexity / expected - 1):.4%}"
        print(f"| {folder.name} | {figures} | {ours['generated']!r} |", flush=True)
