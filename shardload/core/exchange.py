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

from shardload.boxes import Region, region_shape
from shardload.core.rounds import CHUNK, RangesMessage, Round, RoundPlanner, SharedFile, Slice
from shardload.errors import CheckpointError, LayoutError
from shardload.kernels.jobs import STAGING_SLACK
from shardload.ranks.communicator import Communicator
from shardload.ranks.process import default_device
from shardload.storage.fetching import Fetcher, Read
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile

Mode = Literal["auto", "always", "never"] | bool
_MODES: dict[object, str] = {"auto": "auto", "always": "always", "never": "never", True: "always", False: "never"}
# Two rounds' reads, and one round's outgoing, incoming and staged bytes.
ROUND_BUFFERS, _BUFFERS_READ_AHEAD = 5, 2

_RegionBounds = tuple[tuple[tuple[int, int], ...], ...]


class _Readable(NamedTuple):
    """What one rank can read."""

    versions: list[str | None]
    """Each identifies its copy of one file, or is None if it has no copy."""
    regions: dict[int, _RegionBounds]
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
        own = []
        for number, file in enumerate(files):
            copies = _copies(number, file, reports)
            own.append(len(self._copies) + next((at for at, each in enumerate(copies) if comm.rank in each.owners), 0))
            self._copies += copies
        self._planner = RoundPlanner(self._copies, comm.size, comm.rank, read_once)
        self._own_starts = self._planner.starts[own]

    @classmethod
    def among(cls, comm: Communicator, files: Mapping[str, File], mode: Mode = "auto") -> "Exchange | None":
        """Return None if each rank is to read for itself."""
        if not isinstance(mode, str | bool) or mode not in _MODES:
            raise LayoutError(f'exchange must be "auto", "always" or "never", not {mode!r}.')
        if comm.size == 1:
            return None
        listed = list(files.values())
        headers = [(each.name, each.size, each.header_crc) for each in listed]
        comm.agree({"`exchange`": _MODES[mode], "the checkpoint": headers}, LayoutError)
        regions = {
            number: tuple(tuple((run.start, run.stop) for run in runs) for runs in file.region)
            for number, file in enumerate(listed)
            if isinstance(file, ScatteredFile) and file.local.size
        }
        # Tensors in memory are never the same copy on two ranks.
        versions = [
            (f"rank {comm.rank}" if isinstance(file, TensorFile) else file.version) if file.visible else None
            for file in listed
        ]
        reports = comm.gather(_Readable(versions, regions, any(file.distant for file in listed)), _Readable)
        read_once = _MODES[mode] == "always" or any(each.distant for each in reports)
        if _MODES[mode] == "never" or not listed or not (read_once or any(None in each.versions for each in reports)):
            return None
        return cls(comm, listed, reports, read_once)

    def plan(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, limit: int) -> tuple[list[Round], Any]:
        """Plan the rounds for this rank's chunks, which have a byte range for each field. Every rank must call this.

        Return them, and for each chunk which of this rank's messages brings it, or -1 if the rank reads it itself.
        """
        chunks = np.stack([np.where(sizes, self._own_starts[files] + offsets, 0), sizes], 2)
        # Like weights lie at like distances, so the differences compress well. Equal needs are sent once.
        own = zlib.compress(np.diff(chunks, axis=0, prepend=0).tobytes(), 1)
        limits, digests = zip(*self._comm.gather((limit, hashlib.sha256(own).digest()), tuple[int, bytes]), strict=True)
        alike: dict[bytes, list[int]] = {}
        for rank, digest in enumerate(digests):
            alike.setdefault(digest, []).append(rank)
        sent = self._comm.gather(own if alike[digests[self._comm.rank]][0] == self._comm.rank else b"", bytes)
        needs = (
            (
                tuple(ranks),
                np.frombuffer(zlib.decompress(sent[ranks[0]]), np.int64).reshape(-1, *chunks.shape[1:]).cumsum(0),
            )
            for ranks in alike.values()
        )
        rounds, arrivals = self._planner.plan(needs, min(limits))
        messages = {number: message for message, number in enumerate(sorted(set(arrivals.values())))}
        keys = chunks.ravel().view(CHUNK).tolist()
        return rounds, np.array([messages[arrivals[key]] if key in arrivals else -1 for key in keys], np.int64)

    def device_for(self, gpu: torch.device | None) -> torch.device | None:
        """Return `gpu` if bytes can go between GPUs, and else None. Every rank must call this.

        That takes NCCL, and on every rank destinations on the GPU that it uses for NCCL and shares with no other.
        """
        usable = gpu is not None and self._comm.has_nccl and gpu == default_device()
        names = self._comm.gather(str(torch.cuda.get_device_properties(gpu).uuid) if usable else "", str)
        return gpu if all(names) and len(set(names)) == len(names) else None


