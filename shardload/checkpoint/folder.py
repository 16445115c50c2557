"""Finding a source's configs, its index, and the files that hold its tensors."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError, listing, warn
from shardload.storage.directories import FOREIGN_SUFFIXES, LocalDirectory
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import (
    ALL_CONFIGS,
    CONFIG,
    CONSOLIDATED,
    INDEX,
    INDEX_SUFFIX,
    MODELOPT_CONFIG,
    NAMED_WEIGHTS,
    PARAMS,
    SINGLE_FILE,
    Folder,
    holds_model,
    index_among,
    indexed_files,
    left_out,
    one_copy,
    read_index,
    unindexed_files,
)
from shardload.storage.jsonfile import json_range, parse_json, parse_json_object

Index = dict[str, str]
"""The file of each tensor."""


def find_folder(discovery: FileDiscovery, needs_config: bool = True) -> Folder:
    """The source is a folder, an index file, or one safetensors file with or without a config beside it."""
    directory, entries = discovery.directory, discovery.entries
    source = directory.path_of(discovery.chosen) if discovery.chosen else directory.location
    if discovery.is_snapshot and not holds_model(entries):
        raise CheckpointError(f"{source} is a snapshot of per-rank shards, which only load_shard reads.")
    index_name = index_among(source, entries)
    if index_name is None and (not discovery.chosen or discovery.chosen.endswith(FOREIGN_SUFFIXES)):
        unindexed_files(source, entries)  # absent weights say more than an absent config
    described = discovery.require([index_name] if index_name else []) | config_files(discovery, needs_config)
    texts = read_documents(discovery, described)

    def document(name: str) -> dict[str, Any]:
        if name not in texts:
            described.update(discovery.require([name]))
            texts.update(read_documents(discovery, {name: described[name]}))
        return parse_json_object(described[name].path, texts[name])

    config, modelopt_config = configs_in(list(described), document)
    names, index = weight_files(discovery, config, document)
    seen = {name: file.version for name, file in described.items() if file.visible}
    # An overwrite may have added an index since the folder was listed.
    watched = {CONFIG, MODELOPT_CONFIG, *described, *([] if discovery.chosen else [INDEX])}
    versions = {name: seen.get(name) for name in sorted(watched)} if isinstance(directory, LocalDirectory) else {}
    return Folder(source, directory, config, modelopt_config, names, index, versions)


def weight_files(
    discovery: FileDiscovery, config: Mapping[str, Any], document: Callable[[str], dict[str, Any]]
) -> tuple[list[str], Index | None]:
    """Return the files that transformers would read the model from, and their index if one counts."""
    directory, entries = discovery.directory, discovery.entries
    named = discovery.chosen or _named_by(config, entries)
    if named and not named.endswith(INDEX_SUFFIX):
        return [named], None
    index_name = named or index_among(directory.location, entries)
    if index_name is None:
        return unindexed_files(directory.location, entries), None
    index = read_index(directory.path_of(index_name), document(index_name))
    indexed = sorted(set(index.values()))
    names = indexed if named else indexed_files(index, entries)
    if names != indexed:
        _check_single_file(discovery, index_name, indexed)
    if strays := left_out(entries, [*names, *indexed]):
        warn(
            f"{directory.location}: {listing(strays)} is not in the index, so it is left out. To read such a file, "
            "open it by its own path, or add its tensors to the index.",
            stacklevel=2,
        )
    return names, None if names == [SINGLE_FILE] else index


def _named_by(config: Mapping[str, Any], entries: list[str]) -> str | None:
    """Return the file or index that the config tells transformers to read, if the folder has it."""
    named = config.get(NAMED_WEIGHTS)
    return named if isinstance(named, str) and named in entries else None


def _check_single_file(discovery: FileDiscovery, index_name: str, indexed: list[str]) -> None:
    """Refuse model.safetensors if the files of an index are there too, and may be the newer model."""
    directory = discovery.directory
    if not set(indexed).issubset(discovery.entries) or not directory.has(SINGLE_FILE):
        return
    if not directory.has(index_name):
        raise CheckpointError(
            f"Ranks {discovery.owners[index_name][0]} and {discovery.comm.rank} disagree on the index: the second "
            "has none, and a model.safetensors that the first's does not name. Give every node the same "
            "revision."
        )
    if directory.is_older([SINGLE_FILE], indexed):
        raise CheckpointError(
            f"{directory.location} holds two models: {SINGLE_FILE}, which transformers would load, and the newer "
            f"files of {index_name}. Remove the stale one, or give the path of the file or index that you mean."
        )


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


def _canonical(file: File, text: bytes) -> bytes:
    return json.dumps(parse_json(file.path, text), sort_keys=True).encode()
