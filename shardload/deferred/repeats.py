"""Copies that follow a pattern, gathered so that each run of neighbouring slots is queued as one."""

from collections.abc import Iterator
from typing import NamedTuple

from shardload.deferred.patterns import Pattern
from shardload.deferred.sources import TensorSource
from shardload.deferred.views import StridedView
from shardload.deferred.writes import Writes, addresses_of


class SlotRun(NamedTuple):
    """Copies into neighbouring slots. Each has a source, and the offset in it of the pattern's view."""

    pattern: Pattern
    first_slot: int
    sources: list[TensorSource]
    offsets: list[int]

    def views(self) -> list[StridedView]:
        view = self.pattern.view
        return [view if offset == view.offset else view._replace(offset=offset) for offset in self.offsets]

    def stacked_view(self) -> StridedView | None:
        """Return all the views as one, if they follow each other in one source, as those of a stack's experts do."""
        count = len(self.offsets)
        first = self.offsets[0]
        step = self.offsets[1] - first if count > 1 else 0
        if step <= 0 or self.offsets != list(range(first, first + count * step, step)):
            return None
        if len(set(map(id, self.sources))) > 1:
            return None
        dtype, _, shape, strides = self.pattern.view
        return StridedView(dtype, first, (count, *shape), (step, *strides))


class SlotCopies:
    """No two of its patterns may write the same memory, since their copies are kept in no order."""

    def __init__(self) -> None:
        self.by_pattern: dict[Pattern, dict[int, tuple[TensorSource, int]]] = {}
        """The source and the offset of the last copy into each slot."""
        self.writes = Writes()
        """All slots of each pattern, whether they have a copy or not."""
        self.nbytes = 0

    def admit(self, pattern: Pattern) -> None:
        self.by_pattern[pattern] = {}
        self.writes.add(pattern.places, *addresses_of(pattern.places))

    def runs(self, most_bytes: int) -> Iterator[SlotRun]:
        """A run has more than `most_bytes` only if one slot has."""
        for pattern, by_slot in self.by_pattern.items():
            runs: list[SlotRun] = []
            longest = max(1, most_bytes // pattern.slot_bytes)
            for slot in sorted(by_slot):
                follows = runs and slot == runs[-1].first_slot + len(runs[-1].sources)
                if not follows or len(runs[-1].sources) == longest:
                    runs.append(SlotRun(pattern, slot, [], []))
                source, offset = by_slot[slot]
                runs[-1].sources.append(source)
                runs[-1].offsets.append(offset)
            yield from runs
