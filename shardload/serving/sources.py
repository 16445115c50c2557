"""The trainer's weights as the source of one sync after another. Between updates, none of their memory is held."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tensors import LiveCheckpoint, unread_state
from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator
from shardload.ranks.dtensors import unwrapped
from shardload.sync.open_source import AnySource, follow, open_source


class TrainerWeights:
    """A stored checkpoint's `path`, a `module`, or whatever tensors `read` returns at each update.

    With no `config`, that of a server is taken.
    """

    def __init__(
        self,
        config: dict[str, Any] | None = None,
        *,
        path: str | None = None,
        module: nn.Module | None = None,
        read: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        self.path = path
        self._config, self._module, self._read = config, module, read
        self._tensors: dict[str, Any] = {}

    @classmethod
    def of(cls, comm: Communicator, source: AnySource) -> "TrainerWeights":
        """Check what a user has passed. Every rank must call this."""
        checkpoint = open_source(comm, unwrapped(source) if isinstance(source, nn.Module) else source)
        if isinstance(checkpoint, LiveCheckpoint):
            if isinstance(checkpoint.state, nn.Module):
                return cls(checkpoint.config, module=checkpoint.state)
            return cls(checkpoint.config, read=follow(checkpoint))
        if isinstance(source, Checkpoint):
            raise LayoutError(f"The servers must open {source.source} too, so pass its path in place of a Checkpoint.")
        path = os.fsdecode(source)  # type: ignore[arg-type]
        return cls(path=os.path.abspath(path) if os.path.exists(path) else path)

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
