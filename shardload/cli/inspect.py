"""`shardload inspect`: formats, true shapes and sizes."""

import math
from argparse import Namespace
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shardload.checkpoint.checkpoint import Checkpoint, delivered_dtype, resolve_dtype
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.open import open_discovered
from shardload.checkpoint.weight import Weight
from shardload.cli.display import pattern_of, say, show_json, show_table, size
from shardload.cli.options import access_of
from shardload.errors import CheckpointError
from shardload.ranks.communicator import Communicator
from shardload.sharding.snapshot_reader import Snapshot
from shardload.storage.folder import holds_model
from shardload.storage.header import dtype_name
from shardload.stores.manifest import VersionManifest
from shardload.stores.places import StorePlace
from shardload.stores.store import manifests_of, versions_in
from shardload.stores.version_files import VersionDirectory

GroupKey = TypeVar("GroupKey", bound=Hashable)


def run(args: Namespace) -> int:
    discovery = FileDiscovery(Communicator(), args.checkpoint, access_of(args))
    if discovery.is_snapshot and not holds_model(discovery.entries):
        _show_snapshot(Snapshot(discovery), args.json)
        return 0
    checkpoint = open_discovered(discovery)
    weights, dtype = checkpoint.weights.values(), resolve_dtype(checkpoint, None)
    files = {part.file for weight in weights for part in weight.parts.values()}
    stored = sum(weight.stored_bytes for weight in weights)
    decoded = sum(math.prod(weight.shape) * delivered_dtype(checkpoint, weight, dtype).itemsize for weight in weights)
    store = _store_of(discovery.directory) if isinstance(discovery.directory, VersionDirectory) else {}
    if args.json:
        fields = ("shape", "format", "shape_source", "stored_bytes")
        summary = {
            "source": checkpoint.source,
            "model_type": checkpoint.model_config.type,
            "dtype": dtype_name(dtype),
        }
        sizes = {"files": len(files), "stored_bytes": stored, "decoded_bytes": decoded}
        described = {weight.name: {field: getattr(weight, field) for field in fields} for weight in weights}
        show_json({**summary, **sizes, **store, "weights": described})
        return 0

    experts = "/".join(map(str, sorted(set(checkpoint.expert_counts.values())))) or "no"
    say(f"{checkpoint.source}: {checkpoint.model_config.type}, {experts} routed experts a layer")
    say(
        f"{len(weights)} weights in {len(files)} file(s): {size(stored)} stored, {size(decoded)} as {dtype_name(dtype)}"
    )
    by_format = _grouped(checkpoint, lambda weight: weight.format)
    show_table(
        ("format", ">weights", ">elements", ">stored", ">bits each"),
        (
            (label, count, f"{elements:,}", size(nbytes), f"{8 * nbytes / max(elements, 1):.2f}")
            for label, (count, elements, nbytes) in by_format.items()
        ),
    )
    alike = _grouped(
        checkpoint, lambda weight: (pattern_of(weight.name), weight.shape, weight.shape_source, weight.format)
    )
    show_table(
        ("weight", "true shape", "shape from", "format", ">count", ">stored"),
        ((*key, count, size(nbytes)) for key, (count, _, nbytes) in alike.items()),
    )
    if store:
        say(f"That is version {store['version']} of a store, which has these:")
        rows = (
            (row["version"], row["kind"], row["time"] or "", size(row["stored_bytes"]) if row["time"] else "")
            for row in store["versions"]
        )
        show_table((">version", "kind", "published", ">stored"), rows)
    return 0


def _store_of(directory: VersionDirectory) -> dict[str, Any]:
    versions, rows = versions_in(directory.place), []
    for version, manifest in zip(versions, _readable_manifests(directory.place, versions), strict=True):
        row = {"version": version, "kind": "unreadable", "time": None, "stored_bytes": None}
        if manifest:
            kind, nbytes = "whole" if manifest.files else "delta", manifest.whole_bytes + manifest.delta_bytes
            row |= {"kind": kind, "time": manifest.time, "stored_bytes": nbytes}
        rows.append(row)
    return {"version": directory.version, "versions": rows}


def _readable_manifests(place: StorePlace, versions: list[int]) -> list[VersionManifest | None]:
    """They are read at once. One that is damaged, or has just been deleted, hides no other."""
    try:
        return list(manifests_of(place, versions))
    except CheckpointError:
        if half := len(versions) // 2:
            return _readable_manifests(place, versions[:half]) + _readable_manifests(place, versions[half:])
        return [None]


def _show_snapshot(snapshot: Snapshot, as_json: bool) -> None:
    manifest = snapshot.manifest
    options = {name: getattr(manifest, name) for name in snapshot.options._fields}
    shards = [(entry.file, entry.size, snapshot.has(entry)) for entry in manifest.ranks]
    if as_json:
        described = {name: {"stored_bytes": nbytes, "present": present} for name, nbytes, present in shards}
        summary = {"source": snapshot.source, "snapshot_of": manifest.source, "layout": manifest.layout}
        show_json({**summary, **options, "shards": described})
        return
    settings = ", ".join(f"{name}={value}" for name, value in options.items())
    say(f"{snapshot.source}: a snapshot of {manifest.source} for {snapshot.layout}, with {settings}")
    say(f"{sum(present for _, _, present in shards)} of its {len(shards)} shards are in this folder")
    rows = ((name, size(nbytes), "yes" if present else "no") for name, nbytes, present in shards)
    show_table(("shard", ">stored", "here"), rows)


def _grouped(checkpoint: Checkpoint, key: Callable[[Weight], GroupKey]) -> dict[GroupKey, tuple[int, int, int]]:
    """Return the count, elements and stored bytes of the weights with each key."""
    totals: dict[GroupKey, tuple[int, int, int]] = {}
    for weight in checkpoint.weights.values():
        group = key(weight)
        count, elements, nbytes = totals.get(group, (0, 0, 0))
        totals[group] = (count + 1, elements + math.prod(weight.shape), nbytes + weight.stored_bytes)
    return totals
