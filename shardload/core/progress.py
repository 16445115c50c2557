"""A call's progress: one display for all ranks, or a callback on each."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta

from shardload.errors import LayoutError
from shardload.ranks.background import Background
from shardload.ranks.communicator import Communicator
from shardload.ranks.process import default_rank

Progress = bool | Callable[[int, int], object] | None
"""True shows it on standard error. A function is called with the work that this rank has done, and its total."""
Advance = Callable[[int], None]

_UPDATE_SECONDS = 0.1
_FIRST_LINE_SECONDS, _MOST_SECONDS_BETWEEN_LINES = 5.0, 60.0
_STOP_SECONDS = 1.0


class Meter:
    """Reports one rank's work. `first_draws` says whether the first rank was given True, since all feed its display.

    A call that goes over its work in several `passes` counts each in a block of its own. A callback sees their sum.
    """

    def __init__(self, comm: Communicator, progress: Progress, first_draws: bool, passes: int = 1) -> None:
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise LayoutError(f"`progress` must be True, False or a function of (done, total), not {progress!r}.")
        self._comm = comm
        self._callback = progress if callable(progress) else None
        # The ranks of a job that each load alone would all draw on one terminal.
        self._is_shown = first_draws and (comm.group is not None or not default_rank())
        self._passes, self._passes_done = passes, 0

    @classmethod
    def among(cls, comm: Communicator, progress: Progress, passes: int = 1) -> "Meter":
        """Every rank must call this."""
        return cls(comm, progress, comm.gather(progress is True, bool)[0], passes)

    @contextmanager
    def counting(self, total: int, label: str = "Loading", unit_bytes: float | None = 1) -> Iterator[Advance]:
        """Yield a function that any thread calls with the work that it has just done. All ranks must enter this.

        The display has `unit_bytes` for each unit of work, or with None a percentage.
        """
        lock = threading.Lock()
        done = 0
        earlier, overall = self._passes_done * total, self._passes * total
        scale = 1 if unit_bytes is None else unit_bytes

        def advance(amount: int) -> None:
            nonlocal done
            with lock:
                done += amount
                if self._callback and amount:
                    self._callback(earlier + done, overall)

        showing: AbstractContextManager[None] = nullcontext()
        if self._is_shown:
            in_bytes = unit_bytes is not None
            showing = _showing(self._comm, label, in_bytes, round(total * scale), lambda: round(done * scale))
        with showing:
            if self._callback and not self._passes_done:
                self._callback(0, overall)
            yield advance
            advance(total - done)  # an engine need not take every tensor
        self._passes_done = (self._passes_done + 1) % self._passes


@contextmanager
def _showing(
    comm: Communicator, label: str, in_bytes: bool, own_total: int, own_done: Callable[[], int]
) -> Iterator[None]:
    """A thread on each rank reports its count, so the display moves also while the first rank waits for others."""
    earlier = comm.tally(0)
    total = sum(comm.gather(own_total, int))
    display = _ProgressDisplay(label, total, in_bytes) if comm.rank == 0 else None
    has_ended = threading.Event()

    def report() -> None:
        reported = 0
        while not has_ended.wait(_UPDATE_SECONDS):
            done = own_done()
            done_by_all = comm.tally(done - reported) - earlier
            reported = done
            if display:
                display.update(done_by_all)

    reporter = Background("progress", report)  # if it meets a failed rank, so does the call
    is_complete = False
    try:
        reporter.start()
        yield
        comm.gather(None, None)
        is_complete = True
    finally:
        has_ended.set()
        reporter.wait(_STOP_SECONDS)
        if display:
            display.close(is_complete)


class _ProgressDisplay:
    """A bar on a terminal. A log gets plain lines, and so does torchrun, whose other ranks would write over a bar."""

    def __init__(self, label: str, total: int, in_bytes: bool) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._has_bar = (console.is_interactive or console.is_jupyter) and "TORCHELASTIC_RUN_ID" not in os.environ
        self._label, self._total = label, total
        self._amount = progress.DownloadColumn(binary_units=True) if in_bytes else progress.TaskProgressColumn()
        columns = (label, progress.BarColumn(), self._amount, "{task.description}")
        self._bar = progress.Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total)
        self._started, self._next_line = time.monotonic(), _FIRST_LINE_SECONDS
        if self._has_bar:
            self._bar.start()

    def update(self, done: int) -> None:
        seconds = time.monotonic() - self._started
        is_under_way = 0 < done < self._total
        timing = f"{_clock(seconds * (self._total / done - 1))} left" if is_under_way else f"{_clock(seconds)} so far"
        self._bar.update(self._task, completed=done, description=timing, refresh=self._has_bar)
        if not self._has_bar and seconds >= self._next_line:
            self._print(f", {timing}")
            self._next_line = seconds + min(seconds, _MOST_SECONDS_BETWEEN_LINES)

    def close(self, is_complete: bool) -> None:
        timing = f"in {_clock(time.monotonic() - self._started)}"
        if is_complete:
            self._bar.update(self._task, completed=self._total, description=timing)
        if self._has_bar:
            self._bar.stop()
        elif is_complete:
            self._print(f" {timing}")

    def _print(self, ending: str) -> None:
        amount = self._amount.render(self._bar.tasks[0]).plain.strip()
        with suppress(OSError):  # the work goes on if the log's reader has gone
            print(f"{self._label}: {amount}{ending}\n", end="", file=sys.stderr, flush=True)  # one write is never torn


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
