"""The errors that shardload raises on purpose, and the helpers that word and raise them."""

import operator
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A path that was made of a URL has lost one of its slashes.
_SCHEME = r"([A-Za-z][A-Za-z0-9+]+:/{1,2})"
_URL = re.compile(rf"{_SCHEME}(.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(rf"(?<![A-Za-z0-9+]){_SCHEME}(\S*[^\s'\"),.:;])")
# In Azure's addresses, what looks like a user is the container.
_AZURE_CONTAINER = re.compile(r"(?i)(?:az|abfss?):/+[\w$.%-]+@[^:@/]*(?:/|$)")


class ShardloadError(Exception):
    """The base of all of shardload's errors. A message holds no URL's secret, and no code for a terminal."""

    def __init__(self, message: object = "") -> None:
        super().__init__(printable(masked(str(message))))


class CheckpointError(ShardloadError):
    """The checkpoint is missing, damaged, inconsistent, or in a format that cannot be read correctly."""


class LayoutError(ShardloadError):
    """The layout, box, dtype or destination that was asked for does not suit the checkpoint."""


class RankError(ShardloadError):
    """Another rank of the group failed, was lost or never came. `rank` says which, if that is known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join items for a message, cut short so that a thousand names do not bury the advice after them."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def with_note(error: BaseException, note: str) -> BaseException:
    """Add a sentence to the message of one of our errors, or as a note to any other."""
    if not isinstance(error, ShardloadError):
        error.add_note(note)
    elif note not in str(error):
        error.args = (f"{error} {note}",)
    return error


def warn(message: str, stacklevel: int = 1) -> None:
    """Give a warning that is as safe to show as an error."""
    warnings.warn(printable(masked(message)), stacklevel=stacklevel + 1)


def printable(text: object) -> str:
    """Return text with its control characters spelt out, since names from files must not drive a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def masked(text: str) -> str:
    """Return text without the password and the query of any URL in it."""
    return _URL_IN_TEXT.sub(_without_credentials, text)


def masked_source(source: str) -> str:
    """Return the name of a source without its secrets. Unlike in a text, those may have spaces and quotes."""
    url = _URL.fullmatch(source)
    return _without_credentials(url) if url else source


def _without_credentials(url: re.Match[str]) -> str:
    """A password may hold any character, so all is dropped that could be either part of one or part of a query."""
    scheme, address = url.groups()
    host = address.partition("/")[0]
    start = address.rfind("@") + 1 if ":" in host else host.rfind("@") + 1
    if _AZURE_CONTAINER.match(url[0]):
        start = 0
    stop = len(re.split("[?#]", address)[0])
    return scheme + address[start:stop]


def without_secrets(text: str, secrets: Iterable[object] = ()) -> str:
    """Return a client's error on one line, without the given secrets and those of any URL."""
    for secret in secrets:
        if isinstance(secret, str) and len(secret) > 5:
            text = text.replace(secret, "...")
    return " ".join(re.sub(r"\?[^\s'\")]+", "", masked(text)).split())


def as_flag(name: str, value: object) -> bool:
    """Return a bool, 0, 1 or None as a bool. Anything else is refused, since "false" would count as true."""
    import numpy as np  # here, so that `shardload --help` does not wait for it

    if value is None or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        return bool(value)
    raise LayoutError(f"`{name}` must be True or False, not {value!r}.")


def as_count(what: str, value: Any, least: int = 1) -> int:
    """Return an integer of any type, such as NumPy's, as an int. Refuse a bool, and anything below `least`."""
    with suppress(TypeError):
        if not isinstance(value, bool) and (count := operator.index(value)) >= least:
            return count
    raise LayoutError(f"{what} must be a whole number of at least {least}, not {value!r}.")


class Problems:
    """Raises the first problem, as a load needs, or with `collect` lists them all, for `shardload check`."""

    def __init__(self, collect: bool = False) -> None:
        self._collect = collect
        self.found: list[str] = []

    def attempt(
        self, step: Callable[Arguments, Result], *args: Arguments.args, **options: Arguments.kwargs
    ) -> Result | None:
        try:
            return step(*args, **options)
        except (CheckpointError, LayoutError) as error:
            if not self._collect:
                raise
            self.found.append(str(error))
            return None
