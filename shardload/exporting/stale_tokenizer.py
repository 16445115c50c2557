"""Keeping a wrong tokenizer from loading with an export, whose model may have outgrown its own, or lost it.

Leaving it out is not enough: for a folder with no tokenizer, transformers and the engines make an empty one for some
families. So such an export gets a tokenizer config that stops them, until the user's `save_pretrained` replaces it.
"""

import gc
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardload.families.config import ModelConfig
from shardload.storage.folder import CONFIG
from shardload.storage.ownership import document_at

TOKENIZER_CONFIG = "tokenizer_config.json"
_ADDED_TOKENS = "added_tokens_decoder"
_STOP = "This model was exported alone. Save its tokenizer into this folder with tokenizer.save_pretrained."
"""transformers takes this key for a token's number, and so fails with an error that quotes it."""


class TrainedTokens:
    """What is known of the tokens that a model was trained with.

    Args:
        size: The model's `vocab_size`.
        size_before: That of the model that the tokenizer came with.
        homes: The folders or Hub ids that the model was loaded from.
    """

    def __init__(self, size: int, size_before: int, homes: Collection[str]) -> None:
        self.size, self.size_before = size, size_before
        self.is_resized = size != size_before
        tokenizers = [tokenizer for tokenizer in _tokenizers_in_memory() if len(tokenizer) <= size]
        places = set(map(os.path.realpath, homes))
        own = [tokenizer for tokenizer in tokenizers if os.path.realpath(tokenizer.name_or_path) in places]
        self._own_lengths = set(map(len, own))
        # One from elsewhere, such as a trainer's checkpoint, can show that there are more tokens, but never fewer.
        witnesses = own if own and not self.is_resized else tokenizers
        self._longest = max(map(len, witnesses), default=0)

    def may_have_outgrown(self, folder: Path) -> bool:
        """Return whether the tokenizer in a folder may lack tokens of the model, or have some that the model lacks.

        New rows are not taken for padding because their number is round, nor because they look untrained: a new
        token's row is like that too, under an adapter that leaves the embedding frozen.
        """
        if not (self.is_resized or self._longest):
            return False
        length = _length_of_tokenizer(folder) or self.size_before
        return self._longest > length or (self.is_resized and length not in {self.size, *self._own_lengths})

    def is_that_of(self, destination: Path) -> bool:
        """Return whether a destination already has the model's tokenizer, to go by its length."""
        if not any(destination.glob("tokenizer*.json")):
            return False
        length = _length_of_tokenizer(destination) or 0
        if self._own_lengths or length < self._longest:
            return length == self._longest
        size_there = ModelConfig(document_at(destination / CONFIG)).size("vocab_size")
        is_padded_model = self.size // 2 < length < self.size and size_there in (None, self.size)
        return length == self.size or is_padded_model


def stopping_config(destination: Path) -> dict[str, Any]:
    """Return a tokenizer config that no loader accepts. It keeps all that the destination's own config says."""
    config = document_at(destination / TOKENIZER_CONFIG)
    return config | {_ADDED_TOKENS: {_STOP: {"content": ""}, **(config.get(_ADDED_TOKENS) or {})}}


def _tokenizers_in_memory() -> list[Any]:
    """A model has no link to its tokenizer, and its size cannot tell new tokens from padding. Only these can."""
    module = sys.modules.get("transformers.tokenization_utils_base")
    if module is None:
        return []
    classes = [module.PreTrainedTokenizerBase]
    for base in classes:
        classes += base.__subclasses__()
    found = [held for held in gc.get_referrers(*classes) if type(held) in classes]
    # A traceback may keep one whose constructor failed.
    return [tokenizer for tokenizer in found if _has_length(tokenizer) and hasattr(tokenizer, "name_or_path")]


def _has_length(tokenizer: Any) -> bool:
    try:
        return len(tokenizer) > 0
    except Exception:
        return False


def _length_of_tokenizer(folder: Path) -> int | None:
    """Return None if transformers is missing, or cannot load the folder's tokenizer without running its code."""
    try:
        from transformers import AutoTokenizer

        return len(AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True))
    except Exception:
        return None
