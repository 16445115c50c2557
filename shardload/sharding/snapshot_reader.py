"""Opening a snapshot, and planning the load of one rank's shard from it."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from shardload.allow import refuse
from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.families.config import FLOAT_DTYPES
from shardload.formats.registry import method_of
from shardload.sharding.layout import Layout, Position
from shardload.sharding.plan import LoadOptions, Plan
from shardload.sharding.snapshot_files import ShardFiles, check_digest
from shardload.sharding.snapshot_hosts import whole_snapshot
from shardload.sharding.snapshot_v1 import (
    VERSION,
    Manifest,
    RankEntry,
    RankRecord,
    checksum,
    describing_ranges,
    restore,
)
from shardload.storage.directories import SNAPSHOT_MANIFEST, Directory, is_inside
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import model_files
from shardload.storage.header import check_tensor_count
from shardload.storage.header_parser import parse_header
from shardload.storage.jsonfile import json_range, parse_json_object

_MISFITS = (ValueError, LookupError, RuntimeError, StopIteration, OverflowError)


class Snapshot:
    """An open snapshot. All ranks read its manifest together, and each then reads its own record and tensors."""

    def __init__(self, discovery: FileDiscovery) -> None:
        self.source = discovery.directory.location
        _check_newest(discovery.directory)
        self._discovery = discovery = whole_snapshot(discovery)
        self.files = discovery.require([SNAPSHOT_MANIFEST])
        self.read_files: list[File] = []
        """The files that this rank's plans read."""
        path = self.files[SNAPSHOT_MANIFEST].path
        (text,) = discovery.broadcast(
            self.files,
            lambda own: read_ranges(map(json_range, own)),
            lambda name: f"{name}, so they have different snapshots",
        ).values()
        content = parse_json_object(path, text)
        if content.get("version") != VERSION:
            raise CheckpointError(
                f"{path} has version {content.get('version')!r}, and this shardload reads {VERSION}. Upgrade it."
            )
        if content.get("sha256") != checksum(content):
            raise CheckpointError(f"{path} has changed since it was saved. Copy or save the snapshot again.")
        try:
            self.manifest = manifest = msgspec.convert(content, Manifest)
            settings: dict[str, Any] = {"cut_all": False, **manifest.layout}
            self.layout = Layout(**settings)
            dtype = FLOAT_DTYPES[manifest.dtype]
        except (ValueError, TypeError, KeyError, LayoutError) as error:
            raise _damaged(path, error) from None
        self.states_cut_all = "cut_all" in manifest.layout
        """A manifest without that key was saved while False was the default, so it opens under either value."""
        self.options = LoadOptions(dtype, manifest.stack_experts, manifest.packed, manifest.regrid)
        self.config = manifest.source_config
        self.modelopt_config = manifest.source_modelopt_config
        self._entries = {entry.position: entry for entry in manifest.ranks}
        discovery.look_up([name for entry in manifest.ranks for name in (entry.file, entry.record) if is_inside(name)])

    def plan(self, layout: Layout, position: Position, options: LoadOptions) -> tuple[Plan, dict[str, File]]:
        """Return the plan that copies one rank's saved tensors, and the files that the ranks must exchange for theirs.

        Every rank must call this. A request for anything but what was saved is refused.
        """
        self._check_request(layout, options)
        entry = self._entry(position)
        positions = self._discovery.comm.gather(position, Position)
        files = ShardFiles(self._discovery, entry, list(map(self._entry, dict.fromkeys(positions))))
        self.read_files.append(files.tensors)
        header, text = files.read_header_and_record()
        check_tensor_count(files.tensors.path, [header])
        stored = dict(parse_header(files.tensors, header))
        check_digest(files.tensors, header, entry.header_sha256)
        check_digest(files.record, text, entry.record_sha256)
        method = method_of(self.config, self.modelopt_config) if self.options.packed else None
        with _misfits_in(files.record):
            record = msgspec.json.decode(text, type=RankRecord)
            ranges = describing_ranges(record, stored, method)
        contents = dict(zip(ranges, files.read(list(ranges.values())), strict=True))
        grids = dict(self.manifest.grids)
        plan = Plan(position, self.options, grids, experts=record.experts, replicated=record.replicated)
        with _misfits_in(files.record):
            restore(plan, record, stored, method, contents)
        return plan, files.exchanged

    def entries_here(self) -> list[RankEntry]:
        """Return the shards that this folder should have. Of a snapshot on several hosts, that is one host's part."""
        entries = self.manifest.ranks
        present = {entry.file for entry in entries if self.has(entry)}
        parts = list(map(set, self.manifest.parts)) or [{entry.file for entry in entries}]
        likeliest = max(parts, key=lambda part: (len(part & present), -len(part)))
        return [entry for entry in entries if entry.file in present | likeliest]

    def has(self, entry: RankEntry) -> bool:
        return is_inside(entry.file) and self._discovery.directory.has(entry.file)

    def _entry(self, position: Position) -> RankEntry:
        entry = self._entries.get(position)
        if entry is None:
            saved = listing(Position(*rank.position) for rank in self.manifest.ranks)
            raise LayoutError(f"{self.source} has no shard for {position}, only for {saved}.")
        for name in (entry.file, entry.record):
            if not is_inside(name):
                raise CheckpointError(f"The manifest of {self.source} names {name!r}, which is outside its folder.")
        return entry

    def _check_request(self, layout: Layout, options: LoadOptions) -> None:
        wanted = layout if self.states_cut_all else dataclasses.replace(layout, cut_all=False)
        # The first rule that matches counts, so their order matters too.
        if wanted != self.layout or list(layout.rules or ()) != list(self.layout.rules or ()):
            raise LayoutError(
                f"{self.source} is a snapshot that was saved for {self.layout}, not {layout}. Use that layout, or "
                f"load from its source, {self.manifest.source}."
            )
        # Allowing a regrid that the snapshot did not need asks for nothing else, nor does the reverse.
        regrid = self.options.regrid if options.regrid or not self.manifest.grids else False
        if options._replace(dtype=options.dtype or self.options.dtype, regrid=regrid) != self.options:
            saved = ", ".join(f"{key}={value}" for key, value in self.options._asdict().items())
            raise LayoutError(
                f"{self.source} is a snapshot that was saved with {saved}, and it is read as it is. Ask for the "
                f"same, or load from its source, {self.manifest.source}."
            )


@contextmanager
def _misfits_in(record: File) -> Iterator[None]:
    try:
        yield
    except _MISFITS as error:
        raise _damaged(record.path, error) from None


def _check_newest(directory: Directory) -> None:
    """Refuse a snapshot if a model lies beside it that may have been saved since."""
    names = model_files(directory.entries())
    if names and not directory.is_older(names, [SNAPSHOT_MANIFEST]):
        error = CheckpointError(
            f"{directory.location} holds both a snapshot and a model that may be newer ({listing(names, 3)}). Move one "
            "of them away, or load the model by passing open_checkpoint(folder) as the source."
        )
        refuse("stale_snapshot", error)


def _damaged(path: str, error: Exception) -> CheckpointError:
    return CheckpointError(f"{path} is damaged ({type(error).__name__}: {error}). Save the snapshot again.")
