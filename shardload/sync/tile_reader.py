"""Reading a tile: an aligned box of one matrix, as the quantizer takes it, with the values that this rank holds."""

from typing import NamedTuple

import torch

from shardload.boxes import Box, as_slices
from shardload.formats.encoding import Role
from shardload.quantize.quantize import FixedScales
from shardload.sync.actions import MAX_THREADS, Action
from shardload.sync.box_math import relative, shape_of, volume, with_source_axes
from shardload.sync.budget import Budget
from shardload.sync.geometry import SourceShard
from shardload.sync.requested_weight import RequestedWeight
from shardload.sync.source_reader import SourceReader


class HeldTile(NamedTuple):
    """Some rows and columns of one matrix. What only other ranks hold reads as zero, which changes no scale."""

    values: torch.Tensor
    """It is a view of the source, or of a buffer that other tiles share."""
    read_actions: list[Action]
    held_places: list[Box]
    is_whole: bool
    """This rank holds all of it."""
    calibration: FixedScales

    def read(self) -> torch.Tensor:
        for action in self.read_actions:
            action()
        return self.values


class TileReader:
    def __init__(self, source: SourceReader, rank: int, budget: Budget, device: torch.device) -> None:
        self.source = source
        self.rank = rank
        self.budget = budget
        self.device = device
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=device)] * MAX_THREADS

    def tile(self, weight: RequestedWeight, aligned: Box, thread: int) -> HeldTile:
        """Return the tile of an aligned box. `thread` is the one that will read it."""
        shards = [shard for shard in weight.geometry.shards_in(aligned) if self.rank in shard.holders]
        places = [relative(shard.place, aligned) for shard in shards]
        shape = shape_of(aligned)
        dtype = torch.bfloat16 if weight.quantizer.dtype == torch.bfloat16 else torch.float32
        is_whole = sum(map(volume, places)) == volume(aligned)
        calibration = self._calibration(weight, aligned)
        if is_whole and len(shards) == 1:
            matrix = self._source_matrix(weight, shards[0], shape[-2:], dtype)
            if matrix is not None:
                return HeldTile(matrix, [], places, is_whole, calibration)
        values = self.buffer(volume(aligned) * dtype.itemsize, thread).view(dtype).view(shape)
        actions: list[Action] = [] if is_whole else [values.zero_]
        for shard, place in zip(shards, places, strict=True):
            dst = with_source_axes(values[as_slices(place)], shard.box, shard.axes)
            source_weight = weight.sources[shard.source_index]
            actions.append(self.source.read_action(dst, source_weight, shard.box, self.budget.step_bytes))
        return HeldTile(values.view(shape[-2:]), actions, places, is_whole, calibration)

    def buffer(self, nbytes: int, thread: int) -> torch.Tensor:
        """Return bytes that all tiles of one thread share."""
        capacity = len(self._buffers[thread])
        if nbytes > capacity:
            size = max(nbytes, 4 * self.budget.tile_elements, 2 * capacity)
            self._buffers[thread] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._buffers[thread][:nbytes]

    def _source_matrix(
        self, weight: RequestedWeight, shard: SourceShard, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor | None:
        """Return the source's own memory for a shard, if the quantizer can read it as it is."""
        view = self.source.view(weight.sources[shard.source_index], shard.box)
        if view is None or view.dtype != dtype or view.device != self.device:
            return None
        strides = [1 if axis is None else view.stride(axis) for axis in shard.axes[-2:]]
        matrix = view.as_strided(shape, strides)
        return matrix if matrix.is_contiguous() else None

    def _calibration(self, weight: RequestedWeight, aligned: Box) -> FixedScales:
        if not weight.calibration:
            return FixedScales()
        rows = weight.calibration_rows(aligned[0].start, self.device)
        channel_scale = rows[Role.CHANNEL_SCALE].float() if Role.CHANNEL_SCALE in rows else None
        return FixedScales(group_index=rows.get(Role.GROUP_INDEX), channel_scale=channel_scale)
