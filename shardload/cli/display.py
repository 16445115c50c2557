"""Printing text and tables. Names come from files, so nothing is read as markup or as terminal codes."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shardload.boxes import runs_of
from shardload.errors import listing, printable

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def console(stderr: bool = False) -> Console:
    # A log file has no width, and rich would fold the tables to 80 columns.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    print(printable(text))


def complain(level: str, text: object) -> None:
    print(f"shardload: {level}: {printable(text)}", file=sys.stderr, flush=True)


def show_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A column whose title starts with ">" is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in columns:
        table.add_column(title.lstrip(">"), justify="right" if title[0] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def size(nbytes: float) -> str:
    power = next(power for power in range(5) if nbytes < 1024 ** (power + 1) or power == 4)
    return f"{nbytes / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def pattern_of(name: str) -> str:
    return _NUMBER.sub("*", name)


def id_ranges(ids: Iterable[int]) -> str:
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs_of(ids) if run) or "none"


def expert_summary(experts: Mapping[str, Sequence[int]]) -> str:
    distinct = list(dict.fromkeys(map(id_ranges, experts.values())))
    return f"{distinct[0]} (varies by layer)" if len(distinct) > 1 else "".join(distinct) or "none"


def say_replicated(names: Iterable[str]) -> None:
    if modules := sorted({pattern_of(name.rpartition(".")[0] or name) for name in names}):
        say(f"Replicated, because no rule covers them: {listing(modules)}.")
