"""Opening a torch.distributed.checkpoint folder as a checkpoint."""

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.dcp_ranks import SavedModel, metadata_names
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.given_config import given_config
from shardload.checkpoint.sizes import check_sizes
from shardload.errors import CheckpointError, Problems
from shardload.formats.registry import method_of
from shardload.ranks.dtensors import unwrapped_name
from shardload.storage.dcp_files import ChunkedFile, DataFiles
from shardload.storage.dcp_metadata import DATA_SUFFIX, MAX_METADATA_BYTES, DcpMetadata
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.folder import CONFIG
from shardload.storage.header import StoredTensor
from shardload.storage.jsonfile import beyond_limit, parse_json_object

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def is_dcp_folder(discovery: FileDiscovery) -> bool:
    suffixes = {f".{name.rpartition('.')[2]}" for name in discovery.entries}
    return DATA_SUFFIX in suffixes and ".safetensors" not in suffixes and not discovery.chosen


def open_dcp(discovery: FileDiscovery, problems: Problems | None = None) -> Checkpoint:
    """Open a DCP folder. Every rank must call this, and must see all of the folder."""
    location, comm = discovery.directory.location, discovery.comm
    names = metadata_names(discovery)
    documents = discovery.require(names) | discovery.find([CONFIG])
    if (size := sum(document.size for document in documents.values())) > MAX_METADATA_BYTES:
        raise beyond_limit(documents[names[0]].path, f"{size:,} bytes", MAX_METADATA_BYTES)
    texts = discovery.broadcast(documents, _read_whole, str)
    saved = SavedModel([DcpMetadata(documents[name].path, texts[name]) for name in names])
    data = DataFiles(discovery.require(saved.file_names()))
    for file in data.files.values():
        if not file.visible:
            raise CheckpointError(f"Rank {comm.rank} cannot see {file.path}. Put a DCP folder where all ranks see it.")
    saved.check_one_save(discovery, data)

    if given := given_config(discovery, has_own=CONFIG in texts):
        config, side_directory = given
    elif CONFIG in texts:
        config, side_directory = parse_json_object(documents[CONFIG].path, texts[CONFIG]), discovery.directory
    else:
        raise CheckpointError(
            f"{location} is a DCP folder, which has no config. Pass the model's, as a dict or a path: "
            "`config`, or --config."
        )
    has_codes = any(tensor.dtype.itemsize == 1 or tensor.dtype == torch.int32 for tensor in saved.tensors.values())
    if not has_codes:
        # The config is often that of the quantized release that training began with.
        config = {key: setting for key, setting in config.items() if key not in _QUANTIZATION_KEYS}

    files: dict[str, File] = {}
    tensors = {}
    for saved_name, tensor in saved.tensors.items():
        name = unwrapped_name(saved_name)
        if name in files:
            raise CheckpointError(f"{location} holds {name} twice, under the names of different training wrappers.")
        files[name] = ChunkedFile(name, tensor, data)
        tensors[name] = StoredTensor(name, tensor.dtype, tensor.shape, files[name], 0, files[name].size)
    weights = find_weights(tensors, config, method_of(config, {}), dict.fromkeys(files, range(comm.size)), comm)
    checkpoint = Checkpoint(
        location, side_directory, config, {}, files, weights, has_own_config=False, must_be_whole=True
    )
    if problems is not None:
        check_sizes(weights.values(), checkpoint.model_config, problems)
        check_complete(weights.values(), checkpoint.model_config, problems)
    return checkpoint


def _read_whole(files: list[File]) -> list[bytes]:
    return read_ranges((file, 0, file.size) for file in files)
