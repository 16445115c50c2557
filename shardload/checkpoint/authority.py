"""Reading `weight_shape`s and the like. One rank that has the file, the authority, reads each for all the others."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

import torch

from shardload.boxes import Shape, share
from shardload.ranks.communicator import Communicator
from shardload.storage.fetching import read_ranges
from shardload.storage.header import StoredTensor

_INTEGER_CODES = {torch.int64: "q", torch.int32: "i"}
# Reading across a gap this small costs less than another request, and touches no further page.
_LARGEST_GAP_BYTES = 4096


def is_complete_copy(dtype: torch.dtype, shape: Shape, axes: int) -> bool:
    """Return whether a `weight_shape` has an integer for every axis. A float may have been rounded."""
    return dtype in _INTEGER_CODES and shape == (axes,)


def publish(
    copies: Iterable[StoredTensor], owners: Mapping[str, Sequence[int]], comm: Communicator
) -> dict[str, tuple[bytes, int]]:
    """Return the bytes of each small tensor, and the rank that read them.

    Ranks that have the same files divide their tensors in storage order, so that each needs only a few reads.
    """
    by_owners: dict[tuple[int, ...], list[StoredTensor]] = {}
    ordered = sorted(copies, key=attrgetter("file.name", "offset"))
    for name, in_file in groupby(ordered, key=attrgetter("file.name")):
        by_owners.setdefault(tuple(owners[name]), []).extend(in_file)
    shares: list[list[StoredTensor]] = [[] for _ in range(comm.size)]
    for ranks, seen in by_owners.items():  # a copy that no single rank has in full is left out
        for index, rank in enumerate(ranks):
            own = share(len(seen), len(ranks), index)
            shares[rank] += seen[own.start : own.stop]
    published = comm.gather(_read(shares[comm.rank], comm), list[bytes])
    return {
        copy.name: (content, rank)
        for rank, contents in enumerate(published)
        for copy, content in zip(shares[rank], contents, strict=True)
    }


def _read(copies: list[StoredTensor], comm: Communicator) -> list[bytes]:
    runs: list[list[StoredTensor]] = []
    for copy in copies:
        if not runs or copy.file is not runs[-1][0].file or copy.offset - runs[-1][-1].offset > _LARGEST_GAP_BYTES:
            runs.append([])
        runs[-1].append(copy)
    ranges = [(run[0].file, run[0].offset, run[-1].offset + run[-1].nbytes - run[0].offset) for run in runs]
    return [
        data[copy.offset - run[0].offset : copy.offset - run[0].offset + copy.nbytes]
        for run, data in zip(runs, read_ranges(ranges, comm.check), strict=True)
        for copy in run
    ]


@lru_cache(maxsize=1024)
def shape_in(data: bytes, dtype: torch.dtype) -> Shape:
    return struct.unpack(f"<{len(data) // dtype.itemsize}{_INTEGER_CODES[dtype]}", data)
