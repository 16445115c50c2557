"""`shardload check`: list every problem with a checkpoint. Each step goes on with what the last found sound."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator

import torch

from shardload.boxes import as_slices
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.open import open_discovered
from shardload.checkpoint.weight import Weight
from shardload.cli.display import say, show_json
from shardload.cli.options import access_of
from shardload.core.tiles import row_tiles
from shardload.errors import CheckpointError, Problems, masked_source
from shardload.ranks.communicator import Communicator
from shardload.sharding.layout import Position
from shardload.sharding.load import load_position
from shardload.sharding.snapshot_reader import Snapshot
from shardload.storage.directories import sha256_of
from shardload.storage.files import File
from shardload.stores.checking import check_version
from shardload.stores.manifest import UnsoundStore
from shardload.stores.version_files import VersionDirectory

UNSOUND = 1
_ELEMENTS_AT_ONCE = 1 << 25


def run(args: Namespace) -> int:
    notes: list[str] = []
    try:
        discovery = FileDiscovery(Communicator(), args.checkpoint, access_of(args))
    except UnsoundStore as error:
        source, problems = masked_source(args.checkpoint), [str(error)]
    else:
        source, problems = discovery.directory.location, diagnose(discovery, args.deep, notes.append)
    if args.json:
        show_json({"source": source, "deep": args.deep, "problems": problems})
    else:
        for problem in problems:
            say(f"- {problem}")
        for note in notes:
            say(note)
        scope = "" if args.deep else " in its configs, headers and shapes"
        say(f"{source}: {len(problems) or 'no'} problem{'' if len(problems) == 1 else 's'}{scope}.")
    return UNSOUND if problems else 0


def diagnose(discovery: FileDiscovery, deep: bool, note: Callable[[str], None] = lambda text: None) -> list[str]:
    """Return every problem in a checkpoint or a snapshot. `note` is told what was left out. Runs no collectives."""
    problems = Problems(collect=True)
    if isinstance(discovery.directory, VersionDirectory):
        note(f"This is version {discovery.directory.version} of a store.")
        check_version(discovery.directory, deep, problems)
        if problems.found:  # opening would only meet them again
            return list(dict.fromkeys(problems.found))
    if discovery.is_snapshot:
        problems.attempt(_check_snapshot, discovery, deep, problems, note)
    else:
        problems.attempt(_check_checkpoint, discovery, deep, problems)
    return list(dict.fromkeys(problems.found))


def _check_checkpoint(discovery: FileDiscovery, deep: bool, problems: Problems) -> None:
    checkpoint = problems.attempt(open_discovered, discovery, problems)
    if not deep:
        return
    for name in discovery.owners:  # all files that opening found, even those that it could not use
        if not name.endswith(".json"):
            file = discovery.directory.file(name)
            problems.attempt(_check_sum, file, file.sha256 or _hub_cache_sum(file))
    if checkpoint is not None:
        for weight in checkpoint.weights.values():
            problems.attempt(_check_finite, weight.name, _pieces(checkpoint, weight))


def _pieces(checkpoint: Checkpoint, weight: Weight) -> Iterator[torch.Tensor]:
    for tile in row_tiles(weight.shape, _ELEMENTS_AT_ONCE):
        yield checkpoint.read(weight.name, as_slices(tile))


def _check_finite(name: str, pieces: Iterable[torch.Tensor]) -> None:
    count = 0
    for piece in pieces:
        if not piece.is_floating_point():
            continue
        floats = piece if piece.element_size() > 1 else piece.float()
        if not floats.sum().isfinite():  # a sum is quick, and finite only if all its terms are
            count += int((~floats.isfinite()).sum())
    if count:
        raise CheckpointError(f"{name} has {count} values that are NaN or infinite. Export or download it again.")


def _hub_cache_sum(file: File) -> str | None:
    """Return the SHA-256 of a file in the Hub's cache, which names each large file's blob by it."""
    match = re.search(r"/blobs/([0-9a-f]{64})$", os.path.realpath(file.path))
    return match and match[1]


def _check_sum(file: File, expected: str | None) -> None:
    if expected is not None and (actual := sha256_of(file)) != expected:
        raise CheckpointError(f"{file.path} has the SHA-256 {actual}, but {expected} was recorded. Get it again.")


def _check_snapshot(discovery: FileDiscovery, deep: bool, problems: Problems, note: Callable[[str], None]) -> None:
    def check_values(position: Position) -> None:
        shard = load_position(discovery.comm, snapshot, snapshot.layout, position, snapshot.options, started=0)
        for name in shard.regions:
            values = problems.attempt(shard.decode, name)
            if values is not None:
                problems.attempt(_check_finite, f"{name} at {position}", [values])

    snapshot = Snapshot(discovery)
    entries, total = snapshot.entries_here(), len(snapshot.manifest.ranks)
    if len(entries) < total:
        note(f"This is one host's part of a snapshot, with {len(entries)} of {total} shards. Check each host's.")
    for saved in entries:
        position = Position(*saved.position)
        if problems.attempt(snapshot.plan, snapshot.layout, position, snapshot.options) and deep:
            problems.attempt(_check_sum, discovery.directory.file(saved.file), saved.sha256)
            problems.attempt(check_values, position)
