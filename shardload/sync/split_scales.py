"""Scales whose values are split among several senders or tiles. The senders exchange only each scale's min and max.

A cell is the values that share one scale: a group, a block, a row or a whole tensor. A `min_max` tensor has two
matrices with a number for each cell: the max, and the magnitude of the min. So one `maximum` merges two such tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from shardload.boxes import Box, as_slices, ceil_div
from shardload.formats.encoding import COLUMNS, WHOLE, Role
from shardload.kernels.rounding import extremes
from shardload.quantize.quantize import FixedScales, prepared
from shardload.quantize.scales import new_global_scale, new_grids
from shardload.quantize.shared_scales import fused_name, shared_role
from shardload.ranks.links import Links, PeerMessage
from shardload.sync.actions import Action
from shardload.sync.box_math import intersection, relative, shape_of, volume
from shardload.sync.geometry import WeightGeometry
from shardload.sync.requested_weight import RequestedWeight
from shardload.sync.tile_reader import HeldTile, TileReader

ScalesForTile = Callable[[torch.Tensor], FixedScales]
"""It takes a tile's values, and returns what the quantizer cannot find from those alone."""
_WeightBox = tuple[RequestedWeight, Box]
"""An aligned box of one matrix of a weight."""
_PeerBox = tuple[int, Box]


class _CellRanges(NamedTuple):
    """The min and max of some of the values in each of `cells`."""

    cells: Box
    min_max: torch.Tensor


