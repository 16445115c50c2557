"""Direct reads of the bytes that a rank serves in an exchange."""

import threading
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Self

import numpy as np
import torch

from shardload.core.cold import LEAST_COLD_BYTES, any_sample_is_cold, evenly_spaced
from shardload.core.crew import COLD_READS_AT_ONCE, LEAST_BOUNCE_BYTES
from shardload.core.memory import huge_buffer
from shardload.core.rounds import Round
from shardload.storage.buffers import address_of
from shardload.storage.fetching import Read
from shardload.storage.files import LocalFile
from shardload.storage.reading import CAN_READ, open_for_reads

_ANYWHERE = np.zeros(1, np.int64)
"""One destination at address 0, so that a read's target is its address."""


class ServedReads:
    """It reads one round at a time, on several threads of C's."""

    def __init__(self, bounce_bytes: int) -> None:
        self._bounce = torch.frombuffer(huge_buffer(bounce_bytes), dtype=torch.uint8)
        self._readers = min(COLD_READS_AT_ONCE, bounce_bytes // LEAST_BOUNCE_BYTES)
        self._lock = threading.Lock()

    @classmethod
    def if_cold(cls, rounds: Sequence[Round], bounce_bytes: int) -> Self | None:
        """Return None unless the rounds serve enough bytes of local files, and some are not cached."""
        deliveries = [delivery for round_ in rounds for delivery in round_.served]
        if sum(delivery.read_bytes for delivery in deliveries) < LEAST_COLD_BYTES or bounce_bytes < LEAST_BOUNCE_BYTES:
            return None
        reads = [read for delivery in deliveries for read in delivery.reads]
        if not CAN_READ or not all(isinstance(file, LocalFile) for file, _, _ in reads):
            return None
        samples = [(file, offset, place.stop - place.start) for file, offset, place in evenly_spaced(reads)]
        return cls(bounce_bytes) if any_sample_is_cold(samples) else None

    def read(self, reads: Sequence[Read]) -> None:
        with self._lock:
            for file, in_file in groupby(reads, itemgetter(0)):
                assert isinstance(file, LocalFile)
                table = [(0, offset, len(buffer), 0, address_of(buffer)) for _, offset, buffer in in_file if buffer]
                with open_for_reads(file, direct=True) as opened:
                    opened.read(np.array(table, np.int64), 0, _ANYWHERE, self._readers, self._bounce)
