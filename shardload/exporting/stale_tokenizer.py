"""Keeping a tokenizer out of an export whose model has had tokens added since.

Leaving it out is not enough: for a folder with no tokenizer, transformers and the engines make an empty one for some
families. So such an export gets a tokenizer config that stops them, until the user's `save_pretrained` replaces it.
"""

import gc
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardload.storage.ownership import document_at

TOKENIZER_CONFIG = "tokenizer_config.json"
_ADDED_TOKENS = "added_tokens_decoder"
_STOP = "The model's vocabulary was changed. Save its tokenizer into this folder with tokenizer.save_pretrained."
"""transformers takes this key for a token's number, and so fails with an error that quotes it."""
_LEAST_PADDING = 8


class TrainedTokens:
    """What is known of the tokens that a model was trained with.

    Args:
        size: The model's `vocab_size`.
        size_before: That of the model that the tokenizer came with.
        homes: The folders or Hub ids that the model was loaded from.
    """

    def __init__(self, size: int, size_before: int, homes: Collection[str]) -> None:
        self._size, self._size_before = size, size_before
        self.is_resized = size != size_before
        self._lengths_in_use: set[int] = set()
        if homes or self.is_resized:
            tokenizers = [tokenizer for tokenizer in _tokenizers_in_memory() if len(tokenizer) <= size]
            places = set(map(os.path.realpath, homes))
            own = [tokenizer for tokenizer in tokenizers if os.path.realpath(tokenizer.name_or_path) in places]
            if self.is_resized and not own:
                own = tokenizers
            self._lengths_in_use = set(map(len, own))

    def has_outgrown(self, folder: Path) -> bool:
        """Return whether the tokenizer in a folder may lack tokens of the model, or have some that the model lacks."""
        if not (self.is_resized or self._lengths_in_use):
            return False
        length = _length_of_tokenizer(folder) or self._size_before
        if max(self._lengths_in_use, default=0) > length:
            return True
        if not self.is_resized or length in {self._size, *self._lengths_in_use}:
            return False
        return not (length < self._size and (self._pads(length) or self._pads(self._size_before)))

    def is_that_of(self, folder: Path) -> bool:
        """Return whether a folder has the very tokenizer that the model was trained with, to go by its length."""
        if not (folder / TOKENIZER_CONFIG).exists():
            return False
        return _length_of_tokenizer(folder) == max(self._lengths_in_use, default=self._size)

    def _pads(self, length: int) -> bool:
        """Return whether the size is a length rounded up to a multiple of a power of two."""
        multiple = self._size & -self._size
        return multiple >= _LEAST_PADDING and 0 < self._size - length < multiple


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
