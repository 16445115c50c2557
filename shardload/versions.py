"""Checks for the libraries that only some features need. An engine's environment may lack them, or pin old ones."""

import re
from importlib import import_module

from shardload.errors import ShardloadError

# A test holds these against pyproject.toml.
OLDEST = {"accelerate": "1.15", "compressed-tensors": "0.17", "transformers": "5.5.3"}


class _MissingLibrary(ShardloadError, ImportError):
    """Programs that catch an ImportError for a missing library keep working."""


def require(
    library: str, feature: str, oldest: str | None = None, error: type[ShardloadError] = _MissingLibrary
) -> None:
    """Raise unless the library imports, and is at least `oldest`. By default that is the oldest that is admitted."""
    oldest = oldest or OLDEST[library]
    try:
        if has_version(library, oldest):
            return
        found = f"{_version_of(library)} is installed"
    except ImportError as cause:
        found = f"it cannot be imported ({cause})"
    raise error(f"{feature} needs {library} {oldest} or later, but {found}. Run: pip install '{library}>={oldest}'")


def has_version(library: str, oldest: str) -> bool:
    """Return whether the library is at least that version. This imports it."""
    return release_of(_version_of(library)) >= release_of(oldest)


def release_of(version: str) -> tuple[int, ...]:
    """Return a version's leading numbers, such as (5, 25, 0) for "5.25.0.dev0". Other text gives ()."""
    match = re.match(r"v?(\d{1,9}(?:\.\d{1,9})*)", version)
    return tuple(map(int, match[1].split("."))) if match else ()


def _version_of(library: str) -> str:
    return str(import_module(library.replace("-", "_")).__version__)
