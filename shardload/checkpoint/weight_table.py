"""A checkpoint's weights, with one object for the same weight of all like experts."""

from bisect import bisect_left
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from shardload.checkpoint.like_experts import Repeats
from shardload.checkpoint.weight import Weight
from shardload.core.sources import Series
from shardload.storage.files import File
from shardload.storage.header import StoredTensor


def renumbered(name: str, module: str, experts: Sequence[int]) -> list[str]:
    """Return what `<module>.<expert>.<rest>` is called in each of these experts."""
    rest = name[len(module) + 1 :].partition(".")[2]
    return [f"{module}.{expert}.{rest}" for expert in experts]


class _Columns(NamedTuple):
    """What differs between the weights that a sample stands for."""

    experts: list[int]
    repeats: Mapping[str, Repeats]
    """By part."""
    authorities: Sequence[int] | None
    made: dict[int, Weight]
    """The weights that have been asked for, by their position."""


class ExpertSeries(Series[Weight]):
    """The same weight of some like experts. They are those at `positions` in the columns."""

    def __init__(self, sample: Weight, columns: _Columns, positions: Sequence[int]) -> None:
        self.sample, self._columns, self._positions = sample, columns, positions

    @classmethod
    def of(cls, sample: Weight, repeats: Mapping[str, Repeats], authorities: Sequence[int] | None) -> Self:
        """`repeats` are by the names of the sample's tensors."""
        by_part = {part: repeats[stored.name] for part, stored in sample.parts.items()}
        experts = next(iter(by_part.values())).experts
        return cls(sample, _Columns(experts, by_part, authorities, {0: sample}), range(len(experts)))

    @property
    def experts(self) -> list[int]:
        return self._own(self._columns.experts)

    def take(self, positions: Sequence[int]) -> Self:
        if isinstance(positions, range) and positions.step == 1:
            return type(self)(self.sample, self._columns, self._positions[positions.start : positions.stop])
        return type(self)(self.sample, self._columns, [self._positions[position] for position in positions])

    def files(self, part: str) -> list[File]:
        return self._own(self._columns.repeats[part].files)

    def offsets(self, part: str) -> list[int]:
        return self._own(self._columns.repeats[part].offsets)

    def stored(self, part: str) -> list[StoredTensor]:
        like = self.sample.parts[part]
        names = renumbered(like.name, self.sample.role.block, self.experts)
        places = zip(names, self.files(part), self.offsets(part), strict=True)
        return [replace(like, name=name, file=file, offset=offset) for name, file, offset in places]

    def _own(self, column: Sequence[Any]) -> list[Any]:
        positions = self._positions
        if isinstance(positions, range):
            return list(column[positions.start : positions.stop])
        return [column[position] for position in positions]

    def _make(self) -> Iterator[Weight]:
        sample, experts, authorities = self.sample, self.experts, self._columns.authorities
        names = renumbered(sample.name, sample.role.block, experts)
        readers = [None] * len(self) if authorities is None else self._own(authorities)
        tensors = zip(*map(self.stored, sample.parts), strict=True)
        for name, expert, authority, stored in zip(names, experts, readers, tensors, strict=True):
            parts = dict(zip(sample.parts, stored, strict=True))
            yield replace(sample, name=name, parts=parts, role=replace(sample.role, expert=expert), authority=authority)

    def __iter__(self) -> Iterator[Weight]:
        made = self._columns.made
        if missing := [position for position in self._positions if position not in made]:
            weights = type(self)(self.sample, self._columns, missing)._make()
            for position, weight in zip(missing, weights, strict=True):
                made.setdefault(position, weight)  # another thread may have made it meanwhile
        return map(made.__getitem__, self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class WeightTable(Mapping[str, Weight]):
    """All weights, by name. The first use as a mapping makes an object for each, so loads keep to the samples."""

    def __init__(self, samples: dict[str, Weight], series: Mapping[str, ExpertSeries] | None = None) -> None:
        self.samples = samples
        """Every weight but those of the experts that a sample stands for."""
        self._series = series or {}

    def like(self, sample: Weight) -> Sequence[Weight]:
        """Return the weights that a sample stands for, in the order of their experts. It is the first of them."""
        return self._series.get(sample.name) or (sample,)

    def experts_like(self, sample: Weight) -> list[int]:
        """Return the experts of those weights."""
        if sample.name in self._series:
            return self._series[sample.name].experts
        return [] if sample.role.expert is None else [sample.role.expert]

    def of_experts(self, sample: Weight, experts: Sequence[int]) -> Sequence[Weight]:
        """Return a sample's weight in each of these experts, which it must stand for. They are in rising order."""
        series = self._series.get(sample.name)
        if series is None:
            return (sample,)
        every = series.experts
        first = bisect_left(every, experts[0])
        if every[first : first + len(experts)] == experts:
            return series.take(range(first, first + len(experts)))
        return series.take([bisect_left(every, expert) for expert in experts])

    @cached_property
    def _by_name(self) -> dict[str, Weight]:
        if not self._series:
            return self.samples
        weights = [weight for sample in self.samples.values() for weight in self.like(sample)]
        return {weight.name: weight for weight in sorted(weights, key=attrgetter("name"))}

    def __getitem__(self, name: str) -> Weight:
        return self._by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self.samples) + sum(len(series) - 1 for series in self._series.values())

    def keys(self) -> KeysView[str]:
        return self._by_name.keys()

    def values(self) -> ValuesView[Weight]:
        return self._by_name.values()

    def items(self) -> ItemsView[str, Weight]:
        return self._by_name.items()
