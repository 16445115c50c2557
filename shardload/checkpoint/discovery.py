"""Finding which ranks see which files of a source. One rank reads each copy's metadata, and sends it to all."""

import hashlib
import posixpath
from collections.abc import Callable, Sequence

from shardload.checkpoint.locate import locate
from shardload.errors import CheckpointError
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import (
    SNAPSHOT_MANIFEST,
    Access,
    Directory,
    ListedFile,
    RemoteDirectory,
    SignedAddress,
)
from shardload.storage.files import File


class FileDiscovery:
    """The ranks' views of one source. Every rank must create it and call each method, since they run collectives."""

    def __init__(self, comm: Communicator, source: object, access: Access | None = None) -> None:
        self.comm, self.access, self._source = comm, access or Access(), source
        self.directory = source if isinstance(source, Directory) else locate(comm, source, self.access)
        own_entries = [] if self.directory.chosen else self.directory.entries()
        listed = comm.gather((self.directory.chosen, own_entries), tuple[str | None, list[str]])
        self.chosen = next((chosen for chosen, _ in listed if chosen), None)
        """The one file that the source names, if it names no folder."""
        self.entries = [self.chosen] if self.chosen else sorted({name for _, names in listed for name in names})
        self.is_snapshot = SNAPSHOT_MANIFEST in self.entries
        self.owners: dict[str, list[int]] = {}
        """For each file that was found, the ranks that see it."""
        self._copies: dict[str, list[list[int]]] = {}
        """For each copy of each file, the ranks that share it."""

    def subfolder(self, name: str) -> "FileDiscovery":
        path = posixpath.join(self.access.subfolder or "", name)
        return FileDiscovery(self.comm, self._source, self.access._replace(subfolder=path))

    def find(self, names: Sequence[str]) -> dict[str, File]:
        """Return those of the files that any rank sees."""
        directory = self.directory
        own = {name: directory.file(name) for name in names if directory.has(name)}
        own_report = {name: (file.size, file.version) for name, file in own.items()}
        reports = self.comm.gather(own_report, dict[str, tuple[int, str]])
        files = {}
        for name in names:
            seen = {rank: report[name] for rank, report in enumerate(reports) if name in report}
            if not seen:
                continue
            copies: dict[tuple[int, str], list[int]] = {}
            for rank, copy in seen.items():
                copies.setdefault(copy, []).append(rank)
            self.owners[name] = list(seen)
            self._copies[name] = list(copies.values())
            first = self.owners[name][0]
            size, _ = seen[first]
            if not name.endswith(".json"):  # JSON may differ in its spacing alone
                for rank, (other_size, _) in seen.items():
                    if other_size != size:
                        raise _disagreement(first, rank, f"the size of {name}: {size} bytes and {other_size}")
            files[name] = own.get(name) or File(name, directory.path_of(name), size)
        return files

    def look_up(self, names: Sequence[str]) -> None:
        """Ask a remote source for files that its listing may have left out."""
        directory = self.directory
        if not isinstance(directory, RemoteDirectory):
            return
        if unknown := [name for name in names if not directory.has(name)]:
            comm = self.comm
            directory.listing |= comm.from_first(lambda: directory.look_up(unknown, comm.check), dict[str, ListedFile])

    def require(self, names: Sequence[str]) -> dict[str, File]:
        """Return the files. Raise if no rank sees one of them."""
        self.look_up(names)
        files = self.find(names)
        for name in names:
            if name not in files:
                raise self._absence(name)
        return files

    def _absence(self, name: str) -> CheckpointError:
        """Return the error for a file that no rank saw. The directory knows the likely cause."""
        try:
            self.directory.file(name)
        except CheckpointError as error:
            return CheckpointError(f"No rank sees {name}: {error}") if self.comm.size > 1 else error
        return CheckpointError(f"{self.directory.path_of(name)} is still being written. Wait, then open it again.")

    def broadcast(
        self,
        files: dict[str, File],
        read: Callable[[list[File]], list[bytes]],
        describe: Callable[[str], str],
        canonical: Callable[[File, bytes], bytes] = lambda file, data: data,
    ) -> dict[str, bytes]:
        """Read each file on one rank, and return the results on all.

        Where nodes have their own copies, each is read, and they must agree in their `canonical` form. `describe` names
        what differs in the error.
        """
        # Each copy has one reader. The ranks that share a copy divide the files among them.
        readers: dict[str, list[int]] = {}
        for number, name in enumerate(files):
            readers[name] = [ranks[number * len(ranks) // len(files)] for ranks in self._copies[name]]
        own_names = [name for name in files if self.comm.rank in readers[name]]
        own_contents, own_digests = {}, {}
        for name, data in zip(own_names, read([files[name] for name in own_names]), strict=True):
            if readers[name][0] == self.comm.rank:
                own_contents[name] = data
            if len(readers[name]) > 1:
                own_digests[name] = hashlib.sha256(canonical(files[name], data)).digest()
        gathered = self.comm.gather((own_contents, own_digests), tuple[dict[str, bytes], dict[str, bytes]])
        contents, digests = zip(*gathered, strict=True)
        for name, (first, *others) in readers.items():
            for rank in others:
                if digests[rank][name] != digests[first][name]:
                    raise _disagreement(first, rank, describe(name))
        self._share_addresses()
        return {name: contents[ranks[0]][name] for name, ranks in readers.items()}

    def _share_addresses(self) -> None:
        """Share the signed addresses among the ranks, so that the job asks the Hub only once for each file."""
        directory = self.directory
        if isinstance(directory, RemoteDirectory):
            for addresses in self.comm.gather(directory.addresses, dict[str, SignedAddress]):
                directory.addresses.update(addresses)


def _disagreement(first: int, second: int, what: str) -> CheckpointError:
    return CheckpointError(f"Ranks {first} and {second} disagree on {what}. Give every node the same revision.")
