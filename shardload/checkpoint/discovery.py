"""Finding which ranks see which files of a source. One rank reads each copy's metadata, and sends it to all."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence

from shardload.errors import CheckpointError, without_secrets
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import (
    SNAPSHOT_MANIFEST,
    Access,
    Address,
    Directory,
    Entry,
    LocalDirectory,
    RemoteDirectory,
)
from shardload.storage.files import File

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]*://")
_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)")


class FileDiscovery:
    """The ranks' views of one source. Every rank must create it and call each method, since they run collectives."""

    def __init__(self, comm: Communicator, source: object, access: Access | None = None) -> None:
        self.comm, self.access = comm, access or Access()
        self.directory = directory = _locate(comm, source, self.access)
        own = (directory.chosen, [] if directory.chosen else directory.entries())
        listed = comm.gather(own, tuple[str | None, list[str]])
        self.chosen = next((chosen for chosen, _ in listed if chosen), None)
        self.entries = [self.chosen] if self.chosen else sorted({name for _, names in listed for name in names})
        self.is_snapshot = SNAPSHOT_MANIFEST in self.entries
        self.owners: dict[str, list[int]] = {}
        """For each file that was found, the ranks that see it."""
        self._copies: dict[str, list[list[int]]] = {}

    def find(self, names: Sequence[str]) -> dict[str, File]:
        """Return those of the files that any rank sees."""
        directory, comm = self.directory, self.comm
        own = {name: directory.file(name) for name in names if directory.has(name)}
        reports = comm.gather(
            {name: (each.size, each.version) for name, each in own.items()}, dict[str, tuple[int, str]]
        )
        files = {}
        for name in names:
            seen = {rank: report[name] for rank, report in enumerate(reports) if name in report}
            if not seen:
                continue
            copies: dict[tuple[int, str], list[int]] = {}
            for rank, copy in seen.items():
                copies.setdefault(copy, []).append(rank)
            self.owners[name], self._copies[name] = list(seen), list(copies.values())
            (first, (size, _)), *others = seen.items()
            # JSON may differ in its spacing alone.
            for rank, (other_size, _) in others if not name.endswith(".json") else ():
                if other_size != size:
                    raise _disagreement(first, rank, f"the size of {name}: {size} bytes and {other_size}")
            files[name] = own.get(name) or File(name, directory.path_of(name), size)
        return files

    def look_up(self, names: Sequence[str]) -> None:
        """Ask a remote source for files that its listing may have left out."""
        directory = self.directory
        if isinstance(directory, RemoteDirectory) and (unknown := [each for each in names if not directory.has(each)]):
            comm = self.comm
            directory.listing |= comm.from_first(lambda: directory.look_up(unknown, comm.check), dict[str, Entry])

    def require(self, names: Sequence[str]) -> dict[str, File]:
        """Return the files. Raise if no rank sees one of them."""
        self.look_up(names)
        directory, files = self.directory, self.find(names)
        for name in (name for name in names if name not in files):
            try:
                directory.file(name)
            except CheckpointError as error:
                raise CheckpointError(f"No rank sees {name}: {error}") if self.comm.size > 1 else error from None
            raise CheckpointError(f"{directory.path_of(name)} is still being written. Wait, then open it again.")
        return files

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
        readers = {
            name: [ranks[number * len(ranks) // len(files)] for ranks in self._copies[name]]
            for number, name in enumerate(files)
        }
        names = [name for name in files if self.comm.rank in readers[name]]
        own = {}
        for name, data in zip(names, read([files[name] for name in names]), strict=True):
            digest = hashlib.sha256(canonical(files[name], data)).digest() if len(readers[name]) > 1 else b""
            own[name] = (data if readers[name][0] == self.comm.rank else b"", digest)
        gathered = self.comm.gather(own, dict[str, tuple[bytes, bytes]])
        for name, (first, *others) in readers.items():
            for rank in others:
                if gathered[rank][name][1] != gathered[first][name][1]:
                    raise _disagreement(first, rank, describe(name))
        self._share_addresses()
        return {name: gathered[ranks[0]][name][0] for name, ranks in readers.items()}

    def _share_addresses(self) -> None:
        """Share the signed addresses among the ranks, so that the job asks the Hub only once for each file."""
        if isinstance(directory := self.directory, RemoteDirectory):
            for addresses in self.comm.gather(directory.addresses, dict[str, Address]):
                directory.addresses.update(addresses)


def _disagreement(first: int, second: int, what: str) -> CheckpointError:
    return CheckpointError(f"Ranks {first} and {second} disagree on {what}. Give every node the same revision.")


def _locate(comm: Communicator, source: object, access: Access) -> Directory:
    """Return the directory that a source names. A path that exists on any rank beats a Hub id."""
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(
            f"A source is a path, a Hub id, a URL or an open Checkpoint, not a {type(source).__name__}."
        )
    access.check()
    name = os.fsdecode(source).removeprefix("file://")
    if "\0" in name:
        raise CheckpointError(f"The source {without_secrets(name)!r} has a NUL character, which no path or URL has.")
    if any(comm.gather(os.path.lexists(os.path.expanduser(name)), bool)):
        if access.revision is not None:
            raise CheckpointError(f"{name} is a local path, which has no revisions. Leave out `revision`.")
        return LocalDirectory(os.path.join(name, access.subfolder) if access.subfolder else name)
    comm.agree({"the source": [without_secrets(name), access.revision], "`cache`": access.cache}, CheckpointError)
    if isinstance(source, str) and (match := _HUB_ID.fullmatch(name)):
        # Both clients are slow to import.
        from shardload.storage.hub_directory import Pin, open_pinned, open_subfolder, pin_revision

        if access.subfolder:
            return open_subfolder(match[1], access)
        access = access._replace(cache=access.cache or access.cache_dir is not None)
        pin = comm.from_first(lambda: pin_revision(match[1], access, comm.check), Pin)
        return open_pinned(match[1], pin, access, comm.check)
    if _URL.match(name):
        from shardload.storage.objects import ObjectDirectory

        if access.revision is not None:
            raise CheckpointError("Only a Hub id has revisions. Leave out `revision`.")
        if access.cache:
            raise CheckpointError("Only a Hub id can be cached. Leave out `cache`.")
        directory = ObjectDirectory(f"{name.rstrip('/')}/{access.subfolder}" if access.subfolder else name, access)
        directory.listing = comm.from_first(lambda: directory.look_up(None, comm.check), dict[str, Entry])
        if directory.listing:
            return directory
    raise CheckpointError(
        f"{without_secrets(name)} does not exist. Give a folder, a .safetensors file, a Hub id such as "
        "org/model, or an s3:// or https:// address."
    )
