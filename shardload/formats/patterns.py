"""A config's regular expressions, which are untrusted and so get limits."""

import math
import re
import time
from collections.abc import Iterable
from typing import Any

from shardload.errors import CheckpointError

MAX_PATTERN_CHARACTERS = 1_000_000
MAX_REPEATS = 100_000
MATCH_SECONDS, TOTAL_SECONDS = 1.0, 10.0


class Patterns:
    """Each is anchored at the start of a name, as the producers' are."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._sources, self._seconds = list(patterns), 0.0
        self._compiled: list[Any] = []
        if not self._sources:
            return
        import regex  # unlike `re`, it can be given a time-out

        if (length := sum(map(len, self._sources))) > MAX_PATTERN_CHARACTERS:
            raise _too_costly(f"have {length:,} characters", f"{MAX_PATTERN_CHARACTERS:,}")
        # Compiling writes counted repeats out.
        counts = ([int(each[:9]) + 1 for each in re.findall(r"\{\s*(\d+)", source)] for source in self._sources)
        if (
            sum(math.prod(each[:64]) * len(source) for each, source in zip(counts, self._sources, strict=True) if each)
            > MAX_REPEATS
        ):
            raise _too_costly("have large counted repeats", f"{MAX_REPEATS:,} characters when written out")
        for source in self._sources:
            try:
                self._compiled.append(regex.compile(source))
            except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
                raise CheckpointError(f"The config's pattern {source!r:.200} is not a valid regex: {error}.") from None

    def first_match(self, name: str) -> int | None:
        """The number of the first pattern that matches."""
        started = time.thread_time() if self._compiled else 0
        for number, pattern in enumerate(self._compiled):
            try:
                matched = pattern.match(name, timeout=MATCH_SECONDS)
            except (TimeoutError, MemoryError):
                raise _too_costly(
                    f"are too slow: {self._sources[number]!r:.200} on {name}", f"{MATCH_SECONDS:g} s a match"
                ) from None
            self._seconds, started = self._seconds + (now := time.thread_time()) - started, now
            if self._seconds > TOTAL_SECONDS:
                raise _too_costly("are too slow", f"{TOTAL_SECONDS:g} s in all")
            if matched:
                return number
        return None


def _too_costly(fault: str, limit: str) -> CheckpointError:
    return CheckpointError(
        f"The patterns in the config's quantization_config {fault}, and the limit is {limit}. Simplify them, or name "
        "the modules."
    )
