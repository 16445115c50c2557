"""Scales whose values are spread over several senders or tiles. Senders share only their least and greatest values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from shardload.boxes import Box, ceil_div, within
from shardload.formats.encoding import COLUMNS, WHOLE, Role
from shardload.kernels.rounding import extremes
from shardload.quantize.quantize import FixedScales, prepared
from shardload.quantize.scales import new_global_scale, new_grids
from shardload.quantize.shared_scales import fused_name, shared_role
from shardload.ranks.links import Links, PeerMessage
from shardload.sync.requests import RequestedWeight
from shardload.sync.tile_reader import HeldTile, TileReader
from shardload.sync.tiling import Tiling, volume

Edge = tuple[RequestedWeight, Box]
"""Whole groups or blocks of one matrix, of which a rank holds some values."""


class _Shared(NamedTuple):
    cells: Box
    peaks: torch.Tensor
    """Two values for each cell: its greatest, and the negative of its least. Both are merged by their maximum."""


class Ranges:
    """Once each tile has its `giver`, `measure` must begin each run, on every rank."""

    def __init__(self, outputs: Sequence[RequestedWeight], tiles: TileReader, wire: torch.device) -> None:
        self._tiles, self._wire = tiles, wire
        self._measurements: list[Callable[[], None]] = []
        self._shared: defaultdict[tuple[RequestedWeight, Box], list[_Shared]] = defaultdict(list)
        self._own: dict[Edge, torch.Tensor] = {}
        self._rows: dict[object, int] = {}
        outputs = [each for each in outputs if each.is_quantized_anew]
        wide = [each for each in outputs if shared_role(each.tiling.encoding)]
        for output in wide:
            for matrix in range(output.tiling.form.shape[0] if len(output.tiling.form.shape) > 2 else 1):
                self._rows.setdefault(_key(output, matrix), len(self._rows))
        self._wide = torch.zeros(len(self._rows), 2, 1, 1, device=wire)
        """The peaks of the scales that serve whole tensors."""
        for number, output in enumerate(wide):
            for patch in (x for x in output.tiling.patches if x.replicas[number % len(x.replicas)] == tiles.rank):
                for box in self._tiles_of(output.tiling, output.tiling.hull(patch.place)):
                    self._add_measurement(output, box, (WHOLE, WHOLE), self._wide_peaks(output, box))
        self._receives, self._sends, self._copies = (
            list[PeerMessage](),
            list[PeerMessage](),
            list[Callable[[], object]](),
        )
        self._add_edges(
            [each for each in outputs if each.wants and shared_role(each.tiling.encoding) is not Role.SCALE]
        )

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes sent and received in one run."""
        sent, received = (sum(each.nbytes for each, _ in messages) for messages in (self._sends, self._receives))
        return sent, received

    def measure(self, links: Links) -> None:
        for peaks in (self._wide, *self._own.values()):
            peaks.zero_()
        for step in (*self._measurements, *self._copies):
            step()
        if self._rows:
            links.maximum(self._wide)
        links.post(self._receives, self._sends)
        links.wait()

    def giver(self, output: RequestedWeight, hull: Box, tile: HeldTile) -> Callable[[torch.Tensor], FixedScales]:
        """Return a function that gives the quantizer what it must know beyond the tile's own values."""
        tiling, role = output.tiling, shared_role(output.tiling.encoding)
        wide = self._wide_peaks(output, hull) if role else None
        shared = [] if tile.is_whole and not _splits_rows(tiling, hull) else list(self._shared[output, hull[:-2]])
        if role is not Role.SCALE and _splits_rows(tiling, hull):
            for patch in tiling.patches_in((*hull[:-1], range(tiling.form.shape[-1]))):
                if self._tiles.rank in patch.replicas:
                    edge = tiling.hull(patch.place)
                    shared.append(_Shared(_cells(tiling, edge), self._own_peaks(output, edge)))
        cells = _cells(tiling, hull)
        merged = [
            (_at(both, cells), each.peaks[_at(both, each.cells)])
            for each in shared
            if (both := _meet(each.cells, cells))
        ]
        return partial(_given, output, tile.given, wide, role, merged)

    def _add_edges(self, outputs: Sequence[RequestedWeight]) -> None:
        incoming, outgoing = defaultdict[int, list[Edge]](list), defaultdict[int, list[Edge]](list)
        known: dict[Tiling, tuple[list[tuple[int, Box]], ...]] = {}
        for output in outputs:
            if output.tiling not in known:
                known[output.tiling] = _edges(output.tiling, self._tiles.rank)
            for edges, found in zip((incoming, outgoing), known[output.tiling], strict=True):
                for peer, box in found:
                    edges[peer].append((output, box))
        for edges, messages in ((incoming, self._receives), (outgoing, self._sends)):
            for peer, members in edges.items():
                cells = [_cells(output.tiling, box) for output, box in members]
                sizes = [2 * volume(each) for each in cells]
                messages.append((torch.empty(sum(sizes), device=self._wire), peer))
                for (output, box), each, flat in zip(members, cells, messages[-1][0].split(sizes), strict=True):
                    peaks = flat.view(2, *map(len, each))
                    if edges is incoming:
                        self._shared[output, box[:-2]].append(_Shared(each, peaks))
                    else:
                        self._copies.append(partial(peaks.copy_, self._own_peaks(output, box)))

    def _own_peaks(self, output: RequestedWeight, edge: Box) -> torch.Tensor:
        if (output, edge) not in self._own:
            tiling, cells = output.tiling, _cells(output.tiling, edge)
            peaks = self._own[output, edge] = torch.empty(2, *map(len, cells), device=self._tiles.device)
            for box in self._tiles_of(tiling, edge):
                self._add_measurement(output, box, tiling.fields[1].cell, peaks[_at(_cells(tiling, box), cells)])
        return self._own[output, edge]

    def _wide_peaks(self, output: RequestedWeight, box: Box) -> torch.Tensor:
        return self._wide[self._rows[_key(output, box[0].start if len(box) > 2 else 0)]]

    def _tiles_of(self, tiling: Tiling, hull: Box) -> Iterator[Box]:
        return tiling.tiles(hull, self._tiles.budget.tile_elements)

    def _add_measurement(self, output: RequestedWeight, box: Box, cell: tuple[int, int], peaks: torch.Tensor) -> None:
        self._measurements.append(partial(_measure, self._tiles.tile(output, box), cell, peaks))


