"""The options of an export, and the checks on them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shardload.errors import LayoutError
from shardload.planning.layout import Layout
from shardload.storage.arguments import as_flag

FILE_BYTES = 5_000_000_000


class Choices(NamedTuple):
    group_size: int | None = 128
    symmetric: bool = True
    include: Sequence[str] = ()
    ignore: Sequence[str] = ()
    rules: Mapping[str, str] | None = None
    max_file_bytes: int = FILE_BYTES

    def checked(self) -> "Choices":
        """Return the same choices as plain Python values. Raise for one of the wrong type."""
        file_bytes = _integer("max_file_bytes", self.max_file_bytes)
        if file_bytes < 1:
            raise LayoutError(f"max_file_bytes must be a positive number of bytes, not {file_bytes}.")
        if self.symmetric is None:
            raise LayoutError("`symmetric` must be True or False, not None.")
        return Choices(
            None if self.group_size is None else _integer("group_size", self.group_size),
            as_flag("symmetric", self.symmetric),
            _globs("include", self.include),
            _globs("ignore", self.ignore),
            None if isinstance(self.rules, Sequence) and not self.rules else Layout(rules=self.rules).rules,
            file_bytes,
        )


def _integer(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise LayoutError(f"{name} must be a whole number, not {value!r}.")


def _globs(name: str, given: object) -> list[str]:
    if given is None:
        return []
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise LayoutError(f"`{name}` takes globs of module names, such as '*.q_proj', not {pattern!r}.")
    return sorted(map(str, patterns))
