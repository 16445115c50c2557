"""A weight as a destination stores it, with the source weights that make it up and the ranks that hold those."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from msgspec.structs import replace

from shardload import devices
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.errors import listing
from shardload.formats.encoding import Encoding, Role, densely_packed
from shardload.formats.method import Limits
from shardload.formats.registry import method_of, rounds_scales_up
from shardload.quantize.axes import on_quantizer_axes
from shardload.quantize.calibration import CALIBRATED_ROLES, Calibration, sent_fields
from shardload.quantize.geometry import PieceBoxes, Treatment, WeightGeometry, WeightSpec
from shardload.quantize.output import Output


@dataclass(eq=False)
class OutputWeight:
    """Every rank has the same list of them."""

    name: str
    geometry: WeightGeometry
    sources: list[Weight]
    calibration: Calibration = ()
    fused_name: str = ""
    """It is equal for the weights that share a global scale."""
    is_written: bool = True
    """A weight that is left out still counts for the global scale that it shares."""
    _calibration_tensors: dict[tuple[str, torch.device], torch.Tensor] = field(default_factory=dict)
    _group_orders: dict[tuple[int, torch.device], torch.Tensor | None] = field(default_factory=dict)

    @property
    def is_rounded(self) -> bool:
        return self.geometry.spec.treatment is Treatment.ROUNDED

    @property
    def source_names(self) -> str:
        """What errors call it."""
        return listing(dict.fromkeys(source.name for source in self.sources), 2)

    @cached_property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    def values(self, sources: Sequence[Weight]) -> LazyTensor:
        """Return the weight as boxes of `sources`, which stand for its own."""
        spec = self.geometry.spec
        pieces = [Piece((source,), *boxes) for source, boxes in zip(sources, spec.pieces, strict=True)]
        return LazyTensor(spec.shape, pieces)

    def calibration_rows(self, matrix: int, device: torch.device) -> dict[Role, torch.Tensor]:
        """Return one matrix's group index and channel scales, each as a row."""
        fields = {stored.part: stored for stored in self.geometry.encoding.fields}
        width = self.geometry.spec.shape[-1]
        rows = {}
        for part, data in self.calibration:
            if (part, device) not in self._calibration_tensors:
                tensor = torch.frombuffer(bytearray(data), dtype=fields[part].dtype).view(-1, 1, width)
                self._calibration_tensors[part, device] = devices.upload(tensor, device)
            by_matrix = self._calibration_tensors[part, device]
            rows[fields[part].role] = by_matrix[matrix % len(by_matrix)]
        return rows

    def group_order(self, matrix: int, device: torch.device) -> torch.Tensor | None:
        """Return the order that puts each group's columns together, or None if they are."""
        if not self.calibration:
            return None
        if (matrix, device) not in self._group_orders:
            index = self.calibration_rows(matrix, torch.device("cpu")).get(Role.GROUP_INDEX)
            order = None
            if index is not None and index.min() >= 0 and (index.diff() < 0).any():
                order = devices.upload(index.flatten().argsort(stable=True).int(), device)
            self._group_orders[matrix, device] = order
        return self._group_orders[matrix, device]


class Specs:
    """Describes outputs whose values come from `source`."""

    def __init__(self, source: Checkpoint) -> None:
        self._method = method_of(source.config, source.modelopt_config)
        self._powers_of_two = rounds_scales_up(source.config)

    def spec_of(self, output: Output, calibration: Calibration = (), may_pass: bool = True) -> WeightSpec:
        """With `may_pass`, a source that has the reference's encoding already keeps its codes and scales."""
        encoding = output.encoding
        if not encoding.quantized:
            return WeightSpec(output.source.shape, encoding, piece_boxes(output.source))
        treatment = Treatment.CARRIED if output.is_carried else Treatment.ROUNDED
        if may_pass and self.has_same_codes(output):
            treatment = Treatment.PASSED
        values, parts = on_quantizer_axes(output.source, encoding), dict(calibration)
        fields = [field for field in encoding.fields if field.role not in CALIBRATED_ROLES or field.part in parts]
        if len(fields) < len(encoding.fields):
            encoding = replace(encoding, fields=tuple(fields))
        has_reference = output.reference is not None
        return WeightSpec(
            values.shape,
            encoding,
            piece_boxes(values),
            treatment,
            output.limits,
            output.powers_of_two,
            has_reference,
            may_be_tuned=has_reference and not _has_coarser_source(output),
            source_dtype=output.source_dtype,
        )

    def has_same_codes(self, output: Output) -> bool:
        """Return whether an output is one whole source weight, whose codes and scales would suit the reference."""
        source, *others = output.source.sources
        if others or output.reference is None or not source.encoding.quantized:
            return False
        keeps_limits = output.limits in (Limits(), self._method.limits(source.name))
        return (
            keeps_limits
            and (self._powers_of_two or not output.powers_of_two)
            and piece_boxes(lazy(source)) == piece_boxes(output.source)
            and _decoding_key(source.encoding) == _decoding_key(output.encoding)
        )


def single_pieces(values: LazyTensor) -> list[Piece]:
    """Return the pieces of a lazy tensor so that each has one source weight."""
    pieces: list[Piece] = []
    for shared in values.pieces:
        pieces += shared.one_by_one()
    return pieces


def piece_boxes(values: LazyTensor) -> tuple[PieceBoxes, ...]:
    """Return the pieces of a lazy tensor as a `WeightSpec` holds them."""
    return tuple([(piece.box, piece.place, piece.axes) for piece in single_pieces(values)])


def _has_coarser_source(output: Output) -> bool:
    """Codes with fewer bits than its own hold no tuning, though many of their few values may lie on its grid."""
    encodings = {source.encoding for source in output.source.sources}
    return all(encoding.quantized and encoding.codes.bits < output.encoding.codes.bits for encoding in encodings)


def _decoding_key(encoding: Encoding) -> object:
    """Return a key that is equal for two encodings whose codes and scales mean the same."""
    return sent_fields(densely_packed(encoding)), encoding.transposed, encoding.global_divides, encoding.is_plain
