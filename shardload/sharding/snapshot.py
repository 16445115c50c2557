"""Saving shards as they are, so that each rank can read its own back from one file."""

import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import torch

from shardload.allow import refuse
from shardload.checkpoint.discovery import FileDiscovery
from shardload.core.calls import logged, phase
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.families.config import FLOAT_DTYPES
from shardload.formats.registry import method_of
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.ranks.folders import shared_folder
from shardload.sharding.layout import Layout, Position
from shardload.sharding.plan import LoadOptions, Plan
from shardload.sharding.provenance import OneModel
from shardload.sharding.shard import Origin, Shard
from shardload.sharding.snapshot_v1 import VERSION, Manifest, RankEntry, RankRecord, record_of, restore
from shardload.storage.directories import SNAPSHOT_MANIFEST, Directory, is_inside, sha256_of
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File, LocalFile, local_paths
from shardload.storage.folder import model_files
from shardload.storage.header import check_tensor_count, dtype_name, parse_header, read_headers
from shardload.storage.jsonfile import json_range, parse_json_object
from shardload.storage.ownership import refuse_model_in
from shardload.storage.publishing import AtomicWrite
from shardload.storage.writer import save_tensors, writing

_MISFITS = (ValueError, LookupError, RuntimeError, StopIteration, OverflowError)


def save_snapshot(
    shards: Shard | Iterable[Shard],
    destination: str | os.PathLike[str],
    *,
    group: Group = None,
    overwrite: bool = False,
    timeout: Timeout = None,
) -> None:
    """Save the shards of all of a layout's ranks in a folder that `load_shard` takes as a source.

    With a `group`, each rank passes its own. Without one, pass them all; a generator holds one at a time. They must
    come from one model. The snapshot appears only when it is complete.
    """
    with logged("save_snapshot", destination) as call, call.together(group, timeout) as comm:
        save_among(comm, shards, destination, overwrite)
        call.outcome = "the snapshot is complete"


def save_among(
    comm: Communicator, shards: Shard | Iterable[Shard], destination: str | os.PathLike[str], overwrite: bool
) -> None:
    several = isinstance(shards, Iterable) and not isinstance(shards, str | Mapping | torch.Tensor)
    remaining = map(_checked, shards if several else [shards])  # type: ignore[arg-type]
    if (shard := next(remaining, None)) is None:
        raise LayoutError("`shards` is empty. Pass what load_shard returns, for each of the layout's ranks.")
    layout = shard._origin.layout
    manifest = _manifest(shard._origin)
    comm.agree({"the layout or the options": _settings(manifest)}, LayoutError)
    atomic_write = AtomicWrite(destination, overwrite, local_paths(shard._origin.files))
    with shared_folder(comm, atomic_write) as folder:
        refuse_model_in(atomic_write.destination)
        own_entries = []
        saved = set[tuple[int, ...]]()
        one_model = OneModel(comm)
        while True:
            # In each round, every rank offers its next shard. An empty position says that it has no more.
            positions = comm.gather(tuple(shard._origin.plan.position) if shard else (), tuple[int, ...])
            if not any(positions):
                break
            position = positions[comm.rank]
            if shard is not None and _settings(_manifest(shard._origin)) != _settings(manifest):
                raise LayoutError("A snapshot's shards must have one source, one layout and the same options.")
            one_model.add(shard._origin.provenance if shard else {})
            if shard is not None and position not in saved and positions.index(position) == comm.rank:
                with phase("writing and hashing"):
                    own_entries.append(_save(shard, folder))
            saved.update(filter(None, positions))
            shard = None  # before the next is loaded
            shard = next(remaining, None)
        if len(saved) < layout.world_size:
            raise LayoutError(
                f"{layout} has {layout.world_size} different shards, and a snapshot needs them all, but it was given "
                f"{len(saved)}. Pass `group`, with a shard on each rank, or a list of them."
            )
        manifest.ranks = sorted(chain(*comm.gather(own_entries, list[RankEntry])), key=lambda entry: entry.position)
        if comm.rank == 0:
            content = json.loads(json.dumps(msgspec.to_builtins(manifest)))
            with writing(folder):
                (folder / SNAPSHOT_MANIFEST).write_text(json.dumps(content | {"sha256": checksum(content)}, indent=1))


def checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content | {"sha256": ""}).encode()).hexdigest()


