"""Finding the files of a version that are missing or damaged. A load checks only the bytes that it returns."""

from collections.abc import Callable

import numpy as np

from shardload.errors import Problems
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.stores.changes import ENTRY
from shardload.stores.manifest import DeltaFile, WholeFile, damaged
from shardload.stores.places import StorePlace
from shardload.stores.version_files import VersionDirectory

_TILES_AT_ONCE = 256
_FRAME_FIELDS = ("size", "word_bytes", "gap_bytes", "difference_bytes")


def check_version(
    directory: VersionDirectory, deep: bool, problems: Problems, advance: Callable[[int], None] = lambda nbytes: None
) -> None:
    """Check each file's size, or with `deep` its bytes too. `advance` is told of the whole version's checked bytes."""
    for manifest in directory.chain:
        for listed in manifest.files:
            problems.attempt(_with_its_size, directory.place, manifest.folder, listed)
        for delta in manifest.deltas:
            file = problems.attempt(_with_its_size, directory.place, manifest.folder, delta)
            if file and deep:
                problems.attempt(_check_index, file, delta)
    if deep:
        for listed in directory.chain[0].files:
            problems.attempt(_check_bytes, directory, listed, problems, advance)


def _with_its_size(place: StorePlace, folder: str, listed: WholeFile | DeltaFile) -> File:
    file = place.file(f"{folder}/{listed.name}", listed.size)
    read_ranges([(file, 0, min(1, file.size))])  # a bucket says nothing before a read
    return file


def _check_index(file: File, listed: DeltaFile) -> None:
    """Find damage to the fields that decide no value."""
    index_bytes = ENTRY.itemsize * sum(max(0, stop - first) for first, stop in listed.runs)
    if index_bytes > file.size:
        raise damaged(file.path, "it is shorter than its index")
    entries = np.frombuffer(read_ranges([(file, 0, index_bytes)])[0], ENTRY)
    has_frame = entries["count"] > 0
    are_end_to_end = np.array_equal(entries["start"] + entries["size"], index_bytes + entries["size"].cumsum())
    if not are_end_to_end or any(((entries[field] > 0) != has_frame).any() for field in _FRAME_FIELDS):
        raise damaged(file.path, "its index does not describe its frames")


def _check_bytes(
    directory: VersionDirectory, listed: WholeFile, problems: Problems, advance: Callable[[int], None]
) -> None:
    file = directory.file(listed.name)
    tile_count = len(file.tiles) if len(file.head) < file.size else 0
    advance(len(file.head))
    for first in range(0, tile_count, _TILES_AT_ONCE):
        stop = min(first + _TILES_AT_ONCE, tile_count)
        problems.attempt(file.check_history, np.arange(first, stop))
        advance(int(file.tiles.edges[stop] - file.tiles.edges[first]))
