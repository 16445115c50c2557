"""Telling whether an engine's folder is a checkpoint for shardload, and which version, alike on every rank."""

import os
from pathlib import Path

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import STORE_MARKER, URL
from shardload.storage.folder import ALL_CONFIGS, CONFIG, PARAMS
from shardload.stores.store import version_named
from shardload.stores.version_files import VersionDirectory

_WEIGHTS = ("*.safetensors", "*.safetensors.index.json", STORE_MARKER)


def holds_checkpoint(folder: Path) -> bool:
    """Return whether a folder has a config, and safetensors files, their index or a store's versions."""
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    return has_weights and any((folder / name).exists() for name in (CONFIG, PARAMS))


def location_among(comm: Communicator, location: str | None) -> str | None:
    """Return this rank's location, or else another rank's, since a node may have none of the files."""
    for candidate in (location, *comm.gather(location, str | None)):
        if candidate:
            return candidate
    return None


def version_asked(model_path: str, revision: str | None, has_source: bool) -> str | None:
    """Return an engine's `--revision` if it is meant for a store. A Hub id keeps it, and a plain folder has none."""
    if os.path.exists(os.path.join(model_path, STORE_MARKER)):
        return revision
    may_be_store = URL.match(model_path) or (has_source and os.path.isdir(model_path))
    return revision if may_be_store and revision and revision.isdigit() else None


def check_stored_version(checkpoint: Checkpoint, model_path: str, revision: str | None, loads_apart: bool) -> None:
    """Refuse a store's version if the engine has read another's config, or if other workers may choose another."""
    directory = checkpoint.directory
    if not isinstance(directory, VersionDirectory):
        return
    if loads_apart and version_named(revision) is None:
        raise LayoutError(
            f"Pipeline stages and data-parallel replicas load apart, so each could find another newest version in "
            f"{checkpoint.source}. Name one with --revision, or with `revision` beside `source`. The newest is "
            f"{directory.version}."
        )
    if not os.path.exists(os.path.join(model_path, STORE_MARKER)):
        return
    for name in ALL_CONFIGS:
        copy = Path(model_path, name)
        if directory.has(name) and copy.exists() and copy.read_bytes() != directory.file(name).head:
            raise LayoutError(
                f"The engine has read {copy}, and version {directory.version} has another. Serve "
                f"{directory.path_of(directory.chain[0].folder)}, with the store as `source` in "
                "--model-loader-extra-config."
            )
