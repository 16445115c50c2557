"""From jobs to byte ranges, for every format, in NumPy.

Jobs on one matrix whose rows meet share a *chunk* of whole stored rows, so that nothing is read twice. Chunks are
gathered, in storage order, into *batches* that fit one staging buffer and take few reads.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from shardload.core.exchange import ROUND_BUFFERS, Exchange
from shardload.core.quantized import QuantizedTensor
from shardload.core.rounds import Round, fill
from shardload.core.templates import positions_within
from shardload.formats.encoding import COLUMNS, MOST_FIELDS, ROWS, WHOLE, Encoding, Role, unquantized
from shardload.kernels.jobs import Op, Operation
from shardload.storage.fetching import REQUEST_BYTES, RemoteFile
from shardload.storage.files import File

if TYPE_CHECKING:
    from shardload.core.expectations import Expectations

DEFAULT_STAGING_BYTES = 64 << 20
BATCH_BYTES = 2 << 20
"""Large enough to hide the cost of a read, and small enough to stay in cache until it is decoded."""
GPU_BATCH_BYTES = 16 << 20  # fewer transfers and launches matter more than the CPU's cache
THREAD_BUFFERS = 2
"""A thread that feeds a GPU reads into one buffer while the other crosses the bus."""
STAGED = -1
_LEAST_DIRECT_BYTES = 256 << 10  # for less, a read of its own costs more than a copy
_ROW_MULTIPLE = 128  # chunks of such heights split no block, and no word that runs down a column


class Batch(NamedTuple):
    reads: np.ndarray
    """A row for each: its file, offset and length; a destination or STAGED; and the byte in that where it goes."""
    jobs: np.ndarray
    staged_bytes: int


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
    """What this rank reads for itself."""
    rounds: list[Round] = field(default_factory=list)
    received: list[Batch] = field(default_factory=list)
    """What it is sent in those rounds, in order."""
    sends_on: torch.device | None = None
    """The GPU that the rounds' bytes travel from and to. With None they travel between hosts."""
    bytes_read: int = 0
    remote: bool = False
    expectations: "Expectations | None" = None

    @property
    def gpu(self) -> torch.device | None:
        """The GPU of the destinations, if all that are not on the CPU are on one."""
        others = {each.device for each in self.operations if each.device.type != "cpu"}
        return next((each for each in others if each.type == "cuda"), None) if len(others) == 1 else None


