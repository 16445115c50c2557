"""Telling all ranks what each requests, and merging that into one list of weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardload.boxes import Box
from shardload.errors import LayoutError
from shardload.quantize.calibration import Calibration
from shardload.quantize.geometry import Geometries, WeightSpec
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.references import Reference, ReferenceGrids
from shardload.quantize.source_layout import SourceLayout
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.sync.destination_grids import GridAccess
from shardload.sync.overlaps import without_overlaps
from shardload.sync.requested_weight import RequestedWeight, Sink


class WeightKey(NamedTuple):
    name: str
    spec_index: int
    source_ids: tuple[int, ...]
    calibration: Calibration = ()
    fused_name: str = ""


class Announcement(NamedTuple):
    """What a rank tells the others. Its indices point into its own lists."""

    specs: list[WeightSpec]
    weights: list[WeightKey]
    requests: list[tuple[int, Box, tuple[str, ...]]]
    """The index of a weight, a box of it, and the parts that are needed."""
    access: dict[int, GridAccess]
    """For each weight that is rounded."""


class Requested(NamedTuple):
    """The weights that any rank requests, in the same order on all ranks."""

    weights: list[RequestedWeight]
    references: dict[OutputWeight, Reference]


def merge_announcements(
    comm: Communicator,
    layout: SourceLayout,
    own: Announcement,
    sinks: Mapping[tuple[int, Box], list[Sink]],
    grids: Mapping[int, ReferenceGrids],
    hosts: Sequence[str],
) -> Requested:
    """Every rank must call this. A weight that several announce, with the same reference, becomes one object."""
    announcements = gather_once(comm, own, Announcement)
    # Replicas announce the same, and `gather_once` gives them one object.
    replica_sets: dict[int, list[int]] = {}
    for rank, announcement in enumerate(announcements):
        replica_sets.setdefault(id(announcement), []).append(rank)
    merger = _Merger(layout, [announcements[ranks[0]] for ranks in replica_sets.values()])
    own_grids: dict[OutputWeight, ReferenceGrids] = {}
    for ranks in replica_sets.values():
        weights = merger.add(announcements[ranks[0]], ranks)
        if comm.rank in ranks:
            for (index, box), box_sinks in sinks.items():
                weights[index].sinks[box] = box_sinks
            own_grids = {weights[index]: readable for index, readable in grids.items()}
    merged = without_overlaps(list(merger.weights.values()), layout, merger.geometries, hosts)
    return Requested(merged, merger.references(comm.rank, own_grids))


class _Merger:
    def __init__(self, layout: SourceLayout, announcements: list[Announcement]) -> None:
        self._layout, self.geometries = layout, Geometries(layout)
        self.weights: dict[object, RequestedWeight] = {}
        self._file_readers: defaultdict[OutputWeight, list[int]] = defaultdict(list)
        self._holders: defaultdict[OutputWeight, list[int]] = defaultdict(list)
        self._checksums: dict[str, int] = {}
        """For the ranks that were loaded from files which only others see."""
        if any(access.is_elsewhere for announcement in announcements for access in announcement.access.values()):
            for announcement in announcements:
                for index, access in announcement.access.items():
                    if access.checksum is not None:
                        self._checksums.setdefault(announcement.weights[index].name, access.checksum)

    def add(self, announcement: Announcement, ranks: list[int]) -> list[RequestedWeight]:
        """Add the weights that some replicas announce, and return them in their order."""
        weights = []
        for index, (name, spec_index, source_ids, calibration, fused_name) in enumerate(announcement.weights):
            spec, access = announcement.specs[spec_index], announcement.access.get(index, GridAccess())
            checksum = self._checksums.get(name) if access.is_elsewhere else access.checksum
            key = name, spec, source_ids, calibration, checksum
            weight = self.weights.get(key)
            if weight is None:
                sources = [self._layout.weights[source_id] for source_id in source_ids]
                geometry = self.geometries.geometry(spec, source_ids)
                weight = RequestedWeight(name, geometry, sources, calibration, fused_name, is_written=False)
                self.weights[key] = weight
            if access.checksum is not None:
                self._file_readers[weight] += ranks
            elif access.is_held:
                self._holders[weight].append(ranks[0])
            weights.append(weight)
        for index, box, parts in announcement.requests:
            weights[index].receivers.setdefault((box, parts), []).extend(ranks)
            weights[index].is_written = True
        return weights

    def references(self, rank: int, own: Mapping[OutputWeight, ReferenceGrids]) -> dict[OutputWeight, Reference]:
        references: dict[OutputWeight, Reference] = {}
        for weight in self.weights.values():
            if readers := self._file_readers.get(weight) or self._holders.get(weight):
                own_grids = own[weight] if rank in readers else None
                references[weight] = Reference(tuple(readers), weight in self._file_readers, own_grids)
            elif weight.is_rounded and weight.is_written:
                raise LayoutError(
                    f"A sync keeps the scales that {weight.name} was loaded with, but no rank can read them: the "
                    "files of the destination's checkpoint are gone, or have changed. Load the destination again."
                )
        return references
