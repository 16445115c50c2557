"""Opening a checkpoint: its configs, then the headers of its files, then its weights' shapes."""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from typing import Any

from shardload.allow import Allow, allowing
from shardload.checkpoint.adapter_folder import refuse_adapter
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.copies import compare_copies
from shardload.checkpoint.dcp import is_dcp_folder, open_dcp
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.extra_files import Headers, without_extra_files
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.folder import find_folder
from shardload.checkpoint.given_config import given_config
from shardload.checkpoint.side_settings import with_side_settings
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.core.calls import logged, phase
from shardload.core.memory import collector_paused
from shardload.errors import CheckpointError
from shardload.formats.registry import method_of
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.storage.directories import Access, RemoteDirectory
from shardload.storage.folder import (
    CONFIG,
    INDEX_SUFFIX,
    Folder,
)
from shardload.storage.header import check_tensor_count, parse_header, read_headers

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
    allow: Allow = (),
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
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    with logged("open_checkpoint", source) as call, call.together(group, timeout) as comm, allowing(allow):
        checkpoint = open_among(comm, source, Access(revision, token, storage_options, cache, config))
        call.outcome = f"found {len(checkpoint.weights):,} weights in {len(checkpoint.files):,} file(s)"
        return checkpoint


def discover_files(comm: Communicator, source: Source, access: Access | None = None) -> Checkpoint | FileDiscovery:
    is_open = isinstance(source, Checkpoint)
    comm.agree({"whether the source is a path or an open Checkpoint": is_open}, CheckpointError)
    if not isinstance(source, Checkpoint):
        return FileDiscovery(comm, source, access)
    if isinstance(source, LiveCheckpoint) and source.ranks in (1, comm.size):
        source = source.renewed(comm)
    source._compare_copies(comm)
    if access is not None:
        access.check()
        if access.config is not None or access.subfolder:
            raise CheckpointError(f"{source.source} is open already, so `config` and `subfolder` cannot apply.")
        if access.cache and isinstance(source.directory, RemoteDirectory):
            raise CheckpointError(f"{source.source} is open already, so `cache` cannot apply. Pass its Hub id.")
    return source


def open_discovered(found: Checkpoint | FileDiscovery) -> Checkpoint:
    """Open a source as it is stored. One that has an adapter is refused."""
    if isinstance(found, Checkpoint):
        return found
    refuse_adapter(found)
    return open_model(found)


def open_model(found: FileDiscovery) -> Checkpoint:
    """Open the model in a source, whatever lies beside it."""
    with collector_paused():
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
    with phase("opening"):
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
    parsed: Headers = {name: parse_header(file, headers.pop(name)) for name, file in files.items()}
    if folder.index is None:
        parsed = without_extra_files(folder.source, parsed)
    files, tensors = {name: files[name] for name in parsed}, folder.tensors(parsed)
    if (config := with_side_settings(discovery, folder.config, tensors)) is not folder.config:
        method = method_of(config, folder.modelopt_config)
    weights = find_weights(tensors, config, method, discovery.owners, comm)
    compare_copies(comm, files, weights.values())
    checkpoint = Checkpoint(folder.source, folder.directory, config, folder.modelopt_config, files, weights)
    checkpoint._is_stored = True
    checkpoint._is_whole = discovery.chosen is None or discovery.chosen.endswith(INDEX_SUFFIX)
    return checkpoint
