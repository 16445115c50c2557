"""Opening a checkpoint: its configs, then the headers of its files, then its weights' shapes.

A load stops at the first problem. `shardload check` passes a `Problems` that collects them, and gets a checkpoint of
the sound weights. A problem that leaves nothing to go on with is raised in both cases.
"""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from typing import Any

from shardload.allow import Allow, allowing
from shardload.checkpoint.adapter_folder import refuse_adapter
from shardload.checkpoint.checkpoint import Checkpoint, check_same_on_all_ranks, version_of
from shardload.checkpoint.copies import compare_copies
from shardload.checkpoint.dcp import is_dcp_folder, open_dcp
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.extra_files import Headers, without_extra_files
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.folder import find_folder
from shardload.checkpoint.given_config import given_config
from shardload.checkpoint.megatron_folder import latest_iteration
from shardload.checkpoint.salvage import Salvage
from shardload.checkpoint.side_settings import with_side_settings
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.collector import collector_paused
from shardload.core.calls import logged, phase
from shardload.errors import CheckpointError, Problems
from shardload.formats.registry import method_of
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.storage.directories import Access, RemoteDirectory
from shardload.storage.files import File
from shardload.storage.folder import CONFIG, INDEX_SUFFIX, Folder
from shardload.storage.header import StoredTensor, check_tensor_count, read_headers
from shardload.storage.header_parser import parse_header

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
            one that torch.distributed.checkpoint or Megatron saved, or a version store.
        group: If given, all of its ranks must call this. They share out the reading, and fail together.
        revision: For a Hub id, a branch, tag or commit. For a store, a version. It is pinned once, for all ranks.
        token: For a Hub id. By default that of `hf auth login`, or HF_TOKEN.
        storage_options: For an address, the arguments of obstore's `from_url`, such as an endpoint and keys.
        cache: For a Hub id, first download the weights into huggingface_hub's cache, once a node.
        config: A dict, a config.json or its folder, or a Hub id, to use in place of the source's own.
        timeout: How long, in seconds, a slow rank is waited for.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    with logged("open_checkpoint", source) as call, call.together(group, timeout) as comm, allowing(allow):
        checkpoint = open_among(comm, source, Access(revision, token, storage_options, cache, config))
        call.outcome = f"found {len(checkpoint.weights):,} weights in {len(checkpoint.files):,} file(s)"
        return checkpoint


def discover_files(comm: Communicator, source: Source, access: Access | None = None) -> Checkpoint | FileDiscovery:
    """Return the files of a source, or the source itself if it is open already. Every rank must call this."""
    is_open = isinstance(source, Checkpoint)
    comm.agree({"whether the source is a path or an open Checkpoint": is_open}, CheckpointError)
    if not isinstance(source, Checkpoint):
        return FileDiscovery(comm, source, access)
    if isinstance(source, LiveCheckpoint) and source.ranks in (1, comm.size):
        source = source.renewed(comm)
    check_same_on_all_ranks(source, comm)
    if access is not None:
        access.check()
        if access.config is not None or access.subfolder:
            raise CheckpointError(f"{source.source} is open already, so `config` and `subfolder` cannot apply.")
        if (version := version_of(source)) and access.revision not in (None, str(version)):
            raise CheckpointError(f"{source.source} is open already, at version {version}. Leave out `revision`.")
        if access.cache and isinstance(source.directory, RemoteDirectory):
            raise CheckpointError(f"{source.source} is open already, so `cache` cannot apply. Pass its Hub id.")
    return source


def open_among(comm: Communicator, source: Source, access: Access | None = None) -> Checkpoint:
    """Do the work of `open_checkpoint` on ranks that are already connected."""
    with phase("opening"):
        return open_discovered(discover_files(comm, source, access))


def open_discovered(found: Checkpoint | FileDiscovery, problems: Problems | None = None) -> Checkpoint:
    """Open a source as it is stored. One that has an adapter is refused."""
    if isinstance(found, Checkpoint):
        return found
    refuse_adapter(found)
    return open_model(found, problems)


def open_model(discovery: FileDiscovery, problems: Problems | None = None) -> Checkpoint:
    """Open the model in a source, whatever lies beside it."""
    with collector_paused():
        discovery = latest_iteration(discovery)
        if is_dcp_folder(discovery):
            return open_dcp(discovery, problems)
        given = given_config(discovery, has_own=CONFIG in discovery.entries or bool(discovery.chosen))
        folder = find_folder(discovery, needs_config=given is None, problems=problems)
        if given is not None:
            folder = dataclasses.replace(folder, config=given.config)
        return read_checkpoint(folder, discovery, problems, has_own_config=given is None)


def read_checkpoint(
    folder: Folder, discovery: FileDiscovery, problems: Problems | None = None, has_own_config: bool = True
) -> Checkpoint:
    """Read a folder's headers and shapes. Every rank must call this, and gets the same weights."""
    comm = discovery.comm
    method = (problems or Problems()).attempt(method_of, folder.config, folder.modelopt_config)
    if problems is None:
        files, headers = _read_headers(discovery, folder.source, folder.names)
    else:
        files, headers = _read_sound_headers(discovery, folder.names, problems)
    salvage = None if problems is None else Salvage(folder, headers, problems)
    if folder.index is None:
        headers = without_extra_files(folder.source, headers)
    files = {name: files[name] for name in headers}
    tensors: Mapping[str, StoredTensor] = (salvage.folder if salvage else folder).tensors(headers)

    if folder.config_problem:
        raise CheckpointError(folder.config_problem)
    config = with_side_settings(discovery, folder.config, tensors)
    if method is None or config is not folder.config:
        method = method_of(config, folder.modelopt_config)
    if salvage:
        tensors = salvage.intact(tensors)
    weights = find_weights(tensors, config, method, discovery.owners, comm, problems)
    compare_copies(comm, files, weights)
    checkpoint = Checkpoint(
        folder.source,
        folder.directory,
        config,
        folder.modelopt_config,
        files,
        weights,
        has_own_config=has_own_config,
        is_stored=True,
        must_be_whole=discovery.chosen is None or discovery.chosen.endswith(INDEX_SUFFIX),
        is_salvaged=salvage is not None,
    )
    if salvage:
        salvage.check_whole(weights, checkpoint.model_config)
    return checkpoint


def _read_headers(discovery: FileDiscovery, source: str, names: list[str]) -> tuple[dict[str, File], Headers]:
    """Return the files, and the tensors of each. One rank reads each header, and all parse it."""
    files = discovery.require(names)
    texts = discovery.broadcast(
        files, lambda own: read_headers(own, discovery.comm.check), lambda name: f"the header of {name}"
    )
    check_tensor_count(source, texts.values())
    headers = {}
    for name, file in files.items():
        text = texts.pop(name)  # so that it is freed once it is parsed
        file.header_crc = zlib.crc32(text)
        headers[name] = parse_header(file, text)
    return files, headers


def _read_sound_headers(
    discovery: FileDiscovery, names: list[str], problems: Problems
) -> tuple[dict[str, File], Headers]:
    """Read the headers one at a time, and leave out the files that have a problem."""
    files, headers = {}, {}
    for name in names:
        if read := problems.attempt(_read_headers, discovery, discovery.directory.path_of(name), [name]):
            file_by_name, header_by_name = read
            files[name], headers[name] = file_by_name[name], header_by_name[name]
    return files, headers
