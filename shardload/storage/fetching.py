"""Reading many byte ranges at once. Remote ones are concurrent, bounded, retried, and can be given up at any time."""

import asyncio
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack
from itertools import groupby
from types import TracebackType
from typing import Any, Self, TypeVar

from shardload.errors import CheckpointError
from shardload.storage.files import File

REQUESTS_AT_ONCE = 32
REQUEST_BYTES = 4 << 20
ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.1
_CHECK_SECONDS = 0.1

Result = TypeVar("Result")
Read = tuple[File, int, memoryview]


class Retry(Exception):
    """A request failed in a way that may pass. The text holds no secret."""

    def __init__(self, reason: str, after_seconds: float = 0) -> None:
        super().__init__(reason)
        self.after_seconds = after_seconds


class Connections(AsyncExitStack):
    """What the requests of one `Fetcher` share."""

    def __init__(self) -> None:
        super().__init__()
        self.client: Any = None
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)

    async def persistently(self, path: str, request: Callable[[], Awaitable[Result]]) -> Result:
        for attempt in range(ATTEMPTS):
            try:
                async with self._slots:
                    return await request()
            except Retry as failure:
                reason, pause = str(failure), FIRST_PAUSE_SECONDS * 2**attempt * random.uniform(0.5, 1.5)
                pause = max(pause, failure.after_seconds)
            await asyncio.sleep(pause if attempt < ATTEMPTS - 1 else 0)
        raise CheckpointError(
            f"{path} could not be fetched in {ATTEMPTS} attempts: {reason}. Check the address, the network and the "
            "server, and try again."
        )


class RemoteFile(File):
    visible = True

    @property
    def distant(self) -> bool:
        return True

    async def fetch(self, connections: Connections, offset: int, buffer: memoryview) -> None:
        """One attempt to fill the buffer."""
        raise TypeError(f"{type(self).__name__} has no way to fetch.")


class Fetcher:
    """Its thread starts with the first remote or background read. `check` is called while waiting, and may raise."""

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        self._check, self._lock = check, threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def read(self, reads: Sequence[Read]) -> None:
        """From any thread."""
        if any(isinstance(file, RemoteFile) for file, _, _ in reads):
            self.result(self.start(reads))
        else:
            _read_locally(reads)

    def start(self, reads: Sequence[Read]) -> Future[Any]:
        local = [read for read in reads if not isinstance(read[0], RemoteFile)]

        async def read_all(connections: Connections) -> None:
            remote = (
                _fetch(connections, file, offset + start, buffer[start : start + REQUEST_BYTES])
                for file, offset, buffer in reads
                if isinstance(file, RemoteFile)
                for start in range(0, len(buffer), REQUEST_BYTES)
            )
            await asyncio.gather(*remote, *([asyncio.to_thread(_read_locally, local)] if local else []))

        return self.submit(read_all)

    def submit(self, work: Callable[[Connections], Coroutine[Any, Any, Result]]) -> Future[Result]:
        with self._lock:
            if self._closed:
                raise CheckpointError("The read was given up.")
            if self._thread is None:
                self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                self._loop, self._connections, self._over = self._runner.get_loop(), Connections(), asyncio.Event()
                self._thread = threading.Thread(target=self._serve, name="shardload-fetcher")
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(work(self._connections), self._loop)

    def result(self, future: Future[Result]) -> Result:
        while not future.done():
            self._check()
            wait([future], _CHECK_SECONDS)
        return future.result()

    def close(self) -> None:
        """Cancels whatever is under way."""
        with self._lock:
            if self._thread is not None and not self._closed:
                self._loop.call_soon_threadsafe(self._over.set)
            self._closed = True
        if self._thread is not None:
            self._thread.join()

    def _serve(self) -> None:
        async def until_closed() -> None:
            async with self._connections:
                await self._over.wait()
                others = asyncio.all_tasks() - {asyncio.current_task()}
                for task in others:
                    task.cancel()
                await asyncio.gather(*others, return_exceptions=True)

        with self._runner:
            self._runner.run(until_closed())


def read_ranges(ranges: Iterable[tuple[File, int, int]], check: Callable[[], None] = lambda: None) -> list[bytes]:
    """The bytes of each (file, offset, count)."""
    reads = [(file, offset, memoryview(bytearray(count))) for file, offset, count in ranges]
    with Fetcher(check) as fetcher:
        fetcher.read(reads)
    return [bytes(buffer) for _, _, buffer in reads]


def _read_locally(reads: Sequence[Read]) -> None:
    for file, in_file in groupby(reads, key=lambda read: read[0]):
        file.read_into([read[1:] for read in in_file])


async def _fetch(connections: Connections, file: RemoteFile, offset: int, buffer: memoryview) -> None:
    await connections.persistently(file.path, lambda: file.fetch(connections, offset, buffer))
