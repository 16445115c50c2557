"""Changing what one object of another library does, by a subclass."""

from functools import cache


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
