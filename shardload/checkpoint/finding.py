"""Finding a source's configs, its index, and the files that hold its tensors."""

import json
from collections.abc import Callable, Collection
from typing import Any

from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError, listing, warn
from shardload.storage.directories import FOREIGN_SUFFIXES, SNAPSHOT_MANIFEST, LocalDirectory
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import (
    ALL_CONFIGS,
    CONFIG,
    CONSOLIDATED,
    INDEX,
    MODELOPT_CONFIG,
    PARAMS,
    SINGLE_FILE,
    Folder,
    index_among,
    left_out,
    one_copy,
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
    described = discovery.require([index_name] if index_name else []) | config_files(discovery, needs_config)
    texts = read_documents(discovery, described)

    def document(name: str) -> dict[str, Any]:
        return parse_json_object(described[name].path, texts[name])

    index = None
    if index_name is not None:
        index = read_index(described[index_name].path, document(index_name))
        names = sorted(set(index.values()))
        warn_of_strays(discovery, index_name, names)
    seen = {name: file.version for name, file in described.items() if file.visible}
    # An overwrite may have added an index since the folder was listed.
    watched = {CONFIG, MODELOPT_CONFIG, *described, *([] if discovery.chosen else [INDEX])}
    versions = {name: seen.get(name) for name in sorted(watched)} if isinstance(directory, LocalDirectory) else {}
    return Folder(source, directory, *configs_in(described, document), names, index, versions)


def read_documents(discovery: FileDiscovery, files: dict[str, File]) -> dict[str, bytes]:
    """Return the text of some JSON files. Every rank must call this."""
    return discovery.broadcast(
        files,
        lambda own: read_ranges(map(json_range, own), discovery.comm.check),
        lambda name: f"the {'index' if name.endswith('.index.json') else 'config'} ({name})",
        _canonical,
    )


def config_files(discovery: FileDiscovery, needs_config: bool) -> dict[str, File]:
    """Return the files that describe the weights. params.json counts only for Mistral's own, or if it is alone."""
    found = discovery.find(ALL_CONFIGS)
    weights = [name for name in one_copy(discovery.entries) if ".safetensors" in name]
    if CONFIG in found and not any(name.startswith(CONSOLIDATED) for name in weights):
        found.pop(PARAMS, None)
    is_missing = needs_config and not discovery.chosen and found.keys().isdisjoint((CONFIG, PARAMS))
    return found | discovery.require([CONFIG] if is_missing else [])


def configs_in(
    names: Collection[str], document: Callable[[str], dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config, and hf_quant_config.json or nothing. `document` reads one of the named files."""
    config, modelopt_config = (document(name) if name in names else {} for name in (PARAMS, MODELOPT_CONFIG))
    return document(CONFIG) if "dim" not in config and CONFIG in names else config, modelopt_config


def warn_of_strays(discovery: FileDiscovery, index_name: str, names: list[str]) -> None:
    directory = discovery.directory
    strays = left_out(discovery.entries, names)
    if SINGLE_FILE in strays and directory.has(SINGLE_FILE) and not directory.has(index_name):
        raise CheckpointError(
            f"Ranks {discovery.owners[index_name][0]} and {discovery.comm.rank} disagree on the index: the second "
            "has none, and a model.safetensors that the first's does not name. Give every node the same "
            "revision."
        )
    if strays:
        warn(
            f"{directory.location}: {listing(strays)} is not in the index, so it is left out. To read such a file, "
            "open it by its own path, or add its tensors to the index.",
            stacklevel=2,
        )


def _canonical(file: File, text: bytes) -> bytes:
    return json.dumps(parse_json(file.path, text), sort_keys=True).encode()
