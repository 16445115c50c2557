"""Read once, then exchange: who reads the bytes that others need, and in which round they are sent.

Chunks that the same ranks need from the same owners form a *stream*, which is cut into *messages*. A rank receives at
most one message a round, in slices from the ranks that share out its reading. Every rank gives each stream the same
rounds, but spells out only the messages that it reads or receives, so its work follows its own share.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from shardload.boxes import Region, ceil_div, share, union
from shardload.formats.encoding import MOST_FIELDS
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile

Ranks = tuple[int, ...]
CHUNK = np.dtype(f"S{16 * MOST_FIELDS}")
"""A chunk as a key: for each field, the address and the length of its bytes, as int64s."""
_LEAST_SLICE_BYTES = 256 << 10  # a smaller request takes about as long


class SharedFile(NamedTuple):
    """One copy of a file, and the ranks that can read it."""

    file: File
    owners: Ranks
    regions: dict[Region, Ranks]
    """For a tensor that no rank has whole."""


class Slice(NamedTuple):
    """A byte range that one rank reads, and its place in the receivers' staging buffers."""

    file: File
    offset: int
    length: int
    staged_at: int
    sent: int
    """How many bytes travel. With a `region`, only the range's elements that lie in it do."""
    region: Region | None = None


class RangesMessage:
    """Byte ranges for some receivers. Each group of ranges is laid end to end, and its readers take equal shares."""

    def __init__(self, receivers: Ranks, groups: list[tuple[Ranks, list[Slice]]]) -> None:
        self.receivers, self.groups = receivers, groups

    def sizes(self) -> Counter[int]:
        """Return how many bytes each reader sends to each receiver."""
        sizes = Counter[int]()
        for readers, ranges in self.groups:
            least, extra = divmod(_sent_bytes(ranges), len(readers))
            sizes.update({reader: least + (index < extra) for index, reader in enumerate(readers)})
        return sizes

    def slices(self, reader: int) -> Iterator[Slice]:
        """Yield what one rank reads of this message."""
        for readers, ranges in self.groups:
            if reader not in readers:
                continue
            if len(readers) == 1:
                yield from ranges
                continue
            own = share(_sent_bytes(ranges), len(readers), readers.index(reader))
            before = 0
            for file, offset, length, staged_at, _, _ in ranges:
                start = max(0, own.start - before)
                stop = min(length, own.stop - before)
                before += length
                if start < stop:
                    yield Slice(file, offset + start, stop - start, staged_at + start, stop - start)

    @property
    def arrives_in_order(self) -> bool:
        """Whether the readers' bytes, in rank order, are the staged bytes."""
        if len(self.groups) != 1:
            return False
        _, ranges = self.groups[0]
        return all(read.sent == read.length for read in ranges)


class _MessageStream(NamedTuple):
    """Chunks that the same ranks need from the same owners."""

    receivers: Ranks
    kinds: list[int]
    """The kinds of copies that the chunks lie in."""
    chunk_numbers: np.ndarray
    bounds: list[int]
    """Where in `chunk_numbers` the messages start and end."""
    part: int = 0
    """Each message of a scattered tensor is a stream of its own, and this is its number."""


class _Needs(NamedTuple):
    """Which ranks need which chunks."""

    rank_sets: list[Ranks]
    """The ranks of one set need just the same chunks."""
    audiences: list[int]
    """Each is a bit mask of `rank_sets`."""
    chunks: np.ndarray
    """For each chunk and field, an address and a length."""
    audience_of: np.ndarray

    def ranks_of(self, audience: int) -> Ranks:
        return tuple(sorted(rank for bit in _bits(self.audiences[audience]) for rank in self.rank_sets[bit]))


class _Timetable:
    """How busy each rank is, after the streams that have their rounds so far."""

    def __init__(self, size: int, round_bytes: int) -> None:
        self._round_bytes = round_bytes
        self._free_from = np.zeros(size, np.int64)
        """Each rank's first round in which it receives nothing."""
        self.sending = [(0, 0)] * size
        """Each rank's last round, and the bytes that it sends in it."""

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


class Round:
    """One round, as one rank sees it."""

    def __init__(self) -> None:
        self.received: RangesMessage | None = None
        self.served: list[tuple[Ranks, list[Slice]]] = []
        """This rank's slices of each message, with the message's receivers."""

    @property
    def served_bytes(self) -> int:
        return sum(_sent_bytes(slices) for _, slices in self.served)


