"""Running the loaded model for `--generate` and `--perplexity`."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.cli.options import meter_of
from shardload.core.progress import Meter
from shardload.errors import CheckpointError, LayoutError, ShardloadError
from shardload.models.building import folder_of
from shardload.ranks.communicator import Communicator
from shardload.versions import require

_WINDOW_TOKENS = 1024
_LARGEST_LOSS = 700  # its exponential still fits a float
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json")


class Inference:
    """Runs the model on the texts. It tokenizes them when created, so that a mistake is found before the load."""

    def __init__(self, args: Namespace, checkpoint: Checkpoint, comm: Communicator) -> None:
        require("transformers", "Running a model for --generate or --perplexity")
        from transformers import AutoTokenizer

        folder = folder_of(checkpoint, comm.check)
        # With no files, transformers would make up an empty tokenizer.
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            raise CheckpointError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=args.trust_remote_code)
        except Exception as error:
            raise CheckpointError(f"transformers cannot load the tokenizer in {folder}: {error}") from error
        self._meter = meter_of(args, Communicator())  # all ranks score the same tokens, so the first shows its own
        self._new_tokens = args.max_new_tokens
        self._prompt = None if args.generate is None else self._tokens(args.generate, "The prompt", 1)
        self._scored = None
        if args.perplexity is not None:
            self._scored = self._tokens(_read_text(args.perplexity), args.perplexity, 2, args.max_tokens)

    @torch.no_grad()
    def run(self, model: Any) -> dict[str, Any]:
        if not model.can_generate():
            raise LayoutError(f"{type(model).__name__} has no language-model head, so it cannot generate or score.")
        device = next(model.parameters()).device
        results: dict[str, Any] = {}
        if self._scored is not None:
            limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW_TOKENS
            results |= _perplexity(model, self._scored.to(device), min(limit, _WINDOW_TOKENS), self._meter)
        if self._prompt is not None:
            prompt = self._prompt.to(device)[None]
            options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": self._new_tokens}
            new = model.generate(prompt, do_sample=False, **options)[0, prompt.shape[1] :]
            results["generated"] = self._tokenizer.decode(
                new, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        return results

    def _tokens(self, text: str, what: str, least: int, most: int | None = None) -> torch.Tensor:
        ids = self._tokenizer(text, verbose=False)["input_ids"][:most]
        if len(ids) < least:
            raise ShardloadError(f"{what} gives {len(ids)} tokens, and at least {least} are needed.")
        return torch.tensor(ids)


def _read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ShardloadError(f"{path} cannot be read as UTF-8 text: {error}.") from None


def _perplexity(model: Any, tokens: torch.Tensor, window: int, meter: Meter) -> dict[str, Any]:
    """Score the tokens in windows that overlap by one, so that every token but the first is predicted once."""
    loss, scored = 0.0, len(tokens) - 1
    with meter.counting(scored, "Scoring", unit_bytes=None) as advance:
        for start in range(0, scored, window - 1):
            part = tokens[start : start + window]
            logits = model(part[None], use_cache=False).logits[0, :-1].float()
            loss += torch.nn.functional.cross_entropy(logits, part[1:], reduction="sum").item()
            advance(len(part) - 1)
    return {"perplexity": math.exp(min(loss / scored, _LARGEST_LOSS)), "scored_tokens": scored}
