"""From jobs to byte ranges, for every format, in NumPy.

Chunks are gathered, in storage order, into *batches* that fit one staging buffer and take few reads. Where the bytes go
on to a GPU, a batch also cuts out the columns that its jobs need, so that only those cross the bus.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from shardload.core.batch import STAGED, Batch
from shardload.core.chunks import Chunks, batch_bounds, cut_into_chunks, merge_intervals
from shardload.core.exchange import Exchange
from shardload.core.expectations import Expectations
from shardload.core.quantized import QuantizedTensor
from shardload.core.rectangles import rectangles
from shardload.core.rounds import Round
from shardload.core.transfers import ROUND_BUFFERS
from shardload.core.windows import Windows, find_windows, narrow_jobs
from shardload.formats.encoding import unquantized
from shardload.kernels.jobs import Op, Operation
from shardload.ranks.links import Links
from shardload.storage.fetching import REQUEST_BYTES, RemoteFile
from shardload.storage.files import File
from shardload.storage.memory import TensorFile

DEFAULT_STAGING_BYTES = 64 << 20
BATCH_BYTES = 2 << 20
"""Large enough to hide the cost of a read, and small enough to stay in cache until it is decoded."""
GPU_BATCH_BYTES = 16 << 20  # fewer transfers and launches matter more than the CPU's cache
THREAD_BUFFERS = 2
"""A thread that feeds a GPU reads into one buffer while the other crosses the bus."""
_LEAST_DIRECT_BYTES = 256 << 10  # for less, a read of its own costs more than a copy


@dataclass
class Program:
    """Flat tables of reads and jobs. A `Runner` runs them, any number of times, and plans nothing."""

    operations: list[Operation]
    sources: list[QuantizedTensor]
    destinations: list[Any]
    files: list[File]
    staging_bytes: int
    batch_bytes: int
    prologue: np.ndarray = field(init=False)
    """The jobs that read nothing. They run before all others."""
    batches: list[Batch] = field(default_factory=list)
    """The batches that this rank reads for itself."""
    rounds: list[Round] = field(default_factory=list)
    received: list[Batch] = field(default_factory=list)
    """The batches that this rank receives from other ranks, in the order of the rounds."""
    links: Links | None = None
    bytes_read: int = 0
    remote: bool = False
    expectations: Expectations | None = None

    @property
    def gpu(self) -> torch.device | None:
        """The GPU of the destinations, if all that are not on the CPU are on one."""
        accelerators = {operation.device for operation in self.operations if operation.device.type != "cpu"}
        if len(accelerators) != 1:
            return None
        (device,) = accelerators
        return device if device.type == "cuda" else None

    @property
    def resident_sources(self) -> list[torch.Tensor]:
        """The tensor of each file, if all are contiguous and on the destinations' one device. Else there are none."""
        tensors = [file.tensor for file in self.files if isinstance(file, TensorFile) and file.tensor.is_contiguous()]
        used_devices = {operation.device for operation in self.operations} | {tensor.device for tensor in tensors}
        return tensors if len(tensors) == len(self.files) and len(used_devices) == 1 and not self.rounds else []

    @property
    def crosses_a_bus(self) -> bool:
        is_on_host = all(operation.device.type in ("cpu", "meta") for operation in self.operations)
        return not is_on_host and not self.resident_sources


class _Reads(NamedTuple):
    """Each array has an entry for each read."""

    batches: np.ndarray
    addresses: np.ndarray
    lengths: np.ndarray
    destinations: np.ndarray
    targets: np.ndarray


