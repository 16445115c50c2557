"""A version's files: those of the last whole version, with all later changes. Every byte that is read is checked."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
from xxhash import xxh3_64_hexdigest

from shardload.errors import CheckpointError
from shardload.storage.buffers import addresses_of, memory_at
from shardload.storage.directories import SIDE_FOLDERS, Directory
from shardload.storage.fetching import Fetcher, Read, read_ranges
from shardload.storage.files import File
from shardload.stores.changes import Damaged
from shardload.stores.deltas import Deltas, TileIndex, wrong_tiles
from shardload.stores.manifest import VersionManifest, WholeFile, damaged, manifest_name
from shardload.stores.places import StorePlace
from shardload.stores.tiles import FileTiles

_PAGE_TILES = 1024
_KEPT_PAGES = 64


class VersionDirectory(Directory):
    """One version of a store. `chain` has the manifests from the last whole version up to it."""

    def __init__(self, place: StorePlace, chain: Sequence[VersionManifest]) -> None:
        self.place = place
        self.chain = chain
        self.location = place.location
        self.version = chain[-1].version
        self.deltas = Deltas(place, chain, reads_ahead=True)
        self._pages: dict[range, TileIndex] = {}
        files = chain[0].files
        first_tiles = accumulate((file.tiles for file in files), initial=0)
        self._listed = {file.name: (file, first) for file, first in zip(files, first_tiles, strict=False)}

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled shard refers to its files, and needs nothing that has been read of them."""
        return VersionDirectory, (self.place, self.chain)

    def entries(self) -> list[str]:
        return sorted(name for name in self._listed if "/" not in name)

    def has(self, name: str) -> bool:
        return name in self._listed

    def file(self, name: str) -> "VersionFile":
        if name not in self._listed:
            raise CheckpointError(f"Version {self.version} of {self.location} has no {name}.")
        return VersionFile(self, *self._listed[name])

    def index_page(self, tiles: range, fetcher: Fetcher) -> TileIndex:
        """Return a page's entries. The latest pages are kept, since a load comes back for neighbouring tiles."""
        if (index := self._pages.get(tiles)) is None:
            index = self.deltas.index(np.arange(tiles.start, tiles.stop), fetcher)
            latest = list(self._pages.items())[-_KEPT_PAGES:]
            self._pages = dict(latest) | {tiles: index}  # it is replaced, since other threads read it
        return index

    def _side_candidates(self) -> Iterable[str]:
        return [name for name in self._listed if name.rpartition("/")[0] in ("", *SIDE_FOLDERS)]


