"""Sending stored bytes, still packed, from the ranks that read them to the ranks that need them."""

import hashlib
import math
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from shardload.boxes import Region, RegionBounds, bounds_of, region_from, region_shape
from shardload.core.rounds import RangesMessage, Round, RoundPlanner, SharedFile, Slice, chunk_keys
from shardload.errors import CheckpointError, LayoutError
from shardload.formats.encoding import MOST_FIELDS
from shardload.kernels.jobs import STAGING_SLACK
from shardload.ranks.communicator import Communicator
from shardload.ranks.groups import backends_of
from shardload.ranks.links import Links
from shardload.storage.fetching import Fetcher, Read
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile

Mode = Literal["auto", "always", "never"] | bool
_MODES: dict[object, str] = {"auto": "auto", "always": "always", "never": "never", True: "always", False: "never"}
# Two rounds' reads, and one round's outgoing, incoming and staged bytes.
ROUND_BUFFERS = 5
_BUFFERS_READ_AHEAD = 2


class _Readable(NamedTuple):
    """What one rank can read."""

    versions: list[str | None]
    """Each identifies its copy of one file, or is None if it has no copy."""
    regions: dict[int, RegionBounds]
    """Its part of each tensor that is spread over ranks."""
    distant: bool


class Exchange:
    """Which ranks can read which of a checkpoint's files. It serves any number of programs within one call.

    A rank that has a copy of a file gets its bytes only from ranks that see that very copy, since two copies with one
    header may still hold different weights.
    """

    def __init__(self, comm: Communicator, files: list[File], reports: list[_Readable], read_once: bool) -> None:
        self.files, self._comm = files, comm
        self._copies: list[SharedFile] = []
        own_copies = []
        for number, file in enumerate(files):
            copies = _copies(number, file, reports)
            # A rank that has no copy is sent the bytes of the first.
            own = next((index for index, copy in enumerate(copies) if comm.rank in copy.owners), 0)
            own_copies.append(len(self._copies) + own)
            self._copies += copies
        self._planner = RoundPlanner(self._copies, comm.size, comm.rank, read_once)
        self._own_starts = self._planner.starts[own_copies]

    @classmethod
    def among(cls, comm: Communicator, files: Mapping[str, File], mode: Mode = "auto") -> "Exchange | None":
        """Return None if each rank is to read for itself."""
        if not isinstance(mode, str | bool) or mode not in _MODES:
            raise LayoutError(f'exchange must be "auto", "always" or "never", not {mode!r}.')
        if comm.size == 1:
            return None
        mode_name = _MODES[mode]
        listed = list(files.values())
        headers = [(file.name, file.size, file.header_crc) for file in listed]
        comm.agree({"`exchange`": mode_name, "the checkpoint": headers}, LayoutError)
        reports = comm.gather(_readable(listed, comm.rank), _Readable)
        if mode_name == "never" or not listed:
            return None
        read_once = mode_name == "always" or any(report.distant for report in reports)
        some_lack_files = any(None in report.versions for report in reports)
        return cls(comm, listed, reports, read_once) if read_once or some_lack_files else None

    def plan(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, limit: int) -> tuple[list[Round], Any]:
        """Plan the rounds for this rank's chunks, which have a byte range for each field. Every rank must call this.

        Return them, and for each chunk which of this rank's messages brings it, or -1 if the rank reads it itself.
        """
        comm = self._comm
        addresses = np.where(sizes, self._own_starts[files] + offsets, 0)
        chunks = np.stack([addresses, sizes], 2)
        packed = _pack_chunks(chunks)
        digest = hashlib.sha256(packed).digest()
        limits, digests = zip(*comm.gather((limit, digest), tuple[int, bytes]), strict=True)

        # Of the ranks that need the same chunks, only the first sends its list.
        ranks_by_digest: dict[bytes, list[int]] = {}
        for rank, rank_digest in enumerate(digests):
            ranks_by_digest.setdefault(rank_digest, []).append(rank)
        is_first = ranks_by_digest[digest][0] == comm.rank
        lists = comm.gather(packed if is_first else b"", bytes)
        needs = ((tuple(ranks), _unpack_chunks(lists[ranks[0]])) for ranks in ranks_by_digest.values())

        rounds, arrivals = self._planner.plan(needs, min(limits))
        message_in_round = {number: message for message, number in enumerate(sorted(set(arrivals.values())))}
        messages = [message_in_round[arrivals[key]] if key in arrivals else -1 for key in chunk_keys(chunks)]
        return rounds, np.array(messages, np.int64)

    def links_for(self, gpu: torch.device | None) -> Links:
        """Return the links for a program whose destinations are on `gpu`. Every rank must call this."""
        uses_gpu = gpu is not None and self._comm.group is not None and "nccl" in backends_of(self._comm.group).values()
        return Links(self._comm, self._comm.topology([gpu] if gpu is not None and uses_gpu else []))


def _readable(files: list[File], rank: int) -> _Readable:
    versions: list[str | None] = []
    regions = {}
    for number, file in enumerate(files):
        if not file.visible:
            versions.append(None)
        elif isinstance(file, TensorFile):  # tensors in memory are never the same copy on two ranks
            versions.append(f"rank {rank}")
        else:
            versions.append(file.version)
        if isinstance(file, ScatteredFile) and file.local.size:
            regions[number] = bounds_of(file.region)
    return _Readable(versions, regions, any(file.distant for file in files))


