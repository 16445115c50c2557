"""Reading a tile: an aligned box of one matrix, as the quantizer takes it, with the values that this rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardload.boxes import Box, as_slices, shape_of, volume
from shardload.quantize.actions import Action
from shardload.quantize.box_math import relative, with_source_axes
from shardload.quantize.geometry import SourceShard
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.run_memory import RunMemory
from shardload.quantize.source_reader import SourceReader


class HeldTile(NamedTuple):
    """Some rows and columns of one matrix. What only other ranks hold reads as zero, which changes no measure."""

    values: torch.Tensor
    """It is a view of the source, or of a buffer that other tiles share."""
    read_actions: list[Action]
    held_places: list[Box]
    is_whole: bool

    def read(self) -> torch.Tensor:
        for action in self.read_actions:
            action()
        return self.values


class TileReader:
    """Each of `threads` threads has one buffer, which all of its tiles share."""

    def __init__(self, source: SourceReader, memory: RunMemory, threads: int, tile_elements: int) -> None:
        self.source, self._memory, self._device, self._tile_elements = source, memory, source.device, tile_elements
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=self._device)] * threads

    def tile(
        self, weight: OutputWeight, box: Box, shards: Sequence[SourceShard], dtype: torch.dtype, thread: int
    ) -> HeldTile:
        """Return the tile of a box, with the values of `shards`. An unquantized weight's may have any axes."""
        places, shape = [relative(shard.place, box) for shard in shards], shape_of(box)
        tile_shape = shape[-2:] if weight.geometry.is_quantized else shape
        is_whole = sum(map(volume, places)) == volume(box)
        if is_whole and len(shards) == 1:
            view = self._source_view(weight, shards[0], shape, dtype)
            if view is not None:
                return HeldTile(view.view(tile_shape), [], places, is_whole)
        values = self.buffer(volume(box) * dtype.itemsize, thread).view(dtype).view(shape)
        actions: list[Action] = [] if is_whole else [values.zero_]
        for shard, place in zip(shards, places, strict=True):
            dst = with_source_axes(values[as_slices(place)], shard.box, shard.axes)
            source = weight.sources[shard.source_index]
            actions.append(self.source.read_action(dst, source, shard.box, is_exact=weight.geometry.is_quantized))
        return HeldTile(values.view(tile_shape), actions, places, is_whole)

    def buffer(self, nbytes: int, thread: int) -> torch.Tensor:
        capacity = len(self._buffers[thread])
        if nbytes > capacity:
            size = max(nbytes, 4 * self._tile_elements, 2 * capacity)
            self._buffers[thread] = self._memory.empty((size,), torch.uint8, self._device)
        return self._buffers[thread][:nbytes]

    def _source_view(
        self, weight: OutputWeight, shard: SourceShard, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor | None:
        """Return the source's own memory for a shard, if the quantizer can read it as it is."""
        view = self.source.view(weight.sources[shard.source_index], shard.box)
        if view is None or view.dtype != dtype or view.device != self._device:
            return None
        placed = view.as_strided(shape, [1 if axis is None else view.stride(axis) for axis in shard.axes])
        return placed if placed.is_contiguous() else None
