"""The trainer's weights as the source of one update after another. Between them, none of their memory is held."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source
from shardload.checkpoint.tensors import LiveCheckpoint, tensors_among, unread_state
from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator
from shardload.ranks.local_slices import SlicedState
from shardload.sync.open_source import AnySource, follow, open_source


class TrainerWeights:
    """A `stored` checkpoint, a `module`, or whatever tensors `read` returns at each update.

    With no `config`, that of a server is taken.
    """

    def __init__(
        self,
        config: dict[str, Any] | None = None,
        *,
        stored: Source | None = None,
        module: nn.Module | SlicedState | None = None,
        read: Callable[[], Mapping[str, Any]] = dict,
        model_name: str = "",
    ) -> None:
        self._config, self._stored, self._module, self._read = config, stored, module, read
        self._model_name = model_name
        self._tensors: dict[str, Any] = {}

    @classmethod
    def of(cls, comm: Communicator, source: AnySource) -> "TrainerWeights":
        """Check what a user has passed. Every rank must call this."""
        checkpoint = open_source(comm, source)
        if not isinstance(checkpoint, LiveCheckpoint):
            return cls(stored=source)  # type: ignore[arg-type]
        if isinstance(checkpoint.state, nn.Module):
            return cls(checkpoint.config, module=checkpoint.state)
        model_name = getattr(source, "model_name", "")
        if isinstance(checkpoint.state, SlicedState):
            state = SlicedState(follow(checkpoint), checkpoint.state.slices, follows_model=True)
            return cls(checkpoint.config, module=state, model_name=model_name)
        return cls(checkpoint.config, read=follow(checkpoint), model_name=model_name)

    @property
    def path(self) -> str | None:
        """Where servers find it, if it is stored."""
        if isinstance(self._stored, Checkpoint):
            raise LayoutError(f"The servers must open {self._stored.source} too, so pass its path and no Checkpoint.")
        if self._stored is None:
            return None
        path = os.fsdecode(self._stored)
        return os.path.abspath(path) if os.path.exists(path) else path

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take the tensors as they are now, for one update."""
        try:
            self._tensors.update(self._read())
            yield
        finally:
            self._tensors.clear()

    def as_source(self, served_config: dict[str, Any]) -> AnySource:
        state = self._tensors if self._module is None else self._module
        return self.path or unread_state(state, self._config or served_config)

    def opened(self, comm: Communicator) -> Source:
        """Return what an export takes. Every rank must call this."""
        if self._stored is not None:
            return self._stored
        state = self._tensors if self._module is None else self._module
        return tensors_among(comm, state, self._config, self._model_name)
