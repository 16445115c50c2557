"""Finding a source's configs, its index, and the files that hold its tensors."""

import json
import warnings

from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError
from shardload.storage.directories import FOREIGN_SUFFIXES, SNAPSHOT_MANIFEST, LocalDirectory
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import (
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    SINGLE_FILE,
    Folder,
    index_among,
    read_index,
    unindexed_files,
)
from shardload.storage.jsonfile import json_range, parse_json, parse_json_object


def find_folder(discovery: FileDiscovery, needs_config: bool = True) -> Folder:
    """The source is a folder, an index file, or one safetensors file with or without a config beside it."""
    directory, entries = discovery.directory, discovery.entries
    source = directory.path_of(discovery.chosen) if discovery.chosen else directory.location
    if SNAPSHOT_MANIFEST in entries:
        raise CheckpointError(f"{source} is a snapshot of per-rank shards, which only load_shard reads.")
    index_name = index_among(source, entries)
    if index_name is None:
        as_named = discovery.chosen and not discovery.chosen.endswith(FOREIGN_SUFFIXES)
        names = entries if as_named else unindexed_files(source, entries)
    required = [*([CONFIG] if needs_config and not discovery.chosen else []), *([index_name] if index_name else [])]
    described = discovery.require(required) | discovery.find(
        [name for name in (CONFIG, MODELOPT_CONFIG) if name not in required]
    )
    texts = discovery.broadcast(
        described,
        lambda files: read_ranges(map(json_range, files), discovery.comm.check),
        lambda name: f"the {'index' if name == index_name else 'config'} ({name})",
        _canonical,
    )
    contents = {name: parse_json_object(described[name].path, text) for name, text in texts.items()}
    index = None
    if index_name is not None:
        index = read_index(described[index_name].path, contents[index_name])
        names = sorted(set(index.values()))
        _check_strays(discovery, index_name, names)
    seen = {name: file.version for name, file in described.items() if file.visible}
    # An overwrite may have added an index since the folder was listed.
    watched = {CONFIG, MODELOPT_CONFIG, *described, *([] if discovery.chosen else [INDEX])}
    versions = {name: seen.get(name) for name in sorted(watched)} if isinstance(directory, LocalDirectory) else {}
    configs = contents.get(CONFIG, {}), contents.get(MODELOPT_CONFIG, {})
    return Folder(source, directory, *configs, names, index, versions)


def _check_strays(discovery: FileDiscovery, index_name: str, names: list[str]) -> None:
    directory = discovery.directory
    if SINGLE_FILE not in discovery.entries or SINGLE_FILE in names:
        return
    if directory.has(SINGLE_FILE) and not directory.has(index_name):
        raise CheckpointError(
            f"Ranks {discovery.owners[index_name][0]} and {discovery.comm.rank} disagree on the index: the second "
            "has none, and a model.safetensors that the first's does not name. Give every node the same "
            "revision."
        )
    warnings.warn(f"{directory.location}: model.safetensors is not in the index, so it is left out.", stacklevel=2)


def _canonical(file: File, text: bytes) -> bytes:
    return json.dumps(parse_json(file.path, text), sort_keys=True).encode()
