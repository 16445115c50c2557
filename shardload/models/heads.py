"""Loading a checkpoint into another class than it was saved from: new heads start afresh, and other heads stay out."""

import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.errors import CheckpointError
from shardload.families.names import Kind, role_of
from shardload.models.building import is_transformers_model
from shardload.models.entries import StateEntry
from shardload.models.values import Computed, Value
from shardload.ranks.communicator import Communicator
from shardload.storage.writer import bytes_of


class NewHeads:
    """Tells a head that was never stored from a weight that was lost. All ranks must create it.

    `wanted` builds the caller's model again, whole. `stored` builds one of a class, or of the checkpoint's own class,
    from the stored config. Neither is called while the checkpoint fits the model.
    """

    def __init__(
        self,
        comm: Communicator,
        checkpoint: Checkpoint,
        wanted: Callable[[], Any],
        stored: Callable[[Any], Any],
        resizes: bool,
    ) -> None:
        self._checkpoint, self._wanted, self._stored, self._resizes = checkpoint, wanted, stored, resizes
        self._seed = comm.from_first(lambda: zlib.crc32(bytes_of(torch.get_rng_state())), int)
        self.new: set[str] = set()
        self.resized: set[tuple[str, tuple[int, ...], tuple[int, ...]]] = set()
        self.left_out: set[str] = set()
        self._replaced: set[str] = set()

    def new_values(self, entries: Mapping[str, StateEntry], values: Mapping[str, Value]) -> dict[str, Value]:
        """Return values for the entries that the stored model never had, which are the same on every rank."""
        tied = {entries[name].identity for name in values}
        absent = [name for name, entry in entries.items() if entry.persistent and name not in values]
        self.new = {name for name in absent if entries[name].identity not in tied and self._is_new(name)}
        for name, value in values.items():
            if self._resizes and value.shape != entries[name].shape:
                self.resized.add((name, value.shape, entries[name].shape))
                self._replaced.update(weight.name for weight in value.sources)
        names = self.new | {name for name, *_ in self.resized}
        return {name: Computed(entries[name].shape, [], self._initialiser(name)) for name in names}

    def leaves_out(self, stored: str) -> bool:
        """Return whether some class of the family has a place for a weight that this model has none for."""
        if stored not in self._replaced and any(relative.targets(stored) for relative in self._relatives):
            self.left_out.add(stored)
        return stored in self.left_out or stored in self._replaced

    def _is_new(self, name: str) -> bool:
        role = role_of(name, self._checkpoint.model_config.family)
        if role.layer is not None or role.kind is Kind.EMBEDDING:  # another class may only name the body otherwise
            return False
        prefix = f"{self._own.base_model_prefix}."
        return not {name, prefix + name, name.removeprefix(prefix)} & self._own_names

    def _initialiser(self, name: str) -> Callable[[object], torch.Tensor]:
        path, _, key = name.rpartition(".")

        def initialised(read: object) -> torch.Tensor:
            parents = (self._whole.get_submodule(path.rsplit(".", up)[0]) for up in range(path.count(".") + 1))
            owner = next((parent for parent in parents if is_transformers_model(parent)), self._whole)
            module = self._whole.get_submodule(path).to_empty(device="cpu", recurse=False)
            with torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(zlib.crc32(path.encode(), self._seed))
                getattr(module, key).fill_(torch.nan)
                owner._init_weights(module)
            if getattr(module, key).isnan().any():
                raise CheckpointError(f"{self._checkpoint.source} lacks {name}, and the model cannot initialise it.")
            return getattr(module, key).detach()  # type: ignore[no-any-return]

        return initialised

    @cached_property
    def _whole(self) -> Any:
        return self._wanted()

    @cached_property
    def _own(self) -> Any:
        return self._stored(None)

    @cached_property
    def _own_names(self) -> set[str]:
        return set(self._own.state_dict())

    @cached_property
    def _relatives(self) -> list[Any]:
        """The `Conversions` of each of the family's classes."""
        from shardload.models.conversions import Conversions

        own, models = type(self._own), [self._own]
        for member in vars(sys.modules[own.__module__]).values():
            is_other_class = isinstance(member, type) and member is not own
            if is_other_class and getattr(member, "config_class", None) is own.config_class:
                with suppress(CheckpointError):  # some heads need settings that this config lacks
                    models.append(self._stored(member))
        return [Conversions(model, model.state_dict()) for model in models]