def _measure(tile: HeldTile, cell: tuple[int, int], peaks: torch.Tensor) -> None:
    torch.maximum(peaks, _peaks(tile.read(), tile.given, cell).to(peaks.device), out=peaks)


def _peaks(values: torch.Tensor, given: FixedScales, cell: tuple[int, int]) -> torch.Tensor:
    low, high = extremes(prepared(values, given)[0], cell)
    return torch.stack([high, low.abs()])


def _given(
    output: RequestedWeight,
    given: FixedScales,
    wide: torch.Tensor | None,
    role: Role | None,
    shared: list[tuple[tuple[slice, ...], torch.Tensor]],
    values: torch.Tensor,
) -> FixedScales:
    quantizer, peaks = output.quantizer, None
    if wide is not None and role is Role.GLOBAL_SCALE:
        scale = new_global_scale(quantizer, float(wide.max()))
        given = given._replace(global_scale=values.new_full((1, 1), scale, dtype=torch.float32))
    if wide is not None and role is Role.SCALE:
        peaks = wide.to(values.device)
    elif shared:
        peaks = _peaks(values, given, quantizer.scale.cell)
        for cells, others in shared:
            peaks[cells] = torch.maximum(peaks[cells], others.to(values.device))
    if peaks is None:
        return given
    return given._replace(fixed=next(new_grids(quantizer, 0 - peaks[1], peaks[0], given.global_scale)))


def _edges(tiling: Tiling, rank: int) -> tuple[list[tuple[int, Box]], ...]:
    """Return the edges that a rank receives and those that it sends, each with the other rank, in an agreed order."""
    incoming, outgoing = set[tuple[int, Box]](), set[tuple[int, Box]]()
    for own in (each for each in tiling.patches if rank in each.replicas):
        turn, hull = own.replicas.index(rank), tiling.hull(own.place)
        for other in (each for each in tiling.patches if each.replicas != own.replicas):
            theirs = tiling.hull(other.place)
            if rank not in other.replicas and (edge := _meet(_reach(tiling, hull), theirs)):
                incoming.update((other.replicas[turn % len(other.replicas)], x) for x in tiling.tiles(edge, WHOLE))
            if edge := _meet(_reach(tiling, theirs), hull):
                peers = [each for each in other.replicas[turn :: len(own.replicas)] if each not in own.replicas]
                outgoing.update((peer, box) for peer in peers for box in tiling.tiles(edge, WHOLE))
    return tuple(sorted(each, key=lambda edge: [(x.start, x.stop) for x in edge[1]]) for each in (incoming, outgoing))


def _key(output: RequestedWeight, matrix: int) -> object:
    encoding = output.tiling.encoding
    field = encoding.field(Role.GLOBAL_SCALE)
    owner = fused_name(output.name) if field else output
    return owner, matrix if "e" in (field or encoding.fields[1]).axes else 0


def _reach(tiling: Tiling, hull: Box) -> Box:
    """Return the values that the scales of a hull depend on."""
    return (*hull[:-1], range(tiling.form.shape[-1])) if _splits_rows(tiling, hull) else hull


def _splits_rows(tiling: Tiling, hull: Box) -> bool:
    return tiling.fields[1].cell[COLUMNS] == WHOLE and len(hull[-1]) < tiling.form.shape[-1]


def _cells(tiling: Tiling, hull: Box) -> Box:
    sizes = zip(hull[-2:], tiling.fields[1].cell, strict=True)
    return tuple(range(each.start // size, ceil_div(each.stop, size)) for each, size in sizes)


def _meet(first: Box, second: Box) -> Box | None:
    both = tuple(within(one, other.start, other.stop)[1] for one, other in zip(first, second, strict=True))
    return both if all(both) else None


def _at(cells: Box, around: Box) -> tuple[slice, ...]:
    """Return the index of some cells in the peaks of those `around` them."""
    return slice(None), *(slice(x.start - at.start, x.stop - at.start) for x, at in zip(cells, around, strict=True))
