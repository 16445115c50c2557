"""Opening a checkpoint: its configs, then the headers of its files, then its weights' shapes."""

import dataclasses
import json
import os
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.dcp import is_dcp_folder, open_dcp
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.given_config import given_config
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.checkpoint.weights import find_weights
from shardload.core.memory import collector_paused
from shardload.errors import CheckpointError
from shardload.formats.registry import method_of
from shardload.ranks.communicator import Communicator, Group, Timeout, together
from shardload.storage.directories import FOREIGN_SUFFIXES, SNAPSHOT_MANIFEST, Access, LocalDirectory, RemoteDirectory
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
from shardload.storage.header import check_tensor_count, parse_header, read_headers
from shardload.storage.jsonfile import json_range, parse_json, parse_json_object

Source = str | os.PathLike[str] | Checkpoint


def open_checkpoint(
    source: Source,
    *,
    group: Group = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: bool = False,
    config: Any = None,
    timeout: Timeout = None,
) -> Checkpoint:
    """Open a checkpoint, reading its configs, headers and shapes, and no whole weight.

    Args:
        source: A folder, an index, a safetensors file, a Hub id, or an s3:// or https:// address. The folder may be
            one that torch.distributed.checkpoint saved.
        group: If given, all of its ranks must call this. They share out the reading, and fail together.
        revision: For a Hub id, a branch, tag or commit. It is pinned once, for all ranks.
        token: For a Hub id. By default that of `hf auth login`, or HF_TOKEN.
        storage_options: For an address, the arguments of obstore's `from_url`, such as an endpoint and keys.
        cache: For a Hub id, first download the weights into huggingface_hub's cache, once a node.
        config: A dict, or the path of a config.json or its folder, to use in place of the source's own.
        timeout: How long, in seconds, a slow rank is waited for.
    """
    with together(group, timeout) as comm:
        return open_among(comm, source, Access(revision, token, storage_options, cache, config))


def discover_files(comm: Communicator, source: Source, access: Access | None = None) -> Checkpoint | FileDiscovery:
    is_open = isinstance(source, Checkpoint)
    comm.agree({"whether the source is a path or an open Checkpoint": is_open}, CheckpointError)
    if not isinstance(source, Checkpoint):
        return FileDiscovery(comm, source, access)
    if isinstance(source, LiveCheckpoint) and source.ranks in (1, comm.size):
        source.gather_adapters()
    if access is not None:
        access.check()
        if access.config is not None or access.subfolder:
            raise CheckpointError(f"{source.source} is open already, so `config` and `subfolder` cannot apply.")
        if access.cache and isinstance(source.directory, RemoteDirectory):
            raise CheckpointError(f"{source.source} is open already, so `cache` cannot apply. Pass its Hub id.")
    return source


def open_discovered(found: Checkpoint | FileDiscovery) -> Checkpoint:
    with collector_paused():
        if isinstance(found, Checkpoint):
            return found
        if is_dcp_folder(found):
            return open_dcp(found)
        if (given := given_config(found, has_own=CONFIG in found.entries or bool(found.chosen))) is None:
            return read_checkpoint(find_folder(found), found)
        checkpoint = read_checkpoint(
            dataclasses.replace(find_folder(found, needs_config=False), config=given[0]), found
        )
        checkpoint._has_own_config = False
        return checkpoint


def open_among(comm: Communicator, source: Source, access: Access | None = None) -> Checkpoint:
    return open_discovered(discover_files(comm, source, access))


def read_checkpoint(folder: Folder, discovery: FileDiscovery) -> Checkpoint:
    """Read a folder's headers and shapes. Every rank must call this, and gets the same weights."""
    comm, method = discovery.comm, method_of(folder.config, folder.modelopt_config)
    files = discovery.require(folder.names)
    headers = discovery.broadcast(
        files, lambda own: read_headers(own, comm.check), lambda name: f"the header of {name}"
    )
    for name, header in headers.items():
        files[name].header_crc = zlib.crc32(header)
    check_tensor_count(folder.source, headers.values())
    tensors = folder.tensors({name: parse_header(file, headers.pop(name)) for name, file in files.items()})
    weights = find_weights(tensors, folder.config, method, discovery.owners, comm)
    return Checkpoint(folder.source, folder.directory, folder.config, folder.modelopt_config, files, weights)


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
