"""How many threads run a program, and how they divide its staging budget."""

from typing import NamedTuple

from shardload.boxes import ceil_div
from shardload.core.program import Program
from shardload.core.staging import Staging
from shardload.storage.fetching import REQUESTS_AT_ONCE
from shardload.storage.reading import BLOCK_BYTES

COLD_READS_AT_ONCE = 12
"""A disk reaches its rate only with many reads under way. Threads that wait for it need no cores."""
_BOUNCE_BYTES = (2 << 20) + 2 * BLOCK_BYTES  # for 2 MiB that begin and end inside blocks
_LEAST_BOUNCE_BYTES = 256 << 10


class Crew(NamedTuple):
    threads: int
    """Each reads a batch, decodes it, and takes the next."""
    readers: int
    """This many threads of C's share the reads of one batch."""
    bounce_bytes: int = 0
    """Each thread's memory for direct reads that cannot go straight to their place. With 0, no read is direct."""


def warm_crew(program: Program, staging: Staging, cores: int) -> Crew:
    # Threads that mostly wait for the network need no cores.
    wanted = max(cores, REQUESTS_AT_ONCE) if program.remote else cores
    threads = _thread_count(program, staging, wanted, staging.thread_bytes)
    # A GPU's few, large batches each get several readers.
    return Crew(threads, max(1, cores // threads) if program.gpu else 1)


def cold_crew(program: Program, staging: Staging) -> Crew:
    threads = _thread_count(program, staging, COLD_READS_AT_ONCE, staging.thread_bytes + _LEAST_BOUNCE_BYTES)
    readers = ceil_div(COLD_READS_AT_ONCE, threads)
    spare_bytes = program.staging_bytes // threads - staging.thread_bytes
    if spare_bytes < _LEAST_BOUNCE_BYTES:
        return Crew(threads, readers)
    readers = min(readers, spare_bytes // _LEAST_BOUNCE_BYTES)
    return Crew(threads, readers, min(spare_bytes, readers * _BOUNCE_BYTES))


def _thread_count(program: Program, staging: Staging, wanted: int, thread_bytes: int) -> int:
    if not staging.allows_threads:
        return 1
    return max(1, min(wanted, len(program.batches), program.staging_bytes // thread_bytes))
