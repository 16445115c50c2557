"""Running work on a thread, where no signal interrupts it and the caller can abandon it."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic

from shardload.errors import Result


class Background(Generic[Result]):
    """Calls a function on a daemon thread, and keeps what it returns or raises.

    It keeps its own state, since Ctrl-C within `Thread.join` can mark a running thread as stopped.
    """

    def __init__(self, name: str, function: Callable[[], Result]) -> None:
        self._thread = threading.Thread(target=self._run, args=(function,), name=f"shardload-{name}", daemon=True)
        self._ended = queue.SimpleQueue[None]()
        self._error: BaseException | None = None
        self.running = False

    def start(self) -> None:
        self.running = True
        self._thread.start()

    def wait(self, seconds: float) -> None:
        """Wait for the thread to end, or for this long."""
        if self._thread is threading.current_thread():  # the garbage collector may close a generator on any thread
            return
        if self.running:
            with suppress(queue.Empty):
                self._ended.get(timeout=seconds)
        if not self.running and self._thread.is_alive():
            self._thread.join()

    async def ended(self, seconds: float = math.inf) -> None:
        """Do as `wait` does, without blocking the event loop."""
        deadline = time.monotonic() + seconds
        pause = 1e-3
        while self.running and time.monotonic() < deadline:
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, 0.05)
        self.wait(0)

    def result(self) -> Result:
        """Return or raise what the function did. It must have ended."""
        self.wait(0)
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, function: Callable[[], Result]) -> None:
        try:
            self._result = function()
        except BaseException as error:
            self._error = error
        self.running = False
        self._ended.put(None)
