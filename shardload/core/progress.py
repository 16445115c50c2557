"""A call's progress: one bar for all ranks, or a callback on each."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator
from shardload.ranks.process import default_rank

Progress = bool | Callable[[int, int], object] | None
"""True draws a bar. A function is called with the work that this rank has done, and its total."""
Advance = Callable[[int], None]

_UPDATE_SECONDS = 0.1


class Meter:
    """Reports one rank's work. `first_draws` says whether the first rank was given True, since all feed its bar."""

    def __init__(self, comm: Communicator, progress: Progress, first_draws: bool) -> None:
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise LayoutError(f"`progress` must be True, False or a function of (done, total), not {progress!r}.")
        self._comm = comm
        self._callback = progress if callable(progress) else None
        # The ranks of a job that each load alone would all draw on one terminal.
        self._has_bar = first_draws and (comm.group is not None or not default_rank())

    @contextmanager
    def counting(self, total: int, label: str = "Loading", unit_bytes: float | None = 1) -> Iterator[Advance]:
        """Yield a function that any thread calls with the work that it has just done. All ranks must enter this."""
        lock = threading.Lock()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            with lock:
                done += amount
                if draw:
                    draw(amount)
                if self._callback and amount:
                    self._callback(done, total)

        with ExitStack() as stack:
            draw = (
                stack.enter_context(_bar(self._comm, total, label, unit_bytes is not None)) if self._has_bar else None
            )
            if self._callback:
                self._callback(0, total)
            yield advance
            advance(total - done)  # an engine need not take every tensor


@contextmanager
def _bar(comm: Communicator, own_total: int, label: str, in_bytes: bool) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    earlier = comm.tally(0)
    total = sum(comm.gather(own_total, int))
    amount = progress.DownloadColumn(binary_units=True) if in_bytes else progress.TaskProgressColumn()
    columns = (label, progress.BarColumn(), amount, progress.TimeElapsedColumn())
    bar = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=comm.rank != 0)
    task = bar.add_task("", total=total)
    unreported = 0
    due = 0.0

    def draw(amount: int) -> None:
        nonlocal unreported, due
        unreported += amount
        if time.monotonic() >= due:
            bar.update(task, completed=comm.tally(unreported) - earlier)
            unreported = 0
            due = time.monotonic() + _UPDATE_SECONDS

    with bar:
        yield draw
        comm.gather(None, None)
        bar.update(task, completed=total)
