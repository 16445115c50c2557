"""The `shardload` logger: one INFO line for each public call, and the seconds of its phases at DEBUG."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from shardload.errors import masked_source, printable
from shardload.ranks.communicator import Communicator, Group, Timeout, together
from shardload.ranks.process import default_group

logger = logging.getLogger("shardload")
_current: ContextVar["Call | None"] = ContextVar("call", default=None)
_WAITING = "waiting for other ranks"


class Call:
    """One public call on one rank. Each moment of it belongs to one phase, the innermost."""

    def __init__(self, name: str, subject: object) -> None:
        """`subject` is a path, an address or an open checkpoint."""
        self._name = name
        self._subject = getattr(subject, "source", subject)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._phase = "the rest"
        self._since = time.perf_counter()
        group = default_group()
        self.rank = 0 if group is None else group.rank()
        self.outcome = ""
        """What the call did, such as the bytes that it read."""

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._switch("")
        subject = os.fsdecode(self._subject) if isinstance(self._subject, str | os.PathLike) else ""
        title = printable(f"{self._name}({masked_source(subject)}) on rank {self.rank}")
        seconds = sum(self._seconds.values())
        for name, spent in self._seconds.items():
            logger.debug("%s: %s took %.3f s", title, name, spent)
        if kind is None:
            logger.info("%s took %.2f s: %s", title, seconds, printable(self.outcome))
        else:
            logger.info("%s ended after %.2f s with %s", title, seconds, kind.__name__)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    @contextmanager
    def together(self, group: Group, timeout: Timeout) -> Iterator[Communicator]:
        """Run a block on every rank, and count its start and its end as waiting for the others."""
        outer = self._phase
        with self.phase(outer if group is None else _WAITING), together(group, timeout) as comm:
            if group is not None:
                self.rank = comm.rank
            with self.phase(outer):
                yield comm

    def _switch(self, phase: str) -> str:
        """Start a phase, and return the one that has ended."""
        now = time.perf_counter()
        ended = self._phase
        self._seconds[ended] += now - self._since
        self._phase, self._since = phase, now
        return ended


@contextmanager
def logged(name: str, subject: object = None) -> Iterator[Call]:
    """Make a block the thread's current call. Within another call, it is part of that one.

    A call that hands control to the user's code, as a generator does, must use a plain `Call`.
    """
    if (outer := _current.get()) is not None:
        yield outer
        return
    with Call(name, subject) as call:
        token = _current.set(call)
        try:
            yield call
        finally:
            _current.reset(token)


def phase(name: str) -> AbstractContextManager[None]:
    """Count a block as a phase of the current call, if there is one."""
    call = _current.get()
    return nullcontext() if call is None else call.phase(name)


def waiting(comm: Communicator) -> AbstractContextManager[None]:
    """Count a block as waiting for other ranks, if there are any."""
    return nullcontext() if comm.size == 1 else phase(_WAITING)
