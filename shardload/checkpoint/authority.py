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


def is_complete_shape(dtype: torch.dtype, shape: Shape, axes: int) -> bool:
    """Return whether a `weight_shape` has an integer for every axis. A float may have been rounded."""
    return dtype in _INTEGER_CODES and shape == (axes,)


def read_for_all_ranks(
    tensors: Iterable[StoredTensor], owners: Mapping[str, Sequence[int]], comm: Communicator
) -> dict[str, tuple[bytes, int]]:
    """Return the bytes of each small tensor, and the rank that read them.

    Ranks that have the same files divide their tensors in storage order, so that each needs only a few reads.
    """
    by_owners: dict[tuple[int, ...], list[StoredTensor]] = {}
    ordered = sorted(tensors, key=attrgetter("file.name", "offset"))
    for name, in_file in groupby(ordered, key=attrgetter("file.name")):
        by_owners.setdefault(tuple(owners[name]), []).extend(in_file)
    shares: list[list[StoredTensor]] = [[] for _ in range(comm.size)]
    for ranks, tensors in by_owners.items():  # a copy that no single rank has in full is left out
        for index, rank in enumerate(ranks):
            own = share(len(tensors), len(ranks), index)
            shares[rank] += tensors[own.start : own.stop]
    contents_by_rank = comm.gather(_read(shares[comm.rank], comm), list[bytes])
    return {
        tensor.name: (content, rank)
        for rank, contents in enumerate(contents_by_rank)
        for tensor, content in zip(shares[rank], contents, strict=True)
    }


def _read(tensors: list[StoredTensor], comm: Communicator) -> list[bytes]:
    """Return the bytes of each tensor. Neighbours in a file are read together."""
    runs: list[list[StoredTensor]] = []
    previous = None
    for tensor in tensors:
        if previous is None or tensor.file is not previous.file or tensor.offset - previous.offset > _LARGEST_GAP_BYTES:
            runs.append([])
        runs[-1].append(tensor)
        previous = tensor
    ranges = []
    for run in runs:
        first, last = run[0], run[-1]
        ranges.append((first.file, first.offset, last.offset + last.nbytes - first.offset))
    contents = []
    for run, data in zip(runs, read_ranges(ranges, comm.check), strict=True):
        run_offset = run[0].offset
        for tensor in run:
            start = tensor.offset - run_offset
            contents.append(data[start : start + tensor.nbytes])
    return contents


@lru_cache(maxsize=1024)
def shape_in(data: bytes, dtype: torch.dtype) -> Shape:
    """Return the shape that the bytes of a `weight_shape` hold."""
    return struct.unpack(f"<{len(data) // dtype.itemsize}{_INTEGER_CODES[dtype]}", data)
