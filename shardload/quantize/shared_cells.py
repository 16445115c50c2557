"""One measure of the cells whose values lie in several tiles, or on several ranks. Only the measures travel.

Each source shard in such a cell is measured apart, as a piece, by the ranks that need it or by one that sends it to
them. A cell that is a whole tensor has a place in one table instead, which an all-reduce completes.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol

import torch

from shardload.boxes import Box, as_slices, shape_of, volume
from shardload.formats.encoding import WHOLE
from shardload.kernels.grids import Cell
from shardload.quantize.actions import Action, run_in_parallel
from shardload.quantize.box_math import bounding_box, intersection, relative
from shardload.quantize.fitting import Measure, Total
from shardload.quantize.geometry import SourceShard, WeightGeometry
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.run_memory import RunMemory
from shardload.ranks.links import Links
from shardload.ranks.private_groups import PeerMessage

_CELLS = {Measure.PEAK: (WHOLE, WHOLE), Measure.SURVEY: (1, WHOLE)}
"""The other measures are of the cells that share a scale."""
_PeerShards = list[tuple[int, SourceShard]]


class Measurer(Protocol):
    rank: int
    device: torch.device
    threads: int
    tile_elements: int
    memory: RunMemory

    def planes(self, weight: OutputWeight, measure: Measure) -> int:
        """Return the length of a measure's last axis, or 0 if the weight needs no such measure."""

    def measuring(
        self, weight: OutputWeight, aligned: Box, shard: SourceShard, thread: int, measure: Measure
    ) -> Callable[[], torch.Tensor]:
        """Return a function that measures one shard's current values in a box."""


class _Measured(NamedTuple):
    """The measure of some of the values in each of `cells`."""

    cells: Box
    tensor: torch.Tensor


