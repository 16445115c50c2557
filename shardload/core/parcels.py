"""One message of an exchange: some chunks, of which each audience needs one window.

Each reader reads a portion of the rows, and cuts a *parcel* out of it for each audience. A parcel crosses to another
host once, to one of the audience's ranks, which relays it to the others there.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardload.core.needs import ADDRESS, HEIGHT, KEPT, NEED_COLUMNS, PITCH, SKIPPED, Ranks
from shardload.core.portions import Copies
from shardload.core.rectangles import rectangles
from shardload.ranks.topology import Topology
from shardload.storage.files import File

_LEAST_PORTION_BYTES = 256 << 10  # a smaller request takes about as long


class Audience(NamedTuple):
    ranks: frozenset[int]
    by_host: dict[str, list[int]]

    def entry(self, host: str, reader: int, turn: int) -> int:
        """Return the rank through which a reader's parcel enters a host."""
        return self.by_host[host][(reader + turn) % len(self.by_host[host])]


class Delivery(NamedTuple):
    """What a reader does for one message, in a buffer of `nbytes`."""

    nbytes: int
    reads: list[tuple[File, int, slice]]
    """Each has a file, an offset into it, and where in the buffer it lands."""
    cuts: np.ndarray
    """These rectangles make the parcels that the reads do not hold as they are."""
    parcels: list[tuple[slice, list[int]]]
    """Each has the ranks that this one sends it to."""

    @property
    def read_bytes(self) -> int:
        return sum(place.stop - place.start for _, _, place in self.reads)


class Parcel(NamedTuple):
    place: slice
    sender: int
    is_relayed: bool
    """It comes from a rank of this host that had it from another, and so `RELAY_STEPS` later."""
    relays: list[int]


class Receipt(NamedTuple):
    """What a receiver does for one message, in a buffer of `nbytes` that begins with its windows."""

    nbytes: int
    staged_bytes: int
    parcels: list[Parcel]
    placings: np.ndarray
    """These rectangles put the parcels in place that cannot land there."""


