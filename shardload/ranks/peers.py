"""One call that every rank of a group makes together."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any, TypeAlias, TypeVar

import msgspec
import torch
import torch.distributed as dist

from shardload.errors import LayoutError, RankError, ShardloadError
from shardload.ranks.watch import Watch

Group: TypeAlias = "dist.ProcessGroup | None"
Timeout = float | timedelta | None
DEFAULT_TIMEOUT_SECONDS = 1800.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 5e-5, 5e-3

Message = TypeVar("Message")


class Peers:
    """The ranks of a group, for the length of one call. With no group, this process alone."""

    def __init__(self, group: Group = None, watch: Watch | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self._watch = watch
        self._tally = 0

    def gather(self, message: Message, kind: Any) -> list[Message]:
        """Every rank's message, of type `kind`, in rank order. Two collectives, and never a pickle."""
        if self._watch is None:
            return [message]
        payload = bytearray(msgspec.msgpack.encode(message))
        self._watch.meet()
        lengths = self._on_backend(torch.zeros(self.size, dtype=torch.int64, device="cpu"))
        lengths[self.rank] = len(payload)
        ends = [0, *accumulate(self._summed(lengths).tolist())]
        # Each rank adds its message to zeros. An all-gather would pad every message to the longest.
        joined = torch.zeros(ends[-1], dtype=torch.uint8, device="cpu")
        joined[ends[self.rank] : ends[self.rank + 1]] = torch.frombuffer(payload, dtype=torch.uint8)
        data, decode = self._summed(self._on_backend(joined)).numpy().data, msgspec.msgpack.Decoder(kind).decode
        return [decode(data[start:stop]) for start, stop in pairwise(ends)]

    def from_first(self, make: Callable[[], Message], kind: Any) -> Message:
        """What `make` returns on the first rank, which alone calls it."""
        return self.gather([] if self.rank else [make()], list[kind])[0][0]

    def agree(self, facts: Mapping[str, object], error: type[ShardloadError]) -> None:
        """Raise on all ranks unless each has the same `facts`, which are keyed by what they describe."""
        if self._watch is None:
            return
        digests = {
            what: hashlib.sha256(json.dumps(fact, sort_keys=True, default=str).encode()).digest()
            for what, fact in facts.items()
        }
        first, *others = self.gather(digests, dict[str, bytes])
        for rank, other in enumerate(others, start=1):
            for what in first:
                if first[what] != other.get(what):
                    raise error(f"Ranks 0 and {rank} disagree on {what}. Give every rank the same.")

    def swap(self, outgoing: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Bytes from each rank to each. `outgoing` and the result are in rank order, with these counts a rank."""
        if self._watch is None:
            return outgoing
        self._watch.meet()
        outgoing = self._on_backend(outgoing)
        incoming = outgoing.new_empty(sum(received))
        counts = list(received), list(sent)
        self._complete(lambda: dist.all_to_all_single(incoming, outgoing, *counts, group=self.group, async_op=True))
        return incoming.cpu()

    def check(self) -> None:
        """Raise if another rank has failed. Cheap enough to call between batches, from any thread."""
        if self._watch is not None:
            self._watch.check()

    def tally(self, amount: int) -> int:
        """Add to a count that the ranks share, without waiting for them, and return it."""
        self._tally = self._tally + amount if self._watch is None else self._watch.tally(amount)
        return self._tally

    def _summed(self, tensor: torch.Tensor) -> torch.Tensor:
        self._complete(lambda: dist.all_reduce(tensor, group=self.group, async_op=True))
        return tensor.cpu()

    def _complete(self, start: Callable[[], Any]) -> None:
        """Polls, so that Ctrl-C, or a rank that is lost within the collective, still ends the wait."""
        assert self._watch is not None
        try:
            work, pause = start(), _FIRST_POLL_SECONDS
            while not work.is_completed():
                self._watch.check()
                time.sleep(pause)
                pause = min(pause * 1.3, _LONGEST_POLL_SECONDS)
            work.wait()
        except RuntimeError as error:
            raise self._watch.explain(RankError(f"A rank was lost during a collective: {error}")) from error

    def _on_backend(self, tensor: torch.Tensor) -> torch.Tensor:
        """An NCCL-only group takes no tensor that is on the CPU."""
        on_cpu = "cpu" in dist.get_backend_config(self.group)
        return tensor.to("cpu" if on_cpu else torch.accelerator.current_accelerator())


@contextmanager
def together(group: Group, timeout: Timeout = None) -> Iterator[Peers]:
    """Run a block on every rank of `group`. If it fails on one, it raises on all."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise LayoutError(f"`group` must be a process group that this rank belongs to, not {group!r}.")
    if group is None or group.size() == 1:
        yield Peers(group)
        return
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    with Watch(group, DEFAULT_TIMEOUT_SECONDS if seconds is None else seconds) as watch:
        peers = Peers(group, watch)
        yield peers
        # A real collective, so that the rank that hosts the store cannot exit while others still poll it.
        peers.gather(None, None)
