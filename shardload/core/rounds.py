"""Read once, then exchange: who reads the bytes that others need, and in which round they are sent.

Chunks that the same ranks need from the same owners form a *stream*, which is cut into *messages*. A rank receives at
most one message a round, in slices from the ranks that share out its reading. Every rank gives each stream the same
rounds, but spells out only the messages that it reads or receives, so its work follows its own share.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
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
            each, extra = divmod(sum(one.sent for one in ranges), len(readers))
            sizes.update({reader: each + (index < extra) for index, reader in enumerate(readers)})
        return sizes

    def slices(self, reader: int) -> Iterator[Slice]:
        for readers, ranges in (group for group in self.groups if reader in group[0]):
            if len(readers) == 1:
                yield from ranges
                continue
            own, before = share(sum(each.sent for each in ranges), len(readers), readers.index(reader)), 0
            for file, offset, length, staged_at, _, _ in ranges:
                start, stop, before = max(0, own.start - before), min(length, own.stop - before), before + length
                if start < stop:
                    yield Slice(file, offset + start, stop - start, staged_at + start, stop - start)

    @property
    def arrives_in_order(self) -> bool:
        """Whether the readers' bytes, in rank order, are the staged bytes."""
        return len(self.groups) == 1 and all(each.sent == each.length for each in self.groups[0][1])


class Round:
    """One round, as one rank sees it."""

    def __init__(self) -> None:
        self.received: RangesMessage | None = None
        self.served: list[tuple[Ranks, list[Slice]]] = []
        """This rank's slices of each message, with the message's receivers."""

    @property
    def served_bytes(self) -> int:
        return sum(each.sent for _, slices in self.served for each in slices)


