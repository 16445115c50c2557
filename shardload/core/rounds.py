"""Read once, then exchange: who reads the bytes that others need, and in which round they are sent.

Chunks that the same ranks need are gathered into *messages*. A rank receives at most one message a round, in slices
from the ranks that share out its reading. Every rank works out the same rounds.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from shardload.boxes import Region, ceil_div, share, union
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile

Ranks = tuple[int, ...]
Chunk = tuple[tuple[int, int, int], ...]
"""The number of the file's copy, the offset and the length, for each field's byte range."""

_LEAST_SLICE_BYTES = 256 << 10  # a smaller request takes about as long
_STRIDE_BYTES = 8 << 20


class FileCopy(NamedTuple):
    """One copy of a file, and the ranks that can read it."""

    file: File
    owners: Ranks
    regions: dict[Region, Ranks]
    """For a tensor that no rank has whole."""


class Slice(NamedTuple):
    """A byte range that one rank reads, and its place in the receivers' staging buffers."""

    reader: int
    file: File
    offset: int
    length: int
    staged_at: int
    sent: int
    """How many bytes travel. With a `region`, only the range's elements that lie in it do."""
    region: Region | None = None


@dataclass
class Round:
    """One round, as one rank sees it. Slices are in the order of their readers."""

    received: list[Slice] | None = None
    served: list[tuple[Ranks, list[Slice]]] = field(default_factory=list)
    """This rank's slices of each message, with the message's receivers."""

    @property
    def served_bytes(self) -> int:
        return sum(each.sent for _, slices in self.served for each in slices)


def plan_rounds(
    needs: Sequence[Sequence[Chunk]], copies: Sequence[FileCopy], read_once: bool, round_bytes: int, rank: int
) -> tuple[list[Round], list[list[Chunk]]]:
    """Return this rank's rounds, and the chunks of each message that it receives, in order.

    Without `read_once`, only ranks that cannot see a chunk's files are sent it.
    """
    rounds: list[Round] = []
    received = []
    next_free, read_so_far = [0] * len(needs), Counter[int]()
    sending = [(0, 0)] * len(needs)  # each rank's latest round, and the bytes that it sends in it
    for receivers, chunks in _messages(needs, copies, read_once, round_bytes):
        slices = sorted(_slices(receivers, chunks, copies, read_so_far, round_bytes), key=lambda each: each.reader)
        sent = Counter[int]()
        for each in slices:
            sent[each.reader] += each.sent * len(receivers)
            read_so_far[each.reader] += each.sent
        room = [sending[reader][0] + (0 < sending[reader][1] > round_bytes - sent[reader]) for reader in sent]
        number = max(*room, *(next_free[each] for each in receivers))
        for reader, nbytes in sent.items():
            sending[reader] = (number, nbytes + (sending[reader][1] if sending[reader][0] == number else 0))
        for member in receivers:
            next_free[member] = number + 1
        rounds += (Round() for _ in range(len(rounds), number + 1))
        if rank in receivers:
            rounds[number].received = slices
            received.append(chunks)
        if rank in sent:
            rounds[number].served.append((receivers, [each for each in slices if each.reader == rank]))
    return rounds, received


def _messages(
    needs: Sequence[Sequence[Chunk]], copies: Sequence[FileCopy], read_once: bool, round_bytes: int
) -> list[tuple[Ranks, list[Chunk]]]:
    owners = [frozenset(each.owners) for each in copies]
    needed_by: dict[Chunk, list[int]] = {}
    for rank, chunks in enumerate(needs):
        for chunk in chunks:
            needed_by.setdefault(chunk, []).append(rank)
    by_receivers: dict[Ranks, list[Chunk]] = {}
    for chunk, ranks in needed_by.items():
        if not read_once or len(ranks) == 1:
            ranks = [rank for rank in ranks if not all(rank in owners[copy] for copy, _, _ in chunk)]
        if ranks:
            by_receivers.setdefault(tuple(ranks), []).append(chunk)
    numbered = []
    for receivers, chunks in by_receivers.items():
        # Going across the files keeps all their owners busy.
        chunks.sort(key=lambda chunk: (chunk[0][1] // _STRIDE_BYTES, chunk))
        messages: list[list[Chunk]] = [[]]
        total = 0.0
        for chunk in chunks:
            # Where few ranks can serve many, each of them sends several times what one receives.
            load = sum(size * max(1, len(receivers) / (len(owners[copy]) or 1)) for copy, _, size in chunk)
            if messages[-1] and total + load > round_bytes:
                messages, total = [*messages, []], 0
            messages[-1].append(chunk)
            total += load
        numbered += [(number, receivers, message) for number, message in enumerate(messages)]
    # All sets of receivers advance together.
    return [each[1:] for each in sorted(numbered, key=lambda each: each[:2])]


def _slices(
    receivers: Ranks, chunks: list[Chunk], copies: Sequence[FileCopy], read_so_far: Counter[int], round_bytes: int
) -> Iterator[Slice]:
    """The ranges are merged and staged in the order of files and offsets, as a batch's reads are."""

    def best(ranks: Ranks, count: int) -> list[int]:
        return sorted(ranks, key=lambda rank: (rank not in members, read_so_far[rank]))[:count]

    members, staged = set(receivers), 0
    by_owners: dict[Ranks, list[Slice]] = {}
    for number, ranges in groupby(sorted(each for chunk in chunks for each in chunk), lambda each: each[0]):
        file, owners, regions = copies[number]
        for start, stop in union((offset, offset + size) for _, offset, size in ranges):
            read = Slice(0, file, start, stop - start, staged, stop - start)
            staged += read.length
            if owners or not isinstance(file, ScatteredFile):
                by_owners.setdefault(owners, []).append(read)
                continue
            for region, ranks in regions.items():
                if nbytes := file.bytes_before(region, stop) - file.bytes_before(region, start):
                    yield read._replace(reader=best(ranks, 1)[0], sent=nbytes, region=region)
    for owners, reads in by_owners.items():
        total = sum(read.length for read in reads)
        wanted = max(total // _LEAST_SLICE_BYTES, ceil_div(total * len(receivers), round_bytes))
        yield from _divided(reads, total, best(owners, min(wanted, len(receivers))))


def _divided(reads: list[Slice], total: int, readers: list[int]) -> Iterator[Slice]:
    """Lay the reads end to end, and give each reader an equal share."""
    index = done = 0
    for read in reads:
        start = 0
        while start < read.length:
            left = share(total, len(readers), index).stop - done
            nbytes = min(left, read.length - start)
            yield Slice(readers[index], read.file, read.offset + start, nbytes, read.staged_at + start, nbytes)
            start, done, index = start + nbytes, done + nbytes, index + (nbytes == left)
