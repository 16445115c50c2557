"""The `.metadata` of a torch.distributed.checkpoint folder. It is a pickle, so none of its own code or classes run."""

import io
import pickle
from typing import Any, NamedTuple

import torch

from shardload.boxes import Box, Shape, shape_of, volume
from shardload.errors import CheckpointError, listing
from shardload.storage.directories import is_inside

METADATA, DATA_SUFFIX = ".metadata", ".distcp"
MAX_METADATA_BYTES = 1 << 30
_DCP = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_DCP}.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    f"{_DCP}.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    **dict.fromkeys(("pathlib", "pathlib._local"), ("PosixPath", "WindowsPath", "PurePosixPath")),
}
_MODEL_KEYS = ("model", "module", "model_state_dict", "model_state", "state_dict")


class Chunk(NamedTuple):
    """A box of a tensor, which `torch.save` wrote into a byte range of a file."""

    box: Box
    file: str
    offset: int
    length: int


class ChunkedTensor(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    chunks: list[Chunk]


class _StandIn:
    """Stands in for each of DCP's classes, and only keeps what it is given."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return _StandIn
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return tuple if name == "Size" else vars(torch)[name]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is none of DCP's own classes")


def model_tensors(path: str, data: bytes) -> dict[str, ChunkedTensor]:
    """Return the model's tensors, without any optimizer's, under the names that they have in its state dict."""
    try:
        metadata = _Unpickler(io.BytesIO(data)).load().state
        records = metadata["state_dict_metadata"]
        stored = {key: record.state for key, record in records.items() if hasattr(record, "state")}
        places = {}
        for index, place in metadata["storage_data"].items():
            places[index.state["fqn"], index.state.get("offset")] = place.state
        routes = metadata.get("planner_data") or {}
        keys = _model_keys(path, {key: routes.get(key, (key,)) for key in stored})
        return {name: _tensor(path, key, stored[key], places) for name, key in keys.items()}
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{path} is not the metadata of a DCP folder: {error!r:.200}. Nothing in it was run. Save it again."
        ) from None


def _model_keys(path: str, routes: dict[str, tuple[Any, ...]]) -> dict[str, str]:
    """`routes` has the keys that lead to each tensor in the nested dicts that were saved."""
    dicts: dict[str, dict[str, str]] = {}
    for key, (*outer, name) in routes.items():
        if not any("optim" in str(outer_key) for outer_key in outer):
            dicts.setdefault("/".join(map(str, outer)), {})[str(name)] = key
    models = [route for route, names in dicts.items() if any(name.endswith(".weight") for name in names)]
    named = [route for route in models if route.rpartition("/")[2] in _MODEL_KEYS] or models
    if len(named) != 1:
        found = f"several models: {listing(map(repr, named))}" if named else "no model's weights"
        raise CheckpointError(f"{path} lists {found}. Save one model's state dict, alone or under the key 'model'.")
    names = dicts[named[0]]
    wrapper = "module." if all(name.startswith("module.") for name in names) else ""  # DDP's
    return {name.removeprefix(wrapper): key for name, key in names.items()}


def _tensor(path: str, key: str, stored: dict[str, Any], places: dict[Any, dict[str, Any]]) -> ChunkedTensor:
    dtype = stored["properties"].state[0]
    whole = tuple(map(range, stored["size"]))
    chunks = []
    for record in stored["chunks"]:
        if not all(record.state["sizes"]):
            continue
        offsets, sizes = record.state["offsets"], record.state["sizes"]
        box = tuple(range(start, start + size) for start, size in zip(offsets, sizes, strict=True))
        place = places[key, offsets]
        if place.get("transform_descriptors") or not is_inside(place["relative_path"]):
            raise CheckpointError(f"{path} says that {key} is compressed, or outside its folder. Save it plainly.")
        extent = range(place["offset"], place["offset"] + place["length"])
        chunks.append(Chunk(box, place["relative_path"], extent.start, len(extent)))
    boxes = sorted((chunk.box for chunk in chunks), key=_corner)
    if not isinstance(dtype, torch.dtype) or not _cover_once(boxes, whole):
        raise CheckpointError(
            f"{path} has parts of {key} that overlap or leave gaps. torch saves a strided shard so: gather it, or "
            "redistribute it to plain shards, and save it again."
        )
    return ChunkedTensor(dtype, shape_of(whole), chunks)


def _corner(box: Box) -> list[int]:
    return [run.start for run in box]


def _cover_once(boxes: list[Box], whole: Box) -> bool:
    """Return whether boxes, which are sorted by their corners, cover each element once."""
    reaching: list[Box] = []
    for box in boxes:
        reaching = [earlier for earlier in reaching if not box or earlier[0].stop > box[0].start]
        is_inside_whole = all(run[0] in axis and run[-1] in axis for run, axis in zip(box, whole, strict=True))
        if not is_inside_whole or any(_overlap(earlier, box) for earlier in reaching):
            return False
        reaching.append(box)
    return sum(volume(box) for box in boxes) == volume(whole)


def _overlap(first: Box, second: Box) -> bool:
    return all(run.start < other.stop and other.start < run.stop for run, other in zip(first, second, strict=True))
