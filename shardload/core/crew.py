"""How many threads run a program, and how they divide its staging budget."""

from typing import NamedTuple

import torch

from shardload.boxes import ceil_div
from shardload.core.memory import HUGE_PAGE, huge_buffer
from shardload.core.program import Program
from shardload.core.staging import Staging
from shardload.storage.fetching import REQUESTS_AT_ONCE
from shardload.storage.reading import BLOCK_BYTES

COLD_READS_AT_ONCE = 12
"""A disk reaches its rate only with many reads under way. Threads that wait for it need no cores."""
LEAST_BOUNCE_BYTES = 256 << 10
_MOST_BOUNCE_BYTES = (4 << 20) + 2 * BLOCK_BYTES  # for 4 MiB that begin and end inside blocks
_LEAST_BOUNCE_USES = 4  # the system must zero a bounce buffer first, so a short program gets a small one
_USUAL_SHARE = 0.7  # bounce buffers grow only within this part of the budget, since the tables need memory too


class Crew(NamedTuple):
    threads: int
    """Each reads a batch, decodes it, and takes the next."""
    readers: int
    """This many threads of C's share the reads of one batch."""
    buffer_bytes: int
    bounce_bytes: int = 0
    """Each thread's memory for direct reads that cannot go straight to their place. With 0, no read is direct."""

    def bounce_buffers(self) -> list[torch.Tensor]:
        """Return one for each thread. They are cut from one mapping, so that small ones are on huge pages too."""
        memory = torch.frombuffer(huge_buffer(self.threads * self.bounce_bytes), dtype=torch.uint8)
        return list(memory.split(self.bounce_bytes))


def warm_crew(program: Program, staging: Staging, cores: int) -> Crew:
    # Threads that mostly wait for the network need no cores.
    wanted = max(cores, REQUESTS_AT_ONCE) if program.remote else cores
    threads = _thread_count(program, staging, wanted, staging.thread_buffers * program.buffer_bytes)
    # A GPU's few, large batches each get several readers.
    return Crew(threads, max(1, cores // threads) if program.gpu else 1, program.buffer_bytes)


def cold_crew(program: Program, staging: Staging) -> Crew:
    budget, buffer_bytes = program.staging_bytes, program.buffer_bytes
    # A disk fills one huge page faster than many small ones.
    if buffer_bytes >= HUGE_PAGE // 4 and budget >= COLD_READS_AT_ONCE * HUGE_PAGE:
        buffer_bytes = max(buffer_bytes, HUGE_PAGE)
    staged_bytes = staging.thread_buffers * buffer_bytes
    threads = _thread_count(program, staging, COLD_READS_AT_ONCE, staged_bytes + LEAST_BOUNCE_BYTES)
    readers = ceil_div(COLD_READS_AT_ONCE, threads)

    most_readers = (budget // threads - staged_bytes) // LEAST_BOUNCE_BYTES
    if most_readers < 1:
        return Crew(threads, readers, buffer_bytes)
    readers = min(readers, most_readers)
    spare_bytes = int(_USUAL_SHARE * budget) // threads - staged_bytes
    spare_bytes = min(spare_bytes, program.bytes_read // threads // _LEAST_BOUNCE_USES)
    reader_bytes = min(max(LEAST_BOUNCE_BYTES, spare_bytes // readers), _MOST_BOUNCE_BYTES)
    return Crew(threads, readers, buffer_bytes, reader_bytes // BLOCK_BYTES * BLOCK_BYTES * readers)


def _thread_count(program: Program, staging: Staging, wanted: int, thread_bytes: int) -> int:
    if not staging.allows_threads:
        return 1
    return max(1, min(wanted, len(program.batches), program.staging_bytes // thread_bytes))