def buffer_bytes(budget: int, exchange: Exchange | None) -> int:
    """Return the most bytes that one buffer may have."""
    return max(1, budget // (THREAD_BUFFERS if exchange is None else ROUND_BUFFERS))


def schedule(program: Program, jobs: np.ndarray, file_starts: np.ndarray, exchange: Exchange | None) -> None:
    """Fill in the program's tables. The jobs' bases are addresses, and each file starts at one of `file_starts`."""
    operations, limit = program.operations, buffer_bytes(program.staging_bytes, exchange)
    ops = np.array([each.op for each in operations], np.int64)
    reading = np.array([each.source is not None for each in operations], bool)[jobs["operation"]]
    prologue = jobs[~reading]
    program.prologue = prologue[ops[prologue["operation"]].argsort(kind="stable")]
    jobs, chunk_of, bases, starts, sizes = _chunks(jobs[reading], operations, min(program.batch_bytes, limit))
    files = file_starts.searchsorted(starts, "right") - 1

    batch_of, received = np.full(len(starts), -1), 0
    if exchange is not None:
        program.sends_on = exchange.device_for(program.gpu)
        program.rounds, batch_of = exchange.plan(files, starts - file_starts[files], sizes, limit)
        received = sum(each.received is not None for each in program.rounds)
    own = batch_of < 0
    program.remote = any(isinstance(program.files[each], RemoteFile) for each in np.unique(files[own, 0]))
    batch_bytes = max(program.batch_bytes, REQUEST_BYTES * program.remote, GPU_BATCH_BYTES * bool(program.gpu))
    lengths = np.diff(fill(sizes[own].sum(1), min(batch_bytes, limit)))
    batch_of[own] = received + np.arange(len(lengths)).repeat(lengths.astype(np.int64))
    count = batch_of.max(initial=-1) + 1

    direct = own[chunk_of] & _can_read_directly(jobs, operations, sizes[chunk_of, 0], np.bincount(chunk_of)[chunk_of])
    chunks, direct_jobs = chunk_of[direct], jobs[direct]
    corners = direct_jobs["offset"] + (direct_jobs["place"] * direct_jobs["strides"]).sum(1)
    direct_reads = (batch_of[chunks], starts[chunks, 0], sizes[chunks, 0], direct_jobs["destination"], corners)
    staged = sizes > 0
    staged[chunks] = False
    staged_at, staged_reads, staged_bytes = _stage(batch_of[staged.nonzero()[0]], starts[staged], sizes[staged], count)
    bases[staged] += staged_at - starts[staged]
    jobs["bases"] = bases[chunk_of]

    read_batches, *columns = (np.concatenate(each) for each in zip(staged_reads, direct_reads, strict=True))
    read_files = file_starts.searchsorted(columns[0], "right") - 1
    reads = np.stack([read_files, columns[0] - file_starts[read_files], *columns[1:]], 1)
    tables = _split(reads, read_batches, count), _split(jobs[~direct], batch_of[chunk_of[~direct]], count)
    batches = list(map(Batch, *tables, staged_bytes.tolist()))
    program.received, program.batches = batches[:received], batches[received:]
    program.bytes_read = int(reads[read_batches >= received, 2].sum()) + sum(
        each.served_bytes for each in program.rounds
    )


def _chunks(jobs: np.ndarray, operations: list[Operation], chunk_bytes: int) -> tuple[np.ndarray, ...]:
    """Cut the jobs into chunks, which are numbered in storage order.

    Return the new jobs and each one's chunk. Then, for each chunk and field: the address of the field's row 0, and the
    address and length of the bytes that the chunk needs.
    """
    kinds: dict[tuple[int, ...], int] = {}
    geometries = (_geometry(each.source, each.matrix, chunk_bytes) for each in operations)
    kind = np.array([kinds.setdefault(each, len(kinds)) for each in geometries], np.int64)[jobs["operation"]]
    geometry = np.array(list(kinds), np.int64).reshape(len(kinds), 2 + 4 * MOST_FIELDS)
    axis, height = geometry[kind, 0], geometry[kind, 1]
    first, step, count = (jobs[name][np.arange(len(jobs)), axis] for name in ("first", "step", "count"))
    last = first + (count - 1) * step
    span, leaders, span_stops = _merge(first, last + 1, kind, jobs["bases"][:, 0])
    span_start = first[leaders][span]

    # Each job is repeated for each chunk of its span that it reaches.
    skipped, reached = (first - span_start) // height, (last - span_start) // height + 1
    job = np.arange(len(jobs)).repeat(reached - skipped)
    top = span_start[job] + (skipped[job] + positions_within(reached - skipped)) * height[job]
    bottom = np.minimum(top + height[job], span_stops[span[job]])
    begin, end = (np.clip(-((first[job] - edge) // step[job]), 0, count[job]) for edge in (top, bottom))
    job, top, bottom, begin, end = (each[begin < end] for each in (job, top, bottom, begin, end))
    jobs, cut = jobs.take(job), (np.arange(len(job)), axis[job])
    jobs["first"][cut] += begin * step[job]
    jobs["place"][cut] += begin
    jobs["count"][cut] = end - begin

    # Spans are in the order of their matrices' addresses, so this is storage order.
    chunk_of, leaders, _ = _merge(top, top, span[job])
    cell, bits, word_bits, row_bytes = geometry[kind[job[leaders]], 2:].reshape(-1, MOST_FIELDS, 4).transpose(2, 0, 1)
    first_row = top[leaders, None] // cell * bits // word_bits
    stop_row = -(-bottom[leaders, None] // cell * bits // word_bits)
    bases = jobs["bases"][leaders]
    return jobs, chunk_of, bases, bases + first_row * row_bytes, (stop_row - first_row) * row_bytes


@lru_cache(maxsize=1024)
def _geometry(encoding: Encoding | None, matrix: tuple[int, int], chunk_bytes: int) -> tuple[int, ...]:
    """Return the axis that chunks are cut along, and a chunk's height. Four numbers follow for each field.

    These are the rows that share a value, the ratio of stored rows to values as a fraction, and a stored row's bytes.
    """
    fields = [(WHOLE, 1, 1, 0)] * MOST_FIELDS
    if encoding is None:
        return ROWS, WHOLE, *(number for each in fields for number in each)
    if matrix[ROWS] == 1 and encoding == unquantized(encoding.codes.dtype):
        size = encoding.codes.dtype.itemsize
        return COLUMNS, max(1, chunk_bytes // size), 1, 1, 1, size, *(number for each in fields[1:] for number in each)
    fixed_bytes, bytes_per_row = 0, 0.0
    for slot, each in enumerate(encoding.fields):
        rows, row_bytes = each.extent(ROWS, matrix[ROWS]), each.row_bytes(matrix[COLUMNS])
        if each.cell[ROWS] == WHOLE or (encoding.indexed_axis == ROWS and each.role is not Role.CODES):
            fields[slot] = (WHOLE, 1, 1, rows * row_bytes)
            fixed_bytes += rows * row_bytes
            continue
        period = each.period(ROWS)
        fields[slot] = (each.cell[ROWS], each.extent(ROWS, period * each.cell[ROWS]), period, row_bytes)
        bytes_per_row += rows * row_bytes / matrix[ROWS]
        fixed_bytes += 2 * row_bytes if rows != matrix[ROWS] else 0  # a chunk may start and end inside a cell
    # What every chunk needs whole is read again for each, so it must not dwarf the chunk.
    height = max(1, math.floor(max(chunk_bytes - fixed_bytes, fixed_bytes) / bytes_per_row)) if bytes_per_row else WHOLE
    height = height if height >= matrix[ROWS] else height // _ROW_MULTIPLE * _ROW_MULTIPLE or height
    return ROWS, height, *(number for each in fields for number in each)


def _can_read_directly(jobs: np.ndarray, operations: list[Operation], sizes: np.ndarray, sharing: np.ndarray) -> Any:
    """Return which jobs need no staging, since they alone want their chunk, and want it just as it is stored."""
    unchanged = [
        each.dtype.itemsize
        * (each.op is Op.COPY and each.device.type == "cpu" and each.source == unquantized(each.dtype))
        for each in operations
    ]
    size, (rows, columns) = np.array(unchanged, np.int64)[jobs["operation"]], jobs["count"].T
    contiguous = (jobs["strides"][:, COLUMNS] == size) & ((rows == 1) | (jobs["strides"][:, ROWS] == columns * size))
    return contiguous & (sharing == 1) & (sizes == rows * columns * size) & (sizes >= _LEAST_DIRECT_BYTES)


def _stage(batch_of: np.ndarray, starts: np.ndarray, sizes: np.ndarray, batches: int) -> tuple[Any, ...]:
    """Return where each byte range is staged, the reads that bring them, and each batch's staged bytes.

    Ranges that touch become one read. No gap is bridged, because it would hold another rank's bytes.
    """
    read_of, leaders, stops = _merge(starts, starts + sizes, batch_of)
    batch, lengths = batch_of[leaders], stops - starts[leaders]
    totals = np.zeros(batches, np.int64)
    np.add.at(totals, batch, lengths)
    at = lengths.cumsum() - lengths - (totals.cumsum() - totals)[batch]
    reads = (batch, starts[leaders], lengths, np.full(len(batch), STAGED), at)
    return (at - starts[leaders])[read_of] + starts, reads, totals


def _merge(starts: np.ndarray, stops: np.ndarray, *groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge intervals that touch and are in the same groups. The last group is sorted on first.

    Return each interval's merged one, and for each merged one its first interval and its stop.
    """
    ends = np.concatenate([starts, stops])
    order = np.lexsort((ends, *(np.concatenate([each, each]) for each in groups)))  # stable, so starts precede stops
    opening = order < len(starts)
    depth = np.where(opening, 1, -1).cumsum()
    leading, merged = opening & (depth == 1), np.empty(len(starts), np.int64)
    merged[order[opening]] = leading.cumsum()[opening] - 1
    return merged, order[leading], ends[order[depth == 0]]


def _split(table: np.ndarray, batch_of: np.ndarray, batches: int) -> list[np.ndarray]:
    table, ends = (
        table.take(batch_of.argsort(kind="stable"), 0),
        np.bincount(batch_of, minlength=batches).cumsum().tolist(),
    )
    return [table[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
