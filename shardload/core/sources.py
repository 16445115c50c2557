"""Long lists of like weights. Planning and compiling use their columns, so no object is made for each weight."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Self, TypeVar, overload

import numpy as np

from shardload.core.quantized import QuantizedTensor
from shardload.storage.files import File
from shardload.storage.header import StoredTensor

Alike = TypeVar("Alike", bound=QuantizedTensor)


class Series(Sequence[Alike]):
    """Weights that differ only in their names and in where they are stored. Each is made when it is asked for."""

    sample: Alike
    """A weight that is like them. It need not be among them."""

    @abstractmethod
    def take(self, positions: Sequence[int]) -> Self: ...

    @abstractmethod
    def files(self, part: str) -> list[File]:
        """Return the file of one part of each weight."""

    @abstractmethod
    def offsets(self, part: str) -> list[int]: ...

    @abstractmethod
    def stored(self, part: str) -> list[StoredTensor]: ...

    @overload
    def __getitem__(self, index: int) -> Alike: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Alike]: ...
    def __getitem__(self, index: int | slice) -> Alike | Sequence[Alike]:
        positions = range(len(self))[index]
        if isinstance(positions, int):
            return next(iter(self.take([positions])))
        # A lone weight is wanted for itself, and a tuple gives it faster.
        return self.take(positions) if len(positions) > 1 else tuple(self.take(positions))


class Sources(Sequence[Alike]):
    """Weights end to end, in runs. A run is a series, or a list of weights that are made already."""

    def __init__(self, runs: Iterable[Sequence[Alike]] = ()) -> None:
        self.runs: list[Series[Alike] | list[Alike]] = []
        self._starts = [0]
        for run in runs:
            self.extend(run)

    def extend(self, weights: Sequence[Alike]) -> None:
        if isinstance(weights, Sources):
            for run in weights.runs:
                self.extend(run)
        elif isinstance(weights, Series):
            self.runs.append(weights)
            self._starts.append(self._starts[-1] + len(weights))
        elif self.runs and isinstance(self.runs[-1], list):
            self.runs[-1] += weights
            self._starts[-1] += len(weights)
        elif weights:
            self.runs.append(list(weights))
            self._starts.append(self._starts[-1] + len(weights))

    def take(self, positions: Iterable[int]) -> "Sources[Alike]":
        if len(self.runs) == 1:
            return Sources([_taken(self.runs[0], list(positions))])
        taken: Sources[Alike] = Sources()
        for number, neighbours in groupby(positions, self._run_of):
            start = self._starts[number]
            taken.extend(_taken(self.runs[number], [position - start for position in neighbours]))
        return taken

    def samples(self) -> Iterator[Alike]:
        """Yield enough weights to show every form among them."""
        for run in self.runs:
            yield from [run.sample] if isinstance(run, Series) else run

    def flags(self, test: Callable[[Alike], bool]) -> np.ndarray:
        """Return a test's result for each weight. A series is tested by its sample."""
        flags: list[bool] = []
        for run in self.runs:
            flags += [test(run.sample)] * len(run) if isinstance(run, Series) else map(test, run)
        return np.array(flags, bool)

    def files(self, part: str) -> list[File]:
        """Return the file of one part of each weight."""
        files: list[File] = []
        for run in self.runs:
            files += run.files(part) if isinstance(run, Series) else [weight.parts[part].file for weight in run]
        return files

    def addresses(self, part: str, starts: Mapping[File, int]) -> np.ndarray:
        """Return where one part of each weight starts, if each file starts at its address in `starts`."""
        offsets: list[int] = []
        for run in self.runs:
            offsets += run.offsets(part) if isinstance(run, Series) else [weight.parts[part].offset for weight in run]
        addresses: np.ndarray = np.array([offsets, list(map(starts.__getitem__, self.files(part)))], np.int64).sum(0)
        return addresses

    def stored(self, part: str) -> list[StoredTensor]:
        stored: list[StoredTensor] = []
        for run in self.runs:
            stored += run.stored(part) if isinstance(run, Series) else [weight.parts[part] for weight in run]
        return stored

    def _run_of(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Alike]:
        return chain.from_iterable(self.runs)

    @overload
    def __getitem__(self, index: int) -> Alike: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Alike]: ...
    def __getitem__(self, index: int | slice) -> Alike | Sequence[Alike]:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return self.take(positions)
        number = self._run_of(positions)
        return self.runs[number][positions - self._starts[number]]


def _taken(run: Series[Alike] | list[Alike], positions: list[int]) -> Sequence[Alike]:
    if isinstance(run, Series) and positions:
        return run.take(positions)
    return [run[position] for position in positions]
