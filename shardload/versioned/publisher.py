"""`WeightPublisher`: writing a trainer's weights as the numbered versions of a store."""

import os
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardload.allow import Allow, allowed_now, allowing
from shardload.checkpoint.open import Source, open_among
from shardload.choices import Rounding
from shardload.core.calls import logged, phase
from shardload.core.progress import Meter, Progress
from shardload.errors import CheckpointError, LayoutError, as_count, warn
from shardload.exporting.options import ExportOptions
from shardload.exporting.prepared import PreparedExport, bytes_in, prepare_export
from shardload.kernels.dispatch import default_kernel
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.sharding.shard import Report
from shardload.storage.directories import URL, Access
from shardload.stores.manifest import VersionManifest
from shardload.stores.store import chain_to, manifest_of, place_of, versions_in
from shardload.stores.tiles import tile_bytes_for
from shardload.stores.version_files import VersionDirectory
from shardload.sync.open_source import AnySource
from shardload.sync.trainer_weights import TrainerWeights
from shardload.versioned.draft import Draft
from shardload.versioned.keeping import make_store, prune
from shardload.versioned.packed_share import PackedShare
from shardload.versioned.resuming import has_documents, stored_tensors


class _Newest(NamedTuple):
    version: int
    """It is 0 in an empty store."""
    manifest: VersionManifest | None
    """It is None too if it is damaged."""


