"""A config that the caller gives in place of a source's own."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.locate import HUB_ID, locate
from shardload.checkpoint.state_dicts import config_as_dict
from shardload.errors import CheckpointError, masked_source
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import Access, Directory, LocalDirectory
from shardload.storage.files import LocalFile
from shardload.storage.folder import CONFIG, PARAMS, holds_model
from shardload.storage.jsonfile import read_json_object


class GivenConfig(NamedTuple):
    config: dict[str, Any]
    directory: Directory | None
    """The folder of the config.json that it is from, if it is from one."""


def given_config(discovery: FileDiscovery, has_own: bool) -> GivenConfig | None:
    """Return the caller's config, if one applies. Every rank must call this."""
    given = discovery.access.config
    if given is None and not has_own and PARAMS not in discovery.entries:
        given = discovery.access.spare_config
    if given is None:
        return None
    directory = None
    if isinstance(given, str | os.PathLike):
        given, directory = read_config(given, discovery.access)
    config = json.loads(json.dumps(config_as_dict(given), default=str))
    discovery.comm.agree({"`config`": config}, CheckpointError)
    return GivenConfig(config, directory)


def read_config(location: str | os.PathLike[str], access: Access | None = None) -> GivenConfig:
    """Read a config's file, or the config.json of a folder or of a model on the Hub."""
    if "://" in os.fspath(location):
        raise CheckpointError(f"The config must be a local file, not {masked_source(str(location))}. Download it.")
    path = Path(location).expanduser()
    is_hub_id = isinstance(location, str) and "/" in location and HUB_ID.fullmatch(location)
    if is_hub_id and not os.path.exists(path) and path.suffix != ".json":
        return _read_from_hub(str(location), Access(token=access and access.token))
    is_folder = os.path.isdir(path)
    if is_folder:
        path /= CONFIG
    if not os.path.exists(path):
        raise CheckpointError(f"The config {path} does not exist. Give a {CONFIG}, or the folder that has it.")
    directory = None
    if path.name == CONFIG:
        directory = LocalDirectory(path)
        directory.is_models_own = is_folder and holds_model(directory.entries())
    return GivenConfig(read_json_object(LocalFile(path)), directory)


def _read_from_hub(hub_id: str, access: Access) -> GivenConfig:
    try:
        directory = locate(Communicator(), hub_id, access)
        return GivenConfig(read_json_object(directory.file(CONFIG)), directory)
    except CheckpointError as error:
        raise CheckpointError(f"The config {hub_id} does not exist, here or on the Hub: {error}") from None
