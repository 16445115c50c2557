"""One rank at each end of a version store of a trillion weights, with 256 trainers and 128 servers.

python benchmarks/versions_scale.py

The ranks are those of sync_scale.py. The store has the headers, indexes and manifests that the publisher's plan gives,
and holes for its weights. No tensor's memory is ever touched.
"""

import json
import math
import struct
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from exchanging import Enough
from export_scale import OPTIONS, Echoing, Holding, Recording
from measuring import MIB, measure, table
from sparse import write_sparse
from sync_scale import TRAINERS, servers_shard, trainers_source
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from shardload import open_checkpoint
from shardload.boxes import ceil_div
from shardload.exporting.options import FILE_BYTES
from shardload.exporting.plan import files_by_rank
from shardload.exporting.prepared import PreparedExport, prepare_export
from shardload.quantize.source_layout import SourceLayout
from shardload.ranks.communicator import Communicator
from shardload.storage.fetching import REQUEST_BYTES
from shardload.storage.files import LocalFile
from shardload.storage.writer import lay_out
from shardload.stores.buckets import _PART_BYTES
from shardload.stores.changes import ENTRY
from shardload.stores.manifest import MOST_TILE_BYTES, DeltaFile, VersionManifest, WholeFile, sealed, unsealed
from shardload.stores.places import FolderPlace
from shardload.stores.tiles import FileTiles
from shardload.stores.version_files import VersionFile
from shardload.sync.destination_kinds import destination_for
from shardload.versioned.binding import Binding
from shardload.versioned.mirror import Mirror

LAST_VERSION = 100


