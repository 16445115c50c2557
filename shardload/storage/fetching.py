"""Reading many byte ranges at once. Remote ones are concurrent, bounded, retried, and can be given up at any time."""

import asyncio
import atexit
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from itertools import groupby
from queue import Empty, SimpleQueue
from typing import Any, Self

from shardload.errors import CheckpointError, Result
from shardload.storage.files import File

REQUESTS_AT_ONCE = 32
REQUEST_BYTES = 4 << 20
ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.1
_CHECK_SECONDS = 0.1
_EXIT_SECONDS = 2
_GIVEN_UP = "The read was given up."

Read = tuple[File, int, memoryview]


class Retry(Exception):
    """A request failed in a way that may pass. The text holds no secret."""

    def __init__(self, reason: str, after_seconds: float = 0) -> None:
        super().__init__(reason)
        self.after_seconds = after_seconds


def check_length(received: int, wanted: int) -> None:
    if received != wanted:
        raise Retry(f"a reply had {received} bytes, not {wanted}")


class Connections(AsyncExitStack):
    """What the requests of one `Fetcher` share."""

    def __init__(self) -> None:
        super().__init__()
        self.client: Any = None
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._shared: dict[str, asyncio.Task[Any]] = {}
        self._successes = 0

    async def persistently(self, path: str, request: Callable[[], Awaitable[Result]], verb: str = "fetched") -> Result:
        """Retry a request, with each attempt counted among the `REQUESTS_AT_ONCE`."""

        async def in_turn() -> Result:
            async with self._slots:
                return await request()

        return await self.retrying(path, in_turn, verb=verb)

    async def retrying(
        self, path: str, request: Callable[[], Awaitable[Result]], retry: bool = True, verb: str = "fetched"
    ) -> Result:
        """Repeat a request that raises `Retry`. A rate limit costs no attempt while other requests get through."""
        attempts = ATTEMPTS if retry else 1
        failures = 0
        successes = self._successes
        while True:
            try:
                result = await request()
            except Retry as failure:
                reason = str(failure)
                wait_seconds = failure.after_seconds
            else:
                self._successes += 1
                return result
            pause = wait_seconds + FIRST_PAUSE_SECONDS * 2**failures * random.uniform(0.5, 1.5)
            is_only_throttled = retry and wait_seconds and successes != self._successes
            if not is_only_throttled:
                failures += 1
            if failures == attempts:
                tries = f" in {attempts} attempts" if attempts > 1 else ""
                raise CheckpointError(
                    f"{path} could not be {verb}{tries}: {reason}. "
                    "Check the address, the network and the server, and try again."
                )
            successes = self._successes
            await asyncio.sleep(pause)

    async def once(self, key: str, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Run `work`, or join the run that is under way for the same key."""
        if key not in self._shared or self._shared[key].done():
            self._shared[key] = asyncio.create_task(work())
        result: Result = await self._shared[key]
        return result


class RemoteFile(File):
    visible = is_remote = True

    @property
    def distant(self) -> bool:
        return True

    async def fetch(self, connections: Connections, offset: int, buffer: memoryview) -> None:
        """Make one attempt to fill the buffer."""
        raise TypeError(f"{type(self).__name__} has no way to fetch.")


class Fetcher:
    """Runs reads on a thread, which starts with the first remote or background one and never holds up the exit.

    `check` is called while waiting, and may raise.
    """

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        self._check = check
        self._process = os.getpid()
        # The lock is reentrant, since the garbage collector may close an abandoned read on any thread.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._finished: dict[Future[Any], SimpleQueue[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read(self, reads: Sequence[Read]) -> None:
        """Fill each buffer from its file and offset. Any thread may call this."""
        if any(isinstance(file, RemoteFile) for file, _, _ in reads):
            self.result(self.start(reads))
        else:
            _read_locally(reads)

    def start(self, reads: Sequence[Read]) -> Future[Any]:
        local = [read for read in reads if not isinstance(read[0], RemoteFile)]

        async def read_all(connections: Connections) -> None:
            work: list[Awaitable[None]] = []
            for file, offset, buffer in reads:
                if isinstance(file, RemoteFile):
                    for start in range(0, len(buffer), REQUEST_BYTES):
                        work.append(_fetch(connections, file, offset + start, buffer[start : start + REQUEST_BYTES]))
            if local:
                work.append(asyncio.to_thread(_read_locally, local))
            await asyncio.gather(*work)

        return self.submit(read_all)

    def chunks(self, file: File) -> Iterator[memoryview]:
        """Yield a whole file in order. A remote file's next chunks are fetched meanwhile."""
        ahead: deque[tuple[Future[Any], memoryview]] = deque()
        for start in range(0, file.size, REQUEST_BYTES):
            buffer = memoryview(bytearray(min(REQUEST_BYTES, file.size - start)))
            if not isinstance(file, RemoteFile):
                file.read_into([(start, buffer)])
                yield buffer
                continue
            ahead.append((self.start([(file, start, buffer)]), buffer))
            is_last = start + len(buffer) == file.size
            while ahead and (is_last or len(ahead) >= REQUESTS_AT_ONCE):
                reading, chunk = ahead.popleft()
                self.result(reading)
                yield chunk

    def submit(self, work: Callable[[Connections], Coroutine[Any, Any, Result]]) -> Future[Result]:
        """Start some work. Wait for it only with `result`."""
        future: Future[Result] = Future()
        finished = self._finished[future] = SimpleQueue()

        async def run() -> None:
            try:
                future.set_result(await work(self._connections))
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else CheckpointError(_GIVEN_UP))
            finished.put(None)

        self._check_usable()  # before the lock too, which a fork may have copied while it was held
        with self._lock:
            self._check_usable()
            if self._thread is None:
                self._start_thread()
            asyncio.run_coroutine_threadsafe(run(), self._loop)
        return future

    def result(self, future: Future[Result]) -> Result:
        # Ctrl-C within a future's own wait can leave its lock held, and the thread would then never end.
        while future in self._finished:
            self._check()
            try:
                self._finished[future].get(timeout=_CHECK_SECONDS)
                del self._finished[future]
            except Empty:
                self._check_usable()
        return future.result()

    def close(self, seconds: float | None = None) -> None:
        """Cancel whatever is under way, and wait for the thread to end."""
        if self._process != os.getpid():
            return
        with self._lock:
            if self._thread is not None and not self._closed:
                self._loop.call_soon_threadsafe(self._over.set)
            self._closed = True
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(seconds)

    def _start_thread(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._connections = Connections()
        self._over = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="shardload-fetcher", daemon=True)
        _running.add(self)
        self._thread.start()

    def _check_usable(self) -> None:
        if self._process != os.getpid():
            raise CheckpointError("This read began before a fork, so only the parent can finish it. Start it again.")
        if self._closed:
            raise CheckpointError(_GIVEN_UP)

    def _serve(self) -> None:
        async def until_closed() -> None:
            async with self._connections:
                await self._over.wait()
                others = asyncio.all_tasks() - {asyncio.current_task()}
                for task in others:
                    task.cancel()
                await asyncio.gather(*others, return_exceptions=True)

        try:
            self._runner.run(until_closed())
        finally:
            with suppress(RuntimeError):  # closing starts a thread, which an exiting Python refuses
                self._runner.close()
            _running.discard(self)


_running: set[Fetcher] = set()


@atexit.register
def _close_abandoned() -> None:
    """Cancel unfinished reads, since a reply that arrived while Python is torn down could crash the process."""
    for fetcher in list(_running):
        fetcher.close(_EXIT_SECONDS)


def read_whole(files: Iterable[File]) -> list[bytes]:
    return read_ranges((file, 0, file.size) for file in files)


def read_ranges(ranges: Iterable[tuple[File, int, int]], check: Callable[[], None] = lambda: None) -> list[bytes]:
    """Return the bytes of each (file, offset, count)."""
    reads = [(file, offset, memoryview(bytearray(count))) for file, offset, count in ranges]
    with Fetcher(check) as fetcher:
        fetcher.read(reads)
    return [bytes(buffer) for _, _, buffer in reads]


def _read_locally(reads: Sequence[Read]) -> None:
    for file, in_file in groupby(reads, key=lambda read: read[0]):
        file.read_into([read[1:] for read in in_file])


async def _fetch(connections: Connections, file: RemoteFile, offset: int, buffer: memoryview) -> None:
    await connections.persistently(file.path, lambda: file.fetch(connections, offset, buffer))
