"""Writing one version's files. They count for nothing until the first rank has created the manifest."""

import secrets
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from shardload.errors import CheckpointError
from shardload.exporting.prepared import PreparedExport
from shardload.ranks.communicator import Communicator
from shardload.storage.folder import INDEX_SUFFIX
from shardload.storage.publishing import AtomicWrite
from shardload.storage.trees import files_under
from shardload.stores.manifest import DeltaFile, VersionManifest, WholeFile, folder_name, manifest_name, sealed
from shardload.stores.places import StorePlace
from shardload.versioned.packed_share import PackedShare


class Draft:
    """One attempt to publish a version. Every rank must create it, and make the same calls."""

    def __init__(self, comm: Communicator, place: StorePlace, version: int) -> None:
        self._comm, self._place, self.version = comm, place, version
        self.id = comm.from_first(lambda: secrets.token_hex(8), str)
        self._folder = folder_name(version, self.id)
        self.bytes_written = 0

    def write(
        self,
        export: PreparedExport,
        share: PackedShare,
        base: VersionManifest | None,
        is_whole: bool,
        wrote: Callable[[str], None] = lambda name: None,
    ) -> VersionManifest:
        """Write what the share has just taken from the export, which it has compared with `base`.

        For a whole version, `wrote` is told the name of each of the share's files once it is written.
        """
        try:
            own_files, delta = self._write_whole(export, share, wrote) if is_whole else ([], share.delta())
            own_deltas = self._write_delta(*delta)
            written = self._comm.gather((own_files, own_deltas), tuple[list[WholeFile], list[DeltaFile]])
        except BaseException:
            self._discard()
            raise
        return VersionManifest(
            version=self.version,
            id=self.id,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            base=base.id if base else None,
            whole=base.whole if base and not is_whole else self.version,
            tile_bytes=share.tile_bytes,
            files=[file for files, _ in written for file in files],
            deltas=[delta for _, deltas in written for delta in deltas],
        )

    def commit(self, manifest: VersionManifest) -> bool:
        """Make the version appear. Return False if another publisher has taken its number."""
        return self._comm.from_first(lambda: self._create(manifest), bool)

    def _write_whole(
        self, export: PreparedExport, share: PackedShare, wrote: Callable[[str], None]
    ) -> tuple[list[WholeFile], tuple[bytes, list[tuple[int, int]]]]:
        """Return the files and the share's delta. Its checksums are taken while the files are written."""
        tiles_by_rank = self._comm.gather(sum(file.tiles for file in share.files), int)
        share.number_as_whole(sum(tiles_by_rank[: self._comm.rank]))
        with ThreadPoolExecutor(1, "shardload-publisher") as pool:
            delta = pool.submit(share.delta)
            return self._write_checkpoint(export, share, wrote), delta.result()

    def _write_checkpoint(
        self, export: PreparedExport, share: PackedShare, wrote: Callable[[str], None]
    ) -> list[WholeFile]:
        for name, image in share.images.items():
            self._write_file(name, image.data)
            wrote(name)
        files = list(share.files)
        if self._comm.rank:
            return files
        for name, data in _documents_of(export).items():
            self._write_file(name, memoryview(data))
            files.append(WholeFile(name, len(data), len(data), xxh3_64_hexdigest(data), 0))
            if self.version == 1 and not name.endswith(INDEX_SUFFIX):
                self._place.write(name, memoryview(data))  # engines and tokenizers look for these at the top
        return files

    def _write_delta(self, data: bytes, runs: list[tuple[int, int]]) -> list[DeltaFile]:
        """A rank that has no tensors writes none."""
        if not runs:
            return []
        delta = DeltaFile(f"{self._comm.rank:05}.delta", len(data), runs)
        self._write_file(delta.name, memoryview(data))
        return [delta]

    def _write_file(self, name: str, data: memoryview) -> None:
        self._place.write(f"{self._folder}/{name}", data)
        self.bytes_written += len(data)

    def _create(self, manifest: VersionManifest) -> bool:
        for delta in manifest.deltas:
            self._place.file(f"{self._folder}/{delta.name}", delta.size)  # a host may have a folder of its own there
        name, text = manifest_name(self.version), sealed(manifest)
        # A request that is repeated may find what its first attempt made.
        if self._place.create(name, text) or self._place.read([name]) == [text]:
            self.bytes_written += len(text)
            return True
        self._discard()
        return False

    def _discard(self) -> None:
        """Only the first rank knows that the manifest will not be written."""
        if self._comm.rank == 0:
            with suppress(CheckpointError):
                self._place.delete_folder(self._folder)


def _documents_of(export: PreparedExport) -> dict[str, bytes]:
    """Return all of an export's files that have no weights."""
    with tempfile.TemporaryDirectory(prefix="shardload-") as scratch, AtomicWrite(Path(scratch, "store")) as written:
        export.write_documents(written)
        return {name: (written.folder / name).read_bytes() for name in sorted(files_under(written.folder))}
