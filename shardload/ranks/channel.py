"""One rank's end of the control channel, on which the ranks of a call meet and fail together.

A thread owns the connection to rank 0's coordinator. So a signal never tears a message, and a failure is heard while
the caller is busy. There is no heartbeat to miss: the kernel ends the connection of a process that has died.
"""

import asyncio
import queue
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import torch.distributed as dist

from shardload.errors import RankError, Result, ShardloadError
from shardload.ranks import wire
from shardload.ranks.background import Background
from shardload.ranks.coordinator import Coordinator
from shardload.ranks.rendezvous import Connection, FirstRankSearch, join
from shardload.ranks.wire import GRACE_SECONDS, Arrive, Failed, Go, Ping, Pong, Tally, TimedOut

_ISSUE_SECONDS = 10.0  # after a failure, for a collective that first has to connect its ranks
_FINISH_SECONDS = 0.5  # after a failure, for a collective that is under way
_CLOSE_SECONDS = 5 * GRACE_SECONDS  # more than the channel's own waits add up to
_FIRST_POLL_SECONDS = 5e-5
_LONGEST_POLL_SECONDS = 5e-3
_SIGNAL_SECONDS = 0.1


class Channel:
    """Call `open`, then the same meetings on every rank, and in any case `close`."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self._rank = group.rank()
        self._size = group.size()
        self.timeout = timeout
        self._store = group.get_group_store()
        self._search = FirstRankSearch(self._store, self._rank)
        self._coordinator: Coordinator | None = None
        self._loop = asyncio.SelectorEventLoop()
        self._thread = Background("channel", self._run)
        self._outbox = asyncio.Queue[wire.ControlMessage]()
        self._closing = asyncio.Event()
        self._wakeups = queue.SimpleQueue[None]()  # unlike an Event, it survives a KeyboardInterrupt at any point
        self._verdicts = deque[Go]()
        self._failure: Failed | None = None
        self._pending: Background[Any] | None = None
        self.first_host = ""
        self._step = ""
        """That of the current meeting, or else of the last."""
        self._connected = self._finished = self._unanswered = False
        self._is_waiting = self._awaits_pong = self._at_rest = False

    def open(self) -> None:
        self._thread.start()
        self.meet("the start of a call")

    def meet(self, step: str, payload: bytes = b"") -> list[bytes]:
        """Return every rank's payload, once all are at this step. Raise if one fails, is lost or is too late."""
        if self._step == wire.RESTING and step != wire.WAKING:
            # A rank's link may have gone down since it arrived. Only a second meeting shows that all are there.
            self.meet(wire.WAKING)
        self.check()
        self._step = step
        self._send(Arrive(step, payload))
        if not self._await_verdict(self.timeout):
            self._give_up()
        if not self._verdicts:
            self.check()
        return self._verdicts.popleft().payloads

    def rest(self) -> None:
        """Meet, and let the network be down for any time until all ranks have met again.

        A process that dies meanwhile is still noticed at once. A vanished host only makes the next meeting time out.
        """
        self.meet(wire.RESTING)

    def issue(self, step: str, collective: Callable[[], Result]) -> Result:
        """Meet, then call `collective`. It is called on every rank or on none, whatever happens to the callers."""
        self._pending = pending = Background("collective", collective)
        self.meet(step)
        self.wait_until(lambda: not pending.running, pending.wait)
        self._pending = None
        return pending.result()

    def wait_until(self, done: Callable[[], bool], sleep: Callable[[float], object] = time.sleep) -> None:
        """Poll a collective, so that Ctrl-C, a failure or the time-out still ends the wait."""
        deadline = time.monotonic() + self.timeout
        pause = _FIRST_POLL_SECONDS
        self._is_waiting = True
        try:
            while not done():
                if self._failure:
                    # The other rank may have failed on this collective's result. This rank should see that result too.
                    deadline = min(deadline, time.monotonic() + _FINISH_SECONDS)
                if time.monotonic() > deadline:
                    self.check()
                    self._give_up()
                    self.check()
                sleep(pause)
                pause = min(pause * 1.3, _LONGEST_POLL_SECONDS)
        finally:
            self._is_waiting = False

    def check(self, patience: float = 0.0) -> None:
        """Raise if the call has failed, or does within `patience` seconds."""
        if patience:
            self._awaits_pong = True
            self._send(Ping())
            # A rank that gives up on a stopped rank 0 can tell no other. They only see its connections end.
            if not self._await_verdict(patience) and self._awaits_pong and self._rank:
                self._unanswered = True
                self._fail(wire.silent([0]))
        if failure := self._failure:
            raise RankError(failure.message, failure.rank)

    def tally(self, amount: int) -> int:
        """Add to the coordinator's count. Return it on rank 0, and 0 elsewhere."""
        self.check()
        self._send(Tally(amount))
        return self._coordinator.total if self._coordinator else 0

    @property
    def is_local(self) -> bool:
        """On rank 0, whether all ranks have reached it over loopback."""
        return self._coordinator is not None and self._coordinator.advertisement.address.is_local

    def close(self, error: BaseException | None = None) -> None:
        """Tell the others of `error`, and issue any collective that they count on."""
        if sys.is_finalizing():  # an abandoned generator is being closed, and daemon threads no longer run
            return
        self._in_loop(self._leave, None if error is None else self._describe(error))
        self._thread.wait(_CLOSE_SECONDS)
        if self._pending is not None and not self._unanswered:
            self._pending.wait(_ISSUE_SECONDS)

    def _await_verdict(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (self._failure or self._verdicts):
            if (left := deadline - time.monotonic()) <= 0:
                return False
            with suppress(queue.Empty):
                self._wakeups.get(timeout=min(left, _SIGNAL_SECONDS))
        return True

    def _give_up(self) -> None:
        """Ask the coordinator who is missing. If it does not answer, that is rank 0."""
        self._send(TimedOut(self.timeout))
        if self._rank and not self._connected:
            self._unanswered = True
            self._fail(Failed(wire.late([0], self.timeout).message + self._search.obstacle, 0))
        elif not self._await_verdict(wire.ANSWER_SECONDS + GRACE_SECONDS):
            self._unanswered = True
            self._fail(wire.silent([0], self.timeout))

    def _describe(self, error: BaseException) -> Failed:
        if isinstance(error, RankError):
            return Failed(str(error), error.rank)
        if isinstance(error, GeneratorExit):
            reason = "it stopped iterating before the end."
        else:
            reason = str(error) if isinstance(error, ShardloadError) else f"{type(error).__name__}: {error}"
        reason = reason.encode(errors="backslashreplace").decode().removesuffix(": ")
        return Failed(f"Rank {self._rank} failed: {reason}", self._rank)

    def _fail(self, failure: Failed) -> None:
        self._failure = self._failure or failure
        self._wakeups.put(None)

    def _send(self, message: wire.ControlMessage) -> None:
        self._in_loop(self._outbox.put_nowait, message)

    def _in_loop(self, function: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the channel has closed
            self._loop.call_soon_threadsafe(function, *args)

    # The rest runs on the channel's thread.

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    def _leave(self, failure: Failed | None) -> None:
        self._finished = failure is None
        if failure is not None:
            self._outbox.put_nowait(failure)
        self._closing.set()

    async def _serve(self) -> None:
        async with AsyncExitStack() as cleanup:
            talking = asyncio.create_task(self._talk(cleanup))
            talking.add_done_callback(lambda _: self._closing.set())
            await self._closing.wait()
            if not (self._finished or self._unanswered):
                # Stay for the coordinator's receipt. A go may come before it, and with that a collective to issue.
                await asyncio.wait([talking], timeout=GRACE_SECONDS)
                self._unanswered |= not talking.done()
            talking.cancel()
            await asyncio.wait([talking])

    async def _talk(self, cleanup: AsyncExitStack) -> None:
        try:
            reader, writer = await (self._search.connect() if self._rank else self._host(cleanup))
        except Exception as error:
            return self._fail(_unreachable(error))
        self._connected, self.first_host = True, writer.get_extra_info("peername")[0]
        sending = asyncio.create_task(self._send_all(writer))
        try:
            while (message := await wire.receive(reader)) and not isinstance(message, Failed):
                self._handle(message, writer)
            self._fail(message if isinstance(message, Failed) else wire.lost(0, reader))
        except RuntimeError as error:  # no thread could be started
            self._fail(self._describe(error))
        finally:
            sending.cancel()
            with suppress(OSError):
                writer.write_eof()  # a forked child may hold the socket open
            writer.transport.abort()

    def _handle(self, message: wire.ControlMessage, writer: asyncio.StreamWriter) -> None:
        match message:
            case Go():
                if self._at_rest != (self._step in wire.REST_STEPS):
                    self._at_rest = not self._at_rest
                    wire.keep_alive(writer, self._at_rest)
                if self._pending is not None and not self._at_rest:
                    self._pending.start()
                self._verdicts.append(message)
                self._wakeups.put(None)
            case Ping():
                wire.send(Pong(self._is_waiting), writer)
            case Pong():
                self._awaits_pong = False

    async def _host(self, cleanup: AsyncExitStack) -> Connection:
        self._coordinator = coordinator = Coordinator(self._store, self._size)
        cleanup.push_async_callback(coordinator.advertisement.withdraw)
        await coordinator.start()
        cleanup.push_async_callback(coordinator.close)
        cleanup.callback(asyncio.create_task(self._watch_store(coordinator)).cancel)
        while not (connection := await join(coordinator.address, 0)):
            await asyncio.sleep(_SIGNAL_SECONDS)
        return connection

    async def _watch_store(self, coordinator: Coordinator) -> None:
        try:
            await coordinator.watch()
        except Exception as error:
            self._outbox.put_nowait(_unreachable(error))

    async def _send_all(self, writer: asyncio.StreamWriter) -> None:
        while True:
            wire.send(await self._outbox.get(), writer)


def _unreachable(error: Exception) -> Failed:
    if isinstance(error, RuntimeError):
        return Failed(f"The group's store was lost, probably with the rank that hosts it: {error}")
    return Failed(f"The ranks cannot connect to each other: {type(error).__name__}: {error}")
