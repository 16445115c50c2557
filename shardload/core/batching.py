"""Gathering the chunks that a rank reads for itself into *batches*, which fit one staging buffer and take few reads.

A batch's buffer begins with the chunks that are needed whole. If the bytes go on to a GPU, the windows of the others
follow, and then the rows that those are cut from. Only the first two parts cross the bus.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardload.arrays import batch_bounds, by_batch, interval_of, merge_intervals, starts_of
from shardload.core.batch import STAGED, Batch
from shardload.core.chunks import Chunks
from shardload.core.program import Program
from shardload.core.rectangles import rectangles
from shardload.core.windows import find_windows, narrow_jobs
from shardload.formats.encoding import unquantized
from shardload.kernels.jobs import Op, Operation
from shardload.storage.fetching import REQUEST_BYTES
from shardload.storage.reading import BLOCK_BYTES

GPU_BATCH_BYTES = 14 << 20
"""Few transfers and launches matter more than the CPU's cache. Four of these leave some of the default budget over."""
# For less, a read of its own costs more than a copy. Local reads that follow each other share a system call.
_LEAST_IN_PLACE_BYTES = 256 << 10
_LEAST_LOCAL_IN_PLACE_BYTES = 16 << 10
_IN_PLACE_DISCOUNT = 4  # bytes that are read into place need no room in the CPU's cache, so a batch takes more of them
_LEAST_PADDED_BYTES = 64 * BLOCK_BYTES


class Reads(NamedTuple):
    """Each array has an entry for each read."""

    batches: np.ndarray
    addresses: np.ndarray
    lengths: np.ndarray
    destinations: np.ndarray
    targets: np.ndarray

    def tables(self, file_starts: np.ndarray, batch_count: int) -> list[np.ndarray]:
        """Return each batch's reads, with the columns of `Batch.reads`."""
        files = interval_of(self.addresses, file_starts)
        table = np.stack([files, self.addresses - file_starts[files], self.lengths, self.destinations, self.targets], 1)
        order = self.addresses.argsort(kind="stable")
        return by_batch(table[order], self.batches[order], batch_count)


