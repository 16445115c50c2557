"""One progress bar for all ranks, which rank 0 draws."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, DownloadColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from shardload.cli.display import console
from shardload.ranks.communicator import Communicator

_UPDATE_SECONDS = 0.1


@contextmanager
def shared_progress(
    comm: Communicator, own_bytes: int, label: str = "Loading", in_bytes: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a function that any thread calls with the bytes that it has just read."""
    total = sum(comm.gather(own_bytes, int))
    columns = (
        label,
        BarColumn(),
        DownloadColumn(binary_units=True) if in_bytes else TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=console(stderr=True), disable=comm.rank != 0)
    task, lock = bar.add_task("", total=total), threading.Lock()
    unreported, due = 0, 0.0

    def advance(nbytes: int) -> None:
        nonlocal unreported, due
        with lock:
            unreported += nbytes
            if time.monotonic() >= due:
                bar.update(task, completed=comm.tally(unreported))
                unreported, due = 0, time.monotonic() + _UPDATE_SECONDS

    with bar:
        yield advance
        comm.gather(None, None)
        bar.update(task, completed=total)
