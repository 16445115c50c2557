"""From jobs to byte ranges, for every format, in NumPy.

Jobs on one matrix whose rows meet share a *chunk* of whole stored rows, so that nothing is read twice. Chunks are
gathered, in storage order, into *batches* that fit one staging buffer and take few reads. An *address* here is an
offset into all files laid end to end, and never into memory.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from shardload.core.batch import READ_LENGTH, STAGED, Batch
from shardload.core.exchange import ROUND_BUFFERS, Exchange
from shardload.core.expectations import Expectations
from shardload.core.quantized import QuantizedTensor
from shardload.core.rounds import Round, batch_bounds
from shardload.core.templates import positions_within
from shardload.formats.encoding import COLUMNS, MOST_FIELDS, ROWS, WHOLE, Encoding, Role, unquantized
from shardload.kernels.jobs import Op, Operation
from shardload.ranks.links import Links
from shardload.storage.fetching import REQUEST_BYTES, RemoteFile
from shardload.storage.files import File

DEFAULT_STAGING_BYTES = 64 << 20
BATCH_BYTES = 2 << 20
"""Large enough to hide the cost of a read, and small enough to stay in cache until it is decoded."""
GPU_BATCH_BYTES = 16 << 20  # fewer transfers and launches matter more than the CPU's cache
THREAD_BUFFERS = 2
"""A thread that feeds a GPU reads into one buffer while the other crosses the bus."""
_LEAST_DIRECT_BYTES = 256 << 10  # for less, a read of its own costs more than a copy
_ROW_MULTIPLE = 128  # chunks of such heights split no block, and no word that runs down a column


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


class _Chunks(NamedTuple):
    """The chunks, in storage order. Each array has a row for each chunk and a column for each field."""

    bases: np.ndarray
    """The address of the field's row 0."""
    starts: np.ndarray
    """The address of the first byte that the chunk needs."""
    sizes: np.ndarray


class _Reads(NamedTuple):
    """Each array has an entry for each read."""

    batches: np.ndarray
    addresses: np.ndarray
    lengths: np.ndarray
    destinations: np.ndarray
    targets: np.ndarray


class _FieldRows(NamedTuple):
    """How a field's stored rows follow from the weight's rows."""

    cell: int
    """How many of the weight's rows share a value."""
    stored_rows: int
    values: int
    """This many values down a column take `stored_rows` rows."""
    row_bytes: int


class _Chunking(NamedTuple):
    """How the jobs of one operation are cut into chunks."""

    axis: int
    height: int
    fields: tuple[_FieldRows, ...]


