"""Printing text and tables. Names come from files, so nothing is read as markup or as terminal codes."""

import json
import math
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shardload.boxes import runs_of
from shardload.errors import listing, printable
from shardload.sharding.layout import Layout, Position

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_UNITS = ("KiB", "MiB", "GiB", "TiB")


def console() -> Console:
    # A log file has no width, and rich would fold the tables to 80 columns.
    width = None if sys.stdout.isatty() else 200
    return Console(width=width, markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    print(printable(text))


def complain(level: str, text: object) -> None:
    with suppress(OSError):  # a warning that nobody reads must not end the work
        print(f"shardload: {level}: {printable(text)}", file=sys.stderr, flush=True)


def show_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def show_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print rows, whose keys are the columns' titles. A column whose title starts with ">" is aligned right."""
    if not rows:
        return
    terminal = console()
    cells = [list(map(printable, row.values())) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    is_cramped = sum(max(width, len(title)) + 2 for title, width in zip(rows[0], widths, strict=True)) > terminal.width
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for key, width in zip(rows[0], widths, strict=True):
        title = key.lstrip(">")
        if is_cramped:  # rich would rather break the values
            title = textwrap.fill(title, max(width, 1), break_long_words=False)
        table.add_column(title, justify="right" if key.startswith(">") else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    terminal.print(table)


def size(nbytes: float) -> str:
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    power = min(int(math.log2(nbytes)) // 10, len(_UNITS))
    return f"{nbytes / 1024**power:.1f} {_UNITS[power - 1]}"


def delivery(dtype: str, packed: bool) -> str:
    return f"packed, with the rest as {dtype}" if packed else f"as {dtype}"


def pattern_of(name: str) -> str:
    return _NUMBER.sub("*", name)


def id_ranges(ids: Iterable[int]) -> str:
    runs = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs_of(ids) if run]
    return ",".join(runs) or "none"


def rank_cells(
    layout: Layout, rank: int, experts: Mapping[str, Sequence[int]], layers: Iterable[int] | None = None
) -> dict[str, object]:
    """Return the first cells of a rank's row: its index along each axis that the layout divides, and what it has."""
    cells: dict[str, object] = {">rank": rank}
    for axis, index in zip(Position._fields, layout.position(rank), strict=True):
        if getattr(layout, axis) > 1:
            cells[f">{axis} rank"] = index
    if layers is not None:
        cells["layers"] = id_ranges(layers)
    first, *others = dict.fromkeys(map(id_ranges, experts.values())) or ["none"]
    cells["experts"] = f"{first} (varies by layer)" if others else first
    return cells


def say_replicated(names: Iterable[str]) -> None:
    if modules := sorted({pattern_of(name.rpartition(".")[0] or name) for name in names}):
        say(f"These are not cut, since no rule says how: {listing(modules)}.")
