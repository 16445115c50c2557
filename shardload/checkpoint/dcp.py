"""Opening a torch.distributed.checkpoint folder as a checkpoint."""

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.given_config import given_config
from shardload.errors import CheckpointError
from shardload.formats.registry import method_of
from shardload.ranks.dtensors import unwrapped_name
from shardload.storage.dcp_files import ChunkedFile
from shardload.storage.dcp_metadata import DATA_SUFFIX, MAX_METADATA_BYTES, METADATA, model_tensors
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import CONFIG
from shardload.storage.header import StoredTensor
from shardload.storage.jsonfile import beyond_limit, parse_json_object


def is_dcp_folder(discovery: FileDiscovery) -> bool:
    suffixes = {f".{name.rpartition('.')[2]}" for name in discovery.entries}
    return DATA_SUFFIX in suffixes and ".safetensors" not in suffixes and not discovery.chosen


def open_dcp(discovery: FileDiscovery) -> Checkpoint:
    """Every rank must call this, and must see all of the folder."""
    directory, comm = discovery.directory, discovery.comm
    described = discovery.require([METADATA]) | discovery.find([CONFIG])
    for file in described.values():
        if file.size > MAX_METADATA_BYTES:
            raise beyond_limit(file.path, f"{file.size:,} bytes", MAX_METADATA_BYTES)
    texts = discovery.broadcast(described, lambda files: read_ranges((x, 0, x.size) for x in files), str)
    chunked = model_tensors(described[METADATA].path, texts[METADATA])
    data = discovery.require(sorted({chunk.file for each in chunked.values() for chunk in each.chunks}))
    for file in (each for each in data.values() if not each.visible):
        raise CheckpointError(f"Rank {comm.rank} cannot see {file.path}. Put a DCP folder where all ranks see it.")
    config, side_files = given_config(discovery, has_own=CONFIG in texts) or (None, directory)
    if config is None and CONFIG not in texts:
        raise CheckpointError(
            f"{directory.location} is a DCP folder, which has no config. Pass the model's, as a dict or a path: "
            "`config`, or --config."
        )
    config = parse_json_object(described[CONFIG].path, texts[CONFIG]) if config is None else config
    if not any(each.dtype.itemsize == 1 or each.dtype == torch.int32 for each in chunked.values()):
        # The config is often that of the quantized release that training began with.
        config = {key: each for key, each in config.items() if key not in ("quantization_config", "compression_config")}
    files: dict[str, File] = {
        unwrapped_name(x): ChunkedFile(unwrapped_name(x), each, data) for x, each in chunked.items()
    }
    tensors = {
        name: StoredTensor(name, each.dtype, each.shape, file, 0, file.size)
        for (name, file), each in zip(files.items(), chunked.values(), strict=True)
    }
    weights = find_weights(tensors, config, method_of(config, {}), dict.fromkeys(files, range(comm.size)), comm)
    checkpoint = Checkpoint(directory.location, side_files, config, {}, files, weights)
    checkpoint._has_own_config, checkpoint._is_whole = False, True
    return checkpoint
