"""Checking that the nodes' own copies of a file hold the same weights.

Two steps of one training run have equal sizes and headers, so only values can tell them apart.
"""

import hashlib
import re
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from shardload.checkpoint.weight import Weight
from shardload.errors import CheckpointError
from shardload.ranks.communicator import Communicator
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.header import StoredTensor

_SAMPLES, _SAMPLE_BYTES = 8, 4096
"""This much is read of each tensor. A layer's experts count as one tensor."""
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")


def compare_copies(comm: Communicator, files: Mapping[str, File], weights: Mapping[str, Weight]) -> None:
    """Raise on all ranks if two of them see different values under one file's name. All must call this."""
    if comm.size == 1:
        return
    versions = {name: file.version for name, file in files.items() if file.visible}
    readers = _readers_of_copies(comm.gather(versions, dict[str, str]))
    if not readers:
        return
    own = {name: files[name] for name, ranks in readers.items() if comm.rank in ranks}
    _take_fingerprints([file for file in own.values() if file.fingerprint is None], weights.values(), comm)
    report = (socket.gethostname(), {name: file.fingerprint for name, file in own.items()})
    hosts, fingerprints = zip(*comm.gather(report, tuple[str, dict[str, bytes]]), strict=True)
    for name, (first, *others) in readers.items():
        for rank in others:
            if fingerprints[rank][name] != fingerprints[first][name]:
                raise CheckpointError(
                    f"Ranks {first} and {rank}, on the hosts {hosts[first]} and {hosts[rank]}, have different weights "
                    f"in {name}, as two steps of one training run have. Give every node the same revision."
                )


def _readers_of_copies(versions: Sequence[Mapping[str, str]]) -> dict[str, list[int]]:
    """Return, for each file that has several copies, one rank for each. The ranks that share a copy take turns."""
    holders: defaultdict[str, dict[str, list[int]]] = defaultdict(dict)
    for rank, seen in enumerate(versions):
        for name, version in seen.items():
            holders[name].setdefault(version, []).append(rank)
    readers = {}
    for number, (name, copies) in enumerate(holders.items()):
        if len(copies) > 1:
            readers[name] = [ranks[number % len(ranks)] for ranks in copies.values()]
    return readers


def _take_fingerprints(files: Sequence[File], weights: Iterable[Weight], comm: Communicator) -> None:
    if not files:
        return
    tensors_by_kind: dict[File, defaultdict[str, list[StoredTensor]]] = {file: defaultdict(list) for file in files}
    for weight in weights:
        for part in weight.parts.values():
            if part.file in tensors_by_kind:
                tensors_by_kind[part.file][_EXPERT_NUMBER.sub("", part.name)].append(part)
    for file in files:
        spans = [span for tensors in tensors_by_kind[file].values() for span in _sampled_spans(tensors)]
        file.expect_reads(spans)
        samples = read_ranges([(file, offset, count) for offset, count in spans], comm.check)
        file.fingerprint = hashlib.sha256(b"".join(samples)).digest()


def _sampled_spans(tensors: Sequence[StoredTensor]) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each sample. They are spread evenly, from the first byte to the last."""
    ends = list(accumulate(tensor.nbytes for tensor in tensors))
    if len(tensors) <= _SAMPLES and ends[-1] <= _SAMPLES * _SAMPLE_BYTES:
        yield from ((tensor.offset, tensor.nbytes) for tensor in tensors if tensor.nbytes)
        return
    places = np.linspace(0, ends[-1] - 1, _SAMPLES, dtype=np.int64)
    indices = np.searchsorted(ends[:-1], places, "right")
    for place, index in zip(places.tolist(), indices.tolist(), strict=True):
        tensor = tensors[index]
        count = min(_SAMPLE_BYTES, tensor.nbytes)
        bytes_to_end = max(count, ends[index] - place)  # a sample stays within its tensor
        yield tensor.offset + tensor.nbytes - bytes_to_end, count
