"""How much of a LoRA's gain on a 4-bit release is in its export: python benchmarks/tuning.py [MODEL ...]

The task is a format for replies. Each result is decoded by compressed-tensors, and scored in float32 by transformers.
"""

import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from compressed_tensors.quantization import fake_quantize
from making import projections
from measuring import table
from peft import LoraConfig, get_peft_model
from quantizing import weight_only_scheme
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardload
from shardload.verify.oracle import Oracle

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
STEPS, BATCH, LEARNING_RATE, RANK, HELD_OUT = 20, 4, 1e-4, 16, 16
Batch = dict[str, torch.Tensor]


def batches_of(model_id: str) -> tuple[list[Batch], Batch]:
    """Return the training batches, and one of rows that they lack. Only the replies count in the loss."""
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    pairs = random.Random(0).sample([(a, b) for a in range(10, 50) for b in range(10, 50)], STEPS * BATCH + HELD_OUT)

    def batch(rows: list[tuple[int, int]]) -> Batch:
        questions = [f"What is {a} plus {b}?" for a, b in rows]
        replies = [f"\n<sum first={a} second={b}> result is {a + b} </sum> over and out" for a, b in rows]
        tokens = tokenizer(list(map(str.__add__, questions, replies)), return_tensors="pt").input_ids
        labels = tokens.clone()
        labels[:, : len(tokenizer(questions[0]).input_ids)] = -100
        return {"input_ids": tokens, "labels": labels}

    return [batch(pairs[step * BATCH :][:BATCH]) for step in range(STEPS)], batch(pairs[-HELD_OUT:])


def tuned(release: Path, batches: list[Batch]) -> torch.nn.Module:
    torch.manual_seed(0)
    model = shardload.from_pretrained(release, dtype="float32", device="cpu")
    stacks = {name.rpartition(".")[2] for name, parameter in model.named_parameters() if parameter.ndim == 3}
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*_proj", target_parameters=sorted(stacks))
    model = get_peft_model(model, config)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def replace_projections(model: torch.nn.Module, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    for module, weight in projections(model):
        weight.copy_(change(module, weight))


def requantized(weight: torch.Tensor, group_size: int) -> torch.Tensor:
    """Round to nearest on new scales, as a data-free run of llm-compressor does."""
    scales = weight.unflatten(1, (-1, group_size)).abs().amax(2).clamp(min=1e-12) / 7.5
    return fake_quantize(weight, scales, torch.zeros_like(scales), weight_only_scheme(4, group_size).weights)


def rows(model_id: str, root: Path) -> Iterator[tuple[str, float, float, float | None]]:
    """Yield each model's name, its loss on held-out rows and on other text, and the share that its report gives."""
    release = root / "release"
    shardload.export_checkpoint(model_id, release, "w4a16")
    (group,) = shardload.open_checkpoint(release).config["quantization_config"]["config_groups"].values()
    training, held_out = batches_of(model_id)
    text = AutoTokenizer.from_pretrained(model_id)(topics["execmodel"], return_tensors="pt").input_ids[:, :512]

    @torch.no_grad()
    def losses(model: torch.nn.Module) -> tuple[float, float]:
        return float(model(**held_out).loss), float(model(text, labels=text).loss)

    def read(model: torch.nn.Module, folder: Path) -> torch.nn.Module:
        oracle = Oracle(str(folder))
        replace_projections(model, lambda name, own: oracle.decode(f"{name}.weight", own.shape, own.dtype)[0])
        return model

    scorer = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    yield "The release", *losses(read(scorer, release)), None
    model = tuned(release, training)
    yield "Tuned, with its adapter", *losses(model), None
    for name, rounding in (("Exported", "dithered"), ('Exported with `rounding="nearest"`', "nearest")):
        report = shardload.export_checkpoint(model, root / rounding, release, rounding=rounding)
        yield name, *losses(read(scorer, root / rounding)), report.kept
    merged = model.merge_and_unload()
    replace_projections(merged, lambda _, weight: requantized(weight, group["weights"]["group_size"]))
    yield "Merged by peft, and requantized", *losses(merged), None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for model_id in sys.argv[1:] or (SMOL, GRANITE):
        with tempfile.TemporaryDirectory() as scratch:
            results = list(rows(model_id, Path(scratch)))
        before, after = results[0][1], results[1][1]
        cells = [
            (
                name,
                f"{loss:.2f}",
                f"{(before - loss) / (before - after):.0%}",
                f"{other:.2f}",
                "" if kept is None else f"{kept:.2f}",
            )
            for name, loss, other, kept in results
        ]
        print(table((model_id, "Held-out loss", "Of the fall", "Loss on other text", "`kept`"), cells), end="\n\n")
