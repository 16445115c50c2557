"""Opening a folder that Megatron saved, under Hugging Face's names and shapes."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from shardload.boxes import Box, Shape, is_covered_once, shape_of
from shardload.checkpoint.discovery import FileDiscovery
from shardload.errors import CheckpointError, listing
from shardload.families.config import FLOAT_DTYPES, ModelConfig
from shardload.megatron.arguments import (
    COMMON_FILE,
    COMMON_KEY,
    MAX_ARGUMENTS_BYTES,
    RUN_CONFIG,
    pickled_settings,
    with_run_config,
)
from shardload.megatron.key_map import KeyMap, RowsPlace
from shardload.megatron.keys import first_megatron_name, is_weights_key
from shardload.storage.dcp_chunks import DataFiles
from shardload.storage.dcp_files import ChunkedFile, ChunkSlice
from shardload.storage.dcp_metadata import Chunk, ChunkedTensor, DcpMetadata
from shardload.storage.fetching import read_whole
from shardload.storage.files import File
from shardload.storage.jsonfile import beyond_limit, parse_json_object

_LATEST, _DESCRIPTION = "latest_checkpointed_iteration.txt", "metadata.json"
_SAVE_AGAIN = "Load it in Megatron, and save it with --ckpt-format torch_dist."


def latest_iteration(discovery: FileDiscovery) -> FileDiscovery:
    """Return the folder that a parent names as its latest. Any other is returned as it is. All ranks must call this."""
    if any(name.endswith((".safetensors", ".distcp")) for name in discovery.entries):
        return discovery
    if _LATEST in discovery.entries:
        ((path, text),) = _read(discovery, [_LATEST]).values()
        latest = text.decode("utf-8-sig", errors="replace").strip()
        if latest != "release" and not (latest.isascii() and latest.isdigit() and len(latest) < 20):
            raise CheckpointError(f"{path} should have a number or 'release', not {latest[:40]!r}. Fix it.")
        discovery = discovery.subfolder(latest if latest == "release" else f"iter_{int(latest):07}")
        if not discovery.entries:
            raise CheckpointError(
                f"{path} names {discovery.directory.location}, which is missing. Give the folder that has the .distcp "
                "files. Some trainers have other names for it, such as global_step_10/actor/dist_ckpt."
            )
    if any(name.startswith("mp_rank_") for name in discovery.entries):
        raise CheckpointError(
            f"{discovery.directory.location} is in Megatron's older format `torch`, which is pickled. {_SAVE_AGAIN}"
        )
    return discovery


def is_megatron_folder(discovery: FileDiscovery, metadata: DcpMetadata) -> bool:
    """Return whether Megatron saved a DCP folder. Raise if it did so in another format, or has not finished."""
    location, backend = discovery.directory.location, None
    for path, text in _read(discovery, [_DESCRIPTION]).values():
        backend = parse_json_object(path, text).get("sharded_backend")
    if backend == "torch_dist":
        return True
    if backend is not None:
        raise CheckpointError(f"{location} is in Megatron's format {backend!r}, which is not read. {_SAVE_AGAIN}")
    if name := first_megatron_name(metadata.routes):
        raise CheckpointError(
            f"{location} has Megatron's {name}, but no {_DESCRIPTION} that says torch_dist. Megatron writes that last, "
            f"so wait for the save, or copy the folder again. If it is in the format fsdp_dtensor: {_SAVE_AGAIN}"
        )
    return False


class MegatronFolder:
    """The model in a `torch_dist` folder. Every rank must create it, and call `files`."""

    def __init__(self, discovery: FileDiscovery, metadata: DcpMetadata) -> None:
        self._discovery, self._location = discovery, discovery.directory.location
        self._tensors = {key: metadata.tensor(key) for key in metadata.routes if is_weights_key(key)}
        self._common = metadata.tensor(COMMON_KEY).chunks if metadata.has_object(COMMON_KEY) else []

    def file_names(self) -> list[str]:
        chunks = [chunk for tensor in self._tensors.values() for chunk in tensor.chunks]
        return sorted({chunk.file for chunk in (*chunks, *self._common)})

    def files(self, data: DataFiles, model: ModelConfig) -> dict[str, ChunkedFile]:
        """Return a file for each of Hugging Face's weights."""
        settings = self._settings(data)
        key_map = KeyMap(self._location, model, {key: tensor.shape for key, tensor in self._tensors.items()}, settings)
        key_map.check_config()
        slices: dict[str, list[ChunkSlice]] = {}
        forms: dict[str, tuple[Shape, torch.dtype, int]] = {}
        keys: dict[str, dict[str, None]] = {}
        for key, tensor in self._tensors.items():
            self._check_dtype(key, tensor)
            for chunk in tensor.chunks:
                for rows in key_map.places(key, chunk.box):
                    if not rows.name:
                        continue
                    form = rows.shape, tensor.dtype, rows.added
                    keys.setdefault(rows.name, {})[key] = None
                    if forms.setdefault(rows.name, form) != form:
                        raise self._misfit(rows.name, keys, "differ in shape or dtype")
                    slices.setdefault(rows.name, []).append(_chunk_slice(chunk, rows))
        files, sound = {}, set[tuple[Shape, tuple[Box, ...]]]()
        for name, (shape, dtype, added) in forms.items():
            cover = shape, tuple([chunk_slice.place for chunk_slice in slices[name]])
            if cover not in sound and not is_covered_once(*cover):
                raise self._misfit(name, keys, "overlap or leave gaps")
            sound.add(cover)
            files[name] = ChunkedFile(name, shape, dtype, slices.pop(name), data, added)
        return files

    def _settings(self, data: DataFiles) -> dict[str, Any]:
        documents = _read(self._discovery, [COMMON_FILE, RUN_CONFIG])
        settings = pickled_settings(*documents[COMMON_FILE]) if COMMON_FILE in documents else {}
        for chunk in self._common:
            stored = data.bytes_of(chunk)
            settings |= pickled_settings(f"{COMMON_KEY} in {stored.path}", *_read_bounded([stored]))
        return with_run_config(settings, *documents[RUN_CONFIG]) if RUN_CONFIG in documents else settings

    def _check_dtype(self, key: str, tensor: ChunkedTensor) -> None:
        if tensor.dtype not in FLOAT_DTYPES.values():
            raise CheckpointError(
                f"{self._location} has {key} as {tensor.dtype}, and only 16-bit and wider floats are read. Save the "
                "model with its weights decoded."
            )

    def _misfit(self, name: str, keys: Mapping[str, Mapping[str, None]], fault: str) -> CheckpointError:
        return CheckpointError(
            f"{self._location} makes {name} of parts of {listing(keys[name], 3)} that {fault}. Check that the config "
            "is this model's, and that every rank finished the save."
        )


def _chunk_slice(chunk: Chunk, rows: RowsPlace) -> ChunkSlice:
    shape, start = shape_of(chunk.box), 0
    for axis, index in enumerate((*rows.matrix, rows.rows.start)):
        start += index * math.prod(shape[axis + 1 :])
    return ChunkSlice(chunk, start, rows.place, rows.is_transposed)


def _read(discovery: FileDiscovery, names: list[str]) -> dict[str, tuple[str, bytes]]:
    """Return the path and the bytes of each of the files that exists."""
    files = discovery.find(names)
    contents = discovery.broadcast(files, _read_bounded, str)
    return {name: (file.path, contents[name]) for name, file in files.items()}


def _read_bounded(files: list[File]) -> list[bytes]:
    for file in files:
        if file.size > MAX_ARGUMENTS_BYTES:
            raise beyond_limit(file.path, f"{file.size:,} bytes", MAX_ARGUMENTS_BYTES)
    return read_whole(files)
