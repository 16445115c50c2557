"""A config that the caller gives in place of a source's own."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.state_dicts import config_as_dict
from shardload.errors import CheckpointError, masked_source
from shardload.storage.directories import Directory, LocalDirectory
from shardload.storage.fetching import read_ranges
from shardload.storage.files import LocalFile
from shardload.storage.folder import CONFIG, PARAMS, holds_model
from shardload.storage.jsonfile import json_range, parse_json_object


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
        given, directory = _read_config(given)
    config = json.loads(json.dumps(config_as_dict(given), default=str))
    discovery.comm.agree({"`config`": config}, CheckpointError)
    return GivenConfig(config, directory)


def _read_config(location: str | os.PathLike[str]) -> GivenConfig:
    """Read a config's file, or the config.json of a folder."""
    if "://" in os.fspath(location):
        raise CheckpointError(f"The config must be a local file, not {masked_source(str(location))}. Download it.")
    path = Path(location).expanduser()
    is_folder = os.path.isdir(path)
    if is_folder:
        path /= CONFIG
    if not os.path.exists(path):
        raise CheckpointError(f"The config {path} does not exist. Give a {CONFIG}, or the folder that has it.")
    directory = None
    if path.name == CONFIG:
        directory = LocalDirectory(path)
        directory.is_models_own = is_folder and holds_model(directory.entries())
    (text,) = read_ranges([json_range(LocalFile(path))])
    return GivenConfig(parse_json_object(str(path), text), directory)
