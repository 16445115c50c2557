"""Opening a torch.distributed.checkpoint folder as a checkpoint."""

from collections.abc import Mapping

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.dcp_ranks import SavedModel, metadata_names
from shardload.checkpoint.discovery import FileDiscovery
from shardload.checkpoint.find_weights import find_weights
from shardload.checkpoint.given_config import GivenConfig, given_config
from shardload.checkpoint.megatron_folder import MegatronFolder, is_megatron_folder
from shardload.checkpoint.sizes import check_sizes
from shardload.errors import CheckpointError, Problems
from shardload.families.config import ModelConfig
from shardload.formats.registry import method_of, with_quantization
from shardload.ranks.dtensors import unwrapped_name
from shardload.storage.dcp_chunks import DataFiles
from shardload.storage.dcp_files import ChunkedFile, ChunkSlice
from shardload.storage.dcp_metadata import DATA_SUFFIX, MAX_METADATA_BYTES, ChunkedTensor, DcpMetadata, read_metadata
from shardload.storage.fetching import read_whole
from shardload.storage.folder import CONFIG
from shardload.storage.header import StoredTensor
from shardload.storage.jsonfile import beyond_limit, parse_json_object


def is_dcp_folder(discovery: FileDiscovery) -> bool:
    suffixes = {f".{name.rpartition('.')[2]}" for name in discovery.entries}
    return DATA_SUFFIX in suffixes and ".safetensors" not in suffixes and not discovery.chosen


def open_dcp(discovery: FileDiscovery, problems: Problems | None = None) -> Checkpoint:
    """Open a DCP folder, which may be Megatron's. Every rank must call this, and must see all of the folder."""
    location, comm = discovery.directory.location, discovery.comm
    saved = _saved_model(discovery)
    data = DataFiles(discovery.require(saved.file_names()))
    for file in data.files.values():
        if not file.visible:
            raise CheckpointError(f"Rank {comm.rank} cannot see {file.path}. Put a DCP folder where all ranks see it.")
    is_megatrons = isinstance(saved, MegatronFolder)
    config, side_directory = _config_of(discovery, is_megatrons)
    if isinstance(saved, MegatronFolder):
        files = saved.files(data, ModelConfig(config))
    else:
        saved.check_one_save(discovery, data)
        files = _files_of(location, saved.tensors, data)
    del saved  # its records take much memory
    if not any(file.dtype.itemsize == 1 or file.dtype == torch.int32 for file in files.values()):
        # The config is often that of the quantized release that training began with.
        config = with_quantization(config, {})

    tensors = {name: StoredTensor(name, file.dtype, file.shape, file, 0, file.size) for name, file in files.items()}
    weights = find_weights(tensors, config, method_of(config, {}), dict.fromkeys(files, range(comm.size)), comm)
    checkpoint = Checkpoint(
        location, side_directory, config, {}, dict(files), weights, has_own_config=False, must_be_whole=True
    )
    if problems is not None or is_megatrons:
        check_sizes(weights.values(), checkpoint.model_config, problems)
        check_complete(weights.values(), checkpoint.model_config, problems, needs_head=problems is not None)
    return checkpoint


def _saved_model(discovery: FileDiscovery) -> SavedModel | MegatronFolder:
    documents = discovery.require(metadata_names(discovery))
    if (size := sum(document.size for document in documents.values())) > MAX_METADATA_BYTES:
        raise beyond_limit(next(iter(documents.values())).path, f"{size:,} bytes", MAX_METADATA_BYTES)
    texts = discovery.broadcast(documents, read_metadata, str)
    listings = [DcpMetadata(document.path, texts.pop(name)) for name, document in documents.items()]
    if is_megatron_folder(discovery, listings[0]):
        return MegatronFolder(discovery, listings[0])
    return SavedModel(listings)


def _config_of(discovery: FileDiscovery, is_megatrons: bool) -> GivenConfig:
    documents = discovery.find([CONFIG])
    if given := given_config(discovery, has_own=bool(documents)):
        return given
    if documents:
        text = discovery.broadcast(documents, read_whole, str)[CONFIG]
        return GivenConfig(parse_json_object(documents[CONFIG].path, text), discovery.directory)
    kind, wanted = ("Megatron's checkpoint", "Hugging Face config") if is_megatrons else ("a DCP folder", "config")
    raise CheckpointError(
        f"{discovery.directory.location} is {kind}, which has no config. Pass the model's {wanted}, as a dict, a path "
        "or a Hub id: `config`, or --config."
    )


def _files_of(location: str, tensors: Mapping[str, ChunkedTensor], data: DataFiles) -> dict[str, ChunkedFile]:
    files = {}
    for saved_name, tensor in tensors.items():
        name = unwrapped_name(saved_name)
        if name in files:
            raise CheckpointError(f"{location} holds {name} twice, under the names of different training wrappers.")
        slices = [ChunkSlice(chunk, 0, chunk.box) for chunk in tensor.chunks]
        files[name] = ChunkedFile(name, tensor.shape, tensor.dtype, slices, data)
    return files
