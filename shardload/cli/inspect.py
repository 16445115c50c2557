"""`shardload inspect`: formats, true shapes and sizes."""

import math
from argparse import Namespace
from collections import defaultdict
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint, delivered_dtype, resolve_dtype
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.open import open_discovered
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

_SHAPE_SOURCES = {"header": "file header", "stored": "weight_shape", "derived": "config"}


def run(args: Namespace) -> int:
    discovery = FileDiscovery(Communicator(), args.checkpoint, access_of(args))
    if discovery.is_snapshot and not holds_model(discovery.entries):
        _show_snapshot(Snapshot(discovery), args.json)
        return 0
    checkpoint = open_discovered(discovery)
    summary = _summary_of(checkpoint)
    if isinstance(discovery.directory, VersionDirectory):
        summary |= _store_of(discovery.directory)
    if args.json:
        fields = ("shape", "format", "shape_source", "stored_bytes")
        described = {}
        for weight in checkpoint.weights.values():
            described[weight.name] = {field: getattr(weight, field) for field in fields}
        show_json({**summary, "weights": described})
        return 0

    experts = "/".join(map(str, sorted(set(checkpoint.expert_counts.values()))))
    routing = f"{experts} routed experts in a layer" if experts else "no routed experts"
    say(f"{checkpoint.source}: {summary['model_type']}, with {routing}")
    say(
        f"{len(checkpoint.weights)} weights in {summary['files']} file(s): {size(summary['stored_bytes'])} stored, "
        f"{size(summary['decoded_bytes'])} as {summary['dtype']}"
    )
    _show_formats(checkpoint)
    _show_weights(checkpoint)
    if "versions" in summary:
        say(f"That is version {summary['version']} of a store, which has these:")
        _show_versions(summary["versions"])
    return 0


def _summary_of(checkpoint: Checkpoint) -> dict[str, Any]:
    weights, dtype = checkpoint.weights.values(), resolve_dtype(checkpoint, None)
    decoded = sum(math.prod(weight.shape) * delivered_dtype(checkpoint, weight, dtype).itemsize for weight in weights)
    return {
        "source": checkpoint.source,
        "model_type": checkpoint.model_config.type,
        "dtype": dtype_name(dtype),
        "files": len({part.file for weight in weights for part in weight.parts.values()}),
        "stored_bytes": sum(weight.stored_bytes for weight in weights),
        "decoded_bytes": decoded,
    }


def _show_formats(checkpoint: Checkpoint) -> None:
    by_format = defaultdict(list)
    for weight in checkpoint.weights.values():
        by_format[weight.format].append(weight)
    rows = []
    for format, weights in by_format.items():
        parameters = sum(math.prod(weight.shape) for weight in weights)
        nbytes = sum(weight.stored_bytes for weight in weights)
        rows.append(
            {
                "format": format,
                ">weights": len(weights),
                ">parameters": f"{parameters:,}",
                ">stored size": size(nbytes),
                ">bits per parameter": f"{8 * nbytes / max(parameters, 1):.2f}",
            }
        )
    show_table(rows)


def _show_weights(checkpoint: Checkpoint) -> None:
    """Weights that differ only in their layer or expert share a row."""
    alike = defaultdict(list)
    for weight in checkpoint.weights.values():
        alike[pattern_of(weight.name), weight.shape, weight.shape_source, weight.format].append(weight)
    rows = [
        {
            "weight": pattern,
            "shape": shape,
            "shape read from": _SHAPE_SOURCES[shape_source],
            "format": format,
            ">count": len(weights),
            ">stored size": size(sum(weight.stored_bytes for weight in weights)),
        }
        for (pattern, shape, shape_source, format), weights in alike.items()
    ]
    show_table(rows)


def _show_versions(versions: list[dict[str, Any]]) -> None:
    rows = [
        {
            ">version": version["version"],
            "kind": version["kind"],
            "published": version["time"] or "",
            ">stored size": size(version["stored_bytes"]) if version["time"] else "",
        }
        for version in versions
    ]
    show_table(rows)


def _store_of(directory: VersionDirectory) -> dict[str, Any]:
    versions, rows = versions_in(directory.place), []
    for version, manifest in zip(versions, _readable_manifests(directory.place, versions), strict=True):
        row = {"version": version, "kind": "unreadable", "time": None, "stored_bytes": None}
        if manifest:
            row["kind"] = "whole" if manifest.files else "delta"
            row["time"] = manifest.time
            row["stored_bytes"] = manifest.whole_bytes + manifest.delta_bytes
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
    rows = [
        {"shard": name, ">stored size": size(nbytes), "in this folder": "yes" if present else "no"}
        for name, nbytes, present in shards
    ]
    show_table(rows)
