"""Read once, then exchange: who reads the bytes that others need, and in which round they are sent.

Chunks that the same ranks need from the same owners form a *stream*, which is cut into *messages*. A rank receives at
most one message a round, in parcels from the ranks that share out its reading. Every rank gives each stream the same
rounds, but spells out only the messages that it reads or receives, so its work follows its own share.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from shardload.arrays import batch_bounds
from shardload.core.messages import ChunksMessage
from shardload.core.needs import ADDRESS, HEIGHT, KEPT, PITCH, Needs, Ranks, window_keys
from shardload.core.parcels import Audience, Delivery, Receipt
from shardload.core.portions import Copies
from shardload.ranks.topology import Topology

Arrivals = dict[bytes, list[int]]
"""For each window that a rank is sent: the round that brings it, and then where each field is staged."""


@dataclass
class Round:
    """One round, as one rank sees it."""

    received: Receipt | None = None
    served: list[Delivery] = field(default_factory=list)


class _MessageStream(NamedTuple):
    """Chunks that the same ranks need from the same owners."""

    receivers: Ranks
    audiences: list[Audience]
    kinds: list[int]
    """The kinds of copies that the chunks lie in."""
    windows: np.ndarray
    """The number of each chunk's window for each audience."""
    bounds: list[int]
    """The chunks at which the messages start and end."""
    part: int = 0
    """Each message of a scattered tensor is a stream of its own, and this is its number."""


class _Timetable:
    """How busy each rank is, after the streams that have their rounds so far."""

    def __init__(self, size: int, round_bytes: int) -> None:
        self._round_bytes = round_bytes
        self._free_from = np.zeros(size, np.int64)
        """Each rank's first round in which it receives nothing."""
        self.sending = [(0, 0)] * size
        """Each rank's last round, and the bytes of its buffers in it."""

    def book(self, receivers: Ranks, loads: dict[int, int], count: int) -> range:
        """Take the first `count` rounds in which the receivers are free, and each reader has room for its load."""
        members = list(receivers)
        start = int(self._free_from[members].max())
        for reader, load in loads.items():
            last_round, sent = self.sending[reader]
            is_full = sent > 0 and sent + load > self._round_bytes
            start = max(start, last_round + 1 if is_full else last_round)
        stop = start + count
        self._free_from[members] = stop
        for reader, load in loads.items():
            last_round, sent = self.sending[reader]
            self.sending[reader] = stop - 1, load + (sent if last_round == stop - 1 else 0)
        return range(start, stop)