def _checked(shard: object) -> Shard:
    if not isinstance(shard, Shard):
        raise LayoutError(f"`shards` must be what load_shard returns, or a list of those, not {type(shard).__name__}.")
    planned = {name: (info.shape, info.dtype) for name, info in shard._origin.plan.tensors.items()}
    tensors = ((name, tensor) for name, tensor in shard.tensors.items() if isinstance(tensor, torch.Tensor))
    actual = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors if not tensor.is_meta}
    if changed := sorted({name for name, _ in planned.items() ^ actual.items()}):
        raise LayoutError(f"{listing(changed, 3)} changed in shape or dtype, or came or went. Save a shard as loaded.")
    return shard


def _manifest(origin: Origin) -> Manifest:
    options = origin.plan._options
    assert options.dtype is not None
    layout = dataclasses.asdict(origin.layout)
    if not origin.states_cut_all:
        del layout["cut_all"]
    return Manifest(
        version=VERSION,
        source=origin.source,
        layout=layout,
        dtype=dtype_name(options.dtype),
        stack_experts=bool(options.stack_experts),
        packed=bool(options.packed),
        regrid=bool(options.regrid),
        grids=list(origin.plan._grids.items()),
        source_config=origin.config,
        source_modelopt_config=origin.modelopt_config,
        ranks=[],
    )


def _settings(manifest: Manifest) -> str:
    """Return what all shards must have in common. That excludes the source's path, which may differ by rank."""
    return json.dumps(msgspec.to_builtins(msgspec.structs.replace(manifest, source="")))


def _save(shard: Shard, folder: Path) -> RankEntry:
    position = shard._origin.plan.position
    stem = "shard-" + "-".join(f"{axis}{index}" for axis, index in position._asdict().items())
    record = msgspec.json.encode(record_of(shard._origin.plan))
    # Otherwise the file of another rank, or of another snapshot, could have the very header that a load checks.
    save_tensors(folder / f"{stem}.safetensors", shard.tensors, {"id": uuid.uuid4().hex})
    with writing(folder):
        (folder / f"{stem}.json").write_bytes(record)
    file = LocalFile(folder / f"{stem}.safetensors")
    (header,) = read_headers([file])
    header_digest = hashlib.sha256(header).hexdigest()
    record_digest = hashlib.sha256(record).hexdigest()
    return RankEntry(position, file.name, file.size, sha256_of(file), header_digest, f"{stem}.json", record_digest)


class Snapshot:
    """An open snapshot. All ranks read its manifest together, and each then reads its own record and tensors."""

    def __init__(self, discovery: FileDiscovery) -> None:
        self._directory = discovery.directory
        self.files = discovery.require([SNAPSHOT_MANIFEST])
        self.read_files: list[File] = []
        """The files that this rank's plans read."""
        _check_newest(discovery.directory)
        path = self.files[SNAPSHOT_MANIFEST].path
        (text,) = discovery.broadcast(
            self.files, lambda own: read_ranges(map(json_range, own)), lambda name: name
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
        self.source = self._directory.location
        self.config = manifest.source_config
        self.modelopt_config = manifest.source_modelopt_config
        discovery.look_up([name for entry in manifest.ranks for name in (entry.file, entry.record) if is_inside(name)])

    def plan(self, layout: Layout, position: Position, options: LoadOptions) -> Plan:
        """Return the plan that copies one rank's saved tensors. Refuse a request for anything else."""
        self._check_request(layout, options)
        entry = next((rank for rank in self.manifest.ranks if rank.position == position), None)
        if entry is None:
            saved = listing(Position(*rank.position) for rank in self.manifest.ranks)
            raise LayoutError(f"{self.source} has no shard for {position}, only for {saved}.")
        file = self.file(entry.file)
        record_file = self.file(entry.record)
        self.read_files.append(file)
        (header,) = read_headers([file])
        (text,) = read_ranges([json_range(record_file)])
        check_tensor_count(file.path, [header])
        stored = parse_header(file, header)
        _check_digest(file, header, entry.header_sha256)
        _check_digest(record_file, text, entry.record_sha256)
        method = method_of(self.config, self.modelopt_config) if self.options.packed else None
        try:
            record = msgspec.json.decode(text, type=RankRecord)
            plan = Plan(
                position, self.options, dict(self.manifest.grids), experts=record.experts, replicated=record.replicated
            )
            restore(plan, record, stored, method)
        except _MISFITS as error:
            raise _damaged(record_file.path, error) from None
        return plan

    def file(self, name: str) -> File:
        if not is_inside(name):
            raise CheckpointError(f"The manifest of {self.source} names {name!r}, which is outside its folder.")
        return self._directory.file(name)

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


def _check_digest(file: File, content: bytes, digest: str) -> None:
    if hashlib.sha256(content).hexdigest() != digest:
        raise CheckpointError(f"{file.path} is not the file that the manifest describes. Copy or save it again.")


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