def _copies(number: int, file: File, reports: list[_Readable]) -> list[SharedFile]:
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
    return [SharedFile(file, tuple(ranks), {}) for ranks in copies.values()] or [SharedFile(file, (), pieces)]


class Transfers:
    """One run through a program's rounds. Every rank takes part, whether it needs anything or not."""

    def __init__(self, rounds: Sequence[Round], staging_bytes: int) -> None:
        self._rounds, self._most_ahead = rounds, staging_bytes // ROUND_BUFFERS * _BUFFERS_READ_AHEAD
        self._unstarted = deque(rounds)
        self._started: deque[tuple[torch.Tensor, Future[Any]]] = deque()

    def read_ahead(self, fetcher: Fetcher) -> None:
        """Start reading what this rank serves next. No other rank is involved."""
        while self._unstarted:
            nbytes = self._unstarted[0].served_bytes
            if self._started and sum(len(each) for each, _ in self._started) + nbytes > self._most_ahead:
                return
            buffer, reads, at = torch.empty(nbytes, dtype=torch.uint8, device="cpu"), [], 0
            for each in (each for _, slices in self._unstarted.popleft().served for each in slices):
                reads.append(_read_for(each, buffer.numpy().data[at : at + each.sent]))
                at += each.sent
            self._started.append((buffer, fetcher.start(reads)))

    def run(
        self, comm: Communicator, fetcher: Fetcher, device: torch.device | None
    ) -> Iterator[tuple[int, torch.Tensor | None]]:
        """For each round, yield how many bytes this rank served, and the staged bytes that it received, if any."""
        for each in self._rounds:
            self.read_ahead(fetcher)
            buffer, reading = self._started.popleft()
            fetcher.result(reading)
            incoming = _swap(comm, each, buffer.to(device))
            self.read_ahead(fetcher)
            yield len(buffer), _staged(each.received, incoming) if each.received else None


def _swap(comm: Communicator, current: Round, buffer: torch.Tensor) -> torch.Tensor:
    outgoing, sizes = [buffer[:0]] * comm.size, [sum(each.sent for each in slices) for _, slices in current.served]
    for (receivers, _), data in zip(current.served, buffer.split(sizes) if sizes else (), strict=True):
        for rank in receivers:
            outgoing[rank] = data
    senders = current.received.sizes() if current.received else {}
    received = [senders.get(rank, 0) for rank in range(comm.size)]
    return comm.swap(torch.cat(outgoing), list(map(len, outgoing)), received, STAGING_SLACK)


def _read_for(piece: Slice, buffer: memoryview) -> Read:
    if isinstance(piece.file, ScatteredFile) and piece.region is not None:
        return piece.file.local, piece.file.bytes_before(piece.region, piece.offset), buffer
    return piece.file, piece.offset, buffer


def _staged(message: RangesMessage, incoming: torch.Tensor) -> torch.Tensor:
    """Return a message's bytes in their staged order. Mostly they land so, and are decoded where they are."""
    if message.arrives_in_order:
        return incoming
    slices = [each for reader in sorted(message.sizes()) for each in message.slices(reader)]
    incoming = incoming.cpu() if any(each.sent < each.length for each in slices) else incoming
    staged, start = incoming.new_empty(max(each.staged_at + each.length for each in slices) + STAGING_SLACK), 0
    for file, offset, length, staged_at, sent, region in slices:
        data, place, start = incoming[start : start + sent], staged[staged_at : staged_at + length], start + sent
        if isinstance(file, ScatteredFile) and region is not None and sent < length:
            file.scatter(region, data.numpy().data, offset, place.numpy().data)
        else:
            place.copy_(data)
    return staged