class SplitScales:
    """Call `for_tile` for every tile while building. Then `exchange` must begin each run, on every rank."""

    def __init__(self, weights: Sequence[RequestedWeight], tiles: TileReader, message_device: torch.device) -> None:
        self._tiles = tiles
        self._message_device = message_device
        self._measure_actions: list[Action] = []
        self._copy_actions: list[Action] = []
        """These copy what this rank has measured into its messages."""
        self._receives: list[PeerMessage] = []
        self._sends: list[PeerMessage] = []
        self._measured: dict[_WeightBox, torch.Tensor] = {}
        """The min and max of this rank's own values, for each cell of a box."""
        self._received: defaultdict[_WeightBox, list[_CellRanges]] = defaultdict(list)
        """The ranges that other ranks send for each matrix. A key's box has only the axes before the matrix."""
        self._tensor_rows: dict[object, int] = {}
        """The row of `_tensor_min_max` for each scale that serves a whole tensor."""

        with_tensor_scale, with_cell_scales = [], []
        for weight in weights:
            if not weight.needs_quantizing:
                continue
            role = shared_role(weight.geometry.encoding)
            if role is not None:
                with_tensor_scale.append(weight)
            if weight.receivers and role is not Role.SCALE:
                with_cell_scales.append(weight)
        self._plan_tensor_scales(with_tensor_scale)
        self._plan_messages(with_cell_scales)

    @property
    def bytes_sent(self) -> int:
        return sum(message.nbytes for message, _ in self._sends)

    @property
    def bytes_received(self) -> int:
        return sum(message.nbytes for message, _ in self._receives)

    def exchange(self, links: Links) -> None:
        """Measure this rank's values, and swap the results with the ranks that hold the rest of the same cells."""
        for min_max in (self._tensor_min_max, *self._measured.values()):
            min_max.zero_()
        for action in (*self._measure_actions, *self._copy_actions):
            action()
        if self._tensor_rows:
            links.maximum(self._tensor_min_max)
        links.post(self._receives, self._sends)
        links.wait()

    def for_tile(self, weight: RequestedWeight, aligned: Box, tile: HeldTile, thread: int) -> ScalesForTile:
        geometry = weight.geometry
        role = shared_role(geometry.encoding)
        tensor_min_max = self._tensor_min_max_of(weight, aligned) if role else None
        splits_rows = _splits_row_scales(geometry, aligned)
        outside: list[_CellRanges] = []
        if splits_rows or not tile.is_whole:
            outside += self._received[weight, aligned[:-2]]
        if splits_rows and role is not Role.SCALE:
            # This rank may itself hold more of the rows than the tile has.
            for shard in geometry.shards_in(_whole_rows(geometry, aligned)):
                if self._tiles.rank in shard.holders:
                    box = geometry.aligned(shard.place)
                    outside.append(_CellRanges(_cells(geometry, box), self._own_min_max(weight, box, thread)))
        tile_cells = _cells(geometry, aligned)
        overlaps = []
        for cells, min_max in outside:
            if common := intersection(cells, tile_cells):
                overlaps.append((_index_of(common, tile_cells), min_max[_index_of(common, cells)]))
        return partial(_fixed_scales, weight, tile.calibration, role, tensor_min_max, overlaps)

    def _plan_tensor_scales(self, weights: Sequence[RequestedWeight]) -> None:
        """One all-reduce serves every whole-tensor scale. One holder of each shard measures it."""
        for weight in weights:
            shape = weight.geometry.spec.shape
            matrix_count = shape[0] if len(shape) > 2 else 1
            for matrix in range(matrix_count):
                self._tensor_rows.setdefault(_tensor_scale_key(weight, matrix), len(self._tensor_rows))
        self._tensor_min_max = torch.zeros(len(self._tensor_rows), 2, 1, 1, device=self._message_device)
        for turn, weight in enumerate(weights):
            geometry = weight.geometry
            for shard in geometry.shards:
                if shard.holders[turn % len(shard.holders)] != self._tiles.rank:
                    continue
                for box in geometry.split(geometry.aligned(shard.place), self._tiles.budget.tile_elements):
                    tile = self._tiles.tile(weight, box, thread=0)
                    min_max = self._tensor_min_max_of(weight, box)
                    self._measure_actions.append(partial(_measure, tile, (WHOLE, WHOLE), min_max))

    def _plan_messages(self, weights: Sequence[RequestedWeight]) -> None:
        """One message to each peer has the ranges of all cells that the two share."""
        incoming: defaultdict[int, list[_WeightBox]] = defaultdict(list)
        outgoing: defaultdict[int, list[_WeightBox]] = defaultdict(list)
        shared_by_geometry: dict[WeightGeometry, tuple[list[_PeerBox], list[_PeerBox]]] = {}
        for weight in weights:
            if weight.geometry not in shared_by_geometry:
                shared_by_geometry[weight.geometry] = _shared_boxes(weight.geometry, self._tiles.rank)
            received, sent = shared_by_geometry[weight.geometry]
            for peer, box in received:
                incoming[peer].append((weight, box))
            for peer, box in sent:
                outgoing[peer].append((weight, box))
        for peer, boxes in incoming.items():
            message, contents = self._new_message(boxes)
            self._receives.append((message, peer))
            for (weight, box), ranges in zip(boxes, contents, strict=True):
                self._received[weight, box[:-2]].append(ranges)
        for peer, boxes in outgoing.items():
            message, contents = self._new_message(boxes)
            self._sends.append((message, peer))
            for (weight, box), ranges in zip(boxes, contents, strict=True):
                self._copy_actions.append(partial(ranges.min_max.copy_, self._own_min_max(weight, box, thread=0)))

    def _new_message(self, boxes: list[_WeightBox]) -> tuple[torch.Tensor, list[_CellRanges]]:
        """Return the memory of a message, and the view of it for each box."""
        cells_by_box = [_cells(weight.geometry, box) for weight, box in boxes]
        sizes = [2 * volume(cells) for cells in cells_by_box]
        message = torch.empty(sum(sizes), device=self._message_device)
        views = zip(cells_by_box, message.split(sizes), strict=True)
        return message, [_CellRanges(cells, flat.view(2, *shape_of(cells))) for cells, flat in views]

    def _own_min_max(self, weight: RequestedWeight, aligned: Box, thread: int) -> torch.Tensor:
        """Return the tensor into which every run measures this rank's values in the cells of a box."""
        if (weight, aligned) not in self._measured:
            geometry = weight.geometry
            cells = _cells(geometry, aligned)
            min_max = torch.empty(2, *shape_of(cells), device=self._tiles.device)
            self._measured[weight, aligned] = min_max
            for box in geometry.split(aligned, self._tiles.budget.tile_elements):
                tile = self._tiles.tile(weight, box, thread)
                tile_min_max = min_max[_index_of(_cells(geometry, box), cells)]
                self._measure_actions.append(partial(_measure, tile, geometry.scale_cell, tile_min_max))
        return self._measured[weight, aligned]

    def _tensor_min_max_of(self, weight: RequestedWeight, box: Box) -> torch.Tensor:
        matrix = box[0].start if len(box) > 2 else 0
        return self._tensor_min_max[self._tensor_rows[_tensor_scale_key(weight, matrix)]]


def _measure(tile: HeldTile, cell: tuple[int, int], min_max: torch.Tensor) -> None:
    """Widen `min_max` to cover a tile's current values."""
    measured = _min_max(tile.read(), tile.calibration, cell)
    torch.maximum(min_max, measured.to(min_max.device), out=min_max)


