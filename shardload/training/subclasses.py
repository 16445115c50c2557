"""Changing what one object of another library does, by a subclass, and checking the private names that this needs."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module

from shardload.errors import ShardloadError


@cache
def subclass_of(original: type, *bases: type) -> type:
    """Return a class that has the original's name and module, since libraries look classes up by those."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    return type(original.__name__, bases, names)


def override(instance: object, overrides: type) -> None:
    """Put `overrides`, a subclass of a library's class, between that class and those that derive from it."""
    if isinstance(instance, overrides):
        return
    original: type = type(instance)
    bases = (overrides,) if issubclass(overrides, original) else (original, overrides)
    instance.__class__ = subclass_of(original, *bases)


def require_names(library: str, owner: object, names: Iterable[str]) -> None:
    """Raise if a private name is gone. To go on without it could lose state, or train on the wrong batches."""
    for name in names:
        if not hasattr(owner, name):
            holder = owner if hasattr(owner, "__name__") else type(owner)
            raise ShardloadError(
                f"{library} {import_module(library).__version__} has no {holder.__name__}."
                f"{name}, which shardload needs for this model. Upgrade shardload, or install an earlier {library}."
            )
