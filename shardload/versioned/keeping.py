"""Making a store, and deleting what its newest versions do not need. One rank does both."""

from collections import defaultdict

from shardload.allow import refuse
from shardload.errors import LayoutError, listing
from shardload.storage.directories import STORE_MARKER
from shardload.stores.manifest import DATA, FOLDER_NAME, manifest_name, marker_text
from shardload.stores.places import StorePlace
from shardload.stores.store import manifest_of, versions_in


def make_store(place: StorePlace) -> None:
    """Mark an empty place as a store, and see that it can keep two publishers apart."""
    entries = set(place.entries()) - {"lost+found"}
    if entries and STORE_MARKER not in entries:
        raise LayoutError(
            f"{place.location} is no version store, and has {listing(sorted(entries), 3)}. Choose an empty or new one."
        )
    if not entries:
        place.create(STORE_MARKER, marker_text())
    if place.create(STORE_MARKER, marker_text()):
        message = f"{place.location} ignores conditional writes, so two publishers could overwrite each other there."
        refuse("unconditional_writes", LayoutError(message))


def prune(place: StorePlace, keep: int) -> None:
    """Delete all that the newest `keep` versions do not need. If it is cut short, the versions left still open."""
    versions = versions_in(place)
    first_needed = manifest_of(place, versions[-keep:][0]).whole
    place.delete(manifest_name(version) for version in reversed(versions) if version < first_needed)
    folders_by_version = defaultdict(list)
    for found in filter(None, map(FOLDER_NAME.fullmatch, place.entries(DATA))):
        folders_by_version[int(found[1])].append(f"{DATA}/{found[0]}")
    for version, folders in folders_by_version.items():
        if version >= first_needed:
            if len(folders) == 1 or version not in versions:
                continue
            folders.remove(manifest_of(place, version).folder)  # the others are of attempts that failed
        for folder in folders:
            place.delete_folder(folder)
