"""Which of a rank's bytes the other ranks of its host need too.

*Shared* bytes go through the page cache, so that the host reads them from the disk once. *Private* bytes can be read
directly. A wrong guess costs only time, and in doubt bytes count as shared.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from shardload.arrays import merge_intervals, positions_within
from shardload.core.batch import READ_FILE, READ_LENGTH, READ_OFFSET, READ_TARGET
from shardload.core.chunks import Chunks
from shardload.core.quantized import QuantizedTensor
from shardload.core.sources import Sources
from shardload.formats.encoding import COLUMNS, ROWS
from shardload.kernels.jobs import Operation
from shardload.ranks.process import job_size, local_size

_MOST_READERS = 1.5  # cuts may be uneven, so a rank can have a little more than its share of a private weight


class JobShape(NamedTuple):
    """How a job divides its model. Ranks count through a stage, then through the stages, and then the replicas."""

    stage_ranks: int = 1
    """The ranks of one pipeline stage of one replica."""
    pp: int = 1
    ep: int = 1
    """The sets of routed experts, if no two have an expert in common."""
    replicas: int = 1


class Sharing(NamedTuple):
    """Who else reads a checkpoint on this host."""

    ranks: int
    """The ranks that read the same layers as this one, itself included."""
    job: JobShape = JobShape()
    is_alone: bool = False
    """Whether its job has no other rank here."""
    reads_once: bool = False
    """Whether an exchange among all the host's ranks gives each byte one reader."""

    @classmethod
    def on_host(cls, job: JobShape, group_size: int, group_on_host: int, group_reads_once: bool = False) -> Self:
        """Unless a launcher says otherwise, all ranks of the job that are not in the group may be on this host."""
        stage_ranks, pp, _, replicas = job
        if local_size() > 1:
            ranks = max(group_on_host, local_size())
        else:
            ranks = group_on_host + max(group_size, job_size(), stage_ranks * pp * replicas) - group_size
        if group_reads_once and ranks == group_on_host:
            return cls(1, reads_once=True)
        whole_replicas, others = divmod(ranks, stage_ranks * pp)
        return cls(whole_replicas * stage_ranks + min(others, stage_ranks), job, is_alone=ranks == 1)


class Footprint(NamedTuple):
    """What a program needs of each stored matrix. The first four have an entry for each job."""

    operations: np.ndarray
    sources: np.ndarray
    counts: np.ndarray
    chunk_of: np.ndarray
    chunks: Chunks
    file_starts: np.ndarray

    @classmethod
    def of(cls, jobs: np.ndarray, chunk_of: np.ndarray, chunks: Chunks, file_starts: np.ndarray) -> Self:
        return cls(jobs["operation"].copy(), jobs["source"].copy(), jobs["count"].copy(), chunk_of, chunks, file_starts)

    def shared_ranges(
        self, sharing: Sharing, operations: Sequence[Operation], sources: Sources[QuantizedTensor]
    ) -> np.ndarray:
        """Return the start and stop of each range of addresses that another rank of the host may need, in order.

        A rank that reads an eighth of a matrix is one of eight that divide it. So only among more than eight ranks
        does another need the same rows. A cut along the columns reads whole rows, and so divides nothing.
        """
        matrices = np.array([operation.matrix for operation in operations], np.int64)[self.operations]
        _, matrix_of = np.unique(self.chunks.bases[self.chunk_of, 0], return_inverse=True)
        shares = np.bincount(matrix_of, self.counts.prod(1))[matrix_of] / matrices.prod(1)
        is_narrow = (self.counts[:, COLUMNS] < matrices[:, COLUMNS]) & (matrices[:, ROWS] > 1)
        cuts_columns = is_narrow & (shares < 1)

        # Where a stage has more ranks than a weight has heads, those that repeat a head are neighbours.
        readers = shares * max(sharing.ranks, sharing.job.stage_ranks)
        if sharing.job.ep > 1:
            is_expert = sources.flags(_is_expert)[self.sources]
            readers[is_expert] = shares[is_expert].clip(max=1) * sharing.ranks / sharing.job.ep

        shared = np.unique(self.chunk_of[cuts_columns | (readers >= _MOST_READERS)])
        starts, sizes = self.chunks.starts[shared], self.chunks.sizes[shared]
        starts, stops = starts[sizes > 0], (starts + sizes)[sizes > 0]
        _, leaders, stops = merge_intervals(starts, stops)
        return np.stack([starts[leaders], stops], 1)

    def split(self, reads: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cut a table of reads where the ranges begin and end.

        Return the new table, the row that each read came from, and whether it is within a range.
        """
        edges = ranges.ravel()
        starts = self.file_starts[reads[:, READ_FILE]] + reads[:, READ_OFFSET]
        stops = starts + reads[:, READ_LENGTH]
        first = edges.searchsorted(starts, "right")
        counts = edges.searchsorted(stops).clip(min=first) + 1 - first
        rows = np.arange(len(reads)).repeat(counts)

        # A piece lies between two edges. It is within a range if an odd number of them come before it.
        edges_before = first[rows] + positions_within(counts)
        bounds = np.concatenate([[0], edges, [stops.max(initial=0)]])
        piece_starts = np.maximum(starts[rows], bounds[edges_before])
        pieces = reads[rows]
        pieces[:, [READ_OFFSET, READ_TARGET]] += (piece_starts - starts[rows])[:, None]
        pieces[:, READ_LENGTH] = np.minimum(stops[rows], bounds[edges_before + 1]) - piece_starts
        return pieces, rows, edges_before % 2 == 1


def _is_expert(source: QuantizedTensor) -> bool:
    """Routed experts are stored in stacks, or under their numbers."""
    return len(source.shape) > 2 or ".experts." in source.name
