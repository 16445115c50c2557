"""Collecting the boxes that this rank's destination requests, and merging the requests of all ranks."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from msgspec.structs import replace

from shardload.boxes import Box, as_region, as_slices
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece
from shardload.core.quantized import QuantizedTensor
from shardload.errors import LayoutError, listing
from shardload.formats.encoding import Encoding, densely_packed, unquantized
from shardload.formats.registry import method_of, rounds_scales_up
from shardload.quantize.quantize import with_row_groups
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.sync.box_math import bounding_box, shape_of, with_source_axes
from shardload.sync.geometry import CALIBRATED_ROLES, WeightGeometry, WeightSpec
from shardload.sync.requested_weight import (
    Calibration,
    RequestedWeight,
    Sink,
    on_quantizer_axes,
    piece_boxes,
    read_calibration,
    single_pieces,
)
from shardload.sync.source_layout import ShardMap, SourceLayout

_WeightKey = tuple[str, int, tuple[int, ...], Calibration]
"""A requested weight's name, the index of its spec, the ids of its source weights, and its calibration."""
_Request = tuple[int, Box, tuple[str, ...]]
"""The index of a requested weight, a box of it, and the parts that are needed."""
_Announcement = tuple[list[WeightSpec], list[_WeightKey], list[_Request]]
"""What a rank tells the others. Its indices point into its own lists."""


class Requests:
    """What one rank's destination needs of the `selected` source weights."""

    def __init__(self, layout: SourceLayout, selected: Collection[str]) -> None:
        self._layout = layout
        self.selected = selected
        self._spec_indices: dict[WeightSpec, int] = {}
        self._weight_indices: dict[_WeightKey, int] = {}
        self._quantized_indices: dict[str, int] = {}
        self._sinks: dict[tuple[int, Box], list[Sink]] = {}
        """Where each box goes, by the index of its requested weight."""
        self.dense_copies: list[tuple[list[torch.Tensor], LazyTensor]] = []
        self.paddings: list[Copy] = []
        """Rows of zeros after packed ones. The two may share words."""

    def written_tensors(self) -> list[torch.Tensor]:
        tensors = []
        for sinks in self._sinks.values():
            for sink in sinks:
                tensors += sink.tensors
        return tensors

    def quantize_as(self, config: dict[str, Any], modelopt_config: dict[str, Any]) -> None:
        """Call this before `add_quantized`, with the configs of the destination's checkpoint."""
        self._method = method_of(config, modelopt_config)
        self._powers_of_two = rounds_scales_up(config)

    def add_dense(self, dst: Any, values: LazyTensor, stored_dtype: torch.dtype | None = None) -> None:
        """Request `dst[...] = values`. They are first rounded to `stored_dtype`, if an export would store them so."""
        self.dense_copies.append(([dst], values))
        rounded_dtype = stored_dtype if stored_dtype in (torch.bfloat16, torch.float16) else dst.dtype
        for piece in single_pieces(values):
            if not all(piece.box):
                continue
            (source,) = piece.sources
            if source.name not in self.selected:
                continue
            shape = shape_of(piece.box)
            box = tuple(map(range, shape))
            encoding = unquantized(_sent_dtype(source.encoding, rounded_dtype))
            spec = WeightSpec(shape, encoding, pieces=((piece.box, box, tuple(range(len(box)))),))
            view = with_source_axes(dst[as_slices(piece.place)], piece.box, piece.axes)
            index = self._add_weight(source.name, spec, [source])
            self._sinks.setdefault((index, box), []).append(Sink(view))

    def add_dense_piece(self, dst: Any, piece: Piece, values: LazyTensor, stored_dtype: torch.dtype) -> None:
        """Request one piece of a copy from an unquantized weight, whose new values are `values`."""
        view = with_source_axes(dst[as_slices(piece.place)], piece.box, piece.axes)
        self.add_dense(view, values.region(as_region(piece.box)), stored_dtype)

    def add_quantized(self, dst: Any, piece: Piece, values: LazyTensor) -> bool:
        """Request one piece of a copy from a quantized weight, whose new values are `values`.

        Return whether the weight is selected.
        """
        (weight,) = piece.sources
        source_names = {source.name for source in values.sources}
        left_out = [name for name in source_names if name not in self.selected]
        if 0 < len(left_out) < len(source_names):
            raise LayoutError(
                f"{weight.name} is quantized as one, but `select` leaves out its {listing(sorted(left_out), 3)}. "
                "Select all of its sources, or none."
            )
        if not weight.encoding.is_plain:
            raise LayoutError(
                f"{weight.name} is {weight.encoding.label} in the destination, which a sync cannot write. Load the "
                "destination dense, or from an export in another format."
            )
        # Even a weight that is left out is announced, since others may share its global scale.
        if weight.name not in self._quantized_indices:
            self._quantized_indices[weight.name] = self._add_quantized_weight(weight, values)
        if not left_out and all(piece.box):
            index = self._quantized_indices[weight.name]
            box = with_row_groups(weight.encoding).oriented(bounding_box([piece.box]))
            self._sinks.setdefault((index, box), []).append(Sink(_without_calibrated_parts(dst), piece))
        return not left_out

    def add_padding(self, dst: Any, piece: Piece) -> None:
        self.paddings.append(Copy(_without_calibrated_parts(dst), LazyTensor(dst.shape, [piece])))

    def gather(self, comm: Communicator) -> list[RequestedWeight]:
        """Return the weights that any rank requests, in the same order on all ranks. Every rank must call this."""
        announcements = gather_once(comm, self._announcement(), _Announcement)
        # Replicas announce the same, and `gather_once` gives them one object.
        replica_sets: dict[int, list[int]] = {}
        for rank, announcement in enumerate(announcements):
            replica_sets.setdefault(id(announcement), []).append(rank)
        merged = _MergedWeights(self._layout)
        for ranks in replica_sets.values():
            specs, weight_keys, requests = announcements[ranks[0]]
            weights = merged.add(specs, weight_keys)
            for index, box, parts in requests:
                weights[index].receivers.setdefault((box, parts), []).extend(ranks)
            if comm.rank in ranks:
                for (index, box), sinks in self._sinks.items():
                    weights[index].sinks[box] = sinks
        return list(merged.weights.values())

    def _announcement(self) -> _Announcement:
        specs = list(self._spec_indices)
        weight_keys = list(self._weight_indices)
        requests = []
        for (index, box), sinks in self._sinks.items():
            _, spec_index, _, _ = weight_keys[index]
            requests.append((index, box, _needed_parts(specs[spec_index].encoding, sinks)))
        return specs, weight_keys, requests

    def _add_quantized_weight(self, weight: QuantizedTensor, values: LazyTensor) -> int:
        calibration = read_calibration(weight)
        calibrated_parts = dict(calibration)
        encoding = densely_packed(weight.encoding)
        values = on_quantizer_axes(values, encoding)
        fields = [
            field for field in encoding.fields if field.role not in CALIBRATED_ROLES or field.part in calibrated_parts
        ]
        encoding = replace(encoding, fields=tuple(fields))
        limits = self._method.limits(weight.name)
        spec = WeightSpec(values.shape, encoding, piece_boxes(values), limits, self._powers_of_two)
        return self._add_weight(weight.name, spec, values.sources, calibration)

    def _add_weight(self, name: str, spec: WeightSpec, sources: Iterable[Any], calibration: Calibration = ()) -> int:
        """Return the index of a requested weight, and add it if it is new."""
        spec_index = self._spec_indices.setdefault(spec, len(self._spec_indices))
        source_ids = tuple([self._layout.weight_ids[source.name] for source in sources])
        key = name, spec_index, source_ids, calibration
        return self._weight_indices.setdefault(key, len(self._weight_indices))


