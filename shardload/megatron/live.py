"""A live Megatron model as slices of Hugging Face's weights. Each is a view of a parameter, so nothing is copied."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from shardload.boxes import as_region
from shardload.core.destinations import span_of
from shardload.errors import LayoutError, listing
from shardload.families.config import FLOAT_DTYPES, ModelConfig
from shardload.megatron.key_map import KeyMap
from shardload.megatron.owners import TensorOwners
from shardload.megatron.settings import settings_in
from shardload.megatron.sharded import built, chunks_of, settings_of, sharded_entries
from shardload.ranks.dtensors import local_of, local_tensor, unwrapped_name
from shardload.ranks.local_slices import LocalSlice, SlicedState, SliceView

_WHERE = "The Megatron model"


class MegatronModel:
    """This rank's part of a model, of its chunks or of its sharded state dict. Every rank must create one."""

    def __init__(self, state: object, model: ModelConfig) -> None:
        entries = sharded_entries(state)
        chunks = chunks_of(state)
        modules = [chunk for chunk in chunks if isinstance(chunk, nn.Module)]
        in_modules = _tensors_of(modules)
        self._modules = modules if in_modules else []
        self.tensors = in_modules or _tensors_in(entries)
        """The parameters and buffers that hold the slices, by name."""
        pieces = [piece for entry in entries for piece in built(entry)]
        for piece in pieces:
            _check_plain(piece)
        self._owners = TensorOwners(self.tensors.values(), chunks)
        if not chunks and self._owners.config is None and self._owners.are_hidden:
            raise LayoutError(
                "A sharded state dict lacks its model's settings, which say what the values mean, and gc.freeze() has "
                "hidden the model. Pass the model itself."
            )
        settings = settings_of(chunks[0]) if chunks else settings_in(self._owners.config)
        shapes = {piece.key: tuple(piece.global_shape) for piece in pieces}
        self._key_map = key_map = KeyMap(_WHERE, model, shapes, settings)
        self.stacking = key_map.family.stacking
        is_last_stage = any("decoder.final_" in piece.key for piece in pieces)
        self.ties_head = is_last_stage and not any("output_layer." in piece.key for piece in pieces)
        """Only the last stage can tell."""
        corners = [(piece.key, piece.global_offset) for piece in pieces]
        self.is_one_stage = is_last_stage and key_map.are_all_layers(corners)
        """It is not divided into a pipeline's stages."""
        holder_of = _holder_finder(self.tensors)
        self._is_main: dict[LocalSlice, bool] = {}
        """A tied weight may be listed twice."""
        for piece in pieces:
            for local_slice in _slices_of(piece, key_map, holder_of(piece), self.tensors):
                self._is_main[local_slice] = self._is_main.get(local_slice) or _is_main_copy(piece)

    @property
    def slices(self) -> list[LocalSlice]:
        """All copies, and the padding of the vocabulary, which has no name."""
        return list(self._is_main)

    def as_source(self) -> SlicedState:
        """Return the values that Megatron would save. Data-parallel ranks all have them, and so share the work."""
        self._key_map.check_config()
        slices = [local_slice for local_slice, is_main in self._is_main.items() if is_main and local_slice.name]
        holders = dict.fromkeys(local_slice.holder for local_slice in slices)
        kept = {} if self._modules else {name: self.tensors[name] for name in holders}
        current = partial(_current_holders, self._owners, self._modules, kept, holders)
        return SlicedState(current, slices, follows_model=bool(self._modules))


def _tensors_of(chunks: list[nn.Module]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for number, chunk in enumerate(chunks):
        for name, tensor in (*chunk.named_parameters(), *chunk.named_buffers()):
            tensors[f"chunk {number}'s {unwrapped_name(name)}"] = tensor
    return tensors


def _current_holders(
    owners: TensorOwners, chunks: list[nn.Module], kept: Mapping[str, torch.Tensor], holders: Collection[str]
) -> dict[str, torch.Tensor]:
    """A model's other buffers, such as its caches, may change as it runs, and are left out."""
    owners.check_gathered()
    tensors = kept or _tensors_of(chunks)
    if gone := [name for name in holders if name not in tensors]:
        raise LayoutError(f"{_WHERE} no longer has {listing(gone, 3)}. Call from_tensors again.")
    return {name: tensors[name] for name in holders}


def _tensors_in(entries: list[Any]) -> dict[str, torch.Tensor]:
    """A factory's `data` is the whole parameter."""
    tensors: dict[str, torch.Tensor] = {}
    for entry in entries:
        for holder in [entry] if torch.is_tensor(getattr(entry, "data", None)) else built(entry):
            tensors[f"{holder.key} (entry {len(tensors)})"] = holder.data
    return tensors


def _check_plain(piece: Any) -> None:
    data = piece.data
    if getattr(piece, "flattened_range", None) is not None:
        raise LayoutError(f"{piece.key} has a flattened_range, as an optimizer's state has. Pass the model itself.")
    is_plain = torch.is_tensor(data) and type(data.detach()) is torch.Tensor
    if not is_plain or data.dtype not in FLOAT_DTYPES.values():
        kind = f"{type(data).__name__} of {getattr(data, 'dtype', 'nothing')}"
        raise LayoutError(
            f"{piece.key} is a {kind}, and not plain floats. Build the model without fp8_param or fp4_param, or "
            "convert a saved checkpoint, in which Megatron decodes such weights."
        )
    if data.is_meta or not data.untyped_storage().nbytes():
        raise LayoutError(f"{piece.key} has no memory: it is on the meta device, or offloaded. Bring it back first.")


def _is_main_copy(piece: Any) -> bool:
    """The last of a replica's ids is its data-parallel rank."""
    return isinstance(piece.replica_id, int) or not any(piece.replica_id[:-1])


def _holder_finder(tensors: Mapping[str, torch.Tensor]) -> Callable[[Any], str]:
    """Return a function that names the tensor of which a piece is a view. One buffer may hold all parameters."""
    extents = []
    for name, tensor in tensors.items():
        local = local_of(tensor)
        if local is not None and type(local.detach()) is torch.Tensor and local.numel():
            extents.append((str(local.device), local.data_ptr(), local.data_ptr() + span_of(local), name))
    extents.sort()

    def holder_of(piece: Any) -> str:
        start = str(piece.data.device), piece.data.data_ptr()
        stop = piece.data.data_ptr() + span_of(piece.data)
        for position in reversed(range(bisect_right(extents, start, key=lambda extent: extent[:2]))):
            device, _, holders_stop, name = extents[position]
            if device == start[0] and stop <= holders_stop and tensors[name].dtype == piece.data.dtype:
                return name
        raise LayoutError(
            f"Megatron gives {piece.key} as a copy, and not as a view of a parameter, so shardload could neither "
            "follow it nor fill it. Build the model without what gathers or decodes it, or convert a saved checkpoint."
        )

    return holder_of


def _slices_of(piece: Any, key_map: KeyMap, holder: str, tensors: Mapping[str, torch.Tensor]) -> Iterator[LocalSlice]:
    data = piece.data.detach()[(None,) * (len(piece.global_shape) - piece.data.ndim)]
    box = tuple(range(start, start + size) for start, size in zip(piece.global_offset, data.shape, strict=True))
    local = local_tensor(tensors[holder])
    for rows in key_map.places(piece.key, box):
        values = data[rows.matrix][rows.rows.start : rows.rows.stop]
        values = values.T if rows.is_transposed else values
        view = SliceView.of(values[(None,) * (len(rows.place) - values.ndim)], local)
        yield LocalSlice(rows.name, rows.shape, as_region(rows.place), holder, view, rows.added)
