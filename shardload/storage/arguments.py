"""Checks on the flags and paths that callers pass."""

import os
from pathlib import Path

import numpy as np

from shardload.errors import LayoutError, without_secrets


def as_flag(name: str, value: object) -> bool:
    """Return a bool, 0, 1 or None as a bool. Anything else is refused, since "false" would count as true."""
    if value is None or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        return bool(value)
    raise LayoutError(f"`{name}` must be True or False, not {value!r}.")


def as_destination(destination: object) -> Path:
    """Return the absolute path of a folder to write, with its links resolved."""
    name = os.fsdecode(destination) if isinstance(destination, str | os.PathLike) else ""
    if "://" in name:
        raise LayoutError(f"`destination` must be a local folder, not {without_secrets(name)}. Write it, then upload.")
    if not name or "\0" in name:
        raise LayoutError(f"`destination` must be the path of a folder, not {destination!r}.")
    try:
        return Path(os.path.realpath(os.path.expanduser(name)))
    except FileNotFoundError:
        raise LayoutError(
            f"`destination` is {name}, which is relative to a working folder that has been deleted. Give an absolute "
            "path."
        ) from None
