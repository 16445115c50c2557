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
from shardload.storage.jsonfile import parse_json_object, read_json_object, read_json_text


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
    given, directory = config_among(discovery.comm, given, discovery.access)
    config = json.loads(json.dumps(config_as_dict(given), default=str))
    discovery.comm.agree({"`config`": config}, CheckpointError)
    return GivenConfig(config, directory)


def config_among(comm: Communicator, given: Any, access: Access) -> tuple[Any, Directory | None]:
    """Read a config that is given by a path or a Hub id. Any other is returned as it is. Every rank must call this."""
    hub_id = given if _is_hub_id(given) else None
    is_everyones = len(set(comm.gather(hub_id, str | None))) == 1
    if hub_id:
        return _read_from_hub(comm if is_everyones else Communicator(), hub_id, Access(token=access.token))
    if isinstance(given, str | os.PathLike):
        return _read_from_disk(given)
    return given, None


def _is_hub_id(given: object) -> bool:
    if not (isinstance(given, str) and "/" in given and HUB_ID.fullmatch(given)):
        return False
    return not os.path.exists(given) and Path(given).suffix != ".json"


def _read_from_disk(location: str | os.PathLike[str]) -> GivenConfig:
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
    return GivenConfig(read_json_object(LocalFile(path)), directory)


def _read_from_hub(comm: Communicator, hub_id: str, access: Access) -> GivenConfig:
    """One rank asks, since the Hub would turn away a large job's requests."""
    try:
        directory = locate(comm, hub_id, access)
        text = comm.from_first(lambda: read_json_text(directory.file(CONFIG), comm.check), bytes)
        return GivenConfig(parse_json_object(directory.path_of(CONFIG), text), directory)
    except CheckpointError as error:
        raise CheckpointError(f"The config {hub_id} does not exist, here or on the Hub: {error}") from None