class WeightPublisher:
    """Writes a source's current values into a store, as an export like `like` would have them.

    Every rank of `group` must create it, and call `publish` as often as the others. Each keeps a packed copy of its own
    share in host memory, and writes the words of it that have changed.

    Args:
        source: A transformers or peft model, `from_tensors(...)`, or a checkpoint.
        store: A folder that all ranks share, or a bucket's URL. If it has versions, they go on from its newest.
        like: The checkpoint that the servers run, dense or quantized.
        group: The trainer's ranks.
        full_every: Version 1 is a whole checkpoint, and so is every one this many later.
        keep: Delete the files that none of this many newest versions needs. By default nothing is deleted.
        storage_options: For a bucket, the arguments of obstore's `from_url`, such as an endpoint and keys.
        rounding: "dithered" keeps a small change to a quantized weight on average. "nearest" turns that off.
        timeout: How long, in seconds, a slow rank is waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """

    def __init__(
        self,
        source: AnySource,
        store: str | os.PathLike[str],
        like: Source,
        *,
        group: Group = None,
        full_every: int = 100,
        keep: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        rounding: Rounding = "dithered",
        timeout: Timeout = None,
        allow: Allow = (),
    ) -> None:
        self._group, self._timeout = group, timeout
        with logged("WeightPublisher", store) as call, call.together(group, timeout) as comm, allowing(allow):
            self._full_every = as_count("`full_every`", full_every)
            self._keep = None if keep is None else as_count("`keep`", keep)
            self._options = ExportOptions(rounding=rounding, reports_kept=False).checked()
            self._allowed = allowed_now()
            comm.agree({"`full_every` or `keep`": [self._full_every, self._keep]}, LayoutError)
            self._weights = TrainerWeights.of(comm, source)
            self._like = open_among(comm, like, _access_for(like, storage_options))
            self._place = place_of(store, storage_options)
            comm.from_first(lambda: make_store(self._place), None)
            self._newest = comm.from_first(lambda: self._find_newest(0), _Newest)
            call.outcome = f"the store has {self._newest.version} version(s)"
        self._attempt = ""
        """The id of its last version, which a failed call may have published all the same."""
        self._share: PackedShare | None = None
        self._turn = threading.Lock()

    def publish(self, *, progress: Progress = False) -> Report:
        """Write the next version. It appears whole or not at all. The report has `version` and `bytes_written`.

        `progress` is as for `export_checkpoint`. A whole version counts its values twice: quantized, and then written.
        """
        started = time.perf_counter()
        with (
            self._turn,
            logged("WeightPublisher.publish") as call,
            call.together(self._group, self._timeout) as comm,
            allowing(self._allowed),
            self._weights.held(),
        ):
            self._newest = comm.from_first(self._own_newest, _Newest)
            draft = Draft(comm, self._place, self._newest.version + 1)
            self._attempt = draft.id
            is_whole = self._newest.version % self._full_every == 0
            export = prepare_export(comm, self._weights.opened(comm), self._like, self._options)
            with phase("reading the last version"):
                share, base = self._share_for(comm, export, is_whole)
            is_whole |= base is None
            meter = Meter.among(comm, progress, passes=2 if is_whole else 1)
            share.begin(compares=base is not None)
            with phase("quantizing and comparing"):
                export.write_weights(share.open_file, meter, f"Packing version {draft.version}")
            with phase("writing"):
                if is_whole:
                    manifest = _write_whole(draft, export, share, base, meter)
                else:
                    manifest = draft.write(export, share, base, is_whole=False)
                if not draft.commit(manifest):
                    raise self._rival(draft.version)
            self._newest = _Newest(draft.version, manifest)
            share.version_id = draft.id
            share.is_laid_out_as_stored |= is_whole
            if self._keep and comm.rank == 0:
                self._prune(self._keep)
            call.outcome = f"wrote {draft.bytes_written:,} bytes of version {draft.version}"
        seconds = time.perf_counter() - started
        return Report(0, seconds, default_kernel(), version=draft.version, bytes_written=draft.bytes_written)

    def _find_newest(self, since: int) -> _Newest:
        version = max(versions_in(self._place, since), default=0)
        try:
            return _Newest(version, manifest_of(self._place, version) if version else None)
        except CheckpointError as error:
            warn(f"{error} The next version will be whole.")
            return _Newest(version, None)

    def _own_newest(self) -> _Newest:
        known, newest = self._newest, self._find_newest(self._newest.version)
        if newest.manifest and newest.manifest.id == self._attempt:
            return newest
        is_replaced = known.manifest and newest.manifest and known.manifest.id != newest.manifest.id
        if newest.version != known.version or is_replaced:
            raise self._rival(newest.version)
        return newest

    def _rival(self, version: int) -> LayoutError:
        return LayoutError(
            f"This publisher was at version {self._newest.version}, but something else has since changed "
            f"{self._place.location}, whose newest is {version}. Give each trainer a store of its own. If the other "
            "has ended, a new WeightPublisher goes on from there."
        )

    def _share_for(
        self, comm: Communicator, export: PreparedExport, is_whole: bool
    ) -> tuple[PackedShare, VersionManifest | None]:
        """Return this rank's share, and the version whose bytes it has if the next is to be compared with that."""
        layout, last, share = export.own_tensors(), self._newest.manifest, self._share
        is_current = bool(share and last and share.version_id == last.id and share.layout == layout)
        if all(comm.gather(is_current, bool)) and share:
            return share, last if share.is_laid_out_as_stored or not is_whole else None
        self._share = share = None  # its memory goes before that of the next comes
        tile_bytes = last.tile_bytes if last else tile_bytes_for(bytes_in(export.plan.outputs))
        self._share = share = PackedShare(layout, tile_bytes)
        if last is None:
            return share, None
        is_resumed = self._resume(comm, export, last, None if is_whole else share)
        return share, last if is_resumed else None

    def _resume(
        self, comm: Communicator, export: PreparedExport, last: VersionManifest, share: PackedShare | None
    ) -> bool:
        """Return whether every rank has loaded its share. A store that is damaged is mended by a whole version."""
        is_loaded, damage = False, ""
        try:
            directory = VersionDirectory(self._place, chain_to(self._place, last))
            stored = stored_tensors(directory, export.plan)
            if share and has_documents(directory, export.plan.documents):
                share.load(stored)
                is_loaded = True
        except CheckpointError as error:
            damage = str(error)
        loaded_by_rank, damages = zip(*comm.gather((is_loaded, damage), tuple[bool, str]), strict=True)
        if any(damages) and comm.rank == 0:
            warn(f"{next(filter(None, damages))} This version will be whole.")
        return all(loaded_by_rank)

    def _prune(self, keep: int) -> None:
        try:
            prune(self._place, keep)
        except CheckpointError as error:
            warn(f"The version is published, but older ones could not be deleted. {error}")


def _write_whole(
    draft: Draft, export: PreparedExport, share: PackedShare, base: VersionManifest | None, meter: Meter
) -> VersionManifest:
    values = {name: sum(output.elements for output in outputs) for name, outputs in export.writer.own_files.items()}
    with export.counting(meter, f"Writing version {draft.version}") as advance:
        return draft.write(export, share, base, is_whole=True, wrote=lambda name: advance(values[name]))


def _access_for(like: Source, storage_options: Mapping[str, Any] | None) -> Access | None:
    """A checkpoint in a bucket is reached as the store is."""
    return Access(storage_options=storage_options) if isinstance(like, str) and URL.match(like) else None
