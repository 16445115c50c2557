"""Which copies of its source's files a shard came from, and whether several shards came from one model.

Copies with equal stamps are the same, at no cost. Copies with different stamps are compared by their SHA-256.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from shardload.errors import CheckpointError, LayoutError, listing
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import chunks_of
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile
from shardload.storage.stamps import stamp_of

_ADVICE = "A snapshot holds one model. Load all of its shards from one source that stays unchanged, and save again."


class Copy(msgspec.Struct, array_like=True, frozen=True, order=True):
    """One copy of a file, or of a rank's region of a DTensor."""

    name: str
    region: str
    size: int
    stamp: str


class Provenance(NamedTuple):
    copies: frozenset[Copy]
    """Every copy that the shard's bytes may have come from, also through other ranks."""
    own: dict[Copy, File]
    """Those that the rank which loaded it can read."""


def provenance_of(comm: Communicator, files: Mapping[str, File]) -> Provenance:
    """Record the files of a load that has just read them. All of its ranks must call this."""
    own, unseen = {}, set[str]()
    for name, file in files.items():
        name = name if len(files) > 1 else "the source"  # A copy of a single file may have another name.
        if file.visible:
            own[Copy(name, "", file.size, stamp_of(file))] = file
            continue
        unseen.add(name)
        if isinstance(file, ScatteredFile) and file.local.size:
            own[Copy(name, str(file.region), file.local.size, stamp_of(file.local))] = file.local
    copies = set(own)
    if wanted := set[str]().union(*comm.gather(unseen, set[str])):
        offers = comm.gather([copy for copy in own if copy.name in wanted], list[Copy])
        copies.update(copy for offer in offers for copy in offer if copy.name in unseen)
    return Provenance(frozenset(copies), own)


class OneModel:
    """Refuses shards whose sources cannot be shown to be equal."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._own: dict[Copy, File] = {}
        self._sources: set[bytes] = set()
        self._outline: set[tuple[str, str, int]] | None = None
        self._copies: defaultdict[tuple[str, str], set[Copy]] = defaultdict(set)
        self._sums: dict[Copy, tuple[str, str]] = {}

    def add(self, provenance: Provenance | None) -> None:
        """Compare each rank's next shard with all the others so far. A rank that has no more passes None."""
        comm, copies = self._comm, sorted(provenance.copies) if provenance else []
        self._own |= provenance.own if provenance else {}
        keys = comm.gather(hashlib.sha256(msgspec.msgpack.encode(copies)).digest(), bytes)
        speaks = keys[comm.rank] not in self._sources and keys.index(keys[comm.rank]) == comm.rank
        self._sources.update(keys)
        for source in filter(None, comm.gather(copies if speaks else [], list[Copy])):
            self._check_outline({(copy.name, copy.region, copy.size) for copy in source})
            for copy in source:
                self._copies[copy.name, copy.region].add(copy)
        doubtful = [sorted(each) for each in self._copies.values() if len(each) > 1]
        self._hash([copy for each in doubtful for copy in each if copy not in self._sums])
        for first, *others in doubtful:
            path, expected = self._sums[first]
            for other_path, found in map(self._sums.__getitem__, others):
                if found != expected:
                    raise LayoutError(
                        f"The shards come from different models: {path} and {other_path} differ. {_ADVICE}"
                    )

    def _check_outline(self, outline: set[tuple[str, str, int]]) -> None:
        self._outline = self._outline or outline
        if different := sorted({name for name, _, _ in outline ^ self._outline}):
            raise LayoutError(
                f"The shards' sources differ in the names, sizes or placements of {listing(different, 3)}. {_ADVICE}"
            )

    def _hash(self, copies: list[Copy]) -> None:
        """Hash each copy once, on the least busy of the ranks that can read it."""
        if not copies:
            return
        comm = self._comm
        readable = comm.gather({number for number, copy in enumerate(copies) if copy in self._own}, set[int])
        work, share = Counter[int](), []
        for number, copy in enumerate(copies):
            if not (readers := [rank for rank, numbers in enumerate(readable) if number in numbers]):
                raise LayoutError(
                    f"The shards come from different copies of {copy.name}, and no rank can read one of them to "
                    f"compare the two. {_ADVICE}"
                )
            reader = min(readers, key=work.__getitem__)
            work[reader] += copy.size
            share += [copy] if reader == comm.rank else []
        for sums in comm.gather([(copy, *self._sum(copy)) for copy in share], list[tuple[Copy, str, str]]):
            self._sums |= {copy: (path, found) for copy, path, found in sums}

    def _sum(self, copy: Copy) -> tuple[str, str]:
        """Return where a copy is, for messages, and its SHA-256."""
        file, digest = self._own[copy], hashlib.sha256()
        place = f"{file.path} (rank {self._comm.rank})" if self._comm.size > 1 else file.path
        if file.sha256 is not None:
            return place, file.sha256
        if stamp_of(file) == copy.stamp:
            try:
                for chunk in chunks_of(file, self._comm.check):
                    digest.update(chunk)
            except CheckpointError as error:
                raise LayoutError(f"The shards' sources cannot be compared: {error} {_ADVICE}") from None
        if stamp_of(file) != copy.stamp:
            raise LayoutError(
                f"Not all shards come from the same copy of {place}, and it has changed or gone since one was loaded, "
                f"so they cannot be compared. {_ADVICE}"
            )
        return place, digest.hexdigest()
