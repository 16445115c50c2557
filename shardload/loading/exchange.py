"""Sending stored bytes, still packed, from the ranks that read them to the ranks that need them."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import torch

from shardload.boxes import Region, region_shape
from shardload.errors import CheckpointError, LayoutError
from shardload.loading.staging import Stage
from shardload.planning.parcels import BandKey, Holding, Parcel, Round, Slice, plan_rounds
from shardload.planning.schedule import Band, batch_of
from shardload.ranks.peers import Peers
from shardload.storage.fetching import Fetcher, Read
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile

Mode = Literal["auto", "always", "never"] | bool
_MODES: dict[object, str] = {"auto": "auto", "always": "always", "never": "never", True: "always", False: "never"}
# Two rounds' reads, and one round's outgoing, incoming and staged bytes.
_BUFFERS, _BUFFERS_READ_AHEAD = 5, 2

_Pairs = tuple[tuple[tuple[int, int], ...], ...]


class _Access(NamedTuple):
    """What one rank can read."""

    versions: list[str | None]
    """Identifies its copy of each file. None where it has no copy."""
    regions: dict[int, _Pairs]
    """Its part of each tensor that is spread over ranks."""
    distant: bool


class Exchange:
    """Who can read which of a checkpoint's files. It serves any number of executions within one call.

    Each copy of a file is a holding of its own. A rank that has a copy gets bytes only from ranks that see that
    very copy, since two copies with one header may still hold different weights.
    """

    def __init__(self, peers: Peers, files: list[File], reports: list[_Access], read_once: bool) -> None:
        self.peers, self.read_once = peers, read_once
        self.holdings: list[Holding] = []
        self.numbers: dict[File, int] = {}
        """The holding that this rank reads each file from."""
        for number, file in enumerate(files):
            copies = _copies(number, file, reports)
            own = next((at for at, each in enumerate(copies) if peers.rank in each.seers), 0)
            self.numbers[file] = len(self.holdings) + own
            self.holdings += copies

    @classmethod
    def among(cls, peers: Peers, files: Mapping[str, File], mode: Mode = "auto") -> "Exchange | None":
        """Return None if each rank is to read for itself."""
        if not isinstance(mode, str | bool) or mode not in _MODES:
            raise LayoutError(f'exchange must be "auto", "always" or "never", not {mode!r}.')
        if peers.size == 1:
            return None
        listed = list(files.values())
        headers = [(each.name, each.size, each.header_crc) for each in listed]
        peers.agree({"`exchange`": _MODES[mode], "the checkpoint": headers}, LayoutError)
        regions = {
            number: tuple(tuple((run.start, run.stop) for run in runs) for runs in file.region)
            for number, file in enumerate(listed)
            if isinstance(file, ScatteredFile) and file.local.size
        }
        # Tensors in memory are never the same copy on two ranks.
        versions = [
            (f"rank {peers.rank}" if isinstance(file, TensorFile) else file.version) if file.visible else None
            for file in listed
        ]
        reports = peers.gather(_Access(versions, regions, any(file.distant for file in listed)), _Access)
        read_once = _MODES[mode] == "always" or any(each.distant for each in reports)
        if _MODES[mode] == "never" or not (read_once or any(None in each.versions for each in reports)):
            return None
        return cls(peers, listed, reports, read_once)


def _copies(number: int, file: File, reports: list[_Access]) -> list[Holding]:
    copies: dict[str, list[int]] = {}
    pieces: dict[Region, tuple[int, ...]] = {}
    for rank, (versions, regions, _) in enumerate(reports):
        if (version := versions[number]) is not None:
            copies.setdefault(version, []).append(rank)
        if number in regions:
            region = tuple(tuple(range(*run) for run in runs) for runs in regions[number])
            pieces[region] = (*pieces.get(region, ()), rank)
    held = sum(math.prod(region_shape(region)) for region in pieces)
    if not copies and not (isinstance(file, ScatteredFile) and held == math.prod(file.shape)):
        raise CheckpointError(
            f"The ranks of this group do not have {file.path} between them, each part once. Use the group that the "
            "checkpoint was opened with."
        )
    return [Holding(file, tuple(ranks), {}) for ranks in copies.values()] or [Holding(file, (), pieces)]


class Rounds:
    """One execution's part in an exchange. Every rank creates one and runs it, whether it needs anything or not."""

    def __init__(self, exchange: Exchange, bands: list[Band], budget: int) -> None:
        self._peers, peers = exchange.peers, exchange.peers
        self._bands: dict[BandKey, list[Band]] = {}
        for band in bands:
            key = tuple((exchange.numbers[window.file], window.offset, window.nbytes) for window in band.windows)
            self._bands.setdefault(key, []).append(band)
        reports = peers.gather((budget, list(self._bands)), tuple[int, list[BandKey]])
        self._round_bytes = round_bytes(min(each for each, _ in reports))
        needs = [keys for _, keys in reports]
        self._rounds = plan_rounds(needs, exchange.holdings, exchange.read_once, self._round_bytes, peers.rank)
        parcels = [each.received for each in self._rounds if each.received]
        received = {key for parcel in parcels for key in parcel.bands}
        self.own_bands = [band for key, alike in self._bands.items() if key not in received for band in alike]
        """Those that this rank is not sent."""
        self.bytes_read = sum(map(_served_bytes, self._rounds))
        self.buffer_bytes = max((sum(each.nbytes for each in parcel.slices) for parcel in parcels), default=1)
        self._unstarted = deque(self._rounds)
        self._started: deque[tuple[torch.Tensor, Future[Any]]] = deque()
        self._bytes_ahead = 0

    def __len__(self) -> int:
        return len(self._rounds)

    def read_ahead(self, fetcher: Fetcher) -> None:
        """It involves no other rank."""
        while self._unstarted:
            nbytes = _served_bytes(self._unstarted[0])
            if self._started and self._bytes_ahead + nbytes > _BUFFERS_READ_AHEAD * self._round_bytes:
                return
            buffer, reads, at = torch.empty(nbytes, dtype=torch.uint8, device="cpu"), [], 0
            for each in (each for parcel in self._unstarted.popleft().served for each in parcel.slices):
                reads.append(_read_for(each, buffer.numpy().data[at : at + each.nbytes]))
                at += each.nbytes
            self._started.append((buffer, fetcher.start(reads)))
            self._bytes_ahead += nbytes

    def run(self, fetcher: Fetcher, stage: Stage, after_round: Callable[[int], None]) -> None:
        for each in self._rounds:
            self.read_ahead(fetcher)
            buffer, reading = self._started.popleft()
            fetcher.result(reading)
            incoming = self._swap(each, buffer)
            self._bytes_ahead -= len(buffer)
            self.read_ahead(fetcher)
            if each.received:
                _unpack(each.received, incoming.numpy().data, stage.buffer())
                stage.decode(batch_of([band for key in each.received.bands for band in self._bands[key]]))
            after_round(len(buffer))

    def _swap(self, current: Round, buffer: torch.Tensor) -> torch.Tensor:
        outgoing, received = [buffer[:0]] * self._peers.size, [0] * self._peers.size
        sizes = [sum(each.nbytes for each in parcel.slices) for parcel in current.served]
        for parcel, data in zip(current.served, buffer.split(sizes) if sizes else (), strict=True):
            for rank in parcel.audience:
                outgoing[rank] = data
        for each in current.received.slices if current.received else ():
            received[each.reader] += each.nbytes
        return self._peers.swap(torch.cat(outgoing), list(map(len, outgoing)), received)


def round_bytes(budget: int) -> int:
    return max(1, budget // _BUFFERS)


def _served_bytes(current: Round) -> int:
    return sum(each.nbytes for parcel in current.served for each in parcel.slices)


def _read_for(piece: Slice, buffer: memoryview) -> Read:
    file, offset = piece.read.file, piece.read.offset
    if isinstance(file, ScatteredFile) and piece.region is not None:
        return file.local, file.bytes_before(piece.region, offset), buffer
    return file, offset, buffer


def _unpack(parcel: Parcel, incoming: memoryview, staging: memoryview) -> None:
    for _, read, nbytes, region in parcel.slices:
        data, incoming = incoming[:nbytes], incoming[nbytes:]
        place = staging[read.staged_at : read.staged_at + read.nbytes]
        if isinstance(read.file, ScatteredFile) and region is not None and nbytes < read.nbytes:
            read.file.scatter(region, data, read.offset, place)
        else:
            place[:] = data