def _pack_chunks(chunks: np.ndarray) -> bytes:
    """Like weights lie at like distances, so the differences between chunks compress well."""
    return zlib.compress(np.diff(chunks, axis=0, prepend=0).tobytes(), 1)


def _unpack_chunks(packed: bytes) -> np.ndarray:
    differences = np.frombuffer(zlib.decompress(packed), np.int64).reshape(-1, MOST_FIELDS, 2)
    return differences.cumsum(0)


def _copies(number: int, file: File, reports: list[_Readable]) -> list[SharedFile]:
    """Return the distinct copies of one file that the ranks have between them."""
    copies: dict[str, list[int]] = {}
    pieces: dict[Region, tuple[int, ...]] = {}
    for rank, report in enumerate(reports):
        version = report.versions[number]
        if version is not None:
            copies.setdefault(version, []).append(rank)
        if number in report.regions:
            region = region_from(report.regions[number])
            pieces[region] = (*pieces.get(region, ()), rank)
    held = sum(math.prod(region_shape(region)) for region in pieces)
    if not copies and not (isinstance(file, ScatteredFile) and held == math.prod(file.shape)):
        raise CheckpointError(
            f"The ranks of this group do not have {file.path} between them, each part once. Use the group that the "
            "checkpoint was opened with."
        )
    if not copies:
        return [SharedFile(file, (), pieces)]
    return [SharedFile(file, tuple(ranks), {}) for ranks in copies.values()]


class Transfers:
    """One run through a program's rounds. Every rank takes part, whether it needs anything or not."""

    def __init__(self, rounds: Sequence[Round], staging_bytes: int) -> None:
        self._rounds = rounds
        self._most_ahead = staging_bytes // ROUND_BUFFERS * _BUFFERS_READ_AHEAD
        self._unstarted = deque(rounds)
        self._started: deque[tuple[torch.Tensor, Future[Any]]] = deque()

    def read_ahead(self, fetcher: Fetcher) -> None:
        """Start reading what this rank serves next. No other rank is involved."""
        while self._unstarted:
            nbytes = self._unstarted[0].served_bytes
            bytes_ahead = sum(len(started) for started, _ in self._started)
            if self._started and bytes_ahead + nbytes > self._most_ahead:
                return
            buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            reads = []
            filled = 0
            for _, slices in self._unstarted.popleft().served:
                for piece in slices:
                    reads.append(_read_for(piece, buffer.numpy().data[filled : filled + piece.sent]))
                    filled += piece.sent
            self._started.append((buffer, fetcher.start(reads)))

    def run(self, comm: Communicator, fetcher: Fetcher, links: Links) -> Iterator[tuple[int, torch.Tensor | None]]:
        """For each round, yield how many bytes this rank served, and the staged bytes that it received, if any."""
        links.connect()
        for round_ in self._rounds:
            self.read_ahead(fetcher)
            buffer, reading = self._started.popleft()
            fetcher.result(reading)
            incoming = _swap(comm, links, round_, buffer.to(links.device))
            self.read_ahead(fetcher)
            yield len(buffer), _staged(round_.received, incoming) if round_.received else None


def _swap(comm: Communicator, links: Links, current: Round, buffer: torch.Tensor) -> torch.Tensor:
    """Send the bytes that this rank has read for a round, and return those that it receives, in rank order."""
    outgoing = [buffer[:0]] * comm.size
    start = 0
    for receivers, slices in current.served:
        stop = start + sum(piece.sent for piece in slices)
        served = buffer[start:stop]
        for rank in receivers:
            outgoing[rank] = served
        start = stop
    senders = current.received.sizes() if current.received else {}
    received_sizes = [senders.get(rank, 0) for rank in range(comm.size)]
    incoming = buffer.new_empty(sum(received_sizes) + STAGING_SLACK)
    places = incoming[: sum(received_sizes)].split(received_sizes)
    places[comm.rank].copy_(outgoing[comm.rank])
    peers = [rank for rank in range(comm.size) if rank != comm.rank]
    receives = [(places[peer], peer) for peer in peers if len(places[peer])]
    links.post(receives, [(outgoing[peer], peer) for peer in peers if len(outgoing[peer])])
    links.wait()
    return incoming


def _read_for(piece: Slice, buffer: memoryview) -> Read:
    if isinstance(piece.file, ScatteredFile) and piece.region is not None:
        return piece.file.local, piece.file.bytes_before(piece.region, piece.offset), buffer
    return piece.file, piece.offset, buffer


def _staged(message: RangesMessage, incoming: torch.Tensor) -> torch.Tensor:
    """Return a message's bytes in their staged order. Mostly they land so, and are decoded where they are."""
    if message.arrives_in_order:
        return incoming
    slices = [piece for reader in sorted(message.sizes()) for piece in message.slices(reader)]
    if any(piece.sent < piece.length for piece in slices):  # only the host scatters
        incoming = incoming.cpu()
    staged_bytes = max(piece.staged_at + piece.length for piece in slices)
    staged = incoming.new_empty(staged_bytes + STAGING_SLACK)
    start = 0
    for file, offset, length, staged_at, sent, region in slices:
        arrived = incoming[start : start + sent]
        place = staged[staged_at : staged_at + length]
        start += sent
        if isinstance(file, ScatteredFile) and region is not None and sent < length:
            file.scatter(region, arrived.numpy().data, offset, place.numpy().data)
        else:
            place.copy_(arrived)
    return staged
