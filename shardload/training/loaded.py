"""What a model from `from_pretrained` has beyond transformers' own: a subclass, where it is sharded or packed."""

from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import _resolve_process_group

from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator, Group
from shardload.training.division import Division
from shardload.training.lockstep import Lockstep, lockstep_of
from shardload.training.peft_hook import watch_peft
from shardload.training.resizing import whole_vocabulary
from shardload.training.saving import save_whole
from shardload.training.subclasses import subclass_of

ARGUMENTS = "_shardload_arguments"
"""Every loaded model has its constructor's arguments under this name. They are plain data, for copies and pickles."""


class Spread(NamedTuple):
    """The ranks that a model was loaded on, and how it is divided among them."""

    group_name: Any
    division: Division

    @property
    def group(self) -> Group:
        return None if self.group_name is None else _resolve_process_group(self.group_name)


class LoadedModel:
    """The methods that differ for a model that is packed, or was loaded on several ranks."""

    _spread: Spread | None = None
    """A model that was built from the class, and not loaded, has none."""
    _original_class: type

    def save_pretrained(self, *args: Any, **options: Any) -> Any:
        save = super().save_pretrained  # type: ignore[misc]
        if self._spread is None:
            return save(*args, **options)
        return save_whole(self, save, self._spread.group_name, self._spread.division.layout.pp > 1, args, options)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **options: Any
    ) -> Any:
        resize = super().resize_token_embeddings  # type: ignore[misc]
        lockstep = lockstep_of(self)
        if lockstep is None or (new_num_tokens is None and pad_to_multiple_of is None):
            return resize(new_num_tokens, pad_to_multiple_of, *args, **options)
        with whole_vocabulary(self, lockstep, new_num_tokens, pad_to_multiple_of):
            return resize(new_num_tokens, pad_to_multiple_of, *args, **options)

    def _replicate_for_data_parallel(self) -> Any:
        if (lockstep := lockstep_of(self)) is not None:
            raise LayoutError(
                f"{lockstep.layout} has divided the model, so DataParallel cannot copy it. Leave that out, and start "
                "the job with torchrun, with one rank for each GPU."
            )
        return super()._replicate_for_data_parallel()  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle finds a class by its name, which leads to the original."""
        return _new_model, (self._original_class,), self.__getstate__()


def equip(model: Any, comm: Communicator, division: Division, device: torch.device, arguments: dict[str, Any]) -> None:
    """Make a filled model ready to run, train and save. All ranks must call this."""
    setattr(model, ARGUMENTS, arguments)
    if comm.size > 1 or division.packed:
        model.__class__ = _loaded_class(type(model))
        model._spread = Spread(comm.group.group_name if comm.group and comm.size > 1 else None, division)
    if division.layout.world_size > 1:
        Lockstep(model, comm, division.layout, device, division.sends_tokens)
    if division.layout.world_size > 1 or division.packed:
        watch_peft()


def _loaded_class(original: Any) -> Any:
    if LoadedModel in original.__mro__:
        return original
    subclass: Any = subclass_of(original, LoadedModel, original)
    subclass._original_class = original
    return subclass


def _new_model(original: type) -> Any:
    watch_peft()  # this may be another process than the one that loaded the model
    return object.__new__(_loaded_class(original))