def buffer_bytes(budget: int, exchange: Exchange | None) -> int:
    """Return the most bytes that one buffer may have."""
    return max(1, budget // (THREAD_BUFFERS if exchange is None else ROUND_BUFFERS))


def schedule(program: Program, jobs: np.ndarray, file_starts: np.ndarray, exchange: Exchange | None) -> None:
    """Fill in the program's tables. The jobs' bases are addresses, and each file starts at one of `file_starts`."""
    operations = program.operations
    limit = buffer_bytes(program.staging_bytes, exchange)
    has_source = np.array([operation.source is not None for operation in operations], bool)[jobs["operation"]]
    program.prologue = _sorted_by_op(jobs[~has_source], operations)
    jobs, chunk_of, chunks = cut_into_chunks(jobs[has_source], operations, min(program.batch_bytes, limit))

    if exchange is None and not program.crosses_a_bus:
        program.batches = _own_batches(program, jobs, chunk_of, chunks, file_starts, limit)
    else:
        windows, window_of = find_windows(jobs, operations, chunk_of, chunks)
        is_own = np.ones(len(jobs), bool)
        if exchange is not None:
            is_own = _plan_exchange(program, exchange, jobs, chunks, windows, window_of, file_starts, limit)
        cut = (windows, window_of[is_own]) if program.crosses_a_bus else None
        program.batches = _own_batches(program, jobs[is_own], chunk_of[is_own], chunks, file_starts, limit, cut)
    program.bytes_read += sum(delivery.read_bytes for round_ in program.rounds for delivery in round_.served)


def _sorted_by_op(jobs: np.ndarray, operations: list[Operation]) -> np.ndarray:
    """Return the jobs in the order of `Op`, so that words are cleared before codes are added to them."""
    ops = np.array([operation.op for operation in operations], np.int64)
    ordered: np.ndarray = jobs[ops[jobs["operation"]].argsort(kind="stable")]
    return ordered


def _plan_exchange(
    program: Program,
    exchange: Exchange,
    jobs: np.ndarray,
    chunks: Chunks,
    windows: Windows,
    window_of: np.ndarray,
    file_starts: np.ndarray,
    limit: int,
) -> np.ndarray:
    """Fill in the rounds and the batches that they bring. Return which jobs are left for this rank's own reads."""
    starts = chunks.starts[windows.chunks]
    files = file_starts.searchsorted(starts, "right") - 1
    rows = starts - file_starts[files], chunks.heights[windows.chunks], chunks.pitches[windows.chunks]
    needs = np.stack([*rows, windows.skipped, windows.kept], 2)
    program.links, program.rounds, batch_of, staged_at = exchange.plan(files, needs, program.gpu, limit)
    receipts = [round_.received for round_ in program.rounds if round_.received]

    is_received = batch_of[window_of] >= 0
    received = jobs[is_received]
    narrow_jobs(received, program.operations, chunks, windows, window_of[is_received], staged_at)
    job_tables = _split(received, batch_of[window_of[is_received]], len(receipts))

    # These reads are never made. They say what is staged, as if a window's rows followed each other in the file.
    sizes = windows.sizes(chunks)
    is_staged = (sizes > 0) & (batch_of >= 0)[:, None]
    batches = batch_of[is_staged.nonzero()[0]]
    addresses = (starts + windows.skipped)[is_staged]
    reads = _Reads(batches, addresses, sizes[is_staged], np.full(len(batches), STAGED), staged_at[is_staged])
    read_tables = _split(_read_table(reads, file_starts), batches, len(receipts))
    program.received = list(map(Batch, read_tables, job_tables, [receipt.staged_bytes for receipt in receipts]))
    is_own: np.ndarray = ~is_received
    return is_own


def _own_batches(
    program: Program,
    jobs: np.ndarray,
    chunk_of: np.ndarray,
    chunks: Chunks,
    file_starts: np.ndarray,
    limit: int,
    cut: tuple[Windows, np.ndarray] | None = None,
) -> list[Batch]:
    """Return the batches that this rank reads for itself. With `cut`, which has each job's window, they cut columns.

    A batch's buffer holds the chunks that are needed whole, then the others' windows, and then their rows.
    """
    sizes = chunks.sizes
    jobs_in_chunk = np.bincount(chunk_of, minlength=len(sizes))
    window_bytes = np.zeros(len(sizes), np.int64)
    if cut is not None:
        windows, window_of = cut
        is_narrow = (windows.kept != chunks.pitches[windows.chunks]).any(1)
        is_cut = np.isin(windows.chunks, windows.chunks[is_narrow]) & (jobs_in_chunk[windows.chunks] > 0)
        np.add.at(window_bytes, windows.chunks[is_cut], windows.sizes(chunks)[is_cut].sum(1))
    batch_of = _assign_batches(program, chunks, sizes.sum(1) + window_bytes, jobs_in_chunk > 0, file_starts, limit)
    batch_count = batch_of.max(initial=-1) + 1

    # Some chunks are read straight into their destinations, and need no job.
    is_direct = _can_read_directly(jobs, program.operations, sizes[chunk_of, 0], jobs_in_chunk[chunk_of])
    reads = [_direct_reads(jobs[is_direct], chunk_of[is_direct], chunks, batch_of)]
    is_staged = (sizes > 0) & (batch_of >= 0)[:, None]
    is_staged[chunk_of[is_direct]] = False

    # The others are staged, so their jobs' bases now count from the start of the staging buffer.
    used_bytes = np.zeros(batch_count, np.int64)
    staged_at, whole_reads = _stage(chunks, is_staged & (window_bytes == 0)[:, None], batch_of, used_bytes)
    reads.insert(0, whole_reads)
    jobs["bases"] = (chunks.bases + staged_at - chunks.starts)[chunk_of]
    cuts: list[np.ndarray | None] = [None] * batch_count
    sent_bytes = used_bytes
    if window_bytes.any():
        window_at = _append(windows.sizes(chunks) * is_cut[:, None], batch_of[windows.chunks], used_bytes)
        sent_bytes = used_bytes.copy()
        rows_at, row_reads = _stage(chunks, is_staged & (window_bytes > 0)[:, None], batch_of, used_bytes)
        reads.append(row_reads)
        cuts = list(_cuts(chunks, windows, is_cut, rows_at, window_at, batch_of))
        narrowed = jobs[is_cut[window_of]]
        narrow_jobs(narrowed, program.operations, chunks, windows, window_of[is_cut[window_of]], window_at)
        jobs[is_cut[window_of]] = narrowed

    all_reads = _Reads(*map(np.concatenate, zip(*reads, strict=True)))
    program.bytes_read = int(all_reads.lengths.sum())
    read_tables = _split(_read_table(all_reads, file_starts), all_reads.batches, batch_count)
    job_tables = _split(jobs[~is_direct], batch_of[chunk_of[~is_direct]], batch_count)
    row_bytes = (used_bytes - sent_bytes).tolist()
    return list(map(Batch, read_tables, job_tables, sent_bytes.tolist(), cuts, row_bytes))


def _assign_batches(
    program: Program, chunks: Chunks, nbytes: np.ndarray, is_own: np.ndarray, file_starts: np.ndarray, limit: int
) -> np.ndarray:
    """Return each chunk's batch, or -1 if this rank does not read it."""
    files = file_starts.searchsorted(chunks.starts[is_own, 0], "right") - 1
    program.remote = any(isinstance(program.files[number], RemoteFile) for number in np.unique(files))
    batch_bytes = program.batch_bytes
    if program.remote:
        batch_bytes = max(batch_bytes, REQUEST_BYTES)
    if program.gpu:
        batch_bytes = max(batch_bytes, GPU_BATCH_BYTES)
    chunk_counts = np.diff(batch_bounds(nbytes[is_own], min(batch_bytes, limit))).astype(np.int64)
    batch_of = np.full(len(nbytes), -1)
    batch_of[is_own] = np.arange(len(chunk_counts)).repeat(chunk_counts)
    return batch_of


def _cuts(
    chunks: Chunks,
    windows: Windows,
    is_cut: np.ndarray,
    rows_at: np.ndarray,
    window_at: np.ndarray,
    batch_of: np.ndarray,
) -> list[np.ndarray]:
    """Return the rectangles that copy each batch's windows out of their chunks' rows."""
    heights = chunks.heights[windows.chunks]
    is_copied = is_cut[:, None] & (heights > 0)
    table = rectangles(
        source=(rows_at[windows.chunks] + windows.skipped)[is_copied],
        source_pitch=chunks.pitches[windows.chunks][is_copied],
        target=window_at[is_copied],
        target_pitch=windows.kept[is_copied],
        height=heights[is_copied],
        width=windows.kept[is_copied],
    )
    return _split(table, batch_of[windows.chunks[is_copied.nonzero()[0]]], batch_of.max() + 1)


def _can_read_directly(jobs: np.ndarray, operations: list[Operation], sizes: np.ndarray, sharing: np.ndarray) -> Any:
    """Return which jobs need no staging, since they alone want their chunk, and want it just as it is stored."""
    itemsizes = [operation.dtype.itemsize if _is_plain_copy(operation) else 0 for operation in operations]
    itemsize = np.array(itemsizes, np.int64)[jobs["operation"]]
    rows, columns = jobs["count"].T
    row_stride, column_stride = jobs["strides"].T
    contiguous = (column_stride == itemsize) & ((rows == 1) | (row_stride == columns * itemsize))
    return contiguous & (sharing == 1) & (sizes == rows * columns * itemsize) & (sizes >= _LEAST_DIRECT_BYTES)


def _is_plain_copy(operation: Operation) -> bool:
    """Return whether an operation only moves stored elements into the host's memory."""
    is_copy = operation.op is Op.COPY and operation.device.type == "cpu"
    return is_copy and operation.source == unquantized(operation.dtype)


def _direct_reads(jobs: np.ndarray, chunk_of: np.ndarray, chunks: Chunks, batch_of: np.ndarray) -> _Reads:
    """Return the reads that stand in for these jobs."""
    targets = jobs["offset"] + (jobs["place"] * jobs["strides"]).sum(1)
    starts, sizes = chunks.starts[chunk_of, 0], chunks.heights[chunk_of, 0] * chunks.pitches[chunk_of, 0]
    return _Reads(batch_of[chunk_of], starts, sizes, jobs["destination"], targets)


def _stage(
    chunks: Chunks, is_staged: np.ndarray, batch_of: np.ndarray, used_bytes: np.ndarray
) -> tuple[np.ndarray, _Reads]:
    """Stage some of the chunks' fields after their batches' `used_bytes`. Return where each is, and the reads.

    Ranges that touch become one read. No gap is bridged, because it would hold another rank's bytes.
    """
    starts, range_batches = chunks.starts[is_staged], batch_of[is_staged.nonzero()[0]]
    read_of, leaders, stops = merge_intervals(starts, starts + chunks.sizes[is_staged], range_batches)
    batches, addresses = range_batches[leaders], starts[leaders]
    lengths = stops - addresses
    targets = _append(lengths[:, None], batches, used_bytes)[:, 0]
    staged_at = chunks.starts.copy()
    staged_at[is_staged] = (targets - addresses)[read_of] + starts
    return staged_at, _Reads(batches, addresses, lengths, np.full(len(batches), STAGED), targets)


def _append(sizes: np.ndarray, batches: np.ndarray, used_bytes: np.ndarray) -> np.ndarray:
    """Add rows of ranges to the `used_bytes` of their batches, which are in order. Return where each range begins."""
    added = np.zeros_like(used_bytes)
    np.add.at(added, batches, sizes.sum(1))
    bytes_before = sizes.cumsum().reshape(sizes.shape) - sizes
    starts: np.ndarray = bytes_before + (used_bytes - added.cumsum() + added)[batches, None]
    used_bytes += added
    return starts


def _read_table(reads: _Reads, file_starts: np.ndarray) -> np.ndarray:
    """Return the reads with the columns of `Batch.reads`."""
    files = file_starts.searchsorted(reads.addresses, "right") - 1
    offsets = reads.addresses - file_starts[files]
    return np.stack([files, offsets, reads.lengths, reads.destinations, reads.targets], 1)


def _split(table: np.ndarray, batch_of: np.ndarray, batch_count: int) -> list[np.ndarray]:
    """Return the rows of each batch."""
    table = table.take(batch_of.argsort(kind="stable"), 0)
    stops = np.bincount(batch_of, minlength=batch_count).cumsum().tolist()
    return [table[start:stop] for start, stop in pairwise([0, *stops])]
