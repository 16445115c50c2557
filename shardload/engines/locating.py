"""Telling whether an engine's folder is a checkpoint for shardload, in the same way on every rank."""

from pathlib import Path

from shardload.ranks.communicator import Communicator
from shardload.storage.folder import CONFIG, PARAMS


def holds_checkpoint(folder: Path) -> bool:
    """Return whether a folder has a config, and safetensors files or their index."""
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*.safetensors.index.json"))
    return has_weights and any((folder / name).exists() for name in (CONFIG, PARAMS))


def location_among(comm: Communicator, location: str | None) -> str | None:
    """Return this rank's location, or else another rank's, since a node may have none of the files."""
    for candidate in (location, *comm.gather(location, str | None)):
        if candidate:
            return candidate
    return None
