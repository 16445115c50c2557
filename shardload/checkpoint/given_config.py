"""A config that the caller gives in place of a source's own."""

import json
import os
from pathlib import Path
from typing import Any

from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.state_dicts import config_as_dict
from shardload.errors import CheckpointError, masked_source
from shardload.storage.directories import Directory, LocalDirectory
from shardload.storage.fetching import read_ranges
from shardload.storage.files import LocalFile
from shardload.storage.folder import CONFIG, PARAMS, holds_model
from shardload.storage.jsonfile import json_range, parse_json_object


def given_config(discovery: FileDiscovery, has_own: bool) -> tuple[dict[str, Any], Directory | None] | None:
    """Return it, if it applies, and the model's folder that it is from, if any. Every rank must call this."""
    access, folder = discovery.access, None
    given = (
        access.spare_config if access.config is None and not (has_own or PARAMS in discovery.entries) else access.config
    )
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        if "://" in os.fspath(given):
            raise CheckpointError(f"The config must be a local file, not {masked_source(str(given))}. Download it.")
        path = Path(given).expanduser()
        is_folder = os.path.isdir(path)
        if not os.path.exists(path := path / CONFIG if is_folder else path):
            raise CheckpointError(f"The config {path} does not exist. Give a {CONFIG}, or the folder that has it.")
        if path.name == CONFIG:
            folder = LocalDirectory(path)
            folder.is_models_own = is_folder and holds_model(folder.entries())
        given = parse_json_object(str(path), *read_ranges([json_range(LocalFile(path))]))
    config = json.loads(json.dumps(config_as_dict(given), default=str))
    discovery.comm.agree({"`config`": config}, CheckpointError)
    return config, folder
