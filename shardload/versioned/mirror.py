"""A follower's copy, in host memory, of the tiles that its rank needs. Versions are put together and checked here."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from shardload.core.batch import READ_FILE, READ_LENGTH, READ_OFFSET
from shardload.core.memory import advise_huge_pages
from shardload.core.program import Program
from shardload.storage.fetching import Fetcher
from shardload.storage.files import File
from shardload.stores.changes import Damaged
from shardload.stores.deltas import Deltas, wrong_tiles
from shardload.stores.manifest import VersionManifest
from shardload.stores.places import StorePlace
from shardload.stores.tiles import runs_in
from shardload.stores.version_files import VersionDirectory, VersionFile

_TASK_TILES = 256
_REMOTE_THREADS = 8


class MirroredFile(File):
    """It reads the store until it is given memory. Only the pages of the tiles that are needed are ever touched."""

    visible = True

    def __init__(self, stored: VersionFile) -> None:
        super().__init__(stored.name, stored.path, stored.size, stored.version)
        self.stored = stored
        self.numbers = np.empty(0, np.int64)
        """The tiles that it holds."""
        self._memory: np.ndarray | None = None

    def hold(self, numbers: np.ndarray) -> None:
        self.numbers = numbers
        self._memory = np.frombuffer(mmap.mmap(-1, self.size, mmap.MAP_PRIVATE), np.uint8)
        edges = self.stored.tiles.edges
        for first, stop in runs_in(numbers):
            advise_huge_pages(torch.from_numpy(self._memory[edges[first] : edges[stop]]))

    def tiles(self, numbers: np.ndarray) -> list[memoryview]:
        assert self._memory is not None
        memory, edges = self._memory.data, self.stored.tiles.edges
        return [memory[start:stop] for start, stop in zip(edges[numbers], edges[numbers + 1], strict=True)]

    def read_into(self, requests: Iterable[tuple[int, memoryview]]) -> None:
        if self._memory is None:
            return self.stored.read_into(requests)
        for offset, buffer in requests:
            np.frombuffer(buffer, np.uint8)[:] = self._memory[offset : offset + len(buffer)]


class Mirror(VersionDirectory):
    """Open a checkpoint of it, and `fill` it for that checkpoint's programs. They then read the version that it has."""

    def __init__(self, place: StorePlace, chain: Sequence[VersionManifest]) -> None:
        super().__init__(place, chain)
        self.deltas = Deltas(place, chain)  # it asks for long runs, and so need not read ahead
        self.manifest: VersionManifest | None = None
        """That of the version which it has, if any."""
        self._files: dict[str, MirroredFile] = {}

    def file(self, name: str) -> MirroredFile:  # type: ignore[override]
        if name not in self._files:
            self._files[name] = MirroredFile(super().file(name))
        return self._files[name]

    def fill(self, programs: Iterable[Program], threads: int, check: Callable[[], None]) -> int:
        """Read all that the programs would. Return the bytes."""
        reads_by_file: dict[str, list[np.ndarray]] = {}
        for program in programs:
            for batch in program.batches:
                for number in np.unique(batch.reads[:, READ_FILE]).tolist():
                    reads = batch.reads[batch.reads[:, READ_FILE] == number]
                    reads_by_file.setdefault(program.files[number].name, []).append(reads)
        for name, tables in reads_by_file.items():
            file, reads = self._files[name], np.concatenate(tables)
            file.hold(file.stored.tiles.touched_by(reads[:, READ_OFFSET], reads[:, READ_LENGTH]))

        def read(fetcher: Fetcher, file: MirroredFile, numbers: np.ndarray) -> int:
            index = self.deltas.index(file.stored.first_tile + numbers, fetcher)
            return index.entries.nbytes + file.stored.read_tiles(numbers, file.tiles(numbers), index, fetcher)

        return self._go_to(self.chain[-1], read, threads, check)

    def advance(self, steps: Sequence[VersionManifest], threads: int, check: Callable[[], None]) -> int:
        """Add the changes of the versions that follow its own. Return the bytes that were read."""
        deltas = Deltas(self.place, steps)

        def add(fetcher: Fetcher, file: MirroredFile, numbers: np.ndarray) -> int:
            index, tiles = deltas.index(file.stored.first_tile + numbers, fetcher), file.tiles(numbers)
            nbytes = index.entries.nbytes + deltas.add(index, tiles, fetcher)
            if len(wrong_tiles(index, tiles)):
                raise Damaged
            return nbytes

        return self._go_to(steps[-1], add, threads, check)

    def _go_to(
        self,
        manifest: VersionManifest,
        work: Callable[[Fetcher, MirroredFile, np.ndarray], int],
        threads: int,
        check: Callable[[], None],
    ) -> int:
        self.manifest = None
        if any(file.stored.is_remote for file in self._files.values()):
            threads = _REMOTE_THREADS
        pool = ThreadPoolExecutor(threads, "shardload-follower")
        try:
            with Fetcher(check) as fetcher:
                nbytes = sum(pool.map(lambda task: work(fetcher, *task), self._tasks()))
        finally:
            pool.shutdown(cancel_futures=True)
        self.manifest = manifest
        return nbytes

    def _tasks(self) -> Iterator[tuple[MirroredFile, np.ndarray]]:
        for file in self._files.values():
            for start in range(0, len(file.numbers), _TASK_TILES):
                yield file, file.numbers[start : start + _TASK_TILES]
