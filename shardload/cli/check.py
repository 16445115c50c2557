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
from shardload.cli.options import access_of, meter_of
from shardload.cli.statuses import FOUND_FAULT
from shardload.core.progress import Advance, Meter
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

_ELEMENTS_AT_ONCE = 1 << 25


def run(args: Namespace) -> int:
    notes: list[str] = []
    try:
        discovery = FileDiscovery(Communicator(), args.checkpoint, access_of(args))
    except UnsoundStore as error:
        source, problems = masked_source(args.checkpoint), [str(error)]
    else:
        source = discovery.directory.location
        problems = diagnose(discovery, args.deep, notes.append, meter_of(args, discovery.comm))
    if args.json:
        show_json({"source": source, "deep": args.deep, "problems": problems})
    else:
        for problem in problems:
            say(f"- {problem}")
        for note in notes:
            say(note)
        scope = "" if args.deep else " in its configs, headers and shapes"
        noun = "problem" if len(problems) == 1 else "problems"
        say(f"{source}: {len(problems) or 'no'} {noun}{scope}.")
    return FOUND_FAULT if problems else 0


def diagnose(
    discovery: FileDiscovery, deep: bool, note: Callable[[str], None] = lambda text: None, meter: Meter | None = None
) -> list[str]:
    """Return every problem in a checkpoint or a snapshot. `note` is told what was left out. Runs no collectives."""
    if meter is None or not deep:
        meter = Meter.among(discovery.comm, progress=False)
    diagnosis = _Diagnosis(discovery, deep, note, meter)
    problems = diagnosis.problems
    if isinstance(discovery.directory, VersionDirectory):
        diagnosis.check_store(discovery.directory)
    if not problems.found:  # opening would only meet them again
        problems.attempt(diagnosis.check_snapshot if discovery.is_snapshot else diagnosis.check_checkpoint)
    return list(dict.fromkeys(problems.found))


class _Diagnosis:
    def __init__(self, discovery: FileDiscovery, deep: bool, note: Callable[[str], None], meter: Meter) -> None:
        self._discovery, self._deep, self._note, self._meter = discovery, deep, note, meter
        self.problems = Problems(collect=True)

    def check_store(self, directory: VersionDirectory) -> None:
        self._note(f"This is version {directory.version} of a store.")
        total = sum(file.size for file in directory.chain[0].files)
        with self._meter.counting(total, "Checking checksums") as advance:
            check_version(directory, self._deep, self.problems, advance)

    def check_checkpoint(self) -> None:
        checkpoint = self.problems.attempt(open_discovered, self._discovery, self.problems)
        if not self._deep:
            return
        self._check_sums()
        if checkpoint is None:
            return
        weights = checkpoint.weights.values()
        with self._meter.counting(sum(weight.stored_bytes for weight in weights), "Checking values") as advance:
            for weight in weights:
                self.problems.attempt(_check_finite, weight.name, _pieces(checkpoint, weight, advance))

    def check_snapshot(self) -> None:
        snapshot = Snapshot(self._discovery)
        entries, total = snapshot.entries_here(), len(snapshot.manifest.ranks)
        if len(entries) < total:
            self._note(
                f"This is one host's part of a snapshot, with {len(entries)} of {total} shards. Check each host's."
            )
        with self._meter.counting(sum(saved.size for saved in entries), "Checking shards") as advance:
            for saved in entries:
                position = Position(*saved.position)
                if self.problems.attempt(snapshot.plan, snapshot.layout, position, snapshot.options) and self._deep:
                    self.problems.attempt(_check_sum, self._discovery.directory.file(saved.file), saved.sha256)
                    self.problems.attempt(self._check_shard, snapshot, position)
                advance(saved.size)

    def _check_sums(self) -> None:
        """Check all files that opening found, even those that it could not use."""
        recorded = []
        for name in self._discovery.owners:
            if name.endswith(".json"):
                continue
            file = self._discovery.directory.file(name)
            if expected := file.sha256 or _hub_cache_sum(file):
                recorded.append((file, expected))
        if not recorded:
            return
        with self._meter.counting(sum(file.size for file, _ in recorded), "Checking checksums") as advance:
            for file, expected in recorded:
                self.problems.attempt(_check_sum, file, expected)
                advance(file.size)

    def _check_shard(self, snapshot: Snapshot, position: Position) -> None:
        shard = load_position(self._discovery.comm, snapshot, snapshot.layout, position, snapshot.options, started=0)
        for name in shard.regions:
            values = self.problems.attempt(shard.decode, name)
            if values is not None:
                self.problems.attempt(_check_finite, f"{name} at {position}", [values])


def _pieces(checkpoint: Checkpoint, weight: Weight, advance: Advance) -> Iterator[torch.Tensor]:
    tiles = row_tiles(weight.shape, _ELEMENTS_AT_ONCE)
    for tile in tiles:
        yield checkpoint.read(weight.name, as_slices(tile))
        advance(weight.stored_bytes // len(tiles))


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
