"""Which of a transformers model's modules each stored weight reaches."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.models.building import build_on_meta
from shardload.models.conversions import Conversions


class Modules:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._prefix = f"{model.base_model_prefix}."
        self._conversions = Conversions(model, model.state_dict())
        self.linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        self._embeddings = {name for name, module in model.named_modules() if type(module) is nn.Embedding}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Modules | None":
        """Return None for a model that transformers does not have. Code that comes with a checkpoint is never run."""
        from transformers import CONFIG_MAPPING

        if str(checkpoint.config.get("model_type")) not in CONFIG_MAPPING:
            return None
        return cls(build_on_meta(checkpoint, torch.float32))

    def filled_by(self, stored: str) -> list[str]:
        return [name.rpartition(".")[0] for name in self._conversions.targets(stored)]

    def takes_quantized(self, stored: str, parts: Iterable[str], or_embedding: bool = False) -> bool:
        """Return whether the weight goes unchanged to a Linear module, or to none, and its parts go with it."""
        modules = self.filled_by(stored)
        if not modules:
            return self._conversions.ignores(stored)
        places = {self._conversions.renamed(name).rpartition(".")[0].removeprefix(self._prefix) for name in parts}
        takes_scales = modules[0] in self.linears or (or_embedding and modules[0] in self._embeddings)
        is_plain = takes_scales and not self._conversions.converts(stored)
        return is_plain and places <= {modules[0].removeprefix(self._prefix)}