class CountingPlace(FolderPlace):
    """All versions have the same files. `counts` has the requests that a bucket would get for them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self.counts = Counter()

    def file(self, name: str, size: int) -> LocalFile:
        file = super().file(Path(name).name, size)
        read_into = file.read_into
        file.read_into = lambda requests: read_into(self.counted(requests))
        return file

    def counted(self, reads: list[tuple]) -> list[tuple]:
        for *_, buffer in reads:
            self.counts.update(requests=ceil_div(len(buffer), REQUEST_BYTES), bytes=len(buffer))
        return reads


@patch("export_scale.RANKS", TRAINERS)
def timed_planning(source, like) -> tuple[float, PreparedExport]:
    """Return the seconds of what the first rank does before each step, and its plan."""
    layout_init, replaying = SourceLayout.__init__, []

    def messages_of(rank: int, layout: SourceLayout, weights) -> list:
        with suppress(Enough):
            layout_init(layout, recording := Recording(), weights, Holding(rank))
        return recording.sent

    def replayed(layout, comm, weights, reader) -> None:
        began = time.perf_counter()
        recorded = [messages_of(rank, layout, weights) for rank in range(TRAINERS)]
        comm.replies = list(map(list, zip(*recorded, strict=True)))
        replaying.append(time.perf_counter() - began)
        layout_init(layout, comm, weights, Holding(0))

    started = time.perf_counter()
    with patch.object(SourceLayout, "__init__", replayed):
        export = prepare_export(Echoing(0), source, like, OPTIONS)
    return time.perf_counter() - started - sum(replaying), export


def write_hollow(path: Path, outputs) -> tuple[WholeFile, np.ndarray]:
    """Write a file's header and its `weight_shape`s. Return it, and its tiles' entries."""
    tensors = [tensor for output in outputs for tensor in output.tensors()]
    head, starts = lay_out(tensors)
    size = len(head) + sum(tensor.nbytes for tensor in tensors)
    tiles = FileTiles(head, size, MOST_TILE_BYTES)
    entries = np.zeros(len(tiles), ENTRY)
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
        for output in outputs:
            if output.states_shape:
                name, shape = output.stored_name("weight_shape"), struct.pack("<2q", *output.source.shape)
                file.seek(len(head) + starts[name])
                file.write(shape)
                entries["checksum"][tiles.first_of[name]] = xxh3_64_intdigest(shape)
    return WholeFile(path.name, size, len(head), xxh3_64_hexdigest(head), len(tiles)), entries


def write_store(folder: Path, shares, config) -> list[VersionManifest]:
    files, deltas, first_tile = [], [], 0
    for rank, share in enumerate(shares):
        own_files, entries = zip(*(write_hollow(folder / name, share[name]) for name in share), strict=True)
        index = np.concatenate(entries)
        index.tofile(folder / (name := f"{rank:05}.delta"))
        files += own_files
        deltas.append(DeltaFile(name, index.nbytes, [(first_tile, first_tile := first_tile + len(index))]))
    homes = {
        tensor.name: name
        for share in shares
        for name, outputs in share.items()
        for output in outputs
        for tensor in output.tensors()
    }
    for name, document in {"config.json": config, "model.safetensors.index.json": {"weight_map": homes}}.items():
        (folder / name).write_bytes(text := json.dumps(document).encode())
        files.append(WholeFile(name, len(text), len(text), xxh3_64_hexdigest(text), 0))
    common = {"time": "", "whole": 1, "tile_bytes": MOST_TILE_BYTES, "deltas": deltas}
    return [
        VersionManifest(
            version=1 + last, id=f"{1 + last:016}", base=f"{last:016}", files=[] if last else files, **common
        )
        for last in range(LAST_VERSION)
    ]


def publisher_figures(export, seconds: float, shares, whole: VersionManifest) -> dict[str, str]:
    """Each count is the largest of any rank."""
    sizes = {file.name: file.size for file in whole.files}
    outputs = [[output for in_file in share.values() for output in in_file] for share in shares]
    schedule, text = export.writer.pipeline.schedule, sealed(whole)
    scales = sum(tensor.nbytes for own in outputs for out in own for tensor in out.tensors() if "scale" in tensor.name)
    uploads = max(sum(2 + ceil_div(sizes[name], _PART_BYTES) for name in share) for share in shares)
    return {
        "Planning, at each step": f"{seconds:.1f} s",
        "Weights that it writes": f"{max(sum(output.elements for output in own) for own in outputs) / 1e9:.1f} billion",
        "Its share, in host memory": f"{max(sum(map(sizes.get, share)) for share in shares) / 1e9:.1f} GB",
        "The mean share": f"{whole.whole_bytes / TRAINERS / 1e9:.1f} GB",
        "Sent to other ranks": f"{max(schedule.bytes_sent) / 1e9:.1f} GB",
        "Received from them": f"{max(schedule.bytes_received) / 1e9:.1f} GB",
        "The mean of the scales read from `like`": f"{scales / TRAINERS / 1e9:.2f} GB",
        "Its delta's index": f"{max(delta.size for delta in whole.deltas) / 1e6:.1f} MB",
        "Requests for a whole version": f"{uploads:,}",
        "A whole version's manifest": f"{len(text) / 1e3:.0f} kB",
        "Checking and parsing that": f"{measure(lambda: unsealed('', 1, text)).seconds * 1e3:.1f} ms",
    }


def follower_figures(shard, place: CountingPlace, chain: list[VersionManifest]) -> dict[str, str]:
    """A run of tiles costs one request for its entries in each version, and one more for its changes."""
    mirror, bindings, whole = Mirror(place, chain), [], CountingPlace(Path(place.location))
    planning = measure(lambda: bindings.append(Binding(Communicator(), destination_for(shard), mirror, strict=False)))
    opening, place.counts = place.counts, Counter()

    def count_tiles(file: VersionFile, numbers, tiles, index, fetcher) -> int:
        whole.counted(file._base_reads(numbers, tiles))
        return 0

    with patch.object(VersionFile, "read_tiles", count_tiles):
        started = time.perf_counter()
        mirror.fill(bindings[0].programs, 1, lambda: None)
        indexing_seconds = time.perf_counter() - started
    runs, index_bytes = (place.counts[what] // len(chain) for what in ("requests", "bytes"))
    late_requests = opening["requests"] + len(chain) + whole.counts["requests"] + (2 * len(chain) - 1) * runs
    dense_bytes = sum(tensor.nbytes for name, tensor in shard.tensors.items() if ".experts." not in name)
    return {
        "Its shard": f"{sum(tensor.nbytes for tensor in shard.tensors.values()) / 1e9:.1f} GB",
        "Of that, in bf16": f"{dense_bytes / 1e9:.1f} GB",
        "Its copy, in host memory": f"{whole.counts['bytes'] / 1e9:.1f} GB",
        "Opening and planning, once": f"{planning.seconds:.1f} s, {planning.peak_bytes / MIB:,.0f} MiB",
        "Read to open it": f"{opening['bytes'] / 1e6:.0f} MB, in {opening['requests']:,} requests",
        "Reading its entries": f"{indexing_seconds:.1f} s",
        "Entries in a step": f"{index_bytes / 1e6:.1f} MB",
        "Requests for a step": f"{2 + 2 * runs:,}",
        "Requests for a late start": f"{late_requests:,}",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        release = open_checkpoint(write_sparse(Path(scratch, "release")))
        with trainers_source(release, 0) as source:
            seconds, export = timed_planning(source, release)
        in_order = [output for outputs in export.writer.files.values() for output in outputs]
        shares = files_by_rank(in_order, TRAINERS, FILE_BYTES, export.plan.stem)
        chain = write_store(Path(scratch), shares, release.config)
        weights = sum(math.prod(weight.shape) for weight in release.weights.values())
        title = f"A publisher's rank, of {weights / 1e12:.2f} trillion weights"
        print(table((title, ""), publisher_figures(export, seconds, shares, chain[0]).items()), end="\n\n", flush=True)
        shard = servers_shard(release, 0)
        first, last = (follower_figures(shard, CountingPlace(Path(scratch)), own) for own in (chain[:1], chain))
        rows = ((name, first[name], last[name]) for name in first)
        print(table(("A follower's rank, starting at", "Version 1", f"Version {LAST_VERSION}"), rows))
