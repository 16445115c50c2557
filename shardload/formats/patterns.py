"""Matching a config's regular expressions. They are untrusted, so their size and time are limited."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

from shardload.errors import CheckpointError
from shardload.formats.method import ConfigSection, SettingsStruct, read_settings

MAX_PATTERN_CHARACTERS = 1_000_000
MAX_REPEATS = 100_000
MATCH_SECONDS = 1.0
TOTAL_SECONDS = 10.0
_EXPERT = re.compile(r"experts\.\d")
_ZEROS = str.maketrans("123456789", "0" * 9)


class Patterns:
    """A list of patterns. Each matches from the start of a name, as it does in the quantizers."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._sources = list(patterns)
        self._seconds = 0.0
        self._first_used = time.thread_time()
        self._compiled: list[Any] = []
        # A pattern that names no digit and has no back-reference treats all layers and experts alike.
        self.tells_digits = any(re.search(r"\d|\\[NpPgk]|\(\?P=", source) for source in self._sources)
        self._known: dict[str, int | None] = {}
        if not self._sources:
            return
        import regex  # unlike `re`, it can be given a time-out

        if (length := sum(map(len, self._sources))) > MAX_PATTERN_CHARACTERS:
            raise _too_costly(f"have {length:,} characters", f"{MAX_PATTERN_CHARACTERS:,}")
        # Compiling expands a counted repeat such as a{1000}, which takes memory.
        if sum(map(_expanded_length, self._sources)) > MAX_REPEATS:
            raise _too_costly("have large counted repeats", f"{MAX_REPEATS:,} characters when written out")
        for source in self._sources:
            try:
                self._compiled.append(regex.compile(source))
            except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
                raise CheckpointError(f"The config's pattern {source!r:.200} is not a valid regex: {error}.") from None

    def first_match(self, name: str) -> int | None:
        """Return the index of the first pattern that matches, or None."""
        if not self._compiled:
            return None
        if self.tells_digits:
            return self._match(name)
        if (key := name.translate(_ZEROS)) not in self._known:
            self._known[key] = self._match(name)
        return self._known[key]

    def _match(self, name: str) -> int | None:
        for number, pattern in enumerate(self._compiled):
            started = time.perf_counter()
            try:
                matched = pattern.match(name, timeout=MATCH_SECONDS)
            except (TimeoutError, MemoryError):
                fault = f"are too slow: {self._sources[number]!r:.200} on {name:.200}"
                raise _too_costly(fault, f"{MATCH_SECONDS:g} s a match") from None
            self._seconds += time.perf_counter() - started
            # Confirm with CPU time, which is slower to read but does not count waiting on a busy machine.
            if self._seconds > TOTAL_SECONDS and time.thread_time() - self._first_used > TOTAL_SECONDS:
                raise _too_costly("are too slow", f"{TOTAL_SECONDS:g} s in all")
            if matched:
                return number
        return None


class Overrides(Generic[SettingsStruct]):
    """GPTQModel's `dynamic`: the first pattern that matches a module changes some settings for it."""

    def __init__(self, settings: ConfigSection, read: Callable[[ConfigSection], SettingsStruct]) -> None:
        self.default = read(settings)
        dynamic = read_settings(settings.get("dynamic") or {}, dict[str, ConfigSection], "dynamic")
        # A "-:" pattern names unquantized modules, which the stored tensors show anyway.
        self.skipped = [f"re:{pattern[2:]}" for pattern in dynamic if pattern.startswith("-:")]
        self._changes = {pattern: change for pattern, change in dynamic.items() if not pattern.startswith("-:")}
        self._patterns = Patterns(pattern.removeprefix("+:") for pattern in self._changes)
        self.tells_digits = self._patterns.tells_digits
        self._own = [read(settings | change) for change in self._changes.values()]

    def of(self, name: str) -> SettingsStruct:
        number = self._patterns.first_match(name.removesuffix(".weight"))
        return self.default if number is None else self._own[number]

    def sections(self) -> Iterator[tuple[str, ConfigSection]]:
        return ((f"dynamic.{pattern}.", change) for pattern, change in self._changes.items())

    def within(self, settings: ConfigSection) -> list[tuple[ConfigSection, SettingsStruct]]:
        """Return each section of a copy of the settings, with what it says once the defaults are filled in."""
        sections = [settings["dynamic"][pattern] for pattern in self._changes]
        return [*zip(sections, self._own, strict=True), (settings, self.default)]


def names_an_expert(modules: Iterable[str]) -> bool:
    return _EXPERT.search(" ".join(modules)) is not None


def _expanded_length(pattern: str) -> int:
    """Return a bound on a pattern's length with its counted repeats written out, or 0 if it has none."""
    counts = [int(digits[:9]) + 1 for digits in re.findall(r"\{\s*(\d+)", pattern)]
    return math.prod(counts[:64]) * len(pattern) if counts else 0


def _too_costly(fault: str, limit: str) -> CheckpointError:
    return CheckpointError(
        f"The patterns in the config's quantization_config {fault}, and the limit is {limit}. Simplify them, or name "
        "the modules."
    )