class RoundPlanner:
    """Plans one rank's rounds."""

    def __init__(self, copies: Copies, topology: Topology, read_once: bool) -> None:
        """Without `read_once`, only ranks that cannot see a chunk's files are sent it."""
        self._copies, self._topology, self._read_once = copies, topology, read_once
        # Copies are of one kind if the same ranks hold them, whole or in the same groups.
        kinds: dict[tuple[Ranks, ...], int] = {}
        kind_of = [kinds.setdefault((copy.owners, *copy.regions.values()), len(kinds)) for copy in copies.listed]
        self._kind_of = np.array(kind_of)
        self._holders = list(kinds)
        """For each kind, the ranks that have such a copy whole, and then those of each region."""
        self._owners = [frozenset(holders[0]) for holders in kinds]

    def plan(self, needs: Needs, round_bytes: int) -> tuple[list[Round], Arrivals]:
        rounds: list[Round] = []
        arrivals: Arrivals = {}
        rank, host = self._topology.rank, self._topology.hosts[self._topology.rank]
        timetable = _Timetable(len(self._topology.seats), round_bytes)
        for stream in self._streams(needs, round_bytes):
            first_turn = len(rounds)
            readers = self._readers(stream, timetable)
            message_of = partial(
                ChunksMessage,
                self._copies,
                self._topology,
                audiences=stream.audiences,
                readers=readers,
                round_bytes=round_bytes,
            )
            message_count = len(stream.bounds) - 1
            if message_count == 1:  # single messages may share a round
                message = message_of(needs.windows[stream.windows], turn=first_turn)
                loads = message.loads()
            else:  # a longer stream keeps its readers to itself
                loads = dict.fromkeys(chain.from_iterable(readers.values()), round_bytes)
            booked = timetable.book(stream.receivers, loads, message_count)
            while len(rounds) < booked.stop:
                rounds.append(Round())

            own_audiences = np.flatnonzero([rank in audience.get(host, ()) for audience in stream.audiences])
            if not len(own_audiences) and rank not in loads:
                continue
            for index, (first, last) in enumerate(pairwise(stream.bounds)):
                number, windows = booked[index], needs.windows[stream.windows[first:last]]
                if message_count > 1:
                    message = message_of(windows, turn=first_turn + index)
                if delivery := message.delivery():
                    rounds[number].served.append(delivery)
                if len(own_audiences):
                    rounds[number].received, staged_at = message.receipt(own_audiences)
                    own = windows[:, own_audiences].reshape(-1, *windows.shape[2:])
                    for key, places in zip(window_keys(own), staged_at.reshape(len(own), -1).tolist(), strict=True):
                        arrivals[key] = [number, *places]
        return rounds, arrivals

    def _streams(self, needs: Needs, round_bytes: int) -> list[_MessageStream]:
        """Return the streams, in the order in which they get their rounds."""
        if not len(needs.windows):
            return []
        field_kinds = self._kind_of[self._copies.numbers_at(needs.windows[..., ADDRESS])]
        # A field that a chunk lacks counts as its codes, which come first and which every chunk has.
        field_kinds = np.where(needs.windows[..., HEIGHT], field_kinds, field_kinds[:, :1])
        ranks_of, audience_with = cache(needs.ranks_of), cache(self._topology.by_host)
        streams = []
        for windows in needs.alike_chunks(field_kinds):
            kinds = np.unique(field_kinds[windows[:, 0]]).tolist()
            owners = [self._owners[kind] for kind in kinds]
            rank_sets = [ranks_of(audience) for audience in needs.audience_of[windows[0]].tolist()]
            if not self._read_once or len(set(chain.from_iterable(rank_sets))) == 1:
                self_reading = frozenset.intersection(*owners)
                rank_sets = [tuple(rank for rank in ranks if rank not in self_reading) for ranks in rank_sets]
            windows = windows[:, list(map(bool, rank_sets))]
            audiences = [audience_with(ranks) for ranks in rank_sets if ranks]
            if not audiences:
                continue
            receivers = tuple(sorted(set(chain.from_iterable(rank_sets))))
            bounds = batch_bounds(_buffer_bytes(needs.windows[windows], rank_sets, owners, receivers), round_bytes)
            if all(owners):
                streams.append(_MessageStream(receivers, audiences, kinds, windows, bounds))
            else:  # each message of a scattered tensor has other readers
                for part, (first, last) in enumerate(pairwise(bounds)):
                    own = windows[first:last]
                    streams.append(_MessageStream(receivers, audiences, kinds, own, [0, len(own)], part))
        # Large audiences go first, so that the smaller ones within them can then run side by side.
        return sorted(streams, key=lambda stream: (stream.part, -len(stream.receivers)))

    def _readers(self, stream: _MessageStream, timetable: _Timetable) -> dict[Ranks, Ranks]:
        """Return who reads for each set of holders: the stream's own receivers, or else the nearest and least busy."""
        hosts = self._topology.hosts
        receiving_hosts = {hosts[rank] for rank in stream.receivers}
        readers = {}
        for kind in stream.kinds:
            for holders in self._holders[kind]:
                chosen: Collection[int] = set(holders).intersection(stream.receivers)
                if not chosen:
                    nearest = [rank for rank in holders if hosts[rank] in receiving_hosts] or holders
                    chosen = sorted(nearest, key=timetable.sending.__getitem__)[: len(stream.receivers)]
                readers[holders] = tuple(sorted(chosen))
        return readers


def _buffer_bytes(
    windows: np.ndarray, rank_sets: list[Ranks], owners: list[frozenset[int]], receivers: Ranks
) -> np.ndarray:
    """Return the most that each chunk of a stream adds to the buffer of a receiver, or of a reader."""
    fewest_readers = len(receivers)
    for ranks in owners:
        fewest_readers = min(fewest_readers, max(1, len(ranks.intersection(receivers) or ranks)))
    row_bytes = (windows[:, 0, :, HEIGHT] * windows[:, 0, :, PITCH]).sum(1)
    window_bytes = (windows[..., HEIGHT] * windows[..., KEPT]).sum(2)
    is_cut = (window_bytes != row_bytes[:, None]).any(1)
    readers_bytes = (row_bytes + is_cut * window_bytes.sum(1)) // fewest_readers
    windows_of_a_rank = np.bincount(list(chain.from_iterable(rank_sets))).max()
    lands_apart = len(owners) > 1 or not all(owners)
    receivers_bytes = window_bytes.max(1) * windows_of_a_rank * (1 + lands_apart)
    most: np.ndarray = np.maximum(readers_bytes, receivers_bytes)
    return most
