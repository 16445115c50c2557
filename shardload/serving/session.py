"""Rank 0's dealings with one server during one update. They run on a thread, so that no server holds up another."""

import hmac
import queue
import secrets
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from shardload.errors import RankError
from shardload.ranks.addresses import listener_at, named_address
from shardload.ranks.background import Background
from shardload.ranks.wire import GRACE_SECONDS
from shardload.serving.endpoints import Endpoint
from shardload.serving.lines import Hello, Invitation, Line, Order, Outcome, own_release

_POLL_SECONDS = 0.05
_LAST_WORKER_SECONDS = 60.0  # after a server's first worker has dialled


class Standing(Enum):
    ARRIVING = auto()
    WAITING = auto()
    """Its workers are on the line, and it generates nothing."""
    WORKING = auto()
    UPDATED = auto()
    FAILED = auto()


class _Caller(NamedTuple):
    """A worker that has dialled, and has shown the token."""

    hello: Hello
    line: Line


class Session:
    """Making it invites the server. `notify` is called whenever its standing has changed."""

    def __init__(
        self, url: str, endpoint: Endpoint, host: str, version: str, seconds: float, notify: Callable[[], None]
    ) -> None:
        self.url, self.host = url, named_address() or host
        self.standing = Standing.ARRIVING
        self.hellos: list[Hello] = []
        self.sync = ""
        """The sync that all of its workers have kept from an earlier update, until they are given an order."""
        self.error = ""
        """Why its last order failed, or why it has failed for good. It is set as soon as that is known."""
        self._replicas, self._seconds, self._notify = endpoint.replicas, seconds, notify
        self._lines: list[Line] = []
        self._orders = queue.SimpleQueue[Order | None]()
        self._is_dismissed = False
        self._listener = listener_at(self.host, 0, socket.SOMAXCONN)
        patience = 2 * seconds + _LAST_WORKER_SECONDS  # the trainer may first wait in vain for another server
        port, self._token = self._listener.getsockname()[1], secrets.token_hex(16)
        invitation = msgspec.to_builtins(Invitation(self.host, port, self._token, patience, own_release()))
        self._request = Background(
            "request", lambda: endpoint.update({"invitation": invitation}, version, 4 * patience)
        )
        self._thread = Background("session", self._run)
        self._request.start()
        self._thread.start()

    def order(self, order: Order) -> None:
        """`order.rank` is that of its first worker."""
        self.standing, self.error, self.sync = Standing.WORKING, "", ""
        self._orders.put(order)

    def dismiss(self, reason: str = "") -> None:
        """Hang up, so that the server goes on, and wait a moment for it to do so. One that has ended stays as it is."""
        if self.standing not in (Standing.UPDATED, Standing.FAILED):
            self.error, self._is_dismissed = self.error or reason, True
            self._orders.put(None)
            self._thread.wait(2 * GRACE_SECONDS)
            self.standing = Standing.FAILED

    def _run(self) -> None:
        try:
            with closing(self._listener):
                self._admit()
            while self._relay_order():
                pass
        except (OSError, RankError) as error:
            reason = str(error) if isinstance(error, RankError) else f"One of its workers was lost: {error}."
            self.error = self.error or reason
            was_lost = True
        else:
            was_lost = False
        finally:
            for line in self._lines:
                line.close()
        self._await_reply(was_lost)
        self._enter(Standing.FAILED if self.error or self._is_dismissed else Standing.UPDATED)

    def _admit(self) -> None:
        """Wait until all of its workers have dialled."""
        self._listener.settimeout(_POLL_SECONDS)
        arrived: list[_Caller] = []
        deadline = float("inf")
        while not arrived or len(arrived) < arrived[0].hello.workers * self._replicas:
            if self._is_dismissed or not self._request.running:
                raise RankError("It answered without taking the update. See that it has shardload's plugin.")
            if time.monotonic() > deadline:
                raise RankError(f"Only {len(arrived)} of its workers reached the trainer at {self.host}.")
            if caller := self._accept():
                arrived.append(caller)
                self._lines.append(caller.line)
                deadline = min(deadline, time.monotonic() + _LAST_WORKER_SECONDS)
        arrived.sort(key=lambda caller: caller.hello.worker)
        self.hellos = [caller.hello for caller in arrived]
        self._lines = [caller.line for caller in arrived]
        if len({hello.sync for hello in self.hellos}) == 1:
            self.sync = self.hellos[0].sync

    def _accept(self) -> _Caller | None:
        try:
            line = Line(self._listener.accept()[0])
        except TimeoutError:
            return None
        with suppress(OSError):
            hello = line.receive(Hello, GRACE_SECONDS)
            if hmac.compare_digest(hello.token.encode(), self._token.encode()):
                return _Caller(hello, line)
        line.close()
        return None

    def _relay_order(self) -> bool:
        """Pass the next order on to the workers. Return whether it has failed, so that another may follow."""
        self._enter(Standing.WAITING)
        if (order := self._orders.get()) is None:
            return False
        for offset, line in enumerate(self._lines):
            line.send(msgspec.structs.replace(order, rank=order.rank + offset))
        with selectors.DefaultSelector() as selector:
            for line in self._lines:
                selector.register(line, selectors.EVENT_READ, data=line)
            while selector.get_map() and not self._is_dismissed:
                for key, _ in selector.select(_POLL_SECONDS):
                    selector.unregister(key.data)
                    self._hear(key.data)
        return bool(self.error) and not self._is_dismissed

    def _hear(self, line: Line) -> None:
        """Take a worker's outcome. An error that only tells of another rank's does not replace one that is known."""
        outcome = line.receive(Outcome, GRACE_SECONDS)
        if outcome.error and not (self.error and outcome.is_echo):
            self.error = outcome.error

    def _await_reply(self, was_lost: bool) -> None:
        """The server replies once it generates again. If it has lost a worker, it may know why."""
        is_hopeless = bool(self.error) or self._is_dismissed
        self._request.wait(GRACE_SECONDS if is_hopeless else self._seconds)
        if self._request.running:
            self.error = self.error or f"It took the weights, but did not answer within {self._seconds:g} s."
            return
        try:
            self._request.result()
        except Exception as error:
            if not self._is_dismissed and (was_lost or not self.error):
                self.error = str(error)

    def _enter(self, standing: Standing) -> None:
        if not self._is_dismissed:
            self.standing = standing
        self._notify()
