"""Sharing out the reading of headers and `weight_shape`s. Each is read by one rank and published to all."""

import struct
from collections.abc import Iterable
from itertools import groupby

import torch

from shardload.boxes import Shape, share
from shardload.ranks.peers import Peers
from shardload.storage.files import File
from shardload.storage.header import StoredTensor, parse_header, read_header

_INTEGER_CODES = {torch.int64: "q", torch.int32: "i"}
# Reading across a gap this small costs less than another request, and touches no further page.
_LARGEST_GAP_BYTES = 4096


def is_complete_copy(dtype: torch.dtype, shape: Shape, axes: int) -> bool:
    """An empty or partial copy says nothing, and a float one may have been rounded."""
    return dtype in _INTEGER_CODES and shape == (axes,)


def publish_headers(files: dict[str, File], peers: Peers) -> dict[str, dict[str, StoredTensor]]:
    names = list(files)
    own = [read_header(files[names[index]]) for index in share(len(names), peers.size, peers.rank)]
    headers = (header for published in peers.gather(own, list[bytes]) for header in published)
    return {name: parse_header(files[name], header) for name, header in zip(names, headers, strict=True)}


def publish_shapes(copies: Iterable[StoredTensor], peers: Peers) -> dict[str, tuple[Shape, int]]:
    """The values of each stored `weight_shape`, and the rank that read them.

    In storage order, each rank vouches for one contiguous share, which it reads in few requests.
    """
    ordered = sorted(copies, key=lambda copy: (copy.file.path, copy.offset))
    own = share(len(ordered), peers.size, peers.rank)
    published = peers.gather(_read_shapes(ordered[own.start : own.stop]), list[Shape])
    vouched = ((shape, rank) for rank, shapes in enumerate(published) for shape in shapes)
    return {copy.name: entry for copy, entry in zip(ordered, vouched, strict=True)}


def _read_shapes(copies: list[StoredTensor]) -> list[Shape]:
    shapes = []
    for file, in_file in groupby(copies, key=lambda copy: copy.file):
        runs: list[list[StoredTensor]] = []
        for copy in in_file:
            if not runs or copy.offset - runs[-1][-1].offset > _LARGEST_GAP_BYTES:
                runs.append([])
            runs[-1].append(copy)
        for run in runs:
            start = run[0].offset
            data = file.read(start, run[-1].offset + run[-1].nbytes - start)
            for copy in run:
                layout = f"<{copy.shape[0]}{_INTEGER_CODES[copy.dtype]}"
                shapes.append(struct.unpack_from(layout, data, copy.offset - start))
    return shapes
