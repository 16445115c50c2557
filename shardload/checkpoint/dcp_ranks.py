"""Joining what the ranks of one DCP save wrote.

With `use_collectives=False`, each rank writes a metadata file of its own. None says how many ranks there were, or
which save it is from, and a later save leaves the files that it does not replace. So each sign of a mix is checked.
"""

import re
from collections.abc import Sequence
from itertools import islice, pairwise
from operator import attrgetter
from typing import NamedTuple

import torch

from shardload.boxes import Box, is_covered_once
from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError, listing
from shardload.storage.dcp_chunks import DataFiles
from shardload.storage.dcp_metadata import METADATA, Chunk, ChunkedTensor, DcpMetadata, model_keys
from shardload.storage.directories import Directory
from shardload.storage.files import LocalFile

_RANKS_FILE = re.compile(r"__(\d{1,6})(\.metadata|\.metadata\.tmp|_\d+\.distcp)")
_ADVICE = "With `use_collectives=False`, save into an empty folder, and let every rank finish."
_COUNTERS_COMPARED = 4
_LONGEST_PAUSE_SECONDS, _SLOWEST_BYTES_A_SECOND = 60, 10**7
"""Within one save, or one copy of it, each file is taken to be finished this soon after the one before it."""


class _Repeat(NamedTuple):
    """A chunk that two ranks saved."""

    first: Chunk
    second: Chunk
    dtype: torch.dtype


def metadata_names(discovery: FileDiscovery) -> list[str]:
    """Return the folder's one metadata file, or that of each rank. Every rank must call this."""
    location = discovery.directory.location
    matches = list(filter(None, map(_RANKS_FILE.fullmatch, discovery.entries)))
    finished = [match[0] for match in matches if match[2] == METADATA]
    if not finished:
        return [METADATA]
    discovery.look_up([METADATA])
    if discovery.find([METADATA]):
        raise CheckpointError(
            f"{location} has both {METADATA} and {listing(finished, 3)}, so it was saved to with and without "
            "`use_collectives=False`. If the later save finished, remove the earlier one's metadata."
        )
    names = [f"__{rank}{METADATA}" for rank in range(1 + max(int(match[1]) for match in matches))]
    unfinished = {f"__{match[1]}{METADATA}" for match in matches if match[2].endswith(".tmp")}
    if absent := sorted(set(names).difference(finished) | unfinished):
        raise CheckpointError(
            f"{location} lacks a finished {listing(absent, 3)}. A rank did not finish its save, or the folder has "
            f"files of an earlier save by more ranks. {_ADVICE}"
        )
    return names


class SavedModel:
    """The model that some metadata files list between them."""

    def __init__(self, listings: Sequence[DcpMetadata]) -> None:
        self._listings = listings
        self._repeats: list[_Repeat] = []
        routes = {key: route for metadata in listings for key, route in metadata.routes.items()}
        self.tensors = {name: self._joined(key) for name, key in model_keys(listings[0].path, routes).items()}
        self._counters = [_shared_counters(listings[0], other) for other in listings[1:]]
        """For each rank but the first, some counts of steps that both saved."""

    def file_names(self) -> list[str]:
        chunks = [chunk for tensor in self.tensors.values() for chunk in tensor.chunks]
        for repeats in (self._repeats, *self._counters):
            chunks += [chunk for repeat in repeats for chunk in (repeat.first, repeat.second)]
        return sorted({chunk.file for chunk in chunks})

    def check_one_save(self, discovery: FileDiscovery, data: DataFiles) -> None:
        """Raise if the ranks' files show signs of different saves. Every rank must call this, and reads a share."""
        comm = discovery.comm
        if len(self._listings) == 1:
            return
        for repeat in self._repeats[comm.rank :: comm.size]:
            comm.check()
            if not data.are_equal(*repeat):
                raise _difference(data, repeat, "different saves, or hold slices of it as plain tensors")
        for repeats in self._counters[comm.rank :: comm.size]:
            if repeats and not any(data.are_equal(*repeat) for repeat in repeats):
                raise _difference(data, repeats[0], "different saves")
        if comm.rank == 0:
            _check_times(discovery.directory)

    def _joined(self, key: str) -> ChunkedTensor:
        first, *others = (metadata for metadata in self._listings if key in metadata.routes)
        tensor = first.tensor(key)
        by_box: dict[Box, Chunk] = {chunk.box: chunk for chunk in tensor.chunks}
        for metadata in others:
            part = metadata.tensor(key)
            if (part.dtype, part.shape) != (tensor.dtype, tensor.shape):
                raise CheckpointError(
                    f"{key} is {tensor.dtype} {tensor.shape} in {first.path}, but {part.dtype} {part.shape} in "
                    f"{metadata.path}. {_ADVICE}"
                )
            for chunk in part.chunks:
                if chunk.box in by_box:
                    self._repeats.append(_Repeat(by_box[chunk.box], chunk, tensor.dtype))
                else:
                    by_box[chunk.box] = chunk
                    tensor.chunks.append(chunk)
        if is_covered_once(tensor.shape, [chunk.box for chunk in tensor.chunks]):
            return tensor
        cause = "torch saves a strided shard so: gather it, or redistribute it to plain shards, and save it again."
        if not first.path.endswith(f"/{METADATA}"):
            cause = f"A rank's files may be missing, or left from an earlier save. {_ADVICE} Otherwise, {cause}"
        raise CheckpointError(f"{first.path} has parts of {key} that overlap or leave gaps. {cause}")


def _shared_counters(first: DcpMetadata, second: DcpMetadata) -> list[_Repeat]:
    shared = filter(set(second.counters).__contains__, first.counters)
    repeats = []
    for key in islice(shared, _COUNTERS_COMPARED):
        one, other = first.tensor(key), second.tensor(key)
        if one.dtype == other.dtype and len(one.chunks) == len(other.chunks) == 1:
            repeats.append(_Repeat(one.chunks[0], other.chunks[0], one.dtype))
    return repeats


def _difference(data: DataFiles, repeat: _Repeat, cause: str) -> CheckpointError:
    first, second = data.files[repeat.first.file], data.files[repeat.second.file]
    return CheckpointError(
        f"{repeat.first.key} differs between {first.path} and {second.path}, so those are from {cause}. {_ADVICE}"
    )


def _check_times(directory: Directory) -> None:
    """Where every tensor is sharded and no step was saved, only their age tells an earlier save's files."""
    files = map(directory.file, filter(_RANKS_FILE.fullmatch, directory.entries()))
    local = sorted((file for file in files if isinstance(file, LocalFile)), key=attrgetter("modified_ns"))
    longest_write = max((file.size for file in local), default=0) / _SLOWEST_BYTES_A_SECOND
    for earlier, later in pairwise(local):
        seconds = (later.modified_ns - earlier.modified_ns) / 1e9
        if seconds > _LONGEST_PAUSE_SECONDS + longest_write:
            raise CheckpointError(
                f"{earlier.path} was written {seconds:,.0f} s before {later.name}, with no file in between, so they "
                f"may be from different saves. {_ADVICE} If you know them to be of one save, `touch` all the files."
            )
