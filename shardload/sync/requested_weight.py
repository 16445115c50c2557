"""A weight as a destination stores it, with the source weights that make it up and the ranks that request it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from shardload.boxes import Box
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.core.quantized import QuantizedTensor
from shardload.errors import LayoutError
from shardload.formats.encoding import COLUMNS, Encoding, Role, densely_packed
from shardload.quantize.calibration import check_group_index, quantizer_for
from shardload.quantize.output import Output
from shardload.quantize.quantize import groups_run_down, with_row_groups
from shardload.quantize.scales import Quantizer
from shardload.storage.fetching import read_ranges
from shardload.storage.header import StoredTensor
from shardload.sync.box_math import Axes
from shardload.sync.geometry import CALIBRATED_ROLES, PartSlice, WeightGeometry

Calibration = tuple[tuple[str, bytes], ...]
"""The stored bytes of a weight's group index and channel scales, by part."""


class Sink(NamedTuple):
    """Where a requested box is written: into all of a view, or as one piece of a copy from a quantized weight."""

    dst: Any
    piece: Piece = Piece((), (), (), ())

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.dst] if torch.is_tensor(self.dst) else list(self.dst.parts.values())


@dataclass(eq=False)
class RequestedWeight:
    """A whole quantized weight of a destination, or the box of an unquantized one that one source weight fills."""

    name: str
    geometry: WeightGeometry
    sources: list[Weight]
    calibration: Calibration
    receivers: dict[tuple[Box, tuple[str, ...]], list[int]] = field(default_factory=dict)
    """The ranks that make each request. A request is a box, and the parts that are needed of it."""
    sinks: dict[Box, list[Sink]] = field(default_factory=dict)
    """Where this rank writes each box that it requests."""
    _calibration_tensors: dict[tuple[str, torch.device], torch.Tensor] = field(default_factory=dict)

    @cached_property
    def is_passed_through(self) -> bool:
        """Whether the source has the requested encoding already, so that its codes are sent unchanged."""
        spec = self.geometry.spec
        source = self.sources[0]
        if len(self.sources) > 1 or not source.encoding.quantized or not spec.encoding.quantized:
            return False
        is_whole_source = piece_boxes(on_quantizer_axes(lazy(source), spec.encoding)) == spec.pieces
        return is_whole_source and _decoding_key(source.encoding) == _decoding_key(spec.encoding)

    @property
    def needs_quantizing(self) -> bool:
        return self.geometry.is_quantized and not self.is_passed_through

    @cached_property
    def quantizer(self) -> Quantizer:
        """The quantizer that an export would use."""
        spec = self.geometry.spec
        pieces = [Piece((source,), *boxes) for source, boxes in zip(self.sources, spec.pieces, strict=True)]
        values = LazyTensor(spec.shape, pieces)
        output = Output(self.name, values, spec.encoding, spec.powers_of_two, limits=spec.limits)
        return quantizer_for(output, search=False)

    def calibration_rows(self, matrix: int, device: torch.device) -> dict[Role, torch.Tensor]:
        """Return one matrix's group index and channel scales, each as a row."""
        fields = {stored.part: stored for stored in self.geometry.encoding.fields}
        width = self.geometry.spec.shape[-1]
        rows = {}
        for part, data in self.calibration:
            if (part, device) not in self._calibration_tensors:
                tensor = torch.frombuffer(bytearray(data), dtype=fields[part].dtype).view(-1, 1, width)
                self._calibration_tensors[part, device] = tensor.to(device)
            by_matrix = self._calibration_tensors[part, device]
            rows[fields[part].role] = by_matrix[matrix % len(by_matrix)]
        return rows

    def quantizer_view(self, stored: torch.Tensor, part_slice: PartSlice) -> torch.Tensor:
        """Return a slice of a part, whose memory is in the stored order, as a matrix on the quantizer's axes."""
        rows, columns = map(len, part_slice.box)
        if groups_run_down(self.geometry.spec.encoding):
            return stored.view(columns, rows).T
        return stored.view(rows, columns)


def read_calibration(weight: QuantizedTensor) -> Calibration:
    """Read a weight's calibrated parts. A group index that only counts the groups is left out."""
    encoding = with_row_groups(weight.encoding)
    calibration = []
    for calibrated in encoding.fields:
        if calibrated.role not in CALIBRATED_ROLES:
            continue
        stored = weight.parts[calibrated.part]
        if not isinstance(stored, StoredTensor):
            raise LayoutError(
                f"Quantizing {weight.name} needs all of its {calibrated.part}, which a snapshot does not have. Load "
                "the destination from the checkpoint itself."
            )
        (data,) = read_ranges([(stored.file, stored.offset, stored.nbytes)])
        if calibrated.role is Role.GROUP_INDEX:
            index = torch.frombuffer(bytearray(data), dtype=calibrated.dtype).view(-1, stored.shape[-1])
            for row in index:
                check_group_index(weight.name, row, encoding.fields[1].cell[COLUMNS])
            if not encoding.shuffled and (index.diff() >= 0).all():
                continue
        calibration.append((calibrated.part, data))
    return tuple(calibration)


def on_quantizer_axes(values: LazyTensor, encoding: Encoding) -> LazyTensor:
    """Return a weight's values with the groups of `encoding` along the last axis."""
    return values.transpose(-1, -2) if with_row_groups(encoding).transposed else values


def single_pieces(values: LazyTensor) -> list[Piece]:
    """Return the pieces of a lazy tensor so that each has one source weight."""
    pieces: list[Piece] = []
    for shared in values.pieces:
        pieces += shared.one_by_one()
    return pieces


def piece_boxes(values: LazyTensor) -> tuple[tuple[Box, Box, Axes], ...]:
    """Return the pieces of a lazy tensor as a `WeightSpec` holds them."""
    return tuple([(piece.box, piece.place, piece.axes) for piece in single_pieces(values)])


def _decoding_key(encoding: Encoding) -> object:
    """Return a key that is equal for two encodings whose codes and scales mean the same."""
    fields = [stored for stored in densely_packed(encoding).fields if stored.role not in CALIBRATED_ROLES]
    return fields, encoding.transposed, encoding.global_divides, encoding.is_plain