class RoundPlanner:
    """Plans one rank's rounds. The copies lie end to end in one address space, each at its entry of `starts`."""

    def __init__(self, copies: Sequence[SharedFile], size: int, rank: int, read_once: bool) -> None:
        """Without `read_once`, only ranks that cannot see a chunk's files are sent it."""
        self._copies, self._size, self._rank, self._read_once = copies, size, rank, read_once
        self.starts = np.array(list(accumulate((each.file.size + 1 for each in copies[:-1]), initial=0)), np.int64)
        kinds: dict[tuple[Ranks, ...], int] = {}
        # Copies are of one kind if the same ranks hold them, whole or in the same groups.
        holders = [(each.owners, *each.regions.values()) for each in copies]
        self._kind_of = np.array([kinds.setdefault(each, len(kinds)) for each in holders])
        self._holders = list(kinds)
        self._owners = [frozenset(each[0]) for each in kinds]

    def plan(self, needs: Iterable[tuple[Ranks, np.ndarray]], round_bytes: int) -> tuple[list[Round], dict[bytes, int]]:
        """Return the rounds, and for each chunk that this rank is sent, the round that brings it.

        `needs` gives each set of ranks that need just the same chunks, with those chunks.
        """
        rounds: list[Round] = []
        arrivals: dict[bytes, int] = {}
        receiving = np.zeros(self._size, np.int64)  # each rank's first round in which it receives nothing
        sending = [(0, 0)] * self._size  # each rank's last round, and the bytes that it sends in it
        for receivers, kinds, chunks, bounds in self._streams(needs, round_bytes):
            readers = {
                ranks: self._readers(ranks, receivers, sending) for kind in kinds for ranks in self._holders[kind]
            }
            # A stream of several messages keeps its readers to itself. Single messages may share a round.
            loads = dict.fromkeys((reader for each in readers.values() for reader in each), round_bytes)
            if len(bounds) == 2:
                sizes = self._message(receivers, readers, chunks, round_bytes, len(rounds)).sizes()
                loads = {reader: size * len(receivers) for reader, size in sizes.items()}
            turn, members = len(rounds), list(receivers)
            room = (sending[each][0] + (0 < sending[each][1] > round_bytes - load) for each, load in loads.items())
            start = max(int(receiving[members].max()), *room, 0)
            receiving[members] = stop = start + len(bounds) - 1
            for reader, load in loads.items():
                sending[reader] = stop - 1, load + (sending[reader][1] if sending[reader][0] == stop - 1 else 0)
            rounds += (Round() for _ in range(len(rounds), stop))
            receives = self._rank in receivers
            for number, (first, last) in enumerate(pairwise(bounds), start) if receives or self._rank in loads else ():
                message = self._message(receivers, readers, chunks[first:last], round_bytes, turn + number - start)
                if receives:
                    rounds[number].received = message
                    arrivals.update(dict.fromkeys(chunks[first:last].ravel().view(CHUNK).tolist(), number))
                if own := list(message.slices(self._rank)):
                    rounds[number].served.append((receivers, own))
        return rounds, arrivals

    def _streams(
        self, needs: Iterable[tuple[Ranks, np.ndarray]], round_bytes: int
    ) -> Iterator[tuple[Ranks, list[int], np.ndarray, list[int]]]:
        """Yield each stream's receivers, kinds of copies and chunks, and where in those its messages start and end."""
        alike, audiences, chunks, audience_of = _who_needs_what(needs)
        kinds = np.where(chunks[..., 1], self._kind_of[self.starts.searchsorted(chunks[..., 0], "right") - 1], -1)
        # The codes come first, and every chunk has them.
        kinds = np.where(kinds < 0, kinds[:, :1], kinds)
        keys = np.stack([chunks[:, 0, 0], kinds.min(1), kinds.max(1), audience_of])
        order = np.lexsort(keys)
        edges = np.flatnonzero(np.diff(keys[1:, order], prepend=-1, append=-1).any(0)).tolist() if len(order) else []
        streams, ranks_of = [], {}
        for own in (order[first:last] for first, last in pairwise(edges)):
            if (audience := audience_of[own[0]]) not in ranks_of:
                ranks_of[audience] = tuple(sorted(rank for bit in _bits(audiences[audience]) for rank in alike[bit]))
            receivers, used = ranks_of[audience], np.unique(kinds[own]).tolist()
            if not self._read_once or len(receivers) == 1:
                able = frozenset.intersection(*(self._owners[kind] for kind in used))
                receivers = tuple(rank for rank in receivers if rank not in able)
            if not receivers:
                continue
            # Where few ranks can serve many, each of them sends several times what one receives.
            fewest = min(len(able.intersection(receivers) or able) or 1 for able in map(self._owners.__getitem__, used))
            bounds = fill(chunks[own, :, 1].sum(1), round_bytes * min(fewest, len(receivers)) // len(receivers))
            if all(self._owners[kind] for kind in used):
                streams.append((0, receivers, used, own, bounds))
            else:  # each message of a scattered tensor has other readers
                parts = enumerate(pairwise(bounds))
                streams += [(at, receivers, used, own[first:last], [0, last - first]) for at, (first, last) in parts]
        # Large audiences go first, so that the smaller ones within them can then run side by side.
        for _, receivers, used, own, bounds in sorted(streams, key=lambda each: (each[0], -len(each[1]))):
            yield receivers, used, chunks[own], bounds

    def _readers(self, owners: Ranks, receivers: Ranks, sending: list[tuple[int, int]]) -> Ranks:
        """Return those of `owners` that read for a stream: its own receivers if they can, and else the least busy."""
        members = tuple(sorted(set(owners).intersection(receivers)))
        return members or tuple(sorted(sorted(owners, key=sending.__getitem__)[: len(receivers)]))

    def _message(
        self, receivers: Ranks, readers: dict[Ranks, Ranks], chunks: np.ndarray, round_bytes: int, turn: int
    ) -> RangesMessage:
        """The ranges are merged and staged in the order of their addresses, as a batch's reads are."""
        spans = union([(start, start + size) for start, size in chunks.reshape(-1, 2).tolist() if size])
        numbers = self.starts.searchsorted([start for start, _ in spans], "right") - 1
        whole: dict[Ranks, list[Slice]] = {}
        groups, staged = [], 0
        for (start, stop), number, base in zip(spans, numbers.tolist(), self.starts[numbers].tolist(), strict=True):
            file, owners, regions = self._copies[number]
            read = Slice(file, start - base, stop - start, staged, stop - start)
            staged += read.length
            if owners or not isinstance(file, ScatteredFile):
                whole.setdefault(owners, []).append(read)
                continue
            for region, ranks in regions.items():
                if nbytes := file.bytes_before(region, stop - base) - file.bytes_before(region, start - base):
                    groups.append((_in_turn(readers[ranks], 1, turn), [read._replace(sent=nbytes, region=region)]))
        for owners, ranges in whole.items():
            total = sum(each.length for each in ranges)
            wanted = max(total // _LEAST_SLICE_BYTES, ceil_div(total * len(receivers), round_bytes))
            groups.append((_in_turn(readers[owners], wanted, turn), ranges))
        return RangesMessage(receivers, groups)


def fill(sizes: np.ndarray, limit: int) -> list[int]:
    """Return the bounds of runs of `sizes`. A run takes as many as fit in `limit`, and at least one."""
    totals = np.concatenate([[0], sizes.cumsum()])
    fitting, bounds = (totals.searchsorted(totals + limit, "right") - 1).tolist(), [0]
    while bounds[-1] < len(sizes):
        bounds.append(max(fitting[bounds[-1]], bounds[-1] + 1))
    return bounds


def _who_needs_what(needs: Iterable[tuple[Ranks, np.ndarray]]) -> tuple[list[Ranks], list[int], np.ndarray, np.ndarray]:
    """Return the sets of ranks, the distinct audiences as bit masks of those, the chunks, and each one's audience."""
    alike: list[Ranks] = []
    masks: dict[bytes, int] = {}
    for ranks, chunks in needs:
        bit, shared = 1 << len(alike), dict[int, int]()
        for key in chunks.ravel().view(CHUNK).tolist():
            mask = masks.get(key, 0) | bit
            masks[key] = shared.setdefault(mask, mask)
        alike.append(ranks)
    audiences: dict[int, int] = {}
    audience_of = np.array([audiences.setdefault(mask, len(audiences)) for mask in masks.values()], np.int64)
    chunks = np.array(list(masks), CHUNK).view(np.int64).reshape(-1, MOST_FIELDS, 2)
    return alike, list(audiences), chunks, audience_of


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (bit := mask.bit_length() - 1)
        mask ^= 1 << bit


def _in_turn(ranks: Ranks, count: int, turn: int) -> Ranks:
    """Return `count` of the ranks, in rank order. Each turn takes the next ones."""
    first = turn * count % len(ranks)
    return (
        ranks if count >= len(ranks) else (*ranks[: max(0, first + count - len(ranks))], *ranks[first : first + count])
    )
