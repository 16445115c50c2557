"""Granite's perplexity at 4 and 3 bits: shardload against llm-compressor's data-free observers.

pip install datasets pillow nvidia-ml-py py-cpuinfo requests
pip install --no-deps --target build/peer llmcompressor==0.14.0.1 compressed-tensors==0.19.0 auto-round
PYTHONPATH=build/peer python benchmarks/perplexity.py TEXT_FILE

transformers scores the start of the text in float32, in windows that do not overlap. Without the peer, its rows are
left out.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from making import granite, projections
from measuring import table
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardload
from shardload.verify.oracle import Oracle

WINDOWS, WINDOW, BATCH = 40, 512, 4
SCHEMES = {4: {"group_size": 128, "symmetric": True}, 3: {"group_size": 32, "symmetric": False}}
OBSERVERS = ("memoryless_mse", "memoryless_minmax")  # its other data-free names give the same weights as these
Change = Callable[[str, torch.Tensor], torch.Tensor]


@torch.no_grad()
def losses(windows: torch.Tensor, change: Change | None = None) -> torch.Tensor:
    """Return each window's mean loss, after `change` has replaced each bfloat16 projection."""
    model = AutoModelForCausalLM.from_pretrained(granite(), dtype=torch.float32)
    for module, weight in projections(model) if change else ():
        weight.copy_(change(module, weight.bfloat16()))
    pairs = (
        pair for batch in windows.split(BATCH) for pair in zip(model(batch, use_cache=False).logits, batch, strict=True)
    )
    return torch.stack([torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]) for logits, tokens in pairs])


def by_peer(observer: str, bits: int, module: str, weight: torch.Tensor) -> torch.Tensor:
    from llmcompressor.observers import Observer

    args = QuantizationArgs(num_bits=bits, strategy="group", observer=observer, **SCHEMES[bits])
    found = Observer.load_from_registry(observer, base_name="weight", args=args)(weight).get_qparams()
    return fake_quantize(weight, found["scale"], found["zero_point"], args)


def losses_of_export(windows: torch.Tensor, bits: int) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        report = shardload.export_checkpoint(granite(), folder, f"w{bits}a16", **SCHEMES[bits])
        oracle, left = Oracle(folder), set(report.errors)

        def decoded(module: str, weight: torch.Tensor) -> torch.Tensor:
            left.remove(f"{module}.weight")
            return oracle.decode(f"{module}.weight", weight.shape, weight.dtype)[0]

        found = losses(windows, decoded)
    assert not left, "The export must quantize the same modules as the peer."
    return found


def rows(windows: torch.Tensor) -> Iterator[tuple[str, ...]]:
    unquantized = losses(windows)

    def figures(found: torch.Tensor) -> tuple[str, str]:
        return f"{found.mean().exp():.2f}", f"{(found - unquantized).max().exp():.2f}x"

    yield "Unquantized", "", *figures(unquantized)
    for bits in SCHEMES:
        yield f"`w{bits}a16`", "shardload", *figures(losses_of_export(windows, bits))
        for observer in OBSERVERS if find_spec("llmcompressor") else ():
            theirs = losses(windows, partial(by_peer, observer, bits))
            yield f"`w{bits}a16`", f"llm-compressor, `{observer}`", *figures(theirs)


if __name__ == "__main__":
    tokens = AutoTokenizer.from_pretrained(granite())(Path(sys.argv[1]).read_text("utf-8")).input_ids
    if len(tokens) < WINDOWS * WINDOW:
        sys.exit(f"{sys.argv[1]} has {len(tokens)} tokens, and {WINDOWS * WINDOW} are needed.")
    print(table(("Format", "Quantizer", "Perplexity", "Worst window, against unquantized"), []))
    for row in rows(torch.tensor(tokens[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)):
        print(f"| {' | '.join(row)} |", flush=True)
