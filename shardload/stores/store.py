"""Finding a store's versions, and the manifests that each needs."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from shardload.errors import CheckpointError, masked_source
from shardload.storage.directories import URL, Access
from shardload.stores.manifest import MANIFEST_NAME, VERSIONS, UnsoundStore, VersionManifest, manifest_name, unsealed
from shardload.stores.places import FolderPlace, StorePlace


def place_of(store: object, storage_options: Mapping[str, Any] | None) -> StorePlace:
    if not isinstance(store, str | os.PathLike):
        raise CheckpointError(f"A store is a folder's path or a bucket's URL, not a {type(store).__name__}.")
    Access(storage_options=storage_options).check()
    name = os.fsdecode(store).removeprefix("file://")
    if not name or "\0" in name:
        raise CheckpointError(f"{masked_source(name)!r} is no path or URL, so it cannot be a store.")
    if not URL.match(name):
        return FolderPlace(name)
    from shardload.stores.buckets import BucketPlace  # obstore is an extra

    return BucketPlace(name, storage_options)


def version_named(revision: str | None) -> int | None:
    """Return None for the newest. transformers and the engines ask for "main" when they are given no revision."""
    if revision in (None, "main"):
        return None
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", str(revision)):
        raise CheckpointError(f"A store's revision is the number of a version, such as '17', and not {revision!r}.")
    return int(str(revision))


def versions_in(place: StorePlace, since: int = 0) -> list[int]:
    """Return the numbers of the versions, in order. Those before `since` may be left out."""
    names = place.entries(VERSIONS, f"{since:08}" if since else "")
    return sorted(int(found[1]) for found in map(MANIFEST_NAME.fullmatch, names) if found)


def newest_in(place: StorePlace, since: int = 0) -> int:
    if not (versions := versions_in(place, since) or versions_in(place)):
        raise CheckpointError(f"{place.location} has no version yet. Check its name, or wait for the first publish.")
    return versions[-1]


def manifests_of(place: StorePlace, versions: Sequence[int]) -> list[VersionManifest]:
    texts = place.read([manifest_name(version) for version in versions])
    return [
        unsealed(place.path_of(manifest_name(version)), version, text)
        for version, text in zip(versions, texts, strict=True)
    ]


def manifest_of(place: StorePlace, version: int) -> VersionManifest:
    try:
        return manifests_of(place, [version])[0]
    except CheckpointError:
        versions = versions_in(place)
        if version in versions:
            raise
    held = f"Its versions are {versions[0]} to {versions[-1]}" if versions else "It has none yet"
    raise CheckpointError(
        f"{place.path_of(manifest_name(version))} is missing, so there is no version {version}. {held}."
    )


def chain_to(place: StorePlace, last: VersionManifest) -> list[VersionManifest]:
    """Return the manifests from the last whole version up to `last`."""
    present = set(versions_in(place, last.whole))
    for version in range(last.whole, last.version):
        if version not in present:
            raise place.missing(manifest_name(version))

    chain = [*manifests_of(place, range(last.whole, last.version)), last]
    for before, after in pairwise(chain):
        if not follows(after, before) or after.whole != before.whole:
            raise UnsoundStore(
                f"{place.path_of(manifest_name(after.version))} was not published after this store's version "
                f"{before.version}. Files of two stores may have been mixed: restore them from a copy."
            )
    return chain


def follows(after: VersionManifest, before: VersionManifest) -> bool:
    return after.base == before.id and after.tile_bytes == before.tile_bytes
