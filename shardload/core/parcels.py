"""What one rank does with the *parcels* of a message. A parcel is what one reader has read for one audience.

A parcel crosses to another host once, to one of the audience's ranks, which relays it to the others there. A large job
has millions of parcels, so they are kept in tables, and their routes are worked out as they are sent.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardload.ranks.topology import Topology
from shardload.storage.files import File

Audience = dict[str, list[int]]
"""The ranks that need the same window of some chunks, by their hosts."""


class Parcel(NamedTuple):
    place: slice
    sender: int
    is_relayed: bool
    """It comes from a rank of this host that had it from another, and so `RELAY_STEPS` later."""
    relays: list[int]


class Parcels(NamedTuple):
    """Some parcels of one message, in one rank's buffer of `nbytes`."""

    table: np.ndarray
    """Each row has a parcel's audience and reader, and its start and stop in the buffer."""
    nbytes: int
    topology: Topology
    audiences: Sequence[Audience]
    turn: int

    def outgoing(self) -> Iterator[tuple[slice, list[int]]]:
        """Yield each parcel that this rank has read, with the ranks that it sends it to."""
        own_host = self.topology.hosts[self.topology.rank]
        for number, reader, start, stop in self.table.tolist():
            audience = self.audiences[number]
            entries = [self._entry(ranks, reader) for host, ranks in audience.items() if host != own_host]
            yield slice(start, stop), entries + audience.get(own_host, [])

    def incoming(self) -> Iterator[Parcel]:
        rank, hosts = self.topology.rank, self.topology.hosts
        for number, reader, start, stop in self.table.tolist():
            neighbours = self.audiences[number][hosts[rank]]
            entry = self._entry(neighbours, reader)
            if hosts[reader] == hosts[rank]:
                yield Parcel(slice(start, stop), reader, False, [])
            elif entry == rank:
                yield Parcel(slice(start, stop), reader, False, [peer for peer in neighbours if peer != rank])
            else:
                yield Parcel(slice(start, stop), entry, True, [])

    def _entry(self, ranks_of_a_host: list[int], reader: int) -> int:
        return ranks_of_a_host[(reader + self.turn) % len(ranks_of_a_host)]


class Delivery(NamedTuple):
    """What a reader does for one message."""

    reads: list[tuple[File, int, slice]]
    """Each has a file, an offset into it, and where in the buffer it lands."""
    cuts: np.ndarray
    """These rectangles make the parcels that the reads do not hold as they are."""
    parcels: Parcels

    @property
    def read_bytes(self) -> int:
        return sum(place.stop - place.start for _, _, place in self.reads)


class Receipt(NamedTuple):
    """What a receiver does for one message. Its buffer begins with the `staged_bytes` of its windows."""

    parcels: Parcels
    placings: np.ndarray
    """These rectangles put the parcels in place that cannot land there."""
    staged_bytes: int
