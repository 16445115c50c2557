"""Collecting the boxes that this rank's destination requests."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from shardload.boxes import Box, as_slices
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece
from shardload.core.quantized import QuantizedTensor
from shardload.errors import LayoutError, listing
from shardload.families.config import ModelConfig
from shardload.families.fusing import fused_name
from shardload.formats.encoding import Encoding, Role, densely_packed, unquantized
from shardload.formats.registry import method_of, rounds_scales_up
from shardload.quantize.axes import with_row_groups
from shardload.quantize.box_math import bounding_box, with_source_axes
from shardload.quantize.calibration import Calibration, read_calibrations, sent_fields
from shardload.quantize.geometry import Treatment, WeightSpec, spec_of_box
from shardload.quantize.output import Output
from shardload.quantize.output_weight import Specs, single_pieces
from shardload.quantize.references import ReferenceGrids, StoredGrids
from shardload.quantize.source_layout import SourceLayout
from shardload.ranks.communicator import Communicator
from shardload.sync.announcements import Announcement, Requested, WeightKey, merge_announcements
from shardload.sync.destination_grids import HeldGrids, access_to
from shardload.sync.requested_weight import Sink
from shardload.sync.requester import Requester


class Requests(Requester):
    """What one rank's destination needs of the `selected` source weights."""

    def __init__(self, source: Checkpoint, layout: SourceLayout, selected: Collection[str]) -> None:
        super().__init__(selected)
        self._specs, self._layout = Specs(source), layout
        self._spec_indices: dict[WeightSpec, int] = {}
        self._weight_indices: dict[WeightKey, int] = {}
        self._quantized_indices: dict[str, int] = {}
        self._references: dict[int, QuantizedTensor] = {}
        """The destination's own weight for each one that is rounded."""
        self._sinks: dict[tuple[int, Box], list[Sink]] = {}
        """Where each box goes, by the index of its requested weight."""
        self.paddings: list[Copy] = []
        """Rows of zeros after packed ones. The two may share words."""

    def written_tensors(self) -> list[torch.Tensor]:
        tensors = []
        for sinks in self._sinks.values():
            for sink in sinks:
                tensors += sink.tensors
        return tensors

    def quantize_as(self, config: dict[str, Any], modelopt_config: dict[str, Any]) -> None:
        self._method = method_of(config, modelopt_config)
        self._powers_of_two = rounds_scales_up(config)
        self._family = ModelConfig(config).family

    def add_dense(self, dst: Any, values: LazyTensor, stored_dtype: torch.dtype | None = None) -> None:
        """The values are first rounded to `stored_dtype`, if an export would store them so."""
        self.dense_copies.append(([dst], values))
        rounded_dtype = stored_dtype if stored_dtype in (torch.bfloat16, torch.float16) else dst.dtype
        for piece in single_pieces(values):
            if not all(piece.box):
                continue
            (source,) = piece.sources
            if source.name not in self.selected:
                continue
            spec = spec_of_box(piece.box, unquantized(_sent_dtype(source.encoding, rounded_dtype)))
            box = tuple(map(range, spec.shape))
            view = with_source_axes(dst[as_slices(piece.place)], piece.box, piece.axes)
            index = self._add_weight(source.name, spec, [source])
            self._sinks.setdefault((index, box), []).append(Sink(view))

    def add_quantized(self, dst: Any, piece: Piece, values: LazyTensor) -> bool:
        """Return False, and request nothing, if `select` leaves the weight out."""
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

    def gather(self, comm: Communicator, hosts: Sequence[str]) -> Requested:
        """Return the weights that any rank requests. Every rank must call this."""
        specs, weight_keys = list(self._spec_indices), list(self._weight_indices)
        requests = []
        sinks_by_weight: defaultdict[int, list[Sink]] = defaultdict(list)
        for (index, box), sinks in self._sinks.items():
            requests.append((index, box, _needed_parts(specs[weight_keys[index].spec_index].encoding, sinks)))
            sinks_by_weight[index] += sinks
        access = access_to(self._references, sinks_by_weight)
        grids: dict[int, ReferenceGrids] = {}
        for index, weight in self._references.items():
            is_stored = access[index].checksum is not None
            grids[index] = StoredGrids(weight) if is_stored else HeldGrids(weight, sinks_by_weight[index])
        announcement = Announcement(specs, weight_keys, requests, access)
        return merge_announcements(comm, self._layout, announcement, self._sinks, grids, hosts)

    def _add_quantized_weight(self, weight: QuantizedTensor, values: LazyTensor) -> int:
        """It is an output of an export like the destination's checkpoint."""
        encoding, limits = densely_packed(weight.encoding), self._method.limits(weight.name)
        (calibration,) = read_calibrations([weight])
        output = Output(weight.name, values, encoding, self._powers_of_two, weight, limits)
        spec = self._specs.spec_of(output, calibration)
        fused = fused_name(weight.name, self._family) if encoding.field(Role.GLOBAL_SCALE) else ""
        index = self._add_weight(weight.name, spec, values.sources, calibration, fused)
        if spec.treatment is Treatment.ROUNDED:
            self._references[index] = weight
        return index

    def _add_weight(
        self, name: str, spec: WeightSpec, sources: Iterable[Any], calibration: Calibration = (), fused: str = ""
    ) -> int:
        """Return the index of a requested weight, and add it if it is new."""
        spec_index = self._spec_indices.setdefault(spec, len(self._spec_indices))
        source_ids = tuple([self._layout.weight_ids[source.name] for source in sources])
        key = WeightKey(name, spec_index, source_ids, calibration, fused)
        return self._weight_indices.setdefault(key, len(self._weight_indices))


def _sent_dtype(source: Encoding, rounded_dtype: torch.dtype) -> torch.dtype:
    """Values travel in the source's own dtype if that is the smaller one."""
    if not source.quantized and source.codes.dtype.itemsize < rounded_dtype.itemsize:
        return source.codes.dtype
    return rounded_dtype


def _without_calibrated_parts(dst: Any) -> Any:
    """Return a packed destination with only the parts that depend on the values."""
    if not isinstance(dst, QuantizedTensor):
        return dst
    sent_parts = [field.part for field in sent_fields(dst.encoding)]
    return replace(dst, parts={part: tensor for part, tensor in dst.parts.items() if part in sent_parts})


def _needed_parts(encoding: Encoding, sinks: list[Sink]) -> tuple[str, ...]:
    """A dense sink needs every part, to decode them. A packed one needs those that it holds."""
    sent_parts = [field.part for field in sent_fields(encoding)]
    held_parts: set[str] = set()
    for sink in sinks:
        if torch.is_tensor(sink.dst):
            return tuple(sent_parts)
        held_parts.update(sink.dst.parts)
    return tuple([part for part in sent_parts if part in held_parts])