class _Buffers:
    """The staging buffers of all batches, as they fill up. `batch_of` has each chunk's batch.

    With `file_starts`, a long read is padded to the same place in a block as it has in its file, for direct reads.
    """

    def __init__(self, chunks: Chunks, batch_of: np.ndarray, file_starts: np.ndarray | None) -> None:
        self.chunks, self.batch_of, self._file_starts = chunks, batch_of, file_starts
        self.used_bytes = np.zeros(batch_of.max(initial=-1) + 1, np.int64)
        self.reads: list[Reads] = []

    def stage(self, is_staged: np.ndarray) -> np.ndarray:
        """Add the reads of some chunks, and return where each of their fields is.

        Ranges that touch become one read. No gap is bridged, because it would hold another rank's bytes.
        """
        is_read = is_staged[:, None] & (self.chunks.heights > 0)
        starts = self.chunks.starts[is_read]
        range_batches = self.batch_of[is_read.nonzero()[0]]
        read_of, leaders, stops = merge_intervals(starts, starts + self.chunks.sizes[is_read], range_batches)
        batches, addresses = range_batches[leaders], starts[leaders]
        lengths = stops - addresses
        targets = self._place(addresses, lengths, batches)
        self.reads.append(Reads(batches, addresses, lengths, np.full(len(batches), STAGED), targets))
        staged_at = self.chunks.starts.copy()
        staged_at[is_read] = (targets - addresses)[read_of] + starts
        return staged_at

    def _place(self, addresses: np.ndarray, lengths: np.ndarray, batches: np.ndarray) -> np.ndarray:
        if self._file_starts is None:
            return self.reserve(lengths[:, None], batches)[:, 0]
        is_padded = lengths >= _LEAST_PADDED_BYTES
        targets = self.reserve((lengths + is_padded * BLOCK_BYTES)[:, None], batches)[:, 0]
        offsets = addresses - self._file_starts[interval_of(addresses, self._file_starts)]
        padded: np.ndarray = targets + is_padded * ((offsets - targets) % BLOCK_BYTES)
        return padded

    def reserve(self, sizes: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """Take room for rows of ranges, whose batches are in order. Return where each range begins."""
        added = np.zeros_like(self.used_bytes)
        np.add.at(added, batches, sizes.sum(1))
        starts: np.ndarray = starts_of(sizes) + (self.used_bytes - starts_of(added))[batches, None]
        self.used_bytes = self.used_bytes + added
        return starts


def own_batches(
    program: Program, jobs: np.ndarray, chunk_of: np.ndarray, chunks: Chunks, file_starts: np.ndarray, limit: int
) -> list[Batch]:
    """Return the batches of these jobs, each of at most `limit` bytes. Chunks that have no job are left out."""
    jobs_in_chunk = np.bincount(chunk_of, minlength=len(chunks.starts))
    cutting = _Cutting(jobs, program.operations, chunk_of, chunks) if program.crosses_a_bus else None
    window_bytes = cutting.window_bytes if cutting else np.zeros_like(jobs_in_chunk)
    sizes = chunks.sizes

    is_own = jobs_in_chunk > 0
    is_local = program.is_local

    # Some chunks are read straight into their destinations, and need no job.
    is_in_place = _can_read_in_place(jobs, program.operations, sizes[chunk_of, 0], jobs_in_chunk[chunk_of])
    is_in_place &= sizes[chunk_of, 0] >= (_LEAST_LOCAL_IN_PLACE_BYTES if is_local else _LEAST_IN_PLACE_BYTES)
    costs = sizes.sum(1) + window_bytes
    if is_local:
        costs[chunk_of[is_in_place]] //= _IN_PLACE_DISCOUNT
    batch_bytes = _batch_bytes(program, chunks.starts[is_own, 0], file_starts)
    batch_of = _assign_batches(costs, is_own, min(batch_bytes, limit))
    has_room_to_pad = batch_bytes + batch_bytes // _LEAST_PADDED_BYTES * BLOCK_BYTES <= limit
    buffers = _Buffers(chunks, batch_of, file_starts if is_local and has_room_to_pad else None)
    batch_count = len(buffers.used_bytes)
    is_staged_whole = is_own & (window_bytes == 0)
    is_staged_whole[chunk_of[is_in_place]] = False

    # The others are staged, so their jobs' bases now count from the start of the staging buffer.
    jobs["bases"] = (chunks.bases + buffers.stage(is_staged_whole) - chunks.starts)[chunk_of]
    buffers.reads.append(_reads_in_place(jobs[is_in_place], chunk_of[is_in_place], chunks, batch_of))
    staged_bytes = buffers.used_bytes
    cuts: Sequence[np.ndarray | None] = [None] * batch_count
    if cutting and window_bytes.any():
        cuts, staged_bytes = cutting.stage(buffers)

    reads = Reads(*map(np.concatenate, zip(*buffers.reads, strict=True)))
    program.bytes_read += int(reads.lengths.sum())
    job_tables = by_batch(jobs[~is_in_place], batch_of[chunk_of[~is_in_place]], batch_count)
    uncut_bytes = (buffers.used_bytes - staged_bytes).tolist()
    read_tables = reads.tables(file_starts, batch_count)
    return list(map(Batch, read_tables, job_tables, staged_bytes.tolist(), cuts, uncut_bytes))


class _Cutting:
    """The chunks of which some jobs need only some columns."""

    def __init__(self, jobs: np.ndarray, operations: list[Operation], chunk_of: np.ndarray, chunks: Chunks) -> None:
        self._jobs, self._operations, self._chunks = jobs, operations, chunks
        windows, self._window_of = find_windows(jobs, operations, chunk_of, chunks)
        is_narrow = (windows.kept != chunks.pitches[windows.chunks]).any(1)
        self._windows = windows
        self._is_cut = np.isin(windows.chunks, windows.chunks[is_narrow])
        self._sizes = windows.sizes(chunks) * self._is_cut[:, None]
        self.window_bytes = np.zeros(len(chunks.starts), np.int64)
        """For each chunk, or 0 if it is needed whole."""
        np.add.at(self.window_bytes, windows.chunks, self._sizes.sum(1))

    def stage(self, buffers: _Buffers) -> tuple[list[np.ndarray], np.ndarray]:
        """Make the jobs read their windows. Return each batch's cuts, and where its last window ends."""
        windows, chunks = self._windows, self._chunks
        batch_of = buffers.batch_of[windows.chunks]
        window_at = buffers.reserve(self._sizes, batch_of)
        staged_bytes = buffers.used_bytes
        rows_at = buffers.stage(self.window_bytes > 0)

        reads_a_window = self._is_cut[self._window_of]
        narrowed = self._jobs[reads_a_window]
        narrow_jobs(narrowed, self._operations, chunks, windows, self._window_of[reads_a_window], window_at)
        self._jobs[reads_a_window] = narrowed

        is_copied = self._sizes > 0
        cuts = rectangles(
            source=(rows_at[windows.chunks] + windows.skipped)[is_copied],
            source_pitch=chunks.pitches[windows.chunks][is_copied],
            target=window_at[is_copied],
            target_pitch=windows.kept[is_copied],
            height=chunks.heights[windows.chunks][is_copied],
            width=windows.kept[is_copied],
        )
        return by_batch(cuts, batch_of[is_copied.nonzero()[0]], len(staged_bytes)), staged_bytes


def _batch_bytes(program: Program, addresses: np.ndarray, file_starts: np.ndarray) -> int:
    """Return the best size for the batches that read at these addresses. This sets `program.remote`."""
    files = interval_of(addresses, file_starts)
    program.remote = any(program.files[number].is_remote for number in np.unique(files))
    batch_bytes = program.batch_bytes
    if program.remote:
        batch_bytes = max(batch_bytes, REQUEST_BYTES)
    if program.gpu:
        batch_bytes = max(batch_bytes, GPU_BATCH_BYTES)
    return batch_bytes


def _assign_batches(costs: np.ndarray, is_own: np.ndarray, limit: int) -> np.ndarray:
    """Return each chunk's batch, or -1 if this rank does not read it."""
    chunk_counts = np.diff(batch_bounds(costs[is_own], limit)).astype(np.int64)
    batch_of = np.full(len(costs), -1)
    batch_of[is_own] = np.arange(len(chunk_counts)).repeat(chunk_counts)
    return batch_of


def _can_read_in_place(jobs: np.ndarray, operations: list[Operation], sizes: np.ndarray, sharing: np.ndarray) -> Any:
    """Return which jobs need no staging, since they alone want their chunk, and want it just as it is stored."""
    itemsizes = [operation.dtype.itemsize if _is_plain_copy(operation) else 0 for operation in operations]
    itemsize = np.array(itemsizes, np.int64)[jobs["operation"]]
    rows, columns = jobs["count"].T
    row_stride, column_stride = jobs["strides"].T
    contiguous = (column_stride == itemsize) & ((rows == 1) | (row_stride == columns * itemsize))
    return contiguous & (sharing == 1) & (sizes == rows * columns * itemsize)


def _is_plain_copy(operation: Operation) -> bool:
    """Return whether an operation only moves stored elements into the host's memory."""
    is_copy = operation.op is Op.COPY and operation.device.type == "cpu"
    return is_copy and operation.source == unquantized(operation.dtype)


def _reads_in_place(jobs: np.ndarray, chunk_of: np.ndarray, chunks: Chunks, batch_of: np.ndarray) -> Reads:
    """Return the reads that stand in for these jobs."""
    targets = jobs["offset"] + (jobs["place"] * jobs["strides"]).sum(1)
    starts = chunks.starts[chunk_of, 0]
    sizes = chunks.heights[chunk_of, 0] * chunks.pitches[chunk_of, 0]
    return Reads(batch_of[chunk_of], starts, sizes, jobs["destination"], targets)
