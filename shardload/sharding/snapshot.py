"""Saving shards as they are, so that each rank can read its own back from one file."""

import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
import torch

from shardload.core.calls import logged, phase
from shardload.core.torn import check_whole
from shardload.errors import LayoutError, listing
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.ranks.folders import claimed_folders
from shardload.sharding.layout import Layout, Position
from shardload.sharding.provenance import OneModel
from shardload.sharding.shard import Origin, Shard
from shardload.sharding.snapshot_hosts import publish_on_all_hosts
from shardload.sharding.snapshot_v1 import VERSION, Manifest, RankEntry, manifest_text, record_of
from shardload.storage.directories import SNAPSHOT_MANIFEST, sha256_of
from shardload.storage.files import LocalFile, local_paths
from shardload.storage.header import dtype_name, read_headers
from shardload.storage.ownership import refuse_model_in
from shardload.storage.publishing import AtomicWrite
from shardload.storage.writer import save_tensors, writing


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
    come from one model. The snapshot appears only when it is complete. If `destination` is on each host's own disk,
    each host gets the shards of its own ranks.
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
    with claimed_folders(comm, atomic_write, may_be_local=True) as publishers:
        refuse_model_in(atomic_write.destination)
        save_id, manifest.source = comm.from_first(lambda: (uuid.uuid4().hex, manifest.source), tuple[str, str])
        own_entries = []
        saved = set[tuple[int, tuple[int, ...]]]()
        one_model = OneModel(comm)
        while True:
            # In each round, every rank offers its next shard. An empty position says that it has no more.
            positions = comm.gather(tuple(shard._origin.plan.position) if shard else (), tuple[int, ...])
            if not any(positions):
                break
            if shard is not None and _settings(_manifest(shard._origin)) != _settings(manifest):
                raise LayoutError("A snapshot's shards must have one source, one layout and the same options.")
            one_model.add(shard._origin.provenance if shard else {})
            # Each folder gets one copy of each shard that its ranks hold.
            places = list(zip(publishers, positions, strict=True))
            place = places[comm.rank]
            if shard is not None and place not in saved and places.index(place) == comm.rank:
                with phase("writing and hashing"):
                    own_entries.append(_save(shard, atomic_write.folder, save_id))
            saved.update(places)
            shard = None  # before the next is loaded
            shard = next(remaining, None)
        entries_by_rank = comm.gather(own_entries, list[RankEntry])
        manifest.ranks = _distinct_entries(entries_by_rank, layout)
        manifest.parts = _parts(entries_by_rank, publishers)
        if comm.rank in publishers:
            with writing(atomic_write.folder):
                (atomic_write.folder / SNAPSHOT_MANIFEST).write_text(manifest_text(manifest))
        publish_on_all_hosts(comm, atomic_write, publishers)


def _distinct_entries(entries_by_rank: list[list[RankEntry]], layout: Layout) -> list[RankEntry]:
    """Return one entry for each of the layout's positions. Raise if one has none, or its copies differ."""
    first_copies: dict[tuple[int, ...], tuple[int, RankEntry]] = {}
    for rank, entries in enumerate(entries_by_rank):
        for entry in entries:
            first_rank, first = first_copies.setdefault(entry.position, (rank, entry))
            if entry != first:
                raise LayoutError(
                    f"Ranks {first_rank} and {rank} both hold the shard for {Position(*entry.position)}, but with "
                    "different values. Save shards as they were loaded."
                )
    if len(first_copies) < layout.world_size:
        raise LayoutError(
            f"{layout} has {layout.world_size} different shards, and a snapshot needs them all, but it was given "
            f"{len(first_copies)}. Pass `group`, with a shard on each rank, or a list of them."
        )
    return [entry for _, (_, entry) in sorted(first_copies.items())]


def _parts(entries_by_rank: list[list[RankEntry]], publishers: list[int]) -> list[list[str]]:
    """Return the files that each folder gets, if there are several folders."""
    files: dict[int, list[str]] = {publisher: [] for publisher in publishers}
    for publisher, entries in zip(publishers, entries_by_rank, strict=True):
        files[publisher] += [entry.file for entry in entries]
    return list(files.values()) if len(files) > 1 else []


def _checked(shard: object) -> Shard:
    if not isinstance(shard, Shard):
        raise LayoutError(f"`shards` must be what load_shard returns, or a list of those, not {type(shard).__name__}.")
    planned = {name: (info.shape, info.dtype) for name, info in shard._origin.plan.tensors.items()}
    tensors = ((name, tensor) for name, tensor in shard.tensors.items() if isinstance(tensor, torch.Tensor))
    actual = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors if not tensor.is_meta}
    if changed := sorted({name for name, _ in planned.items() ^ actual.items()}):
        raise LayoutError(f"{listing(changed, 3)} changed in shape or dtype, or came or went. Save a shard as loaded.")
    check_whole(shard.tensors)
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


def _save(shard: Shard, folder: Path, save_id: str) -> RankEntry:
    position = shard._origin.plan.position
    stem = "shard-" + "-".join(f"{axis}{index}" for axis, index in position._asdict().items())
    record = msgspec.json.encode(record_of(shard._origin.plan))
    # Otherwise the file of another rank, or of another snapshot, could have the very header that a load checks.
    file_id = uuid.uuid5(uuid.UUID(save_id), stem).hex
    save_tensors(folder / f"{stem}.safetensors", shard.tensors, {"id": file_id})
    with writing(folder):
        (folder / f"{stem}.json").write_bytes(record)
    file = LocalFile(folder / f"{stem}.safetensors")
    (header,) = read_headers([file])
    header_digest = hashlib.sha256(header).hexdigest()
    record_digest = hashlib.sha256(record).hexdigest()
    return RankEntry(position, file.name, file.size, sha256_of(file), header_digest, f"{stem}.json", record_digest)
