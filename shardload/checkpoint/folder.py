"""Finding a source's configs, its index, and the files that hold its tensors."""

import json
from collections.abc import Mapping
from typing import Any

from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError, Problems, listing, warn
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


class _Documents:
    """The JSON files of a source that have been read. Every rank must call each method."""

    def __init__(self, discovery: FileDiscovery) -> None:
        self._discovery = discovery
        self._texts: dict[str, bytes] = {}
        self.files: dict[str, File] = {}

    def read(self, files: dict[str, File]) -> None:
        self._texts |= read_documents(self._discovery, files)
        self.files |= files

    def text(self, name: str) -> bytes:
        if name not in self.files:
            self.read(self._discovery.require([name]))
        return self._texts[name]

    def parse(self, name: str) -> dict[str, Any]:
        text = self.text(name)
        return parse_json_object(self.files[name].path, text)


def find_folder(discovery: FileDiscovery, needs_config: bool = True, problems: Problems | None = None) -> Folder:
    """Read the configs and the index of a folder, an index file, or one safetensors file.

    If `problems` collects them, the result says what could not be read.
    """
    directory, entries = discovery.directory, discovery.entries
    source = directory.path_of(discovery.chosen) if discovery.chosen else directory.location
    if discovery.is_snapshot and not holds_model(entries):
        raise CheckpointError(f"{source} is a snapshot of per-rank shards, which only load_shard reads.")
    documents = _Documents(discovery)
    # A load reads the index in one round with the configs. Otherwise a fault in one must not hide the other's.
    index_file = _usual_index(discovery, source) if problems is None else {}
    config_problem = None
    try:
        config_files = _config_files(discovery, needs_config)
        if problems is not None and not needs_config:  # the caller's config is checked in their place
            config_files = {name: file for name, file in config_files.items() if name not in (CONFIG, PARAMS)}
        documents.read(index_file | config_files)
        config, modelopt_config = _parse_configs(documents)
    except CheckpointError as error:
        if problems is None:
            raise
        config, modelopt_config, config_problem = {}, {}, str(error)
        problems.found.append(config_problem)
    file_list = (problems or Problems()).attempt(_weight_files, discovery, config, documents)
    names, index = file_list or ([name for name in entries if name.endswith(".safetensors")], None)
    versions = _versions(discovery, documents.files) if problems is None else {}  # an unread file has none
    return Folder(source, directory, config, modelopt_config, names, index, versions, config_problem, bool(file_list))


def _usual_index(discovery: FileDiscovery, source: str) -> dict[str, File]:
    """Return the index, if there is one. Absent weights are refused here, since they say more than an absent config."""
    index_name = index_among(source, discovery.entries)
    if index_name is None and (not discovery.chosen or discovery.chosen.endswith(FOREIGN_SUFFIXES)):
        unindexed_files(source, discovery.entries)
    return discovery.require([index_name] if index_name else [])


def _versions(discovery: FileDiscovery, documents: Mapping[str, File]) -> dict[str, str | None]:
    """Return the versions of the documents that an overwrite of a local folder could change, or add."""
    if not isinstance(discovery.directory, LocalDirectory):
        return {}
    watched = {CONFIG, MODELOPT_CONFIG, *documents}
    if not discovery.chosen:
        watched.add(INDEX)
    seen = {name: file.version for name, file in documents.items() if file.visible}
    return {name: seen.get(name) for name in sorted(watched)}


def _weight_files(
    discovery: FileDiscovery, config: Mapping[str, Any], documents: _Documents
) -> tuple[list[str], Index | None]:
    """Return the files that transformers would read the model from, and their index if one counts."""
    directory, entries = discovery.directory, discovery.entries
    named = discovery.chosen or _named_by(config, entries)
    if named and not named.endswith(INDEX_SUFFIX):
        return [named], None
    index_name = named or index_among(directory.location, entries)
    if index_name is None:
        return unindexed_files(directory.location, entries), None
    index, indexed = read_index(directory.path_of(index_name), documents.text(index_name))
    names = indexed if named else indexed_files(indexed, entries)
    if names != indexed:
        _check_single_file(discovery, index_name, indexed)
    if unread := left_out(entries, [*names, *indexed]):
        warn(
            f"{directory.location}: {listing(unread)} is not in the index, so it is left out, though an export takes a "
            "file of prediction layers along. To read such a file, open it by its own path, or add its tensors to the "
            "index.",
            stacklevel=2,
        )
    if names == [SINGLE_FILE]:
        return names, None
    return names, index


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


def _config_files(discovery: FileDiscovery, needs_config: bool) -> dict[str, File]:
    """Return the files that describe the weights. params.json counts only for Mistral's own, or if it is alone."""
    found = discovery.find(ALL_CONFIGS)
    weights = [name for name in one_copy(discovery.entries) if ".safetensors" in name]
    if CONFIG in found and not any(name.startswith(CONSOLIDATED) for name in weights):
        found.pop(PARAMS, None)
    is_missing = needs_config and not discovery.chosen and found.keys().isdisjoint((CONFIG, PARAMS))
    return found | discovery.require([CONFIG] if is_missing else [])


def _parse_configs(documents: _Documents) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config, and hf_quant_config.json. One that is absent is empty."""
    config = documents.parse(PARAMS) if PARAMS in documents.files else {}
    modelopt_config = documents.parse(MODELOPT_CONFIG) if MODELOPT_CONFIG in documents.files else {}
    is_mistrals = "dim" in config
    if not is_mistrals and CONFIG in documents.files:
        config = documents.parse(CONFIG)
    return config, modelopt_config


def _canonical(file: File, text: bytes) -> bytes:
    return json.dumps(parse_json(file.path, text), sort_keys=True).encode()
