"""The modules behind a state dict. Its tensors are detached, so they stay behind with old values when a model moves."""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardload.errors import LayoutError, listing
from shardload.ranks.dtensors import is_dtensor, local_of

_Tensors = Mapping[str, Any]


class _Owner(NamedTuple):
    """A parameter or buffer that shares its storage with the state dict's `name`."""

    name: str
    is_same_view: bool
    holder: _Tensors
    key: str
    sharded: Any
    """The parameter itself, if it is a DTensor."""

    @property
    def tensor(self) -> Any:
        """After a forward pass, FSDP may show a gathered copy in place of its own parameter."""
        shown = self.holder[self.key] if self.key in self.holder else None  # noqa: SIM401 (TorchScript has no `get`)
        if self.sharded is not None and getattr(shown, "placements", None) != self.sharded.placements:
            return self.sharded
        return shown


class StateOwners:
    """Gives a state's current tensors, which `read` names, and refuses those that their modules have left behind.

    With `may_go`, a module's own state dict is not kept alive. Once its user has dropped it, the module stands for it.
    """

    def __init__(self, side: str, state: Any, read: Callable[[Any], _Tensors], may_go: bool = False) -> None:
        self._side, self._read = side, read
        self.names: Collection[str] | None = None
        """The tensors that matter, if not all do."""
        self._find(read(state))
        is_covered = self._storages.keys() <= {owner.name for owner in self._owners if owner.is_same_view}
        self._state: Callable[[], Any] = lambda: state
        if may_go and is_covered and isinstance(state, OrderedDict):
            self._state = weakref.ref(state)

    def current(self) -> _Tensors:
        state = self._state()
        if state is None:
            tensors: _Tensors = {owner.name: owner.tensor for owner in self._owners if owner.is_same_view}
        else:
            tensors = self._read(state)
        storages = {name: _storage_of(tensor) for name, tensor in tensors.items()}
        behind = [owner.name for owner in self._owners if _storage_of(owner.tensor) is not storages.get(owner.name)]
        changed = [
            name for name, first in self._storages.items() if name not in storages or first() is not storages[name]
        ]
        if state is None:  # whoever still has the old memory may be training that
            behind += [name for name in changed if self._storages[name]() is not None]
        if behind := [name for name in dict.fromkeys(behind) if self.names is None or name in self.names]:
            raise LayoutError(
                f"The {self._side}'s {listing(behind, 3)} and the model's own have moved apart since the sync was "
                "built, as a state dict stays behind when its model moves. Give the sync the model itself, or call "
                "state.update(model.state_dict()) after each move."
            )
        if changed and state is not None and set(changed) - {owner.name for owner in self._owners}:
            self._find(tensors)  # a new entry may be some module's
        return tensors

    def _find(self, tensors: _Tensors) -> None:
        self._storages: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        names_by_storage: dict[torch.UntypedStorage, dict[object, list[str]]] = {}
        for name, tensor in tensors.items():
            if (storage := _storage_of(tensor)) is not None:
                self._storages[name] = weakref.ref(storage)
                names_by_storage.setdefault(storage, {}).setdefault(_view_of(tensor), []).append(name)
        self._owners: list[_Owner] = []
        if not names_by_storage:
            return
        for holder, key, tensor in _module_tensors():
            with torch._C.DisableTorchFunction():  # another model's tensors may be of any subclass
                storage = _storage_of(tensor)
            if storage is not None and (by_view := names_by_storage.get(storage)):
                same_views = by_view.get(_view_of(tensor))
                for name in same_views or next(iter(by_view.values())):
                    self._owners.append(
                        _Owner(name, bool(same_views), holder, key, tensor if is_dtensor(tensor) else None)
                    )


def _module_tensors() -> Iterator[tuple[_Tensors, str, Any]]:
    """Yield each parameter and buffer of this process, with a mapping that has it and its key there."""
    seen, parameters = set(), []
    for candidate in gc.get_objects():
        kind = type(candidate)  # `isinstance` would wake any lazy proxy
        if issubclass(kind, nn.Module):
            for holder in (vars(candidate).get("_parameters", {}), vars(candidate).get("_buffers", {})):
                for key, tensor in list(holder.items()):
                    seen.add(id(tensor))
                    yield holder, key, tensor
        elif issubclass(kind, torch.Tensor) and isinstance(candidate, nn.Parameter):
            parameters.append(candidate)
    for parameter in parameters:
        if id(parameter) not in seen:
            yield {"": parameter}, "", parameter


def _storage_of(tensor: object) -> torch.UntypedStorage | None:
    local = local_of(tensor)
    return None if local is None else local.untyped_storage()


def _view_of(tensor: Any) -> object:
    local: Any = local_of(tensor)
    return local.storage_offset(), local.shape, local.stride(), local.dtype
