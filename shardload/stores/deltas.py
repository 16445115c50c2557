"""Reading some tiles' entries and changes from the delta files of several versions, by byte ranges."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shardload.arrays import interval_of
from shardload.storage.buffers import addresses_of
from shardload.storage.fetching import Fetcher, Read
from shardload.storage.files import File
from shardload.stores.changes import ENTRY, Damaged, add_changes, check_entries, expanded_bytes
from shardload.stores.manifest import VersionManifest, damaged, manifest_name
from shardload.stores.places import StorePlace
from shardload.stores.read_ahead import ReadAhead

_EXPANDED_BYTES = 16 << 20  # at a time


class TileIndex(NamedTuple):
    """Both arrays have a row for each version, and a column for each of some tiles."""

    entries: np.ndarray
    files: np.ndarray
    """The delta file that has each entry, as its position among those of all the versions."""

    def part(self, versions: slice = slice(None), tiles: slice | np.ndarray = slice(None)) -> "TileIndex":
        return TileIndex(self.entries[versions, tiles], self.files[versions, tiles])


class _TileRuns(NamedTuple):
    """Where one version's entries are. Each array has an element for each run of tiles, in the order of the tiles."""

    firsts: np.ndarray
    stops: np.ndarray
    files: np.ndarray
    first_rows: np.ndarray
    """The line of the run's first entry, in its file's index."""


class Deltas:
    """The delta files of some versions. Any thread may read them."""

    def __init__(self, place: StorePlace, manifests: Sequence[VersionManifest], reads_ahead: bool = False) -> None:
        self._place, self._manifests = place, manifests
        self._names = [f"{manifest.folder}/{delta.name}" for manifest in manifests for delta in manifest.deltas]
        self._sizes = np.array([delta.size for manifest in manifests for delta in manifest.deltas], np.uint64)
        self._files: dict[int, File] = {}
        self._read_ahead = ReadAhead() if reads_ahead else None
        self._runs: list[_TileRuns] = []
        first_file = 0
        for manifest in manifests:
            self._runs.append(_runs_of(manifest, first_file))
            first_file += len(manifest.deltas)

    def path_of(self, file: int) -> str:
        return self._place.path_of(self._names[file])

    def index(self, tiles: np.ndarray, fetcher: Fetcher) -> TileIndex:
        """Read the entries of some tiles."""
        files, rows = np.empty((2, len(self._runs), len(tiles)), np.int64)
        for number, runs in enumerate(self._runs):
            run_of = interval_of(tiles, runs.firsts)
            if (tiles >= runs.stops[run_of]).any():
                name = manifest_name(self._manifests[number].version)
                raise damaged(self._place.path_of(name), "it leaves out some tiles")
            files[number] = runs.files[run_of]
            rows[number] = runs.first_rows[run_of] + tiles - runs.firsts[run_of]

        starts = rows.ravel() * ENTRY.itemsize
        sizes = np.full(rows.size, ENTRY.itemsize)
        outside = np.flatnonzero(starts + sizes > self._sizes[files.ravel()])
        if len(outside):
            raise damaged(self.path_of(files.flat[outside[0]]), "it is shorter than its index")
        entries, reads = self._reads(files.ravel(), starts, sizes)
        fetcher.read(reads)
        return TileIndex(entries.view(ENTRY).reshape(rows.shape), files)

    def add(self, index: TileIndex, tiles: Sequence[memoryview], fetcher: Fetcher) -> int:
        """Add the changes of all of the index's versions to the tiles' bytes. Return the bytes that were read."""
        versions, columns = index.entries["count"].nonzero()
        if not len(columns):
            return 0
        entries, files = index.entries[versions, columns], index.files[versions, columns]
        addresses = addresses_of(tiles)[columns]
        tile_bytes = np.array(list(map(len, tiles)))[columns]
        check_entries(entries, tile_bytes)
        file_bytes = self._sizes[files]
        frame_stops = np.minimum(entries["start"], file_bytes) + entries["size"]  # a huge start would overflow
        if (frame_stops > file_bytes).any():
            raise Damaged
        turns = expanded_bytes(entries).cumsum() // _EXPANDED_BYTES
        for turn in np.split(np.arange(len(entries)), np.flatnonzero(np.diff(turns)) + 1):
            own = entries[turn]
            frames, reads = self._reads(files[turn], own["start"].astype(np.int64), own["size"].astype(np.int64))
            if self._read_ahead:
                self._read_ahead.read(reads, fetcher)
            else:
                fetcher.read(reads)
            add_changes(own, frames, addresses[turn], tile_bytes[turn])
        return int(entries["size"].sum())

    def _reads(self, files: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, list[Read]]:
        """Return memory for some ranges end to end, and the reads that fill it. Ranges that touch are one read."""
        ends = np.append(0, sizes.cumsum())
        data = np.empty(ends[-1], np.uint8)
        begins_read = np.append(True, (files[1:] != files[:-1]) | (starts[1:] != starts[:-1] + sizes[:-1]))
        firsts = np.flatnonzero(begins_read[: len(files)])
        edges = [*ends[firsts].tolist(), len(data)]
        memory = data.data
        reads: list[Read] = []
        for number, (file, start) in enumerate(zip(files[firsts].tolist(), starts[firsts].tolist(), strict=True)):
            if file not in self._files:
                self._files[file] = self._place.file(self._names[file], int(self._sizes[file]))
            reads.append((self._files[file], start, memory[edges[number] : edges[number + 1]]))
        return data, reads


def wrong_tiles(index: TileIndex, tiles: Sequence[memoryview]) -> np.ndarray:
    """Return the positions of the tiles that do not have their checksums of the index's last version."""
    checksums = np.array(list(map(xxh3_64_intdigest, tiles)), np.uint64)
    return np.flatnonzero(checksums != index.entries["checksum"][-1])


def _runs_of(manifest: VersionManifest, first_file: int) -> _TileRuns:
    runs = [(-1, 0, 0, 0)]  # tiles before the first run end up here
    for file, delta in enumerate(manifest.deltas, first_file):
        row = 0
        for first, stop in delta.runs:
            runs.append((first, stop, file, row))
            row = min(row + max(0, stop - first), delta.size)
    return _TileRuns(*np.array(sorted(runs), np.int64).T)
