"""The `.metadata` of a torch.distributed.checkpoint folder. It is a pickle, so none of its own code or classes run."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

import torch

from shardload.boxes import Box, Shape, shape_of, volume
from shardload.errors import CheckpointError, listing
from shardload.storage.directories import is_inside
from shardload.storage.fetching import read_whole
from shardload.storage.files import File

METADATA, DATA_SUFFIX = ".metadata", ".distcp"
MAX_METADATA_BYTES = 1 << 30
_DCP = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_DCP}.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    f"{_DCP}.filesystem": ("_StorageInfo", "_StoragePrefix"),
    f"{_DCP}.planner": ("SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"),
    "megatron.core.dist_checkpointing.strategies.torch": ("MCoreMetadata", "MCoreSavePlan"),
    "torch.serialization": ("_get_layout",),
    **dict.fromkeys(("pathlib", "pathlib._local"), ("PosixPath", "WindowsPath", "PurePosixPath")),
}
_MODEL_KEYS = ("model", "module", "model_state_dict", "model_state", "state_dict")
_COUNTERS = ("step", "global_step")
_PLANS_KEY = pickle.SHORT_BINUNICODE + b"\x0fall_local_plans"
_FRAME_BYTES = 1 << 17  # no frame of a pickle is longer


class ChunkForm(Enum):
    """What lies at a chunk's offset."""

    TORCH_SAVE = "a zip archive of the chunk alone"
    SAFETENSORS = "a safetensors file with all tensors from there on"
    BYTES = "the chunk's bytes"


class Chunk(NamedTuple):
    """A box of the tensor that was saved as `key`, and its place in a file."""

    key: str
    box: Box
    form: ChunkForm
    file: str
    offset: int
    length: int


class ChunkedTensor(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    chunks: list[Chunk]


class _StandIn:
    """Stands in for one of DCP's classes, and only keeps what it is given."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _SlimRecord:
    """Stands in for a class of which there is one for each chunk. It keeps only its slots, to save memory."""

    __slots__: tuple[str, ...] = ()

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in self.__slots__:
            setattr(self, name, state.get(name))
        state.clear()  # the unpickler holds on to it


_SLIM_RECORDS = {
    name: type(name, (_SlimRecord,), {"__slots__": kept})
    for name, kept in {
        "ChunkStorageMetadata": ("offsets", "sizes"),
        "MetadataIndex": ("fqn", "offset"),
        "_StorageInfo": ("relative_path", "offset", "length", "transform_descriptors"),
    }.items()
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return _SLIM_RECORDS.get(name, _StandIn)
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return tuple if name == "Size" else vars(torch)[name]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is none of DCP's own classes")


def read_metadata(files: list[File]) -> list[bytes]:
    return [_without_plans(data) for data in read_whole(files)]


def _without_plans(data: bytes) -> bytes:
    """End a pickle before the ranks' plans, which megatron-core 0.16 adds last. They would double its memory."""
    start = data.find(_PLANS_KEY)
    if start < 0:
        return data
    ending = pickle.SETITEMS + pickle.BUILD + pickle.STOP
    return data[:start] + ending.ljust(_FRAME_BYTES)


class DcpMetadata:
    """What one metadata file lists: all that was saved, or with `use_collectives=False` what one rank saved."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        with self._parsing():
            metadata = _Unpickler(io.BytesIO(data)).load().state
            records = metadata["state_dict_metadata"]
            self._tensors = {key: record.state for key, record in records.items() if hasattr(record, "state")}
            self._places = {(index.fqn, index.offset): place for index, place in metadata["storage_data"].items()}
            routes = metadata.get("planner_data") or {}
            self.routes: dict[str, tuple[Any, ...]] = {key: tuple(routes.get(key, (key,))) for key in self._tensors}
            """The keys that lead to each tensor in the nested dicts that were saved."""
            self.counters: list[str] = [key for key in records if key.rpartition(".")[2] in _COUNTERS]
            """The keys of the trainer's and the optimizer's counts of steps."""

    def tensor(self, key: str) -> ChunkedTensor:
        """Return the chunks that this file lists of a tensor. A pickled object passes for a vector of its bytes."""
        with self._parsing():
            if key not in self._tensors:
                whole = (range(self._places[key, None].length),)
                return ChunkedTensor(torch.uint8, shape_of(whole), [self._chunk(key, None, whole, ChunkForm.BYTES)])
            stored = self._tensors[key]
            dtype = stored["properties"].state[0]
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"{key} has no dtype")
            chunks = []
            for record in stored["chunks"]:
                offsets, sizes = record.offsets, record.sizes
                if not all(sizes):
                    continue
                box = tuple(range(start, start + size) for start, size in zip(offsets, sizes, strict=True))
                if len(box) != len(stored["size"]):
                    raise ValueError(f"a part of {key} has other axes")
                is_bare = self._places[key, offsets].length == volume(box) * dtype.itemsize
                chunks.append(
                    self._chunk(key, offsets, box, ChunkForm.SAFETENSORS if is_bare else ChunkForm.TORCH_SAVE)
                )
            return ChunkedTensor(dtype, shape_of(tuple(map(range, stored["size"]))), chunks)

    def has_object(self, key: str) -> bool:
        return (key, None) in self._places

    def _chunk(self, key: str, offsets: Shape | None, box: Box, form: ChunkForm) -> Chunk:
        place = self._places[key, offsets]
        if extensions := place.transform_descriptors:
            raise CheckpointError(
                f"{self.path} says that {key} was written through {listing(extensions)}, which shardload cannot undo. "
                "Save it again without FileSystemWriter's `_extensions`."
            )
        if not is_inside(place.relative_path):
            raise CheckpointError(f"{self.path} says that {key} is outside its folder. Save it again.")
        extent = range(place.offset, place.offset + place.length)
        return Chunk(key, box, form, place.relative_path, extent.start, len(extent))

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"{self.path} is not the metadata of a DCP folder: {error!r:.200}. Nothing in it was run. "
                "Save it again."
            ) from None


def model_keys(path: str, routes: dict[str, tuple[Any, ...]]) -> dict[str, str]:
    """Return the keys of the model's tensors, without any optimizer's, by their names in its state dict."""
    dicts: dict[str, dict[str, str]] = {}
    for key, route in routes.items():
        *outer, name = route or (key,)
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