def _min_max(values: torch.Tensor, calibration: FixedScales, cell: tuple[int, int]) -> torch.Tensor:
    smoothed, _ = prepared(values, calibration)
    low, high = extremes(smoothed, cell)
    return torch.stack([high, low.abs()])


def _fixed_scales(
    weight: RequestedWeight,
    scales: FixedScales,
    tensor_role: Role | None,
    tensor_min_max: torch.Tensor | None,
    overlaps: list[tuple[tuple[slice, ...], torch.Tensor]],
    values: torch.Tensor,
) -> FixedScales:
    """Add to `scales` those that depend on values outside a tile. `overlaps` has the ranges of such values."""
    quantizer = weight.quantizer
    if tensor_min_max is not None and tensor_role is Role.GLOBAL_SCALE:
        global_scale = new_global_scale(quantizer, float(tensor_min_max.max()))
        scales = scales._replace(global_scale=values.new_full((1, 1), global_scale, dtype=torch.float32))
    if tensor_min_max is not None and tensor_role is Role.SCALE:
        min_max = tensor_min_max.to(values.device)
    elif overlaps:
        min_max = _min_max(values, scales, quantizer.scale.cell)
        for index, outside in overlaps:
            min_max[index] = torch.maximum(min_max[index], outside.to(values.device))
    else:
        return scales
    low, high = 0 - min_max[1], min_max[0]  # negating would turn 0 into -0
    return scales._replace(fixed=next(new_grids(quantizer, low, high, scales.global_scale)))


def _shared_boxes(geometry: WeightGeometry, rank: int) -> tuple[list[_PeerBox], list[_PeerBox]]:
    """Return the boxes whose ranges a rank receives, and those whose ranges it sends, in an order that peers share."""
    received: set[_PeerBox] = set()
    sent: set[_PeerBox] = set()
    for own in geometry.shards:
        if rank not in own.holders:
            continue
        # The holders of two shards pair up by their positions among the replicas.
        replica = own.holders.index(rank)
        own_box = geometry.aligned(own.place)
        own_reach = _scale_reach(geometry, own_box)
        for other in geometry.shards:
            if other.holders == own.holders:
                continue
            other_box = geometry.aligned(other.place)
            if rank not in other.holders and (needed := intersection(own_reach, other_box)):
                sender = other.holders[replica % len(other.holders)]
                received.update((sender, box) for box in geometry.split(needed, WHOLE))
            if offered := intersection(_scale_reach(geometry, other_box), own_box):
                for peer in other.holders[replica :: len(own.holders)]:
                    if peer not in own.holders:
                        sent.update((peer, box) for box in geometry.split(offered, WHOLE))
    return sorted(received, key=_box_order), sorted(sent, key=_box_order)


def _box_order(peer_box: _PeerBox) -> list[tuple[int, int]]:
    _, box = peer_box
    return [(indices.start, indices.stop) for indices in box]


def _tensor_scale_key(weight: RequestedWeight, matrix: int) -> object:
    """Return a key that is equal for all matrices that share one whole-tensor scale."""
    encoding = weight.geometry.encoding
    global_scale = encoding.field(Role.GLOBAL_SCALE)
    owner = fused_name(weight.name) if global_scale else weight
    is_per_expert = "e" in (global_scale or encoding.fields[1]).axes
    return owner, matrix if is_per_expert else 0


def _scale_reach(geometry: WeightGeometry, aligned: Box) -> Box:
    """Return the values that the scales of an aligned box depend on."""
    return _whole_rows(geometry, aligned) if _splits_row_scales(geometry, aligned) else aligned


def _splits_row_scales(geometry: WeightGeometry, aligned: Box) -> bool:
    return geometry.scale_cell[COLUMNS] == WHOLE and len(aligned[-1]) < geometry.spec.shape[-1]


def _whole_rows(geometry: WeightGeometry, box: Box) -> Box:
    return *box[:-1], range(geometry.spec.shape[-1])


def _cells(geometry: WeightGeometry, aligned: Box) -> Box:
    """Return the rows and columns of the scales that an aligned box has."""
    axes = zip(aligned[-2:], geometry.scale_cell, strict=True)
    return tuple([range(indices.start // size, ceil_div(indices.stop, size)) for indices, size in axes])


def _index_of(cells: Box, outer: Box) -> tuple[slice, ...]:
    """Return the index of `cells` in the `min_max` of the cells `outer`."""
    return slice(None), *as_slices(relative(cells, outer))
