"""Finding that a program's bytes are not in the page cache, and which of its reads can then be direct."""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self, TypeVar

import numpy as np

from shardload.arrays import by_batch
from shardload.core.batch import READ_LENGTH, Batch
from shardload.core.crew import Crew
from shardload.core.program import Program
from shardload.core.sharing import Sharing
from shardload.storage.files import File, LocalFile
from shardload.storage.presence import Presence
from shardload.storage.reading import any_is_cold

LEAST_COLD_BYTES = 8 << 20
"""A smaller program gains little from direct reads, and its caller may well come back for the same bytes."""
LEAST_BUFFERED_COLD_BYTES = 32 << 20
"""Where no read can be direct, a smaller program is not even looked at. The system's readahead serves it."""
_SAMPLES = 8
_SAMPLE_BYTES = 64 << 10
_Spaced = TypeVar("_Spaced")


def is_cold(program: Program) -> bool:
    """Return whether any of a few samples, from all over a program's reads, is not cached."""
    samples = []
    for batch in evenly_spaced(program.batches):
        if len(batch.reads):
            file, offset, length, *_ = batch.reads[batch.reads[:, READ_LENGTH].argmax()].tolist()
            samples.append((program.files[file], offset, length))
    return any_sample_is_cold(samples)


def evenly_spaced(items: Sequence[_Spaced]) -> list[_Spaced]:
    count = min(_SAMPLES, len(items))
    return [items[len(items) * (2 * number + 1) // (2 * count)] for number in range(count)]


def any_sample_is_cold(samples: Iterable[tuple[File, int, int]]) -> bool:
    """Look at the middle of each (file, offset, length), since its edges may have been read with their neighbours."""
    for file, in_file in groupby(samples, itemgetter(0)):
        middles = [(offset + length // 2, min(length // 2, _SAMPLE_BYTES)) for _, offset, length in in_file]
        if isinstance(file, LocalFile) and any_is_cold(file, middles):
            return True
    return False


class SplitReads(NamedTuple):
    """A batch's reads, by who needs their bytes."""

    private: np.ndarray
    shared: np.ndarray


class DirectReads:
    """What one run needs to read its private bytes directly. It must be closed."""

    def __init__(self, reads: dict[int, SplitReads], crew: Crew, presence: Presence | None) -> None:
        self._reads = reads
        """By the `id` of a batch."""
        self._presence = presence
        self.bounce_buffers = crew.bounce_buffers()
        """Each thread takes one."""

    @classmethod
    def of(cls, program: Program, sharing: Sharing, crew: Crew) -> Self | None:
        """Return None if no byte is private, or the budget has no room for a bounce buffer."""
        if not crew.bounce_bytes:
            return None
        if sharing.ranks > 1:
            reads = _split_reads(program, sharing)
            return cls(reads, crew, None) if reads else None
        reads = {id(batch): SplitReads(batch.reads, batch.reads[:0]) for batch in program.batches}
        if not sharing.is_alone:
            return cls(reads, crew, None)
        # Several servers of one rank each may start on a host together, and each takes itself to be alone.
        return cls(reads, crew, Presence(os.path.dirname(program.files[0].path) or "."))

    def split(self, batch: Batch) -> SplitReads:
        if self._presence and self._presence.has_met_others():
            return SplitReads(batch.reads[:0], batch.reads)
        return self._reads[id(batch)]

    def close(self) -> None:
        if self._presence:
            self._presence.close()


def _split_reads(program: Program, sharing: Sharing) -> dict[int, SplitReads]:
    """The result is empty if no byte is private."""
    batches, footprint = program.batches, program.footprint
    ranges = footprint.shared_ranges(sharing, program.operations, program.sources)
    reads, rows, is_shared = footprint.split(np.concatenate([batch.reads for batch in batches]), ranges)
    if is_shared.all():
        return {}
    batch_of = np.arange(len(batches)).repeat([len(batch.reads) for batch in batches])[rows]
    private = by_batch(reads[~is_shared], batch_of[~is_shared], len(batches))
    shared = by_batch(reads[is_shared], batch_of[is_shared], len(batches))
    return dict(zip(map(id, batches), map(SplitReads, private, shared), strict=True))
