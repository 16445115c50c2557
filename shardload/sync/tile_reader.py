"""Reading the values that this rank holds of a box of a quantized output, as the quantizer takes them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from shardload.boxes import Box, as_slices
from shardload.formats.encoding import Role
from shardload.quantize.quantize import FixedScales
from shardload.sync.requests import RequestedWeight
from shardload.sync.schedule import MOST_LANES, Budget
from shardload.sync.sources import SourceLayout
from shardload.sync.tiling import relative, volume, with_source_axes


class HeldTile(NamedTuple):
    """Some rows and columns of one matrix. What other ranks hold of them reads as zero, which widens no range."""

    values: torch.Tensor
    """It is a view of the source, or of a buffer that other tiles share."""
    fills: list[Callable[[], object]]
    places: list[Box]
    """What this rank holds."""
    is_whole: bool
    given: FixedScales

    def read(self) -> torch.Tensor:
        for fill in self.fills:
            fill()
        return self.values


class TileReader:
    def __init__(self, holdings: SourceLayout, rank: int, budget: Budget, device: torch.device) -> None:
        self.holdings, self.budget, self.device, self.rank = holdings, budget, device, rank
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=device)] * MOST_LANES
        self.lane = 0
        """The thread that will read the next tiles. Each has a buffer of its own."""

    def tile(self, output: RequestedWeight, hull: Box) -> HeldTile:
        patches = [each for each in output.tiling.patches_in(hull) if self.rank in each.replicas]
        places, shape = [relative(each.place, hull) for each in patches], tuple(map(len, hull))
        dtype = torch.bfloat16 if output.quantizer.dtype == torch.bfloat16 else torch.float32
        is_whole, given = sum(map(volume, places)) == volume(hull), self._given(output, hull)
        if is_whole and len(patches) == 1:
            view = self.holdings.view(output.sources[patches[0].source], patches[0].box)
            if view is not None and (view.dtype, view.device) == (dtype, self.device):
                strides = [1 if axis is None else view.stride(axis) for axis in patches[0].axes[-2:]]
                if (matrix := view.as_strided(shape[-2:], strides)).is_contiguous():
                    return HeldTile(matrix, [], places, True, given)
        values = self.buffer(volume(hull) * dtype.itemsize).view(dtype).view(shape)
        fills: list[Callable[[], object]] = [] if is_whole else [values.zero_]
        for patch, place in zip(patches, places, strict=True):
            dst = with_source_axes(values[as_slices(place)], patch.box, patch.axes)
            fills.append(self.holdings.filler(dst, output.sources[patch.source], patch.box, self.budget.step_bytes))
        return HeldTile(values.view(shape[-2:]), fills, places, is_whole, given)

    def buffer(self, nbytes: int) -> torch.Tensor:
        if nbytes > (held := len(self._buffers[self.lane])):
            size = max(nbytes, 4 * self.budget.tile_elements, 2 * held)
            self._buffers[self.lane] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._buffers[self.lane][:nbytes]

    def _given(self, output: RequestedWeight, hull: Box) -> FixedScales:
        if not output.calibration:
            return FixedScales()
        rows = output.calibrated(hull[0].start, self.device)
        channel = rows.get(Role.CHANNEL_SCALE)
        return FixedScales(
            group_index=rows.get(Role.GROUP_INDEX), channel_scale=None if channel is None else channel.float()
        )
