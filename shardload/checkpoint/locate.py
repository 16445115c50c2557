"""Turning the name of a source into a directory: a local path, a Hub id or a URL."""

import os
import re

from shardload.errors import CheckpointError, masked_source
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import STORE_MARKER, URL, Access, Directory, ListedFile, LocalDirectory

HUB_ID = re.compile(r"(?:hf://)?(?P<repository>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\S+?))?/*")
_FILE_SUFFIXES = (".safetensors", ".json")


def locate(comm: Communicator, source: object, access: Access) -> Directory:
    """Return the directory that a source names. A path that exists on any rank beats a Hub id."""
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(
            f"A source is a path, a Hub id, a URL or an open Checkpoint, not a {type(source).__name__}."
        )
    access.check()
    name = os.fsdecode(source).removeprefix("file://")
    if "\0" in name:
        raise CheckpointError(f"The source {masked_source(name)!r} has a NUL character, which no path or URL has.")
    exists_here = os.path.lexists(os.path.expanduser(name))
    if any(comm.gather(exists_here, bool)):
        directory = LocalDirectory(os.path.join(name, access.subfolder) if access.subfolder else name)
        if any(comm.gather(directory.chosen is None and directory.has(STORE_MARKER), bool)):
            return _in_store(comm, directory.location, access)
        if access.revision is not None:
            raise CheckpointError(f"{name} is a local path, which has no revisions. Leave out `revision`.")
        return directory
    comm.agree({"the source": [masked_source(name), access.revision], "`cache`": access.cache}, CheckpointError)
    hub_id = HUB_ID.fullmatch(name) if isinstance(source, str) else None
    if hub_id and not hub_id["repository"].endswith(_FILE_SUFFIXES):
        return _on_the_hub(comm, hub_id["repository"], _with_revision(access, hub_id["revision"], name))
    if URL.match(name) and (remote := _at_address(comm, name, access)):
        return remote
    raise CheckpointError(
        f"{masked_source(name)} does not exist. Give a folder, a .safetensors file, a Hub id such as "
        "org/model, or an s3:// or https:// address."
    )


def _with_revision(access: Access, revision: str | None, name: str) -> Access:
    if revision is None:
        return access
    if access.revision not in (None, revision):
        raise CheckpointError(f"{name} names one revision, and `revision` is {access.revision!r}. Give only one.")
    access = access._replace(revision=revision)
    access.check()
    return access


def _on_the_hub(comm: Communicator, repository: str, access: Access) -> Directory:
    # The client is slow to import.
    from shardload.storage.hub_directory import Pin, open_pinned, open_subfolder, pin_revision

    if access.subfolder:
        return open_subfolder(repository, access)
    access = access._replace(cache=access.cache or access.cache_dir is not None)
    pin = comm.from_first(lambda: pin_revision(repository, access, comm.check), Pin)
    return open_pinned(repository, pin, access, comm.check)


def _at_address(comm: Communicator, url: str, access: Access) -> Directory | None:
    """Return None if nothing is there."""
    from shardload.storage.objects import ObjectDirectory

    if access.cache:
        raise CheckpointError("Only a Hub id can be cached. Leave out `cache`.")
    url = f"{url.rstrip('/')}/{access.subfolder}" if access.subfolder else url
    directory = ObjectDirectory(url, access)
    directory.listing = comm.from_first(lambda: directory.look_up(None, comm.check), dict[str, ListedFile])
    if directory.is_models_own and directory.has(STORE_MARKER):
        return _in_store(comm, url, access)
    if access.revision is not None and directory.listing:
        raise CheckpointError("Only a Hub id and a version store have revisions. Leave out `revision`.")
    return directory if directory.listing else None


def _in_store(comm: Communicator, store: str, access: Access) -> Directory:
    """The first rank says which version is the newest, since another may appear meanwhile."""
    from shardload.stores.manifest import VersionManifest
    from shardload.stores.store import chain_to, manifest_of, newest_in, place_of, version_named
    from shardload.stores.version_files import VersionDirectory

    place, version = place_of(store, access.storage_options), version_named(access.revision)
    comm.agree({"the revision": version}, CheckpointError)
    chain = comm.from_first(
        lambda: chain_to(place, manifest_of(place, version or newest_in(place))), list[VersionManifest]
    )
    return VersionDirectory(place, chain)
