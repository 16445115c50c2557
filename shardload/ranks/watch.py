"""Failing together, through the group's store.

A gloo collective can hang on a dead peer. So ranks post errors and heartbeats to the store, and enter a
collective only once all have arrived.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Self

import torch.distributed as dist

from shardload.errors import RankError, ShardloadError, listing

LOST_AFTER_SECONDS = 10.0
_BEAT_SECONDS = 0.5
_LONGEST_POLL_SECONDS = 0.02
_FAREWELL_SECONDS = 2.0


class Watch:
    """Keeps this rank's heartbeat going, and listens for the others', while a call lasts."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self._rank, self._size, self._timeout = group.rank(), group.size(), timeout
        with _reaching_store():
            store = group.get_group_store()
            # Every rank makes the same calls in the same order, so their counts name the same call.
            call = store.add(f"shardload/calls/{self._rank}", 1)
            self._store = dist.PrefixStore(f"shardload/{call}", store)  # type: ignore[attr-defined]
            self._store.add(f"beat/{self._rank}", 1)
        self._meetings = 0
        self._failure: RankError | None = None
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="shardload-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._over.set()
        self._thread.join()
        if error is None:
            return
        with suppress(RuntimeError):  # the store may have gone with the rank that failed
            reason = str(error) if isinstance(error, ShardloadError) else f"{type(error).__name__}: {error}"
            self._post(self._rank, f"Rank {self._rank} failed: {reason}")
            self._store.add("told", 1)
            # The first rank may host the store, which must outlive the others' reading of the news.
            deadline = time.monotonic() + (_FAREWELL_SECONDS if dist.get_rank() == 0 else 0)
            while time.monotonic() < deadline and self._store.add("told", 0) < self._size:
                time.sleep(_LONGEST_POLL_SECONDS)

    def meet(self) -> None:
        """Return once every rank is here. Raise if one fails, is lost, or outlasts the time-out."""
        self._meetings += 1
        meeting = f"meeting/{self._meetings}"
        deadline, pause = time.monotonic() + self._timeout, 1e-4
        with _reaching_store():
            self._listen()
            self.check()
            self._store.set(f"{meeting}/{self._rank}", "")
            if self._store.add(f"{meeting}/count", 1) == self._size:
                self._store.set(f"{meeting}/complete", "")
            while not self._store.check([f"{meeting}/complete"]):
                if time.monotonic() > deadline:
                    self._give_up_on(meeting)
                self._listen()
                self.check()
                time.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def explain(self, error: RankError) -> RankError:
        """A broken collective does not say whose fault it was, but the heartbeats soon will."""
        deadline = time.monotonic() + LOST_AFTER_SECONDS + 4 * _BEAT_SECONDS
        while self._failure is None and time.monotonic() < deadline:
            time.sleep(_LONGEST_POLL_SECONDS)
        return self._failure or error

    def tally(self, amount: int) -> int:
        self.check()
        with _reaching_store():
            return self._store.add("tally", amount)

    def _give_up_on(self, meeting: str) -> None:
        if late := [rank for rank in range(self._size) if not self._store.check([f"{meeting}/{rank}"])]:
            self._post(
                late[0],
                f"Rank {listing(late)} did not arrive within {self._timeout:g} s. Every rank of the group "
                "must make the same call; if it is only slow, raise `timeout`.",
            )

    def _post(self, rank: int, message: str) -> None:
        """Only the first failure is kept: the later ones follow from it."""
        self._store.compare_set("failure", "", f"{rank} {message}")

    def _listen(self) -> None:
        if self._failure is None and self._store.check(["failure"]):
            rank, _, message = self._store.get("failure").decode().partition(" ")
            self._failure = RankError(message, int(rank))

    def _beat(self) -> None:
        try:
            with _reaching_store():
                while self._failure is None and not self._over.wait(_BEAT_SECONDS):
                    self._store.add(f"beat/{self._rank}", 1)
                    self._check_neighbour()
                    self._listen()
        except RankError as error:
            self._failure = self._failure or error

    def _check_neighbour(self) -> None:
        """Each rank listens to the next one that has joined the call, so the traffic is linear in ranks."""
        others = ((self._rank + step) % self._size for step in range(1, self._size))
        rank = next((rank for rank in others if self._store.check([f"beat/{rank}"])), None)
        if rank is None:
            return
        beat, now = self._store.get(f"beat/{rank}"), time.monotonic()
        if rank not in self._heard or self._heard[rank][0] != beat:
            self._heard[rank] = (beat, now)
        elif now - self._heard[rank][1] > LOST_AFTER_SECONDS:
            self._post(
                rank,
                f"Rank {rank} was lost: it has been silent for {LOST_AFTER_SECONDS:g} s. "
                "It may have been killed, for instance for lack of memory.",
            )


@contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(f"The group's store was lost, probably with the rank that hosts it: {error}") from error
