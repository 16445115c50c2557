"""The perplexity of each export format with its default settings, and of llm-compressor's data-free 4 bits.

python benchmarks/perplexity.py TEXT_FILE [--model ID] [--windows 12] [--formats w4a16 ...]

transformers scores the start of the text in float32, in windows that do not overlap. Only weights are rounded, and
activations are not. For llm-compressor's rows, install it and put build/peer on PYTHONPATH:

pip install datasets pillow nvidia-ml-py py-cpuinfo requests
pip install --no-deps --target build/peer llmcompressor==0.14.0.1 compressed-tensors==0.19.0 auto-round
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from making import projections
from measuring import table
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardload
from shardload.verify.oracle import Oracle

WINDOW, BATCH = 512, 4
FORMATS = ("w8a16", "fp8_dynamic", "fp8_block", "mxfp8", "nvfp4", "w4a16", "mxfp4", "w3a16")
OBSERVERS = ("memoryless_mse", "memoryless_minmax")  # its other data-free names give the same weights as these
Change = Callable[[str, torch.Tensor], torch.Tensor]


@torch.no_grad()
def losses(model_id: str, windows: torch.Tensor, change: Change | None = None) -> torch.Tensor:
    """Return each window's mean loss, after `change` has replaced each bfloat16 projection."""
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    for module, weight in projections(model) if change else ():
        weight.copy_(change(module, weight.bfloat16()))
    pairs = (
        pair for batch in windows.split(BATCH) for pair in zip(model(batch, use_cache=False).logits, batch, strict=True)
    )
    return torch.stack([torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]) for logits, tokens in pairs])


def by_peer(observer: str, group_size: int, module: str, weight: torch.Tensor) -> torch.Tensor:
    from llmcompressor.observers import Observer

    args = QuantizationArgs(num_bits=4, strategy="group", group_size=group_size, symmetric=True, observer=observer)
    found = Observer.load_from_registry(observer, base_name="weight", args=args)(weight).get_qparams()
    return fake_quantize(weight, found["scale"], found["zero_point"], args)


def losses_of_export(model_id: str, windows: torch.Tensor, form: str, folder: str) -> torch.Tensor:
    report = shardload.export_checkpoint(model_id, folder, form, overwrite=True)
    oracle, left = Oracle(folder), set(report.errors)

    def decoded(module: str, weight: torch.Tensor) -> torch.Tensor:
        left.remove(f"{module}.weight")
        return oracle.decode(f"{module}.weight", weight.shape, weight.dtype)[0]

    found = losses(model_id, windows, decoded)
    assert not left, "Every module that the export quantized must be replaced."
    return found


def rows(model_id: str, windows: torch.Tensor, formats: Sequence[str], folder: str) -> Iterator[tuple[str, ...]]:
    unquantized = losses(model_id, windows)

    def figures(found: torch.Tensor) -> tuple[str, ...]:
        rise = found - unquantized
        return f"{found.mean().exp():.2f}", f"{rise.mean().expm1():+.1%}", f"{rise.max().expm1():+.1%}"

    yield "Unquantized", *figures(unquantized)
    for form in formats:
        yield f"`{form}`", *figures(losses_of_export(model_id, windows, form, folder))
        if form == "w4a16" and find_spec("llmcompressor"):
            (group,) = shardload.open_checkpoint(folder).config["quantization_config"]["config_groups"].values()
            for observer in OBSERVERS:
                theirs = losses(model_id, windows, partial(by_peer, observer, group["weights"]["group_size"]))
                yield f"llm-compressor's `{observer}`", *figures(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8")).input_ids
    needed = args.windows * WINDOW
    if len(tokens) < needed:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and {needed} are needed.")
    windows = torch.tensor(tokens[:needed]).view(-1, WINDOW)
    print(table(("Format", "Perplexity", "Rise", "In the worst window"), []))
    with tempfile.TemporaryDirectory() as folder:
        for row in rows(args.model, windows, args.formats, folder):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
