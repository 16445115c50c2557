"""Quantize Granite 3.1 1B-A400M (a 2.7 GB download) with compressed-tensors, to W3A16 by default.

python examples/quantize_granite.py granite-w3a16
torchrun --nproc-per-node 2 -m shardload.load granite-w3a16 --tp 2 --ep 2 --verify
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from quantizing import save_quantized, weight_only_scheme
from safetensors import safe_open

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
STACKS = {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)}


def per_expert_weights(source: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Granite stacks its experts and fuses gate with up. llm-compressor saves a module for each."""
    for path in sorted(source.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                prefix, _, stack = name.partition(".block_sparse_moe.")
                if stack not in STACKS:
                    yield name, file.get_tensor(name)
                    continue
                for expert, fused in enumerate(file.get_tensor(name)):
                    for projection, weight in zip(STACKS[stack], fused.chunk(len(STACKS[stack])), strict=True):
                        yield f"{prefix}.block_sparse_moe.experts.{expert}.{projection}.weight", weight


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="a Granite MoE's Hub id or folder")
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--asymmetric", action="store_true")
    args = parser.parse_args()
    if args.folder.exists() and any(args.folder.iterdir()):
        parser.error(f"{args.folder} is not empty")

    source = Path(args.model if Path(args.model).is_dir() else snapshot_download(args.model))
    scheme = weight_only_scheme(args.bits, args.group_size, symmetric=not args.asymmetric)
    config = json.loads((source / "config.json").read_text())
    save_quantized(args.folder, config, per_expert_weights(source), scheme)
    for path in (*source.glob("*.json"), *source.glob("*.txt")):
        if path.name != "config.json" and not path.name.endswith(".index.json"):
            shutil.copyfile(path, args.folder / path.name)
    print(f"Wrote {args.model} as W{args.bits}A16 to {args.folder}")
