"""Whether a worker's weights are in memory, and whether they are whole."""

import weakref
from typing import Any

import torch
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.base_loader import bind_model_loader, get_bound_model_loader

from shardload.errors import LayoutError

_DISCARDING_LEVEL = 2
_SMALL_BYTES = 1024


class Condition:
    """A worker tells only its model's loader of a sleep, so this listens there."""

    def __init__(self, model: Any, load_config: Any) -> None:
        self.is_asleep = False
        self.damage: str | None = None
        """Why the weights are not whole, as the start of a sentence."""
        self._model = weakref.proxy(model)  # vLLM keeps a loader for as long as its model lives
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Small parameters and their values. Some hold defaults that no update restores, such as KV scales."""
        loader = get_bound_model_loader(model) or get_model_loader(load_config)
        self._loader_on_sleep, self._loader_on_wake_up = loader.on_sleep, loader.on_wake_up
        loader.on_sleep, loader.on_wake_up = self._on_sleep, self._on_wake_up
        bind_model_loader(model, loader)

    def check_awake(self, purpose: str) -> None:
        if self.is_asleep:
            raise LayoutError(f'vLLM is asleep, and needs its weights {purpose}. Call wake_up(["weights"]) first.')

    def _on_sleep(self, level: int) -> None:
        self._loader_on_sleep(level)
        if level == _DISCARDING_LEVEL:
            self.damage = f"A sleep at level {level} has discarded the weights"
            small = [parameter.data for parameter in self._model.parameters() if parameter.nbytes <= _SMALL_BYTES]
            self._saved = [(tensor, tensor.to("cpu", copy=True)) for tensor in small if not tensor.is_meta]
        self.is_asleep = True

    def _on_wake_up(self, tags: list[str] | None) -> None:
        if tags is None or "weights" in tags:
            with torch.inference_mode():
                for tensor, values in self._saved:
                    tensor.copy_(values)
            self._saved, self.is_asleep = [], False
        self._loader_on_wake_up(tags)
