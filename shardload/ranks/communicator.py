"""Communication among the ranks of a group, during one call that they all make."""

import hashlib
import json
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import msgspec
import torch
import torch.distributed as dist

from shardload import devices
from shardload.errors import LayoutError, RankError, ShardloadError, listing
from shardload.ranks.addresses import LOOPBACK
from shardload.ranks.channel import Channel
from shardload.ranks.groups import backends_of, own_nccl_version
from shardload.ranks.private_groups import PrivateGroups
from shardload.ranks.topology import CPU, Seat, Topology

Group: TypeAlias = "dist.ProcessGroup | None"
Timeout = float | timedelta | None
DEFAULT_TIMEOUT_SECONDS = 1800.0
RELAYED_BYTES = 16 << 20
"""The most that rank 0 sends on for one gather. Messages that would cost it more go from rank to rank."""
_ALWAYS_SMALL_BYTES = 64

Payload = TypeVar("Payload")


class Communicator:
    """The ranks of a group, for the length of one call. With no group, this process alone."""

    def __init__(
        self, group: Group = None, channel: Channel | None = None, private_groups: PrivateGroups | None = None
    ) -> None:
        self.group, self.channel, self.private_groups = group, channel, private_groups
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self._tally = 0

    def gather(self, message: Payload, kind: Any, step: str | None = None) -> list[Payload]:
        """Return every rank's message, of type `kind`, in rank order. Ranks must give the same `kind` or `step`."""
        if self.channel is None or self.private_groups is None:
            return [message]
        own = msgspec.msgpack.encode(message)
        is_small = len(own) <= max(_ALWAYS_SMALL_BYTES, RELAYED_BYTES // self.size**2)
        offer = msgspec.msgpack.encode(own if is_small else len(own))
        replies = self.channel.meet(step or f"a gather of {kind}", offer)
        # A rank offers a small message itself, and of a large one only the length.
        offers = [msgspec.msgpack.decode(reply) for reply in replies]
        large_sizes = [offered if isinstance(offered, int) else 0 for offered in offers]
        ends = [0, *accumulate(large_sizes)]
        if ends[-1]:
            # Each rank adds its message to zeros. An all-gather would pad every message to the longest.
            joined = torch.zeros(ends[-1], dtype=torch.uint8, device="cpu")
            if not is_small:
                joined.numpy().data[ends[self.rank] : ends[self.rank + 1]] = own
            self.private_groups.gloo().all_reduce(joined, adds_up=True)
            data = joined.numpy().data
            offers = [data[start:stop] or small for small, (start, stop) in zip(offers, pairwise(ends), strict=True)]
        return list(map(msgspec.msgpack.Decoder(kind).decode, offers))

    def from_first(self, make: Callable[[], Payload], kind: Any) -> Payload:
        """Return what `make` returns on the first rank, which alone calls it."""
        return self.gather([] if self.rank else [make()], list[kind])[0][0]

    def agree(self, facts: Mapping[str, object], error: type[ShardloadError]) -> None:
        """Raise on all ranks unless each has the same `facts`, which are keyed by what they describe.

        The order of a mapping counts only if it is a member of a tuple, as `rules` is among a call's options.
        """
        if self.channel is None:
            return
        digests = {what: _digest(fact) for what, fact in facts.items()}
        first, *others = self.gather(digests, dict[str, bytes], f"a comparison of {listing(facts)}")
        for rank, other in enumerate(others, start=1):
            for what in first | other:
                if first.get(what) != other.get(what):
                    raise error(f"Ranks 0 and {rank} disagree on {what}. Give every rank the same.")

    def topology(self, used: Iterable[torch.device] = ()) -> Topology:
        """Tell all ranks where each is. A rank's messages are on the first GPU among the devices that it has `used`."""
        gpus = sorted((device for device in used if device.type == "cuda"), key=lambda gpu: gpu.index)
        seat = Seat(socket.gethostname())
        if gpus:
            seat = Seat(seat.host, devices.uuid(gpus[0]), devices.nccl_version() if self.has_nccl else "")
        return Topology(self.gather(seat, Seat), self.rank, gpus[0] if gpus else CPU)

    @property
    def has_nccl(self) -> bool:
        """A group with no backend leaves the choice to each rank."""
        if self.group is None:
            return False
        backends = backends_of(self.group).values()
        return "nccl" in backends if backends else bool(own_nccl_version())

    @property
    def is_on_one_host(self) -> bool:
        """Only rank 0 knows."""
        return self.channel is None or self.channel.is_local

    @property
    def first_host(self) -> str:
        """The address at which this rank has reached rank 0."""
        return LOOPBACK if self.channel is None else self.channel.first_host

    def wait_longer(self, factor: int) -> None:
        """Multiply the time-out, for the rest of the call."""
        if self.channel is not None:
            self.channel.timeout *= factor

    def rest(self) -> None:
        """Let the network be down until the ranks next meet. Every rank must call this."""
        if self.channel is not None:
            self.channel.rest()

    def check(self) -> None:
        """Raise if another rank has failed. It is cheap enough to call between batches, from any thread."""
        if self.channel is not None:
            self.channel.check()

    def tally(self, amount: int) -> int:
        """Add to a count without waiting. Return this rank's sum so far, or on the first rank the sum of all."""
        self._tally += amount
        return self._tally if self.channel is None else max(self._tally, self.channel.tally(amount))


@contextmanager
def together(group: Group, timeout: Timeout = None) -> Iterator[Communicator]:
    """Run a block on every rank of `group`. If it fails on one, it raises on all, and the group stays usable."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise LayoutError(f"`group` must be a process group that this rank belongs to, not {group!r}.")
    if group is None or group.size() == 1:
        yield Communicator(group)
        return
    with connected(group, timeout) as comm:
        yield comm


@contextmanager
def connected(group: dist.ProcessGroup, timeout: Timeout) -> Iterator[Communicator]:
    """Open a channel among the ranks for a block. They all join first, so that even a bad `timeout` reaches all."""
    seconds = seconds_in(timeout)
    channel = Channel(group, seconds or DEFAULT_TIMEOUT_SECONDS)
    private_groups = PrivateGroups(group, channel)
    try:
        try:
            channel.open()
        except RankError:
            if seconds is not None:
                raise
        if seconds is None:
            raise bad_timeout(timeout)
        yield Communicator(group, channel, private_groups)
        channel.meet("the end of its call")
        channel.close()
    except BaseException as error:
        try:
            channel.close(error)
        except KeyboardInterrupt:
            # Ctrl-C often reaches this rank just after it has failed another. Only a second one cuts the closing short.
            if not isinstance(error, KeyboardInterrupt):
                channel.close(error)
            raise
        raise
    finally:
        private_groups.close()  # this comes last, since it would only tell the others that something has failed


def seconds_in(timeout: object) -> float | None:
    """Return a time-out's seconds, or None if it is not valid."""
    if timeout is None:
        return DEFAULT_TIMEOUT_SECONDS
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    return float(seconds) if is_number and float(seconds) > 0 else None  # type: ignore[arg-type]


def as_seconds(timeout: object) -> float:
    if (seconds := seconds_in(timeout)) is None:
        raise bad_timeout(timeout)
    return seconds


def bad_timeout(timeout: object) -> LayoutError:
    return LayoutError(f"`timeout` must be a positive number of seconds or a timedelta, not {timeout!r}.")


def _digest(fact: object) -> bytes:
    return hashlib.sha256(json.dumps(_with_order(fact), sort_keys=True, default=str).encode()).digest()[:16]


def _with_order(fact: object) -> object:
    """Turn each mapping of patterns within a tuple into a list, whose order survives the sorting of keys."""
    if not isinstance(fact, list | tuple):
        return fact
    ordered: list[object] = []
    for member in fact:
        if isinstance(fact, tuple) and _maps_strings(member):
            ordered.append(list(member.items()))
        else:
            ordered.append(_with_order(member))
    return ordered


def _maps_strings(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(text, str) for pair in value.items() for text in pair)
