"""Read once, then exchange: who reads the bytes that others need, and in which round they are sent.

Bands that the same ranks need are gathered into *parcels*. A rank receives at most one parcel a round, in slices
from the ranks that share out its reading. Every rank works out the same rounds.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardload.boxes import Region, ceil_div, share
from shardload.planning.schedule import Window, merged
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile

Ranks = tuple[int, ...]
BandKey = tuple[tuple[int, int, int], ...]
"""The file number, offset and length of each of a band's windows."""

_LEAST_SLICE_BYTES = 256 << 10  # a smaller request takes about as long
_STRIDE_BYTES = 8 << 20


class Holding(NamedTuple):
    """Who can read a file."""

    file: File
    seers: Ranks
    pieces: dict[Region, Ranks]
    """For a tensor that no rank has whole."""


class Slice(NamedTuple):
    reader: int
    read: Window
    """With its place in the parcel."""
    nbytes: int
    region: Region | None = None
    """If set, only the elements of the read that lie in it."""


class Parcel(NamedTuple):
    audience: Ranks
    bands: list[BandKey]
    slices: list[Slice]
    """In the order of their readers."""


@dataclass
class Round:
    """As one rank sees it."""

    received: Parcel | None = None
    served: list[Parcel] = field(default_factory=list)
    """With only this rank's slices."""


def plan_rounds(
    needs: Sequence[Sequence[BandKey]], holdings: Sequence[Holding], read_once: bool, round_bytes: int, rank: int
) -> list[Round]:
    """Without `read_once`, only ranks that cannot see a band's files are sent it."""
    rounds: list[Round] = []
    next_free, read_so_far = [0] * len(needs), Counter[int]()
    sending = [(0, 0)] * len(needs)  # each rank's latest round, and the bytes that it sends in it
    for audience, bands in _parcels(needs, holdings, read_once, round_bytes):
        slices = sorted(_slices(audience, bands, holdings, read_so_far, round_bytes), key=lambda each: each.reader)
        sent = Counter[int]()
        for each in slices:
            sent[each.reader] += each.nbytes * len(audience)
            read_so_far[each.reader] += each.nbytes
        room = [sending[reader][0] + (0 < sending[reader][1] > round_bytes - sent[reader]) for reader in sent]
        number = max(*room, *(next_free[each] for each in audience))
        for reader, nbytes in sent.items():
            sending[reader] = (number, nbytes + (sending[reader][1] if sending[reader][0] == number else 0))
        for member in audience:
            next_free[member] = number + 1
        rounds += (Round() for _ in range(len(rounds), number + 1))
        if rank in audience:
            rounds[number].received = Parcel(audience, bands, slices)
        if rank in sent:
            rounds[number].served.append(Parcel(audience, bands, [each for each in slices if each.reader == rank]))
    return rounds


def _parcels(
    needs: Sequence[Sequence[BandKey]], holdings: Sequence[Holding], read_once: bool, round_bytes: int
) -> list[tuple[Ranks, list[BandKey]]]:
    seers = [frozenset(each.seers) for each in holdings]
    audiences: dict[BandKey, list[int]] = {}
    for rank, bands in enumerate(needs):
        for band in bands:
            audiences.setdefault(band, []).append(rank)
    by_audience: dict[Ranks, list[BandKey]] = {}
    for band, ranks in audiences.items():
        if not read_once or len(ranks) == 1:
            ranks = [rank for rank in ranks if not all(rank in seers[file] for file, _, _ in band)]
        if ranks:
            by_audience.setdefault(tuple(ranks), []).append(band)
    numbered = []
    for audience, bands in by_audience.items():
        # Going across the files keeps all their holders busy.
        bands.sort(key=lambda band: (band[0][1] // _STRIDE_BYTES, band))
        parcels: list[list[BandKey]] = [[]]
        total = 0.0
        for band in bands:
            # Where few ranks can serve many, each of them sends several times what one receives.
            load = sum(size * max(1, len(audience) / (len(seers[file]) or 1)) for file, _, size in band)
            if parcels[-1] and total + load > round_bytes:
                parcels, total = [*parcels, []], 0
            parcels[-1].append(band)
            total += load
        numbered += [(number, audience, parcel) for number, parcel in enumerate(parcels)]
    # All audiences advance together.
    return [each[1:] for each in sorted(numbered, key=lambda each: each[:2])]


def _slices(
    audience: Ranks, bands: list[BandKey], holdings: Sequence[Holding], read_so_far: Counter[int], round_bytes: int
) -> Iterator[Slice]:
    def best(ranks: Ranks, count: int) -> list[int]:
        return sorted(ranks, key=lambda rank: (rank not in members, read_so_far[rank]))[:count]

    members = set(audience)
    holding_of = {holdings[file].file: holdings[file] for band in bands for file, _, _ in band}
    by_seers: dict[Ranks, list[Window]] = {}
    for read in merged([Window(holdings[file].file, offset, size, 0) for band in bands for file, offset, size in band]):
        file, seers, pieces = holding_of[read.file]
        if seers or not isinstance(file, ScatteredFile):
            by_seers.setdefault(seers, []).append(read)
            continue
        for region, ranks in pieces.items():
            if nbytes := file.bytes_before(region, read.offset + read.nbytes) - file.bytes_before(region, read.offset):
                yield Slice(best(ranks, 1)[0], read, nbytes, region)
    for seers, reads in by_seers.items():
        total = sum(read.nbytes for read in reads)
        wanted = max(total // _LEAST_SLICE_BYTES, ceil_div(total * len(audience), round_bytes))
        readers = best(seers, min(wanted, len(audience)))
        yield from _divided(reads, total, readers)


def _divided(reads: list[Window], total: int, readers: list[int]) -> Iterator[Slice]:
    """The reads, laid end to end, in equal shares."""
    index = done = 0
    for read in reads:
        start = 0
        while start < read.nbytes:
            left = share(total, len(readers), index).stop - done
            nbytes = min(left, read.nbytes - start)
            yield Slice(
                readers[index], Window(read.file, read.offset + start, nbytes, 0, read.staged_at + start), nbytes
            )
            start, done, index = start + nbytes, done + nbytes, index + (nbytes == left)