class RoundPlanner:
    """Plans one rank's rounds. The copies lie end to end in one address space, each at its entry of `starts`."""

    def __init__(self, copies: Sequence[SharedFile], size: int, rank: int, read_once: bool) -> None:
        """Without `read_once`, only ranks that cannot see a chunk's files are sent it."""
        self._copies, self._size, self._rank, self._read_once = copies, size, rank, read_once
        extents = [copy.file.size + 1 for copy in copies[:-1]]
        self.starts = np.array(list(accumulate(extents, initial=0)), np.int64)
        # Copies are of one kind if the same ranks hold them, whole or in the same groups.
        kinds: dict[tuple[Ranks, ...], int] = {}
        kind_of = [kinds.setdefault((copy.owners, *copy.regions.values()), len(kinds)) for copy in copies]
        self._kind_of = np.array(kind_of)
        self._holders = list(kinds)
        """For each kind, the ranks that have such a copy whole, and then those of each region."""
        self._owners = [frozenset(holders[0]) for holders in kinds]

    def plan(self, needs: Iterable[tuple[Ranks, np.ndarray]], round_bytes: int) -> tuple[list[Round], dict[bytes, int]]:
        """Return the rounds, and for each chunk that this rank is sent, the round that brings it.

        `needs` gives each set of ranks that need just the same chunks, with those chunks.
        """
        rounds: list[Round] = []
        arrivals: dict[bytes, int] = {}
        timetable = _Timetable(self._size, round_bytes)
        all_needs = _who_needs_what(needs)
        for stream in self._streams(all_needs, round_bytes):
            receivers = stream.receivers
            chunks = all_needs.chunks[stream.chunk_numbers]
            first_turn = len(rounds)
            readers = self._readers(stream, timetable)
            message_count = len(stream.bounds) - 1
            if message_count == 1:  # single messages may share a round
                sizes = self._message(receivers, readers, chunks, round_bytes, first_turn).sizes()
                loads = {reader: size * len(receivers) for reader, size in sizes.items()}
            else:  # a longer stream keeps its readers to itself
                loads = dict.fromkeys(chain.from_iterable(readers.values()), round_bytes)
            booked = timetable.book(receivers, loads, message_count)
            while len(rounds) < booked.stop:
                rounds.append(Round())

            receives = self._rank in receivers
            if not receives and self._rank not in loads:
                continue
            for index, (first, last) in enumerate(pairwise(stream.bounds)):
                number = booked[index]
                message = self._message(receivers, readers, chunks[first:last], round_bytes, first_turn + index)
                if receives:
                    rounds[number].received = message
                    arrivals.update(dict.fromkeys(chunk_keys(chunks[first:last]), number))
                if own := list(message.slices(self._rank)):
                    rounds[number].served.append((receivers, own))
        return rounds, arrivals

    def _streams(self, needs: _Needs, round_bytes: int) -> list[_MessageStream]:
        """Return the streams, in the order in which they get their rounds."""
        addresses, lengths = needs.chunks[..., 0], needs.chunks[..., 1]
        field_kinds = self._kind_of[self.starts.searchsorted(addresses, "right") - 1]
        # A field that a chunk lacks counts as its codes, which come first and which every chunk has.
        field_kinds = np.where(lengths, field_kinds, field_kinds[:, :1])
        audience_ranks: dict[int, Ranks] = {}
        streams = []
        for members in _alike_chunks(needs, field_kinds):
            audience = needs.audience_of[members[0]]
            if audience not in audience_ranks:
                audience_ranks[audience] = needs.ranks_of(audience)
            kinds = np.unique(field_kinds[members]).tolist()
            owners = [self._owners[kind] for kind in kinds]
            receivers = audience_ranks[audience]
            if not self._read_once or len(receivers) == 1:
                self_reading = frozenset.intersection(*owners)
                receivers = tuple(rank for rank in receivers if rank not in self_reading)
            if not receivers:
                continue
            bounds = batch_bounds(lengths[members].sum(1), _message_bytes(owners, receivers, round_bytes))
            if all(owners):
                streams.append(_MessageStream(receivers, kinds, members, bounds))
            else:  # each message of a scattered tensor has other readers
                for part, (first, last) in enumerate(pairwise(bounds)):
                    streams.append(_MessageStream(receivers, kinds, members[first:last], [0, last - first], part))
        # Large audiences go first, so that the smaller ones within them can then run side by side.
        return sorted(streams, key=lambda stream: (stream.part, -len(stream.receivers)))

    def _readers(self, stream: _MessageStream, timetable: _Timetable) -> dict[Ranks, Ranks]:
        """Return who reads for each set of holders: the stream's own receivers if they can, and else the least busy."""
        readers = {}
        for kind in stream.kinds:
            for holders in self._holders[kind]:
                chosen: Collection[int] = set(holders).intersection(stream.receivers)
                if not chosen:
                    chosen = sorted(holders, key=timetable.sending.__getitem__)[: len(stream.receivers)]
                readers[holders] = tuple(sorted(chosen))
        return readers

    def _message(
        self, receivers: Ranks, readers: dict[Ranks, Ranks], chunks: np.ndarray, round_bytes: int, turn: int
    ) -> RangesMessage:
        """The ranges are merged and staged in the order of their addresses, as a batch's reads are."""
        spans = union([(start, start + size) for start, size in chunks.reshape(-1, 2).tolist() if size])
        numbers = self.starts.searchsorted([start for start, _ in spans], "right") - 1
        whole: dict[Ranks, list[Slice]] = {}
        groups = []
        staged = 0
        for (start, stop), number, base in zip(spans, numbers.tolist(), self.starts[numbers].tolist(), strict=True):
            file, owners, regions = self._copies[number]
            read = Slice(file, start - base, stop - start, staged, stop - start)
            staged += read.length
            if owners or not isinstance(file, ScatteredFile):
                whole.setdefault(owners, []).append(read)
                continue
            for region, ranks in regions.items():
                nbytes = file.bytes_before(region, stop - base) - file.bytes_before(region, start - base)
                if nbytes:
                    groups.append((_in_turn(readers[ranks], 1, turn), [read._replace(sent=nbytes, region=region)]))
        for owners, ranges in whole.items():
            total = _sent_bytes(ranges)
            reader_count = max(total // _LEAST_SLICE_BYTES, ceil_div(total * len(receivers), round_bytes))
            groups.append((_in_turn(readers[owners], reader_count, turn), ranges))
        return RangesMessage(receivers, groups)


def batch_bounds(sizes: np.ndarray, limit: int) -> list[int]:
    """Return the bounds of batches of `sizes`. A batch takes as many as fit in `limit`, and at least one."""
    totals = np.concatenate([[0], sizes.cumsum()])
    stop_from = (totals.searchsorted(totals + limit, "right") - 1).tolist()
    bounds = [0]
    while bounds[-1] < len(sizes):
        start = bounds[-1]
        bounds.append(max(stop_from[start], start + 1))
    return bounds


def chunk_keys(chunks: np.ndarray) -> list[bytes]:
    """Return a hashable key for each chunk."""
    keys: list[bytes] = chunks.ravel().view(CHUNK).tolist()
    return keys


def _who_needs_what(needs: Iterable[tuple[Ranks, np.ndarray]]) -> _Needs:
    rank_sets: list[Ranks] = []
    masks: dict[bytes, int] = {}
    for ranks, chunks in needs:
        bit = 1 << len(rank_sets)
        interned: dict[int, int] = {}  # with many ranks, a mask is a large number
        for key in chunk_keys(chunks):
            mask = masks.get(key, 0) | bit
            masks[key] = interned.setdefault(mask, mask)
        rank_sets.append(ranks)
    audiences: dict[int, int] = {}
    audience_of = np.array([audiences.setdefault(mask, len(audiences)) for mask in masks.values()], np.int64)
    all_chunks = np.array(list(masks), CHUNK).view(np.int64).reshape(-1, MOST_FIELDS, 2)
    return _Needs(rank_sets, list(audiences), all_chunks, audience_of)


def _alike_chunks(needs: _Needs, field_kinds: np.ndarray) -> list[np.ndarray]:
    """Group the chunks' numbers by their audience and their kinds of copies. Each group is in storage order."""
    if not len(needs.chunks):
        return []
    group_keys = np.stack([field_kinds.min(1), field_kinds.max(1), needs.audience_of])
    order = np.lexsort((needs.chunks[:, 0, 0], *group_keys))
    is_edge = np.diff(group_keys[:, order], prepend=-1, append=-1).any(0)
    return [order[first:last] for first, last in pairwise(np.flatnonzero(is_edge).tolist())]


def _message_bytes(owners: list[frozenset[int]], receivers: Ranks, round_bytes: int) -> int:
    """Return the most bytes of a message. Where few ranks serve many, each sends several times what one receives."""
    fewest = len(receivers)
    for ranks in owners:
        readers = ranks.intersection(receivers) or ranks
        fewest = min(fewest, max(1, len(readers)))
    return round_bytes * fewest // len(receivers)


def _sent_bytes(slices: Iterable[Slice]) -> int:
    return sum(read.sent for read in slices)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        bit = mask.bit_length() - 1
        yield bit
        mask ^= 1 << bit


def _in_turn(ranks: Ranks, count: int, turn: int) -> Ranks:
    """Return `count` of the ranks, in rank order. Each turn takes the next ones."""
    if count >= len(ranks):
        return ranks
    first = turn * count % len(ranks)
    wrapped = max(0, first + count - len(ranks))
    return (*ranks[:wrapped], *ranks[first : first + count])