class SharedCells:
    """Call `plan`, and `total_for` for every tile. Then `exchange` must come before each pass, on every rank."""

    def __init__(self, measure: Measure, measurer: Measurer, message_device: torch.device) -> None:
        self._measure, self._measurer, self._message_device = measure, measurer, message_device
        self._dtype = torch.int64 if measure.adds_up else torch.float32
        self._lock, self._turns = threading.Lock(), count()
        self._measure_actions: list[list[Action]] = [[] for _ in range(measurer.threads)]
        self._copy_actions: list[Action] = []
        """These copy what this rank has measured into its messages."""
        self._receives: list[PeerMessage] = []
        self._sends: list[PeerMessage] = []
        self._pieces: dict[tuple[OutputWeight, SourceShard], _Measured] = {}
        self._received: defaultdict[tuple[OutputWeight, Box], list[_Measured]] = defaultdict(list)
        """What other ranks send for each matrix. A key's box has only the axes before the matrix."""
        self._table_starts: dict[OutputWeight, int] = {}
        self.table = torch.empty(0)

    @property
    def bytes_sent(self) -> int:
        return sum(message.nbytes for message, _ in self._sends)

    @property
    def bytes_received(self) -> int:
        return sum(message.nbytes for message, _ in self._receives)

    def plan(self, weights: Sequence[OutputWeight]) -> None:
        measured = [weight for weight in weights if self._measurer.planes(weight, self._measure)]
        if self._measure is not Measure.PEAK:
            measured = [weight for weight in measured if weight.is_written]
        self._plan_table([weight for weight in measured if self._cell(weight.geometry) == (WHOLE, WHOLE)])
        self._plan_messages([weight for weight in measured if weight not in self._table_starts])

    def exchange(self, links: Links, pool: Executor) -> None:
        """Measure this rank's pieces, and swap the results with the ranks that hold the rest of the same cells."""
        for tensor in (self.table, *(piece.tensor for piece in self._pieces.values())):
            tensor.zero_()
        run_in_parallel(pool, self._measure_actions)
        for action in self._copy_actions:
            action()
        if self._table_starts:
            links.all_reduce(self.table, self._measure.adds_up)
        links.post(self._receives, self._sends)
        links.wait()

    def close(self) -> None:
        """Drop the actions. They refer back to this object, so they would keep the source's memory alive."""
        self._measure_actions.clear()

    def total_for(self, weight: OutputWeight, aligned: Box, is_whole: bool, has_all_held: bool) -> Total | None:
        """Return how a tile gets the measure of its cells, or None if it has all of their values itself."""
        geometry, device = weight.geometry, self._measurer.device
        if weight in self._table_starts:
            entry = self._table_entry(weight, aligned)
            return lambda _: entry
        reach = self._reach(geometry, aligned)
        if is_whole and reach == aligned:
            return None
        measures_itself = has_all_held and reach == aligned
        outside = list(self._received.get((weight, aligned[:-2]), ()))
        if not measures_itself:
            held = [shard for shard in geometry.shards_in(reach) if self._measurer.rank in shard.holders]
            outside += [self._piece(weight, shard) for shard in held]
        cells = geometry.cells(reach, self._cell(geometry))
        overlaps = []
        for other_cells, tensor in outside:
            if common := intersection(other_cells, cells):
                overlaps.append((as_slices(relative(common, cells)), tensor[as_slices(relative(common, other_cells))]))
        make_zeros = None if measures_itself else partial(self._zeros, weight, cells, device)
        return partial(self._total, make_zeros, overlaps)

    def _total(
        self,
        make_zeros: Callable[[], torch.Tensor] | None,
        overlaps: list[tuple[tuple[slice, ...], torch.Tensor]],
        measure_tile: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        """Merge the overlapping pieces into the tile's own measure, or into zeros if they include its values."""
        total = make_zeros() if make_zeros else measure_tile()
        for index, outside in overlaps:
            self._merge(total[index], outside)
        return total

    def _merge(self, total: torch.Tensor, part: torch.Tensor) -> None:
        combine = torch.add if self._measure.adds_up else torch.maximum
        combine(total, part.to(total.device), out=total)

    def _cell(self, geometry: WeightGeometry) -> Cell:
        return _CELLS.get(self._measure, geometry.scale_cell)

    def _cells_of(self, weight: OutputWeight, shard: SourceShard) -> Box:
        geometry = weight.geometry
        return geometry.cells(geometry.aligned(shard.place), self._cell(geometry))

    def _reach(self, geometry: WeightGeometry, aligned: Box) -> Box:
        """Return the values that the measure of an aligned box depends on."""
        if self._measure is Measure.SURVEY:
            return geometry.bands(aligned)
        return geometry.whole_rows(aligned) if geometry.scale_cell[1] == WHOLE else aligned

    def _zeros(self, weight: OutputWeight, cells: Box, device: torch.device) -> torch.Tensor:
        planes = self._measurer.planes(weight, self._measure)
        return torch.zeros(*shape_of(cells), planes, dtype=self._dtype, device=device)

    def _piece(self, weight: OutputWeight, shard: SourceShard) -> _Measured:
        """Return the tensor into which every pass measures a shard of one matrix."""
        if (weight, shard) not in self._pieces:
            geometry, cells = weight.geometry, self._cells_of(weight, shard)
            tensor = self._measurer.memory.adopt(self._zeros(weight, cells, self._measurer.device))
            self._pieces[weight, shard] = piece = _Measured(cells, tensor)
            for box in geometry.split(geometry.aligned(shard.place), self._measurer.tile_elements):
                own_cells = geometry.cells(box, self._cell(geometry))
                self._add_measuring(weight, box, shard, piece.tensor[as_slices(relative(own_cells, cells))])
        return self._pieces[weight, shard]

    def _add_measuring(self, weight: OutputWeight, aligned: Box, shard: SourceShard, total: torch.Tensor) -> None:
        if (clipped := shard.clipped(aligned)) is None:
            return
        thread = next(self._turns) % len(self._measure_actions)
        measuring = self._measurer.measuring(weight, aligned, clipped, thread, self._measure)

        def measure() -> None:
            part = measuring()
            with self._lock:
                self._merge(total, part)

        self._measure_actions[thread].append(measure)

    def _plan_table(self, weights: Sequence[OutputWeight]) -> None:
        """One holder of each shard measures it."""
        size = 0
        for weight in weights:
            self._table_starts[weight] = size
            size += weight.geometry.tensor_scale_count * self._measurer.planes(weight, self._measure)
        self.table = self._measurer.memory.empty((size,), self._dtype, self._measurer.device)
        for turn, weight in enumerate(weights):
            geometry = weight.geometry
            for shard in geometry.shards_of(self._measurer.rank):
                if shard.holders[turn % len(shard.holders)] == self._measurer.rank:
                    for box in geometry.split(geometry.aligned(shard.place), self._measurer.tile_elements):
                        self._add_measuring(weight, box, shard, self._table_entry(weight, box))

    def _table_entry(self, weight: OutputWeight, aligned: Box) -> torch.Tensor:
        geometry, planes = weight.geometry, self._measurer.planes(weight, self._measure)
        start = self._table_starts[weight] + geometry.matrices(aligned).start % geometry.tensor_scale_count * planes
        return self.table[start : start + planes].view(1, 1, planes)

    def _plan_messages(self, weights: Sequence[OutputWeight]) -> None:
        """One message to each peer has all pieces that it needs of this rank's."""
        incoming: defaultdict[int, list[tuple[OutputWeight, SourceShard]]] = defaultdict(list)
        outgoing: defaultdict[int, list[tuple[OutputWeight, SourceShard]]] = defaultdict(list)
        by_geometry: dict[WeightGeometry, tuple[_PeerShards, _PeerShards]] = {}
        for weight in weights:
            if weight.geometry not in by_geometry:
                by_geometry[weight.geometry] = self._swapped_pieces(weight.geometry)
            for by_peer, pieces in zip((incoming, outgoing), by_geometry[weight.geometry], strict=True):
                for peer, shard in pieces:
                    by_peer[peer].append((weight, shard))
        for peer, pieces_of_peer in incoming.items():
            for weight, shard, slot in self._lay_out(self._receives, peer, pieces_of_peer):
                self._received[weight, bounding_box([shard.place])[:-2]].append(slot)
        for peer, pieces_of_peer in outgoing.items():
            for weight, shard, slot in self._lay_out(self._sends, peer, pieces_of_peer):
                self._copy_actions.append(partial(slot.tensor.copy_, self._piece(weight, shard).tensor))

    def _lay_out(
        self, messages: list[PeerMessage], peer: int, pieces: list[tuple[OutputWeight, SourceShard]]
    ) -> Iterator[tuple[OutputWeight, SourceShard, _Measured]]:
        """Add a message, and yield each piece with its place in it."""
        cells, sizes = [], []
        for weight, shard in pieces:
            cells.append(self._cells_of(weight, shard))
            sizes.append(volume(cells[-1]) * self._measurer.planes(weight, self._measure))
        message = self._measurer.memory.empty((sum(sizes),), self._dtype, self._message_device)
        messages.append((message, peer))
        for (weight, shard), own_cells, flat in zip(pieces, cells, message.split(sizes), strict=True):
            yield weight, shard, _Measured(own_cells, flat.view(*shape_of(own_cells), -1))

    def _swapped_pieces(self, geometry: WeightGeometry) -> tuple[_PeerShards, _PeerShards]:
        """Return the pieces that this rank receives, and those that it sends, in an order that peers share.

        A rank needs of each shard that it lacks one piece: the box around all that its own shards reach of it.
        """
        rank = self._measurer.rank
        needed: defaultdict[tuple[int, int], list[Box]] = defaultdict(list)
        """By the rank that needs them, and the number of the shard."""
        for own_index in geometry.shard_indices_of(rank):
            own = geometry.shards[own_index]
            own_reach = self._reach(geometry, geometry.aligned(own.place))
            for other_index in geometry.shard_indices_near(own_reach):
                other = geometry.shards[other_index]
                if other.holders == own.holders:
                    continue
                if rank not in other.holders and (theirs := other.clipped(own_reach)):
                    needed[rank, other_index].append(theirs.place)
                if ours := own.clipped(self._reach(geometry, geometry.aligned(other.place))):
                    for peer in other.holders:
                        if peer not in own.holders and _sender(own, peer) == rank:
                            needed[peer, own_index].append(ours.place)
        received: _PeerShards = []
        sent: _PeerShards = []
        for (receiver, index), places in sorted(needed.items()):
            shard = geometry.shards[index]
            pieces = [shard.clipped(box) for box in geometry.split(bounding_box(places), WHOLE)]
            if receiver == rank:
                received += [(_sender(shard, rank), piece) for piece in pieces if piece]
            else:
                sent += [(receiver, piece) for piece in pieces if piece]
        return received, sent


def _sender(shard: SourceShard, receiver: int) -> int:
    return shard.holders[receiver % len(shard.holders)]
