"""From jobs to byte ranges, for every format, in NumPy."""

import numpy as np

from shardload.arrays import by_batch, interval_of
from shardload.core.batch import STAGED, Batch
from shardload.core.batching import Reads, own_batches
from shardload.core.chunks import Chunks, cut_into_chunks
from shardload.core.exchange import Exchange
from shardload.core.program import Program
from shardload.core.sharing import Footprint
from shardload.core.transfers import ROUND_BUFFERS
from shardload.core.windows import find_windows, narrow_jobs
from shardload.kernels.jobs import Operation

DEFAULT_STAGING_BYTES = 64 << 20
BATCH_BYTES = 2 << 20
"""Large enough to hide the cost of a read, and small enough to stay in cache until it is decoded."""
THREAD_BUFFERS = 2
"""A thread that feeds a GPU reads into one buffer while the other crosses the bus."""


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

    program.footprint = Footprint.of(jobs, chunk_of, chunks, file_starts)

    if exchange is not None:
        is_own = _plan_exchange(program, exchange, jobs, chunk_of, chunks, file_starts, limit)
        jobs, chunk_of = jobs[is_own], chunk_of[is_own]
    program.batches = own_batches(program, jobs, chunk_of, chunks, file_starts, limit)


def _sorted_by_op(jobs: np.ndarray, operations: list[Operation]) -> np.ndarray:
    """Return the jobs in the order of `Op`, so that words are cleared before codes are added to them."""
    ops = np.array([operation.op for operation in operations], np.int64)
    ordered: np.ndarray = jobs[ops[jobs["operation"]].argsort(kind="stable")]
    return ordered


def _plan_exchange(
    program: Program,
    exchange: Exchange,
    jobs: np.ndarray,
    chunk_of: np.ndarray,
    chunks: Chunks,
    file_starts: np.ndarray,
    limit: int,
) -> np.ndarray:
    """Fill in the rounds and the batches that they bring. Return which jobs are left for this rank's own reads."""
    windows, window_of = find_windows(jobs, program.operations, chunk_of, chunks)
    starts = chunks.starts[windows.chunks]
    files = interval_of(starts, file_starts)
    rows = starts - file_starts[files], chunks.heights[windows.chunks], chunks.pitches[windows.chunks]
    needs = np.stack([*rows, windows.skipped, windows.kept], 2)
    program.links, program.rounds, batch_of, staged_at = exchange.plan(files, needs, program.gpu, limit)
    receipts = [round_.received for round_ in program.rounds if round_.received]
    program.bytes_read += sum(delivery.read_bytes for round_ in program.rounds for delivery in round_.served)

    is_received = batch_of[window_of] >= 0
    received = jobs[is_received]
    narrow_jobs(received, program.operations, chunks, windows, window_of[is_received], staged_at)
    job_tables = by_batch(received, batch_of[window_of[is_received]], len(receipts))

    # These reads are never made. They say what is staged, as if a window's rows followed each other in the file.
    sizes = windows.sizes(chunks)
    is_staged = (sizes > 0) & (batch_of >= 0)[:, None]
    batches = batch_of[is_staged.nonzero()[0]]
    addresses = (starts + windows.skipped)[is_staged]
    reads = Reads(batches, addresses, sizes[is_staged], np.full(len(batches), STAGED), staged_at[is_staged])
    read_tables = reads.tables(file_starts, len(receipts))
    program.received = list(map(Batch, read_tables, job_tables, [receipt.staged_bytes for receipt in receipts]))
    is_own: np.ndarray = ~is_received
    return is_own