class VersionFile(File):
    visible = True

    def __init__(self, directory: VersionDirectory, listed: WholeFile, first_tile: int) -> None:
        whole, last = directory.chain[0], directory.chain[-1]
        self._base = directory.place.file(f"{whole.folder}/{listed.name}", listed.size)
        super().__init__(listed.name, self._base.path, listed.size, f"{last.folder}/{listed.name}")
        self.is_remote = self._base.is_remote
        self.first_tile = first_tile
        self._directory, self._listed = directory, listed
        self.fingerprint = self.version.encode()  # samples would miss the few words in which two versions differ

    @property
    def distant(self) -> bool:
        return self._base.distant

    @property
    def is_cached(self) -> bool:
        return self._base.is_cached

    def stamp(self) -> str:
        return self.version

    @cached_property
    def head(self) -> bytes:
        (head,) = read_ranges([(self._base, 0, self._listed.head_bytes)])
        if xxh3_64_hexdigest(head) != self._listed.head_checksum:
            raise damaged(self.path, "it does not have its checksum")
        return head

    @cached_property
    def tiles(self) -> FileTiles:
        whole = self._directory.chain[0]
        try:
            tiles = FileTiles(self.head, self.size, whole.tile_bytes)
        except (ValueError, RecursionError) as error:
            raise damaged(self.path, str(error)) from None
        if len(tiles) != self._listed.tiles:
            raise damaged(self._directory.path_of(manifest_name(whole.version)), f"it miscounts {self.name}'s tiles")
        return tiles

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        """Only a whole tile can be checked. So one that is wanted in part is read elsewhere, and the part is copied."""
        tiles: dict[int, memoryview] = {}
        parts: list[tuple[memoryview, memoryview]] = []
        for offset, buffer in requests:
            if offset < self._listed.head_bytes:
                in_head = self.head[offset : offset + len(buffer)]
                buffer[: len(in_head)] = in_head
                offset, buffer = offset + len(in_head), buffer[len(in_head) :]
            for number, start, stop in self._tiles_in(offset, len(buffer)):
                low, high = max(start, offset), min(stop, offset + len(buffer))
                wanted = buffer[low - offset : high - offset]
                if number not in tiles:
                    tiles[number] = wanted if len(wanted) == stop - start else np.empty(stop - start, np.uint8).data
                if tiles[number] is not wanted:
                    parts.append((wanted, tiles[number][low - start : high - start]))
        if tiles:
            numbers = np.array(sorted(tiles))
            with Fetcher() as fetcher:
                self.read_tiles(numbers, [tiles[number] for number in numbers], self._index(numbers, fetcher), fetcher)
        for wanted, checked in parts:
            wanted[:] = checked

    def read_tiles(self, numbers: np.ndarray, tiles: list[memoryview], index: TileIndex, fetcher: Fetcher) -> int:
        """Fill the tiles of these numbers in the file, whose entries `index` has. Return the bytes that were read."""
        fetcher.read(self._base_reads(numbers, tiles))
        try:
            nbytes = self._directory.deltas.add(index.part(versions=slice(1, None)), tiles, fetcher)
            if not len(wrong_tiles(index, tiles)):
                return nbytes + sum(map(len, tiles))
        except Damaged:
            pass
        raise self._blame(numbers, tiles, index, fetcher)

    def check_history(self, numbers: np.ndarray) -> None:
        """Raise unless some tiles have their checksums in every version of the chain, and not only in the last."""
        sizes = self.tiles.edges[numbers + 1] - self.tiles.edges[numbers]
        tiles = [np.empty(size, np.uint8).data for size in sizes]
        with Fetcher() as fetcher:
            index = self._index(numbers, fetcher)
            fetcher.read(self._base_reads(numbers, tiles))
            for version in range(len(index.files)):
                if not self._adds_soundly(version, index, tiles, fetcher):
                    raise self._blame(numbers, tiles, index, fetcher)

    def _adds_soundly(self, version: int, index: TileIndex, tiles: list[memoryview], fetcher: Fetcher) -> bool:
        """Add the changes of one row of the index. Return whether the tiles then have its checksums."""
        own = index.part(versions=slice(version, version + 1))
        try:
            if version:
                self._directory.deltas.add(own, tiles, fetcher)
        except Damaged:
            return False
        return not len(wrong_tiles(own, tiles))

    def _tiles_in(self, offset: int, nbytes: int) -> list[tuple[int, int, int]]:
        """Return the number, the start and the stop of each tile that a range touches."""
        if not nbytes:
            return []
        if offset + nbytes > self.size:
            raise damaged(self.path, f"it ends before byte {offset + nbytes:,}")
        first, last = self.tiles.edges.searchsorted([offset, offset + nbytes - 1], "right").tolist()
        edges = self.tiles.edges[first - 1 : last + 1].tolist()
        return list(zip(range(first - 1, last), edges, edges[1:], strict=False))

    def _base_reads(self, numbers: np.ndarray, tiles: list[memoryview]) -> list[Read]:
        """Return the reads of the whole version's tiles. Those that touch both in the file and in memory are one."""
        starts = self.tiles.edges[numbers]
        sizes = np.array(list(map(len, tiles)))
        addresses = addresses_of(tiles)
        begins_read = np.append(True, (np.diff(starts) != sizes[:-1]) | (np.diff(addresses) != sizes[:-1]))
        firsts = np.flatnonzero(begins_read)
        lengths = np.add.reduceat(sizes, firsts)
        spans = zip(starts[firsts].tolist(), addresses[firsts].tolist(), lengths.tolist(), strict=True)
        return [(self._base, start, memory_at(address, size)) for start, address, size in spans]

    def _index(self, numbers: np.ndarray, fetcher: Fetcher) -> TileIndex:
        """Return the entries of the tiles that have these numbers in the file."""
        in_store = range(self.first_tile, self.first_tile + len(self.tiles))
        page_of = numbers // _PAGE_TILES
        parts = []
        for page in np.unique(page_of).tolist():
            first = page * _PAGE_TILES
            index = self._directory.index_page(in_store[first : first + _PAGE_TILES], fetcher)
            parts.append(index.part(tiles=numbers[page_of == page] - first))
        return TileIndex(np.hstack([part.entries for part in parts]), np.hstack([part.files for part in parts]))

    def _blame(
        self, numbers: np.ndarray, tiles: list[memoryview], index: TileIndex, fetcher: Fetcher
    ) -> CheckpointError:
        """Read the tiles again, one version at a time, to find the first file that is wrong."""
        fetcher.read(self._base_reads(numbers, tiles))
        for version, column in np.ndindex(index.files.shape):
            of_one_tile = index.part(tiles=slice(column, column + 1))
            if not self._adds_soundly(version, of_one_tile, [tiles[column]], fetcher):
                path = self._directory.deltas.path_of(index.files.item(version, column))
                if version:
                    return damaged(path, f"its changes to {self.name} do not fit their tile or its checksum")
                return damaged(self.path, f"its bytes do not have the checksum that {path} gives")
        return CheckpointError(f"{self.path} or its deltas changed while they were read. Open the store again.")
