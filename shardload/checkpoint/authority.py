"""Reading `weight_shape`s and the like. One rank that has the file, the authority, reads each for all the others."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter

import numpy as np
import torch

from shardload.arrays import positions_within
from shardload.boxes import Shape, share
from shardload.ranks.communicator import Communicator
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.header import StoredTensor

Owners = Mapping[str, Sequence[int]]
"""The ranks that have each file."""
NO_READER = -1

_INTEGER_CODES = {torch.int64: "q", torch.int32: "i"}
# Reading across a gap this small costs less than another request, and touches no further page.
_LARGEST_GAP_BYTES = 4096


def is_complete_shape(dtype: torch.dtype, shape: Shape, axes: int) -> bool:
    """Return whether a `weight_shape` has an integer for every axis. A float may have been rounded."""
    return dtype in _INTEGER_CODES and shape == (axes,)


def read_for_all_ranks(tensors: Iterable[StoredTensor], owners: Owners, comm: Communicator) -> dict[str, bytes]:
    """Return the bytes of each small tensor. One that no single rank has in full is left out."""
    tensors = list(tensors)
    files, offsets, lengths = (list(map(attrgetter(column), tensors)) for column in ("file", "offset", "nbytes"))
    data, readers = read_spans(files, offsets, lengths, owners, comm)
    contents = {}
    for tensor, stop, reader in zip(tensors, accumulate(lengths), readers.tolist(), strict=True):
        if reader != NO_READER:
            contents[tensor.name] = data[stop - tensor.nbytes : stop]
    return contents


def read_spans(
    files: Sequence[File], offsets: Sequence[int], lengths: Sequence[int], owners: Owners, comm: Communicator
) -> tuple[bytes, np.ndarray]:
    """Return the bytes of small spans, end to end, and the rank that read each. One with no reader gets zeros.

    Ranks that have the same files divide their spans in storage order, so that each needs only a few reads.
    """
    distinct = sorted(dict.fromkeys(files), key=attrgetter("name"))
    numbers = dict(zip(distinct, range(len(distinct)), strict=True))
    spans = np.array([list(map(numbers.__getitem__, files)), offsets, lengths], np.int64)
    file_of, starts, sizes = spans
    order = np.lexsort((starts, file_of))
    readers = _readers(order, file_of, [tuple(owners[file.name]) for file in distinct])
    own = order[readers[order] == comm.rank]
    received = b"".join(comm.gather(_read(distinct, spans[:, own], comm), bytes))

    # The spans arrive by their reader, and then in storage order.
    arrivals = order[readers[order].argsort(kind="stable")]
    arrivals = arrivals[readers[arrivals] != NO_READER]
    data = np.zeros(sizes.sum(), np.uint8)
    data[_byte_positions((sizes.cumsum() - sizes)[arrivals], sizes[arrivals])] = np.frombuffer(received, np.uint8)
    return data.tobytes(), readers


def _readers(order: np.ndarray, file_of: np.ndarray, owners_by_file: list[tuple[int, ...]]) -> np.ndarray:
    """Return the rank that reads each span. `order` is the spans' order in storage."""
    teams: dict[tuple[int, ...], int] = {}
    team_of = np.array([teams.setdefault(ranks, len(teams)) for ranks in owners_by_file], np.int64)[file_of[order]]
    readers = np.full(len(order), NO_READER)
    for ranks, team in teams.items():
        spans = order[team_of == team]
        for index, rank in enumerate(ranks):
            own = share(len(spans), len(ranks), index)
            readers[spans[own.start : own.stop]] = rank
    return readers


def _read(files: Sequence[File], spans: np.ndarray, comm: Communicator) -> bytes:
    """Return the bytes of spans that are in storage order, end to end. Neighbours in a file are read together."""
    file_of, starts, sizes = spans
    if not len(starts):
        return b""
    starts_run = np.concatenate([[True], (np.diff(file_of) != 0) | (np.diff(starts) > _LARGEST_GAP_BYTES)])
    firsts = np.flatnonzero(starts_run)
    run_starts = starts[firsts]
    run_sizes = np.maximum.reduceat(starts + sizes, firsts) - run_starts
    run_files = [files[number] for number in file_of[firsts].tolist()]
    runs = read_ranges(list(zip(run_files, run_starts.tolist(), run_sizes.tolist(), strict=True)), comm.check)
    run_of = starts_run.cumsum() - 1
    starts_in_runs = starts + (run_sizes.cumsum() - run_sizes - run_starts)[run_of]
    return bytes(np.frombuffer(b"".join(runs), np.uint8)[_byte_positions(starts_in_runs, sizes)].data)


def _byte_positions(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    positions: np.ndarray = starts.repeat(sizes) + positions_within(sizes)
    return positions


@lru_cache(maxsize=1024)
def shape_in(data: bytes, dtype: torch.dtype) -> Shape:
    """Return the shape that the bytes of a `weight_shape` hold."""
    return struct.unpack(f"<{len(data) // dtype.itemsize}{_INTEGER_CODES[dtype]}", data)