def buffer_bytes(budget: int, exchange: Exchange | None) -> int:
    """Return the most bytes that one buffer may have."""
    return max(1, budget // (THREAD_BUFFERS if exchange is None else ROUND_BUFFERS))


def schedule(program: Program, jobs: np.ndarray, file_starts: np.ndarray, exchange: Exchange | None) -> None:
    """Fill in the program's tables. The jobs' bases are addresses, and each file starts at one of `file_starts`."""
    operations = program.operations
    limit = buffer_bytes(program.staging_bytes, exchange)
    has_source = np.array([operation.source is not None for operation in operations], bool)[jobs["operation"]]
    program.prologue = _sorted_by_op(jobs[~has_source], operations)
    jobs, chunk_of, chunks = _cut_into_chunks(jobs[has_source], operations, min(program.batch_bytes, limit))

    batch_of, received_count = _assign_batches(program, chunks, file_starts, limit, exchange)
    batch_count = batch_of.max(initial=-1) + 1

    # Some chunks are read straight into their destinations, and need no job.
    jobs_in_chunk = np.bincount(chunk_of)[chunk_of]
    is_direct = _can_read_directly(jobs, operations, chunks.sizes[chunk_of, 0], jobs_in_chunk)
    is_direct &= batch_of[chunk_of] >= received_count
    direct_chunks = chunk_of[is_direct]
    direct_reads = _direct_reads(jobs[is_direct], direct_chunks, chunks, batch_of)

    # The others are staged, so their jobs' bases now count from the start of the staging buffer.
    is_staged = chunks.sizes > 0
    is_staged[direct_chunks] = False
    starts = chunks.starts[is_staged]
    staged_chunks = is_staged.nonzero()[0]
    staged_at, staged_reads, staged_bytes = _stage(
        batch_of[staged_chunks], starts, chunks.sizes[is_staged], batch_count
    )
    chunks.bases[is_staged] += staged_at - starts
    jobs["bases"] = chunks.bases[chunk_of]

    reads = _Reads(*map(np.concatenate, zip(staged_reads, direct_reads, strict=True)))
    read_table = _read_table(reads, file_starts)
    read_tables = _split(read_table, reads.batches, batch_count)
    job_tables = _split(jobs[~is_direct], batch_of[chunk_of[~is_direct]], batch_count)
    batches = list(map(Batch, read_tables, job_tables, staged_bytes.tolist()))
    program.received = batches[:received_count]
    program.batches = batches[received_count:]
    own_bytes = int(read_table[reads.batches >= received_count, READ_LENGTH].sum())
    program.bytes_read = own_bytes + sum(round_.served_bytes for round_ in program.rounds)


def _sorted_by_op(jobs: np.ndarray, operations: list[Operation]) -> np.ndarray:
    """Return the jobs in the order of `Op`, so that words are cleared before codes are added to them."""
    ops = np.array([operation.op for operation in operations], np.int64)
    ordered: np.ndarray = jobs[ops[jobs["operation"]].argsort(kind="stable")]
    return ordered


def _assign_batches(
    program: Program, chunks: _Chunks, file_starts: np.ndarray, limit: int, exchange: Exchange | None
) -> tuple[np.ndarray, int]:
    """Plan the program's rounds. Return each chunk's batch, and how many batches other ranks send. Those come first."""
    files = file_starts.searchsorted(chunks.starts, "right") - 1
    batch_of = np.full(len(files), -1)
    received_count = 0
    if exchange is not None:
        program.links = exchange.links_for(program.gpu)
        program.rounds, batch_of = exchange.plan(files, chunks.starts - file_starts[files], chunks.sizes, limit)
        received_count = sum(round_.received is not None for round_ in program.rounds)

    is_own = batch_of < 0
    program.remote = any(isinstance(program.files[number], RemoteFile) for number in np.unique(files[is_own, 0]))
    batch_bytes = program.batch_bytes
    if program.remote:
        batch_bytes = max(batch_bytes, REQUEST_BYTES)
    if program.gpu:
        batch_bytes = max(batch_bytes, GPU_BATCH_BYTES)
    bounds = batch_bounds(chunks.sizes[is_own].sum(1), min(batch_bytes, limit))
    chunk_counts = np.diff(bounds).astype(np.int64)
    batch_of[is_own] = received_count + np.arange(len(chunk_counts)).repeat(chunk_counts)
    return batch_of, received_count


def _cut_into_chunks(
    jobs: np.ndarray, operations: list[Operation], chunk_bytes: int
) -> tuple[np.ndarray, np.ndarray, _Chunks]:
    """Cut the jobs where their chunks end. Return the new jobs, each one's chunk, and the chunks."""
    chunkings: dict[_Chunking, int] = {}
    numbers = [
        chunkings.setdefault(_chunking(operation.source, operation.matrix, chunk_bytes), len(chunkings))
        for operation in operations
    ]
    chunking_of = np.array(numbers, np.int64)[jobs["operation"]]
    axis = np.array([chunking.axis for chunking in chunkings], np.int64)[chunking_of]
    height = np.array([chunking.height for chunking in chunkings], np.int64)[chunking_of]
    field_rows = np.array([chunking.fields for chunking in chunkings], np.int64)
    field_rows = field_rows.reshape(-1, MOST_FIELDS, len(_FieldRows._fields))

    # A span is a run of one matrix's rows that jobs need without a gap. Its chunks count from its first row.
    along_axis = (np.arange(len(jobs)), axis)
    first, step, count = jobs["first"][along_axis], jobs["step"][along_axis], jobs["count"][along_axis]
    last = first + (count - 1) * step
    span_of, span_leaders, span_stops = _merge(first, last + 1, chunking_of, jobs["bases"][:, 0])
    span_start = first[span_leaders][span_of]

    # Each job is repeated for each chunk of its span that it reaches. `parent` is the job that a repeat comes from.
    first_chunk = (first - span_start) // height
    chunk_counts = (last - span_start) // height + 1 - first_chunk
    parent = np.arange(len(jobs)).repeat(chunk_counts)
    top = span_start[parent] + (first_chunk[parent] + positions_within(chunk_counts)) * height[parent]
    bottom = np.minimum(top + height[parent], span_stops[span_of[parent]])

    # A repeat keeps its parent's rows from `begin` to `end`. A job with a long step has none in some chunks.
    begin = np.clip(_divided_up(top - first[parent], step[parent]), 0, count[parent])
    end = np.clip(_divided_up(bottom - first[parent], step[parent]), 0, count[parent])
    has_rows = begin < end
    parent, top, bottom, begin, end = (column[has_rows] for column in (parent, top, bottom, begin, end))
    jobs = jobs.take(parent)
    along_axis = (np.arange(len(parent)), axis[parent])
    jobs["first"][along_axis] += begin * step[parent]
    jobs["place"][along_axis] += begin
    jobs["count"][along_axis] = end - begin

    # Spans are in the order of their matrices' addresses, so this is storage order.
    chunk_of, leaders, _ = _merge(top, top, span_of[parent])
    cell, stored_rows, values, row_bytes = field_rows[chunking_of[parent[leaders]]].transpose(2, 0, 1)
    first_row = top[leaders, None] // cell * stored_rows // values
    stop_row = _divided_up(_divided_up(bottom[leaders, None], cell) * stored_rows, values)
    bases = jobs["bases"][leaders]
    return jobs, chunk_of, _Chunks(bases, bases + first_row * row_bytes, (stop_row - first_row) * row_bytes)


def _divided_up(counts: np.ndarray, units: np.ndarray) -> np.ndarray:
    quotients: np.ndarray = -(-counts // units)
    return quotients


@lru_cache(maxsize=1024)
def _chunking(encoding: Encoding | None, matrix: tuple[int, int], chunk_bytes: int) -> _Chunking:
    fields = [_FieldRows(WHOLE, 1, 1, 0)] * MOST_FIELDS
    if encoding is None:
        return _Chunking(ROWS, WHOLE, tuple(fields))
    if matrix[ROWS] == 1 and encoding == unquantized(encoding.codes.dtype):
        # A single row is cut along its columns, as if each element were a row.
        itemsize = encoding.codes.dtype.itemsize
        fields[0] = _FieldRows(1, 1, 1, itemsize)
        return _Chunking(COLUMNS, max(1, chunk_bytes // itemsize), tuple(fields))

    fixed_bytes = 0
    bytes_per_row = 0.0
    for field_index, stored in enumerate(encoding.fields):
        rows = stored.extent(ROWS, matrix[ROWS])
        row_bytes = stored.row_bytes(matrix[COLUMNS])
        cell = stored.cell[ROWS]
        is_needed_whole = cell == WHOLE or (encoding.indexed_axis == ROWS and stored.role is not Role.CODES)
        if is_needed_whole:
            fields[field_index] = _FieldRows(WHOLE, 1, 1, rows * row_bytes)
            fixed_bytes += rows * row_bytes
            continue
        period = stored.period(ROWS)
        fields[field_index] = _FieldRows(cell, stored.extent(ROWS, period * cell), period, row_bytes)
        bytes_per_row += rows * row_bytes / matrix[ROWS]
        if rows != matrix[ROWS]:  # a chunk may start and end inside a cell
            fixed_bytes += 2 * row_bytes

    height = WHOLE
    if bytes_per_row:
        # What every chunk needs whole is read again for each, so it must not dwarf the chunk.
        room = max(chunk_bytes - fixed_bytes, fixed_bytes)
        height = max(1, math.floor(room / bytes_per_row))
    if _ROW_MULTIPLE <= height < matrix[ROWS]:
        height -= height % _ROW_MULTIPLE
    return _Chunking(ROWS, height, tuple(fields))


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


def _direct_reads(jobs: np.ndarray, chunk_of: np.ndarray, chunks: _Chunks, batch_of: np.ndarray) -> _Reads:
    """Return the reads that stand in for these jobs."""
    targets = jobs["offset"] + (jobs["place"] * jobs["strides"]).sum(1)
    starts, sizes = chunks.starts[chunk_of, 0], chunks.sizes[chunk_of, 0]
    return _Reads(batch_of[chunk_of], starts, sizes, jobs["destination"], targets)


def _stage(
    batch_of: np.ndarray, starts: np.ndarray, sizes: np.ndarray, batch_count: int
) -> tuple[np.ndarray, _Reads, np.ndarray]:
    """Return where each byte range is staged, the reads that bring them, and each batch's staged bytes.

    Ranges that touch become one read. No gap is bridged, because it would hold another rank's bytes.
    """
    read_of, leaders, stops = _merge(starts, starts + sizes, batch_of)
    batches, addresses = batch_of[leaders], starts[leaders]
    lengths = stops - addresses
    staged_bytes = np.zeros(batch_count, np.int64)
    np.add.at(staged_bytes, batches, lengths)
    bytes_before_read = lengths.cumsum() - lengths
    bytes_before_batch = staged_bytes.cumsum() - staged_bytes
    targets = bytes_before_read - bytes_before_batch[batches]
    reads = _Reads(batches, addresses, lengths, np.full(len(batches), STAGED), targets)
    return (targets - addresses)[read_of] + starts, reads, staged_bytes


def _read_table(reads: _Reads, file_starts: np.ndarray) -> np.ndarray:
    """Return the reads with the columns of `Batch.reads`."""
    files = file_starts.searchsorted(reads.addresses, "right") - 1
    offsets = reads.addresses - file_starts[files]
    return np.stack([files, offsets, reads.lengths, reads.destinations, reads.targets], 1)


def _merge(starts: np.ndarray, stops: np.ndarray, *groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge intervals that touch and are in the same groups. The last group is sorted on first.

    Return each interval's merged one, and for each merged one its first interval and its stop.
    """
    # Sweep over all starts and stops in order, and count the intervals that are open.
    edges = np.concatenate([starts, stops])
    edge_groups = [np.concatenate([group, group]) for group in groups]
    order = np.lexsort((edges, *edge_groups))  # stable, so starts precede stops
    is_start = order < len(starts)
    depth = np.where(is_start, 1, -1).cumsum()
    is_leader = is_start & (depth == 1)
    merged = np.empty(len(starts), np.int64)
    merged[order[is_start]] = is_leader.cumsum()[is_start] - 1
    return merged, order[is_leader], edges[order[depth == 0]]


def _split(table: np.ndarray, batch_of: np.ndarray, batch_count: int) -> list[np.ndarray]:
    """Return the rows of each batch."""
    table = table.take(batch_of.argsort(kind="stable"), 0)
    stops = np.bincount(batch_of, minlength=batch_count).cumsum().tolist()
    return [table[start:stop] for start, stop in pairwise([0, *stops])]
