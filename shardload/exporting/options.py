"""The options of an export, and the checks on their types."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, Literal, NamedTuple

from shardload.choices import Rounding, as_rounding
from shardload.errors import LayoutError, as_count, as_flag
from shardload.sharding.layout import Layout

AUTO: Final = "auto"
GroupSize = int | Literal["auto"] | None
"""None and -1 mean one group a row."""
FILE_BYTES = 5_000_000_000


class ExportOptions(NamedTuple):
    group_size: GroupSize = AUTO
    symmetric: bool = True
    include: Sequence[str] = ()
    ignore: Sequence[str] = ()
    rules: Mapping[str, str] | None = None
    max_file_bytes: int = FILE_BYTES
    search_scales: bool | None = None
    rounding: Rounding = "dithered"
    reports_kept: bool = True

    def checked(self) -> "ExportOptions":
        """Return the same options as plain Python values. Raise for one of the wrong type."""
        if self.symmetric is None:
            raise LayoutError("`symmetric` must be True or False, not None.")
        return ExportOptions(
            _group_size(self.group_size),
            as_flag("symmetric", self.symmetric),
            _globs("include", self.include),
            _globs("ignore", self.ignore),
            None if isinstance(self.rules, Sequence) and not self.rules else Layout(rules=self.rules).rules,
            as_count("max_file_bytes", self.max_file_bytes),
            None if self.search_scales is None else as_flag("search_scales", self.search_scales),
            as_rounding(self.rounding),
            self.reports_kept,
        )


def _group_size(given: object) -> GroupSize:
    if isinstance(given, str) and given == AUTO:
        return AUTO
    size = -1 if given is None else as_count("group_size", given, least=-1)
    if size == 0 or size > 2**31:
        raise LayoutError(f"group_size must be a positive number, or -1 for one group a row, not {size!r}.")
    return None if size == -1 else size


def _globs(name: str, given: object) -> list[str]:
    if given is None:
        return []
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise LayoutError(f"`{name}` takes globs of module names, such as '*.q_proj', not {pattern!r}.")
    return sorted(map(str, patterns))