class ChunksMessage:
    """`windows` has the needs of each chunk and audience."""

    def __init__(
        self,
        copies: Copies,
        windows: np.ndarray,
        audiences: Sequence[Audience],
        readers: Mapping[Ranks, Ranks],
        round_bytes: int,
        turn: int,
    ) -> None:
        self._copies, self._audiences, self._turn = copies, audiences, turn
        # A piece is one field's rows. Chunks may have one in common, such as a scale for the whole matrix.
        fields = windows.swapaxes(1, 2).reshape(-1, len(audiences), NEED_COLUMNS)
        order = fields[:, 0, ADDRESS].argsort(kind="stable")
        order = order[fields[order, 0, HEIGHT] > 0]
        is_new = np.diff(fields[order], axis=0, prepend=-1).any((1, 2))
        self._pieces = fields[order[is_new]]
        self._piece_of = np.zeros(windows.shape[::2], np.int64)
        self._piece_of.ravel()[order] = is_new.cumsum() - 1

        # Where the ranks send many times what they read, more of them share the work.
        rows = self._pieces[:, 0]
        read_bytes = int(rows[:, HEIGHT] @ rows[:, PITCH])
        sent_bytes = int(rows[:, HEIGHT] @ self._pieces[..., KEPT] @ [len(audience.ranks) for audience in audiences])
        share_bytes = min(_LEAST_PORTION_BYTES, max(1, round_bytes * read_bytes // (read_bytes + sent_bytes)))
        self._portions = copies.portions(rows, readers, share_bytes, turn)

    def loads(self) -> dict[int, int]:
        """Return the most bytes of each reader's buffer."""
        portions = self._portions
        kept = self._pieces[portions["piece"], :, KEPT]
        is_cut = (kept != portions["pitch"][:, None]).any(1)
        sizes = portions["height"] * (portions["pitch"] + is_cut * np.minimum(kept, portions["width"][:, None]).sum(1))
        readers, firsts = np.unique(portions["reader"], return_index=True)
        return dict(zip(readers.tolist(), np.add.reduceat(sizes, firsts).tolist(), strict=True))

    def delivery(self, topology: Topology) -> Delivery | None:
        """Return None if this rank reads none of the message."""
        rank, host = topology.rank, topology.hosts[topology.rank]
        portions = self._portions[self._portions["reader"] == rank]
        if not len(portions):
            return None
        lengths = (portions["height"] - 1) * portions["pitch"] + portions["width"]
        read_at = lengths.cumsum() - lengths
        audience_of, portion_of, lefts, widths = self._overlaps(portions, np.arange(len(self._audiences)))
        own = portions[portion_of]
        sources = read_at[portion_of] + lefts - own["left"]
        numbers, places, cuts, nbytes = _parcels(
            audience_of, sources, own["pitch"], own["height"], widths, lengths.sum()
        )
        parcels = []
        for number, place in zip(numbers, places, strict=True):
            audience = self._audiences[number]
            entries = [audience.entry(other, rank, self._turn) for other in audience.by_host if other != host]
            parcels.append((place, entries + audience.by_host.get(host, [])))
        return Delivery(nbytes, self._reads(portions, read_at, lengths), cuts, parcels)

    def receipt(self, topology: Topology, own_audiences: np.ndarray) -> tuple[Receipt, np.ndarray]:
        """Also return where each chunk's fields are staged, for each of this rank's audiences."""
        rank, hosts = topology.rank, topology.hosts
        pieces = self._pieces[:, own_audiences].swapaxes(0, 1)
        sizes = pieces[..., HEIGHT] * pieces[..., KEPT]
        staged_at = sizes.cumsum().reshape(sizes.shape) - sizes
        position_of, portion_of, lefts, widths = self._overlaps(self._portions, own_audiences)
        portions = self._portions[portion_of]
        windows = pieces[position_of, portions["piece"]]
        targets = staged_at[position_of, portions["piece"]] + portions["top"] * windows[:, KEPT]
        targets += lefts - windows[:, SKIPPED]
        groups = own_audiences[position_of] * len(hosts) + portions["reader"]
        numbers, places, cuts, nbytes = _parcels(
            groups, targets, windows[:, KEPT], portions["height"], widths, sizes.sum()
        )
        parcels = []
        for number, place in zip(numbers, places, strict=True):
            audience, reader = self._audiences[number // len(hosts)], number % len(hosts)
            entry = audience.entry(hosts[rank], reader, self._turn)
            if hosts[reader] == hosts[rank]:
                parcels.append(Parcel(place, reader, False, []))
            elif entry == rank:
                parcels.append(
                    Parcel(place, reader, False, [peer for peer in audience.by_host[hosts[rank]] if peer != rank])
                )
            else:
                parcels.append(Parcel(place, entry, True, []))
        return Receipt(nbytes, int(sizes.sum()), parcels, _reversed(cuts)), staged_at[:, self._piece_of].swapaxes(0, 1)

    def _overlaps(self, portions: np.ndarray, audiences: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the positions of each audience and portion that meet, and the left and width of what they share."""
        windows = self._pieces[portions["piece"], audiences[:, None]]
        lefts = np.maximum(portions["left"], windows[..., SKIPPED])
        rights = np.minimum(portions["left"] + portions["width"], windows[..., SKIPPED] + windows[..., KEPT])
        meets = lefts < rights
        return *meets.nonzero(), lefts[meets], (rights - lefts)[meets]

    def _reads(self, portions: np.ndarray, read_at: np.ndarray, lengths: np.ndarray) -> list[tuple[File, int, slice]]:
        """Portions that follow each other in a file are one read."""
        copies, offsets = portions["copy"], portions["offset"]
        goes_on = (copies[1:] == copies[:-1]) & (offsets[1:] == offsets[:-1] + lengths[:-1])
        firsts = np.flatnonzero(~np.append(False, goes_on))
        bounds = [*read_at[firsts].tolist(), int(lengths.sum())]
        files = [self._copies.listed[number].readable for number in copies[firsts].tolist()]
        return list(zip(files, offsets[firsts].tolist(), map(slice, bounds, bounds[1:]), strict=True))


def _parcels(
    groups: np.ndarray, starts: np.ndarray, pitches: np.ndarray, heights: np.ndarray, widths: np.ndarray, used: int
) -> tuple[list[int], list[slice], np.ndarray, int]:
    """Lay the rectangles of each group end to end: where they are if they lie so, and else after the `used` bytes.

    Return the groups, their places, the copies into those places, and the bytes of the buffer.
    """
    sizes = heights * widths
    is_first = np.diff(groups, prepend=-1) != 0
    firsts = np.flatnonzero(is_first)
    follows = starts == np.roll(starts + sizes, 1)
    is_in_place = ((widths == pitches) | (heights == 1)) & (is_first | follows)
    is_copied = ~np.logical_and.reduceat(is_in_place, firsts)[is_first.cumsum() - 1]
    copied_sizes = sizes * is_copied
    laid_at = np.where(is_copied, used + copied_sizes.cumsum() - copied_sizes, starts)
    cuts = rectangles(
        source=starts, source_pitch=pitches, target=laid_at, target_pitch=widths, height=heights, width=widths
    )
    stops = laid_at[firsts] + np.add.reduceat(sizes, firsts)
    places = list(map(slice, laid_at[firsts].tolist(), stops.tolist()))
    return groups[firsts].tolist(), places, cuts[is_copied], int(used + copied_sizes.sum())


def _reversed(cuts: np.ndarray) -> np.ndarray:
    table = cuts.copy()
    for one, other in (("source", "target"), ("source_pitch", "target_pitch")):
        table[one], table[other] = cuts[other], cuts[one]
    return table
