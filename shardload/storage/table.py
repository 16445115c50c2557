"""Stored tensors as columns. A checkpoint has few kinds of them, so no object is made for each."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from shardload.boxes import Shape
from shardload.storage.files import File
from shardload.storage.header import OpaqueTensor, StoredTensor


class TensorKind(NamedTuple):
    """What tensors share that differ only in the number of their expert."""

    before: str
    """The name up to that number. It is the whole name if there is none."""
    after: str
    dtype: torch.dtype
    shape: Shape
    nbytes: int
    opaque: tuple[str, Shape] | None = None
    """The stated dtype and shape, if torch has no such dtype."""


class TensorTable(Mapping[str, StoredTensor]):
    """Each column has an entry for each tensor. `kind` and `file` are positions in `kinds` and `files`."""

    def __init__(self, names: list[str], kinds: list[TensorKind], files: list[File], columns: np.ndarray) -> None:
        self.names, self.kinds, self.files = names, kinds, files
        self._columns = columns
        self.kind, self.expert, self.file, self.offset = columns  # `expert` is -1 for a name without one

    @classmethod
    def joined(cls, tables: Sequence["TensorTable"]) -> "TensorTable":
        """Return the tensors of all tables, whose names must differ."""
        if len(tables) == 1:
            return tables[0]
        kinds: dict[TensorKind, int] = {}
        files: list[File] = []
        columns = [np.empty((4, 0), np.int64)]
        for table in tables:
            numbers = np.array([kinds.setdefault(kind, len(kinds)) for kind in table.kinds], np.int64)
            columns.append(np.stack([numbers[table.kind], table.expert, table.file + len(files), table.offset]))
            files += table.files
        names = list(chain.from_iterable(table.names for table in tables))
        return cls(names, list(kinds), files, np.concatenate(columns, 1))

    def take(self, rows: list[int]) -> "TensorTable":
        return TensorTable([self.names[row] for row in rows], self.kinds, self.files, self._columns[:, rows])

    def tensors(self, rows: np.ndarray) -> dict[str, StoredTensor]:
        """Return an object for each of these rows."""
        tensors: dict[str, StoredTensor] = {}
        for row, (number, _, file, offset) in zip(rows.tolist(), self._columns[:, rows].T.tolist(), strict=True):
            name, kind = self.names[row], self.kinds[number]
            fields = name, kind.dtype, kind.shape, self.files[file], offset, kind.nbytes
            tensors[name] = OpaqueTensor(*fields, *kind.opaque) if kind.opaque else StoredTensor(*fields)
        return tensors

    @cached_property
    def _by_name(self) -> dict[str, StoredTensor]:
        return self.tensors(np.arange(len(self)))

    def __getitem__(self, name: str) -> StoredTensor:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
