"""Preparing a run whose bytes are not in the page cache."""

from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from shardload.core.batch import READ_FILE, READ_LENGTH, Batch
from shardload.core.batching import by_batch
from shardload.core.program import Program
from shardload.core.sharing import Sharing
from shardload.storage.files import LocalFile
from shardload.storage.reading import any_is_cold

LEAST_COLD_BYTES = 8 << 20
"""A smaller program gains little from direct reads, and its caller may well come back for the same bytes."""
_SAMPLES = 8
_SAMPLE_BYTES = 64 << 10


class ColdReads(NamedTuple):
    """A batch's reads, by who needs their bytes."""

    private: np.ndarray
    shared: np.ndarray


def is_cold(program: Program) -> bool:
    """Return whether any of a few samples, from all over the program's reads, is not cached."""
    batches = program.batches
    samples = []
    count = min(_SAMPLES, len(batches))
    for number in range(count):
        reads = batches[len(batches) * (2 * number + 1) // (2 * count)].reads
        if len(reads):
            file, offset, length, *_ = reads[reads[:, READ_LENGTH].argmax()].tolist()
            samples.append((file, offset + length // 2, min(length // 2, _SAMPLE_BYTES)))
    for number, in_file in groupby(samples, itemgetter(READ_FILE)):
        file = program.files[number]
        if isinstance(file, LocalFile) and any_is_cold(file, [sample[1:] for sample in in_file]):
            return True
    return False


def private_reads(program: Program, sharing: Sharing) -> dict[int, ColdReads]:
    """Return the reads of each batch, by its `id`. The result is empty if no byte is private."""
    batches, footprint = program.batches, program.footprint
    if sharing.ranks == 1:
        return {id(batch): _all_private(batch) for batch in batches}
    ranges = footprint.shared_ranges(sharing, program.operations, program.sources)
    reads, rows, is_shared = footprint.split(np.concatenate([batch.reads for batch in batches]), ranges)
    if is_shared.all():
        return {}
    batch_of = np.arange(len(batches)).repeat([len(batch.reads) for batch in batches])[rows]
    private = by_batch(reads[~is_shared], batch_of[~is_shared], len(batches))
    shared = by_batch(reads[is_shared], batch_of[is_shared], len(batches))
    return dict(zip(map(id, batches), map(ColdReads, private, shared), strict=True))


def _all_private(batch: Batch) -> ColdReads:
    return ColdReads(batch.reads, batch.reads[:0])