class _MergedWeights:
    """The weights of all announcements. A weight that several ranks announce is one object."""

    def __init__(self, layout: SourceLayout) -> None:
        self._layout = layout
        self.weights: dict[object, RequestedWeight] = {}
        self._shard_maps: dict[int, ShardMap] = {}
        self._geometries: dict[object, WeightGeometry] = {}

    def add(self, specs: list[WeightSpec], weight_keys: list[_WeightKey]) -> list[RequestedWeight]:
        """Add the weights of one announcement, and return them in its order."""
        weights = []
        for name, spec_index, source_ids, calibration in weight_keys:
            spec = specs[spec_index]
            key = name, spec, source_ids, calibration
            weight = self.weights.get(key)
            if weight is None:
                sources = [self._layout.weights[source_id] for source_id in source_ids]
                weight = RequestedWeight(name, self._geometry(spec, source_ids), sources, calibration)
                self.weights[key] = weight
            weights.append(weight)
        return weights

    def _geometry(self, spec: WeightSpec, source_ids: tuple[int, ...]) -> WeightGeometry:
        shard_maps = []
        for source_id in source_ids:
            if source_id not in self._shard_maps:
                self._shard_maps[source_id] = self._layout.shard_map(source_id)
            shard_maps.append(self._shard_maps[source_id])
        key = spec, tuple(shard_maps)
        geometry = self._geometries.get(key)
        if geometry is None:
            geometry = self._geometries[key] = WeightGeometry(spec, shard_maps)
        return geometry


def _sent_dtype(source: Encoding, rounded_dtype: torch.dtype) -> torch.dtype:
    """Values travel in the source's own dtype if that is the smaller one."""
    if not source.quantized and source.codes.dtype.itemsize < rounded_dtype.itemsize:
        return source.codes.dtype
    return rounded_dtype


def _without_calibrated_parts(dst: Any) -> Any:
    """Return a packed destination with only the parts that depend on the values."""
    if not isinstance(dst, QuantizedTensor):
        return dst
    sent_parts = [field.part for field in dst.encoding.fields if field.role not in CALIBRATED_ROLES]
    return replace(dst, parts={part: tensor for part, tensor in dst.parts.items() if part in sent_parts})


def _needed_parts(encoding: Encoding, sinks: list[Sink]) -> tuple[str, ...]:
    """A dense sink needs every part, to decode them. A packed one needs those that it holds."""
    sent_parts = [field.part for field in encoding.fields if field.role not in CALIBRATED_ROLES]
    held_parts: set[str] = set()
    for sink in sinks:
        if torch.is_tensor(sink.dst):
            return tuple(sent_parts)
        held_parts.update(sink.dst.parts)
    return tuple([part for part in sent_parts if part in held_parts])
