"""Finding the experts of a layer that are stored alike. One of them, the *sample*, is then described for all."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardload.families.family import Family
from shardload.families.names import roles_of
from shardload.storage.files import File
from shardload.storage.header import StoredTensor
from shardload.storage.table import TensorTable


class Repeats(NamedTuple):
    """Where one tensor of a sample is stored for each of the like experts. The sample is the first of them."""

    experts: list[int]
    files: list[File]
    offsets: list[int]


class Sampled(NamedTuple):
    tensors: Mapping[str, StoredTensor]
    """All tensors but those of the experts that a sample stands for."""
    repeats: Mapping[str, Repeats]
    """By the name of a sample's tensor."""


def sampled(table: TensorTable, family: Family) -> Sampled:
    is_described = np.ones(len(table), bool)
    files = np.array(table.files, object)
    repeats = {}
    for rows in _like_experts(table):
        if len(rows) > 1 and _can_stand_for_others(table, rows[0].tolist(), family):
            is_described[rows[1:]] = False
            experts = table.expert[rows[:, 0]].tolist()
            columns = rows[0].tolist(), files[table.file[rows.T]].tolist(), table.offset[rows.T].tolist()
            for row, own_files, offsets in zip(*columns, strict=True):
                repeats[table.names[row]] = Repeats(experts, own_files, offsets)
    return Sampled(table.tensors(np.flatnonzero(is_described)), repeats)


def _like_experts(table: TensorTable) -> list[np.ndarray]:
    """Group the experts that have the same kinds of tensors. A group is a matrix of the table's rows, by expert."""
    modules: dict[str, int] = {}
    module_of = np.array([modules.setdefault(kind.before, len(modules)) for kind in table.kinds], np.int64)
    rows = np.flatnonzero(table.expert >= 0)
    owner = module_of[table.kind[rows]] << 32 | table.expert[rows]
    order = np.lexsort((table.kind[rows], owner))
    rows = rows[order]
    starts = np.flatnonzero(np.diff(owner[order], prepend=-1)).tolist()

    kinds, size = table.kind[rows].tobytes(), table.kind.itemsize
    starts_by_kinds: dict[bytes, list[int]] = {}
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
        starts_by_kinds.setdefault(kinds[start * size : stop * size], []).append(start)
    return [rows[np.add.outer(own, np.arange(len(key) // size))] for key, own in starts_by_kinds.items()]


def _can_stand_for_others(table: TensorTable, rows: list[int], family: Family) -> bool:
    """Return whether these tensors are those of a routed expert, and of dtypes that need no word of their own."""
    expert = table.expert[rows[0]]
    roles = roles_of([table.names[row] for row in rows], family)
    for number, role in zip(table.kind[rows].tolist(), roles, strict=True):
        kind = table.kinds[number]
        if kind.opaque or role.expert != expert or f"{role.block}." != kind.before:
            return False
    return True
