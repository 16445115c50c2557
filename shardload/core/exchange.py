"""Sending stored bytes, still packed, from the ranks that read them to the ranks that need them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from shardload.boxes import Region, region_shape
from shardload.core.rounds import Chunk, FileCopy, Round, Slice, plan_rounds
from shardload.errors import CheckpointError, LayoutError
from shardload.ranks.communicator import Communicator
from shardload.storage.fetching import Fetcher, Read
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile

Mode = Literal["auto", "always", "never"] | bool
_MODES: dict[object, str] = {"auto": "auto", "always": "always", "never": "never", True: "always", False: "never"}
# Two rounds' reads, and one round's outgoing, incoming and staged bytes.
ROUND_BUFFERS, _BUFFERS_READ_AHEAD = 5, 2

_Pairs = tuple[tuple[tuple[int, int], ...], ...]


class _Access(NamedTuple):
    """What one rank can read."""

    versions: list[str | None]
    """Identifies its copy of each file. None where it has no copy."""
    regions: dict[int, _Pairs]
    """Its part of each tensor that is spread over ranks."""
    distant: bool


class Exchange:
    """Which ranks can read which of a checkpoint's files. It serves any number of programs within one call.

    A rank that has a copy of a file gets its bytes only from ranks that see that very copy, since two copies with one
    header may still hold different weights.
    """

    def __init__(self, comm: Communicator, files: list[File], reports: list[_Access], read_once: bool) -> None:
        self.files, self._comm, self._read_once = files, comm, read_once
        self._copies: list[FileCopy] = []
        own = []
        for number, file in enumerate(files):
            copies = _copies(number, file, reports)
            own.append(len(self._copies) + next((at for at, each in enumerate(copies) if comm.rank in each.owners), 0))
            self._copies += copies
        self._own_copies = np.array(own)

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
        reports = comm.gather(_Access(versions, regions, any(file.distant for file in listed)), _Access)
        read_once = _MODES[mode] == "always" or any(each.distant for each in reports)
        if _MODES[mode] == "never" or not listed or not (read_once or any(None in each.versions for each in reports)):
            return None
        return cls(comm, listed, reports, read_once)

    def plan(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, limit: int) -> tuple[list[Round], Any]:
        """Plan the rounds for this rank's chunks, which have a byte range for each role. Every rank must call this.

        Return them, and for each chunk which of this rank's messages brings it, or -1 if the rank reads it itself.
        """
        ranges = np.stack([self._own_copies[files], offsets, sizes], 2).tolist()
        chunks = [tuple(tuple(each) for each in chunk if each[2]) for chunk in ranges]
        limits, needs = zip(*self._comm.gather((limit, [*dict.fromkeys(chunks)]), tuple[int, list[Chunk]]), strict=True)
        rounds, messages = plan_rounds(needs, self._copies, self._read_once, min(limits), self._comm.rank)
        message_of = {chunk: number for number, message in enumerate(messages) for chunk in message}
        return rounds, np.array([message_of.get(chunk, -1) for chunk in chunks], np.int64)


def _copies(number: int, file: File, reports: list[_Access]) -> list[FileCopy]:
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
    return [FileCopy(file, tuple(ranks), {}) for ranks in copies.values()] or [FileCopy(file, (), pieces)]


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

    def run(self, comm: Communicator, fetcher: Fetcher) -> Iterator[tuple[int, Callable[[memoryview], None] | None]]:
        """For each round, yield the bytes that this rank served, and a function that stages what it received."""
        for each in self._rounds:
            self.read_ahead(fetcher)
            buffer, reading = self._started.popleft()
            fetcher.result(reading)
            incoming = _swap(comm, each, buffer)
            self.read_ahead(fetcher)
            yield len(buffer), partial(_unpack, each.received, incoming.numpy().data) if each.received else None


def _swap(comm: Communicator, current: Round, buffer: torch.Tensor) -> torch.Tensor:
    outgoing, received = [buffer[:0]] * comm.size, [0] * comm.size
    sizes = [sum(each.sent for each in slices) for _, slices in current.served]
    for (receivers, _), data in zip(current.served, buffer.split(sizes) if sizes else (), strict=True):
        for rank in receivers:
            outgoing[rank] = data
    for each in current.received or ():
        received[each.reader] += each.sent
    return comm.swap(torch.cat(outgoing), list(map(len, outgoing)), received)


def _read_for(piece: Slice, buffer: memoryview) -> Read:
    if isinstance(piece.file, ScatteredFile) and piece.region is not None:
        return piece.file.local, piece.file.bytes_before(piece.region, piece.offset), buffer
    return piece.file, piece.offset, buffer


def _unpack(slices: list[Slice], incoming: memoryview, staging: memoryview) -> None:
    for _, file, offset, length, staged_at, sent, region in slices:
        data, incoming = incoming[:sent], incoming[sent:]
        if isinstance(file, ScatteredFile) and region is not None and sent < length:
            file.scatter(region, data, offset, staging[staged_at : staged_at + length])
        else:
            staging[staged_at : staged_at + length] = data
