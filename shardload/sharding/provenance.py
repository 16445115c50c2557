"""Recording which files a shard came from, and checking that several shards came from one model.

Copies of a file with equal stamps are the same, at no cost. Copies with different stamps are compared by SHA-256.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping

import msgspec

from shardload.errors import CheckpointError, LayoutError, listing
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import sha256_of
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile

_ADVICE = "Shards must be of one model. Load them from one source that stays unchanged, and is equal on every node."


class FileCopy(msgspec.Struct, array_like=True, frozen=True, order=True):
    """One copy of a file, or of a rank's region of a DTensor."""

    name: str
    region: str
    size: int
    stamp: str


Provenance = dict[FileCopy, File | None]
"""Every copy that a shard's bytes may have come from, with its file if the rank that loaded the shard can read it."""


def provenance_of(comm: Communicator, files: Mapping[str, File]) -> Provenance:
    """Record the files of a load that has just read them. All of its ranks must call this."""
    own: Provenance = {}
    unseen = set[str]()
    for name, file in files.items():
        name = name if len(files) > 1 else "the source"  # A copy of a single file may have another name.
        if file.visible:
            own[FileCopy(name, "", file.size, file.stamp())] = file
            continue
        unseen.add(name)
        if isinstance(file, ScatteredFile) and file.local.size:
            own[FileCopy(name, str(file.region), file.local.size, file.local.stamp())] = file.local
    wanted = set[str]().union(*comm.gather(unseen, set[str]))
    offers = comm.gather([copy for copy in own if copy.name in wanted], list[FileCopy]) if wanted else []
    return {copy: None for offer in offers for copy in offer if copy.name in unseen} | own


class OneModel:
    """Refuses shards whose sources cannot be shown to be equal."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._own: dict[FileCopy, File] = {}
        self._sources: set[bytes] = set()
        self._sizes: set[tuple[str, str, int]] | None = None
        self._copies: defaultdict[tuple[str, str], set[FileCopy]] = defaultdict(set)
        self._sums: dict[FileCopy, tuple[str, str]] = {}

    def add(self, provenance: Provenance) -> None:
        """Compare each rank's next shard with all the others so far. A rank that has no more passes an empty one."""
        comm = self._comm
        copies = sorted(provenance)
        self._own |= {copy: file for copy, file in provenance.items() if file is not None}
        keys = comm.gather(hashlib.sha256(msgspec.msgpack.encode(copies)).digest(), bytes)
        own_key = keys[comm.rank]
        # The first rank that has a new source describes it to the others.
        sends = own_key not in self._sources and keys.index(own_key) == comm.rank
        self._sources.update(keys)
        for source in filter(None, comm.gather(copies if sends else [], list[FileCopy])):
            self._check_sizes({(copy.name, copy.region, copy.size) for copy in source})
            for copy in source:
                self._copies[copy.name, copy.region].add(copy)
        doubtful = [sorted(alike) for alike in self._copies.values() if len(alike) > 1]
        self._hash([copy for alike in doubtful for copy in alike if copy not in self._sums])
        for first, *others in doubtful:
            path, expected = self._sums[first]
            for other_path, found in map(self._sums.__getitem__, others):
                if found != expected:
                    raise LayoutError(
                        f"The shards come from different models: {path} and {other_path} differ. {_ADVICE}"
                    )

    def _check_sizes(self, sizes: set[tuple[str, str, int]]) -> None:
        self._sizes = self._sizes or sizes
        if different := sorted({name for name, _, _ in sizes ^ self._sizes}):
            raise LayoutError(
                f"The shards' sources differ in the names, sizes or placements of {listing(different, 3)}. {_ADVICE}"
            )

    def _hash(self, copies: list[FileCopy]) -> None:
        """Hash each copy once, on the least busy of the ranks that can read it."""
        if not copies:
            return
        comm = self._comm
        readable = comm.gather({number for number, copy in enumerate(copies) if copy in self._own}, set[int])
        work = Counter[int]()
        share = []
        for number, copy in enumerate(copies):
            readers = [rank for rank, numbers in enumerate(readable) if number in numbers]
            if not readers:
                raise LayoutError(
                    f"The shards come from different copies of {copy.name}, and no rank can read one of them to "
                    f"compare the two. {_ADVICE}"
                )
            reader = min(readers, key=work.__getitem__)
            work[reader] += copy.size
            if reader == comm.rank:
                share.append(copy)
        for sums in comm.gather([(copy, *self._sum(copy)) for copy in share], list[tuple[FileCopy, str, str]]):
            self._sums |= {copy: (path, found) for copy, path, found in sums}

    def _sum(self, copy: FileCopy) -> tuple[str, str]:
        """Return where a copy is, for messages, and its SHA-256."""
        file = self._own[copy]
        digest = ""
        place = f"{file.path} (rank {self._comm.rank})" if self._comm.size > 1 else file.path
        if file.sha256 is not None:
            return place, file.sha256
        if file.stamp() == copy.stamp:
            try:
                digest = sha256_of(file, self._comm.check)
            except CheckpointError as error:
                raise LayoutError(f"The shards' sources cannot be compared: {error} {_ADVICE}") from None
        if file.stamp() != copy.stamp:
            raise LayoutError(
                f"Not all shards come from the same copy of {place}, and it has changed or gone since one was loaded, "
                f"so they cannot be compared. {_ADVICE}"
            )
        return place, digest
