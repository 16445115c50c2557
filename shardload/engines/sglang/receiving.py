"""One worker's model, from its load to the next: what it was loaded from, and the updates that it takes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.model_loader.utils import set_default_torch_dtype

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.engines.forms import ShownTensor
from shardload.engines.loading import Pairs, stamps_of
from shardload.engines.sglang.adapting import on_this_thread
from shardload.engines.sglang.loader import CompleteLoad, SglangLoader, logger
from shardload.engines.sglang.reloading import LayerReload
from shardload.engines.syncing import EngineModel
from shardload.errors import LayoutError
from shardload.serving.receiver import UpdateReceiver


class ModelReceiver:
    """Its first update also loads the checkpoint once more, to record the model's loader. That changes no weight."""

    def __init__(self, runner: Any, origin: CompleteLoad) -> None:
        self.origin, self._runner = origin, runner
        self.reload = LayerReload(runner.model, origin.layers, torch.device(runner.device), runner.model_config.dtype)
        self._destination: EngineModel | None = None
        self._receiver = UpdateReceiver(logger.info)
        if self.reload.added_bytes:
            logger.info("shardload: updates need %s bytes beside the model.", f"{self.reload.added_bytes:,}")

    def prepare(self) -> None:
        """Record the loader. Once is enough, since each reload starts from the same blank layers."""
        if self._destination is None:
            with self._loading():
                self._destination = EngineModel(self._runner.model, self._shown, self.reload, self._load)
            self.reload.has_written = False

    def take(self, invitation: Mapping[str, Any], worker: int, workers: int) -> None:
        assert self._destination is not None
        with self._loading():
            self._receiver.take(invitation, self._destination, worker, workers)

    def fetch(self, request: Mapping[str, Any], waits: bool) -> bool:
        """Fetch a store's version in the background. Return whether that has ended, or cannot begin yet."""
        return self._destination is None or self._receiver.from_store(self._destination).fetch(request, waits)

    def follow(self, request: Mapping[str, Any]) -> None:
        assert self._destination is not None
        with self._loading():
            self._receiver.from_store(self._destination).write(request)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with torch.no_grad(), self._runner.weight_update_scope():
                yield
        finally:
            self.reload.abandon()

    def _shown(self) -> tuple[Checkpoint, list[ShownTensor]]:
        checkpoint, tensors = self.origin.reopen()
        if stamps_of(checkpoint) != self.origin.stamps:
            raise LayoutError(
                f"{checkpoint.source} has changed since SGLang loaded it, and updates are made like those files. "
                "Start the server again."
            )
        return checkpoint, tensors

    def _load(self, pairs: Pairs) -> None:
        with on_this_thread(), set_default_torch_dtype(self._runner.model_config.dtype):
            SglangLoader.load_weights_only(self._runner.model, pairs, torch.device(self._runner.device))
