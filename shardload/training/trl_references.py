"""Giving a TRL trainer a frozen twin of its policy as its reference model.

After `Trainer.__init__`, TRL loads the reference from the policy's path with transformers, whole and on every rank. It
calls a function of its module for that, and has no hook. So that function is swapped while a trainer may still call it.
Nothing tells when a subclass's `__init__` returns, so the swap ends when the trainer is first run, or is dropped.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from functools import wraps
from types import ModuleType
from typing import Any

from shardload.models.entries import base_model_of
from shardload.models.private_names import require_names
from shardload.training.twins import frozen_twin

_LOADER = "create_model_from_path"
_policy_names: dict[int, str] = {}
"""For each trainer that may still load a reference, by its id: the string by which it would ask."""
_original_loaders: dict[ModuleType, Callable[..., Any]] = {}


def start_supplying(trainer: Any, modules: Iterable[ModuleType]) -> None:
    """`modules` are those of the trainer's classes that are TRL's."""
    require_names("trl", sys.modules.get("trl.trainer.utils", sys.modules["trl"]), [_LOADER])
    # A string of its own tells the policy's name from an equal path that the user gives, such as a teacher's.
    config = trainer.model.config
    config._name_or_path = config._name_or_path.encode().decode()
    _policy_names[id(trainer)] = config._name_or_path
    weakref.finalize(trainer, _forget, id(trainer))
    for module in modules:
        if hasattr(module, _LOADER) and module not in _original_loaders:
            _original_loaders[module] = getattr(module, _LOADER)
            setattr(module, _LOADER, _with_twins(_original_loaders[module]))


def stop_supplying(trainer: Any) -> None:
    """Put TRL's own function back, unless another trainer may still need a reference."""
    _forget(id(trainer))


def _forget(trainer_id: int) -> None:
    _policy_names.pop(trainer_id, None)
    while _original_loaders and not _policy_names:
        module, loader = _original_loaders.popitem()
        setattr(module, _LOADER, loader)


def _with_twins(loader: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(loader)
    def create_model(model_id: str, *args: Any, **options: Any) -> Any:
        caller: Any = sys._getframe(1).f_locals.get("self")
        if id(caller) in _policy_names and model_id is _policy_names[id(caller)]:
            return frozen_twin(base_model_of(caller.model))
        return loader(model_id, *args, **options)

    return create_model
