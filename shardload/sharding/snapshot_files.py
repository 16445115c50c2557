"""Reading the two files of one rank's shard in a snapshot, from its own folder or through ranks that have them."""

import hashlib

import torch

from shardload.checkpoint.discovery import FileDiscovery
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.loader import Loader
from shardload.core.quantized import unchanged
from shardload.errors import CheckpointError, with_note
from shardload.sharding.snapshot_v1 import RankEntry
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.header import LENGTH_BYTES, StoredTensor, read_headers
from shardload.storage.jsonfile import json_range
from shardload.storage.writer import bytes_of

_ELSEWHERE = "If the snapshot is on several hosts' disks, load it with a `group` that has a rank on each of them."


class ShardFiles:
    """The files of `entry`. Every rank must create this and call each method. `wanted` has the entries of all ranks."""

    def __init__(self, discovery: FileDiscovery, entry: RankEntry, wanted: list[RankEntry]) -> None:
        self._discovery, self._wanted = discovery, wanted
        own_names = (entry.file, entry.record)
        self.exchanged: dict[str, File] = {}
        """The files of all ranks, if any rank lacks its own."""
        if all(discovery.comm.gather(all(map(discovery.directory.has, own_names)), bool)):
            self.tensors, self.record = map(discovery.directory.file, own_names)
            return
        try:
            self.exchanged = discovery.require([name for other in wanted for name in (other.file, other.record)])
        except CheckpointError as error:
            raise with_note(error, _ELSEWHERE) from None
        self.tensors = self.exchanged[entry.file]
        self.record = self.exchanged[entry.record]

    def read_header_and_record(self) -> list[bytes]:
        if not self.exchanged:
            return read_headers([self.tensors]) + self.read([json_range(self.record)])
        files = {entry.file: self.exchanged[entry.file] for entry in self._wanted}
        lengths = self._discovery.broadcast(files, self._header_lengths, str)
        return self.read([(self.tensors, LENGTH_BYTES, int(lengths[self.tensors.name])), json_range(self.record)])

    def read(self, ranges: list[tuple[File, int, int]]) -> list[bytes]:
        """Return the bytes of each (file, offset, count)."""
        if not self.exchanged:
            return read_ranges(ranges)
        buffers, copies = [], []
        for file, offset, count in ranges:
            buffers.append(torch.empty(count, dtype=torch.uint8, device="cpu"))
            stored = StoredTensor(file.name, torch.uint8, (count,), file, offset, count)
            copies.append(Copy(buffers[-1], lazy(unchanged(stored))))
        loader = Loader(self._discovery.comm, self.exchanged)
        loader.run(loader.compile(copies))
        return [bytes(bytes_of(buffer)) for buffer in buffers]

    def _header_lengths(self, files: list[File]) -> list[bytes]:
        """Each copy's header is checked here, since any copy may serve a rank that has none."""
        digests = {entry.file: entry.header_sha256 for entry in self._wanted}
        lengths = []
        for file in files:
            (header,) = read_headers([file])
            check_digest(file, header, digests[file.name])
            lengths.append(str(len(header)).encode())
        return lengths


def check_digest(file: File, content: bytes, digest: str) -> None:
    if hashlib.sha256(content).hexdigest() != digest:
        raise CheckpointError(f"{file.path} is not the file that the manifest describes. Copy or save it again.")
