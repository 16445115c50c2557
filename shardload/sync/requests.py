"""What the receivers want: boxes of outputs, each of which is described by the source's weights that make it up."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from shardload.boxes import Box, as_slices
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.core.quantized import QuantizedTensor
from shardload.errors import LayoutError, listing
from shardload.formats.encoding import COLUMNS, Encoding, Role, densely_packed, unquantized
from shardload.formats.registry import method_of, rounds_scales_up
from shardload.quantize.calibration import check_group_index, quantizer_for
from shardload.quantize.output import Output
from shardload.quantize.quantize import with_row_groups
from shardload.quantize.scales import Quantizer
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.storage.fetching import read_ranges
from shardload.storage.header import StoredTensor
from shardload.sync.sources import SourceLayout
from shardload.sync.tiling import CALIBRATED_ROLES, Form, Tiling, bounds, with_source_axes

Calibration = tuple[tuple[str, bytes], ...]
"""The stored bytes of a weight's group index and channel scales, by part."""
_RequestKey = tuple[str, int, tuple[int, ...], Calibration]
_Announcement = tuple[list[Form], list[_RequestKey], list[tuple[int, Box, tuple[str, ...]]]]


class Sink(NamedTuple):
    """Where a wanted box goes: into all of a view, or as one piece of a copy from a quantized weight."""

    dst: Any
    piece: Piece = Piece((), (), (), ())

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.dst] if torch.is_tensor(self.dst) else list(self.dst.parts.values())


@dataclass(eq=False)
class RequestedWeight:
    name: str
    tiling: Tiling
    sources: list[Weight]
    calibration: Calibration
    wants: dict[tuple[Box, tuple[str, ...]], list[int]] = field(default_factory=dict)
    """For each box and the parts that are wanted of it, the receivers."""
    sinks: dict[Box, list[Sink]] = field(default_factory=dict)
    """This rank's."""
    _calibrated: dict[tuple[str, torch.device], torch.Tensor] = field(default_factory=dict)

    @cached_property
    def is_stored_so(self) -> bool:
        """Whether the source has the output's encoding already, so that its codes are passed on unchanged."""
        (source, *others), form = self.sources, self.tiling.form
        if others or not (source.encoding.quantized and form.encoding.quantized):
            return False
        is_same = _pieces_of(_turned(lazy(source), form.encoding)) == form.pieces
        return is_same and _meaning(source.encoding) == _meaning(form.encoding)

    @property
    def is_quantized_anew(self) -> bool:
        return self.tiling.is_quantized and not self.is_stored_so

    @cached_property
    def quantizer(self) -> Quantizer:
        """The one that an export would use."""
        form = self.tiling.form
        pieces = [Piece((source,), *each) for source, each in zip(self.sources, form.pieces, strict=True)]
        values = LazyTensor(form.shape, pieces)
        return quantizer_for(Output(self.name, values, form.encoding, form.powers_of_two, None, form.limits), False)

    def calibrated(self, matrix: int, device: torch.device) -> dict[Role, torch.Tensor]:
        """Return one matrix's group index and channel scales, each as a row."""
        fields, width = {each.part: each for each in self.tiling.encoding.fields}, self.tiling.form.shape[-1]
        for part, data in self.calibration:
            if (part, device) not in self._calibrated:
                rows = torch.frombuffer(bytearray(data), dtype=fields[part].dtype).view(-1, 1, width)
                self._calibrated[part, device] = rows.to(device)
        held = {fields[part].role: self._calibrated[part, device] for part, _ in self.calibration}
        return {role: rows[matrix % len(rows)] for role, rows in held.items()}


class Requests:
    """Collects what one rank's destination needs of the `selected` source weights."""

    def __init__(self, numbers: Mapping[str, int], selected: Collection[str]) -> None:
        self._numbers, self.selected = numbers, selected
        self._forms: dict[Form, int] = {}
        self._outputs: dict[_RequestKey, int] = {}
        self._sinks: dict[tuple[int, Box], list[Sink]] = {}
        self._quantized: dict[str, int] = {}
        self.dense_copies: list[tuple[list[torch.Tensor], LazyTensor]] = []
        self.paddings: list[Copy] = []
        """Rows of zeros after packed ones. The two may share words."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [each for sinks in self._sinks.values() for sink in sinks for each in sink.tensors]

    def quantize_as(self, config: dict[str, Any], modelopt_config: dict[str, Any]) -> None:
        """Call this before `add_quantized`, with the configs of the destination's checkpoint."""
        self._method, self._powers_of_two = method_of(config, modelopt_config), rounds_scales_up(config)

    def add_dense(self, dst: Any, values: LazyTensor, stored: torch.dtype | None = None) -> None:
        """Want `dst[...] = values`. They are first rounded to `stored`, if an export would store them so."""
        self.dense_copies.append(([dst], values))
        for piece in (each for shared in values.pieces for each in shared.one_by_one() if all(each.box)):
            (weight,), shape = piece.sources, tuple(map(len, piece.box))
            if weight.name in self.selected:
                dtype = stored if stored in (torch.bfloat16, torch.float16) else dst.dtype
                own = weight.encoding.codes.dtype
                dtype = own if not weight.encoding.quantized and own.itemsize < dtype.itemsize else dtype
                box = tuple(map(range, shape))
                form = Form(shape, unquantized(dtype), ((piece.box, box, tuple(range(len(box)))),))
                view = with_source_axes(dst[as_slices(piece.place)], piece.box, piece.axes)
                self._sinks.setdefault((self._output(weight.name, form, [weight]), box), []).append(Sink(view))

    def add_dense_piece(self, dst: Any, piece: Piece, values: LazyTensor, stored: torch.dtype) -> None:
        """Want one piece of a copy from an unquantized weight, which gets these `values`."""
        view = with_source_axes(dst[as_slices(piece.place)], piece.box, piece.axes)
        self.add_dense(view, values.region(tuple((each,) for each in piece.box)), stored)

    def add_quantized(self, dst: Any, piece: Piece, values: LazyTensor) -> bool:
        """Want one piece of a copy from a quantized weight, which gets `values`. Return whether it is selected."""
        (weight,), names = piece.sources, {each.name for each in values.sources}
        left_out = [name for name in names if name not in self.selected]
        if 0 < len(left_out) < len(names):
            raise LayoutError(
                f"{weight.name} is quantized as one, but `select` leaves out its {listing(sorted(left_out), 3)}. "
                "Select all of its sources, or none."
            )
        if not weight.encoding.is_plain:
            raise LayoutError(
                f"{weight.name} is {weight.encoding.label} in the destination, which a sync cannot write. Load the "
                "destination dense, or from an export in another format."
            )
        # Even one that is left out is announced, since others may share its global scale.
        if weight.name not in self._quantized:
            calibration, encoding = calibration_of(weight), densely_packed(weight.encoding)
            fields = (x for x in encoding.fields if x.role not in CALIBRATED_ROLES or x.part in dict(calibration))
            encoding, turned = replace(encoding, fields=tuple(fields)), _turned(values, encoding)
            form = Form(
                turned.shape, encoding, _pieces_of(turned), self._method.limits(weight.name), self._powers_of_two
            )
            self._quantized[weight.name] = self._output(weight.name, form, turned.sources, calibration)
        if not left_out and all(piece.box):
            key = self._quantized[weight.name], with_row_groups(weight.encoding).oriented(bounds([piece.box]))
            self._sinks.setdefault(key, []).append(Sink(_changing(dst), piece))
        return not left_out

    def add_padding(self, dst: Any, piece: Piece) -> None:
        self.paddings.append(Copy(_changing(dst), LazyTensor(dst.shape, [piece])))

    def announcement(self) -> _Announcement:
        forms, keys = list(self._forms), list(self._outputs)
        wants = [(at, box, _parts_for(forms[keys[at][1]].encoding, each)) for (at, box), each in self._sinks.items()]
        return forms, keys, wants

    def share(self, comm: Communicator, holdings: SourceLayout) -> list[RequestedWeight]:
        """Return all ranks' outputs, in the same order on each. Every rank must call this."""
        gathered = gather_once(comm, self.announcement(), _Announcement)
        alike: dict[int, list[int]] = {}
        for rank, each in enumerate(gathered):
            alike.setdefault(id(each), []).append(rank)
        outputs: dict[object, RequestedWeight] = {}
        tilings: dict[object, Tiling] = {}
        placements = {number: None for _, keys, _ in gathered for key in keys for number in key[2]}
        placed = {number: holdings.placement(number) for number in placements}
        for ranks in alike.values():
            (forms, keys, wants), own = gathered[ranks[0]], []
            for name, number, sources, calibration in keys:
                if (output := outputs.get(key := (name, forms[number], sources, calibration))) is None:
                    kind = forms[number], tuple(map(placed.__getitem__, sources))
                    tiling = tilings.get(kind) or tilings.setdefault(kind, Tiling(*kind))
                    output = outputs[key] = RequestedWeight(
                        name, tiling, [holdings.weights[x] for x in sources], calibration
                    )
                own.append(output)
            for number, box, parts in wants:
                own[number].wants.setdefault((box, parts), []).extend(ranks)
            for (number, box), sinks in self._sinks.items() if comm.rank in ranks else ():
                own[number].sinks[box] = sinks
        return list(outputs.values())

    def _output(self, name: str, form: Form, sources: Iterable[Any], calibration: Calibration = ()) -> int:
        numbers = tuple(self._numbers[each.name] for each in sources)
        key = (name, self._forms.setdefault(form, len(self._forms)), numbers, calibration)
        return self._outputs.setdefault(key, len(self._outputs))


def calibration_of(weight: QuantizedTensor) -> Calibration:
    """Read a weight's calibrated parts. A group index that only counts the groups is left out."""
    encoding, found = with_row_groups(weight.encoding), []
    for each in (each for each in encoding.fields if each.role in CALIBRATED_ROLES):
        if not isinstance(part := weight.parts[each.part], StoredTensor):
            raise LayoutError(
                f"Quantizing {weight.name} needs all of its {each.part}, which a snapshot does not have. Load the "
                "destination from the checkpoint itself."
            )
        (data,) = read_ranges([(part.file, part.offset, part.nbytes)])
        if each.role is Role.GROUP_INDEX:
            index = torch.frombuffer(bytearray(data), dtype=each.dtype).view(-1, part.shape[-1])
            for row in index:
                check_group_index(weight.name, row, encoding.fields[1].cell[COLUMNS])
            if not encoding.shuffled and (index.diff() >= 0).all():
                continue
        found.append((each.part, data))
    return tuple(found)


def _turned(values: LazyTensor, encoding: Encoding) -> LazyTensor:
    return values.transpose(-1, -2) if with_row_groups(encoding).transposed else values


def _pieces_of(values: LazyTensor) -> tuple[Any, ...]:
    return tuple((each.box, each.place, each.axes) for shared in values.pieces for each in shared.one_by_one())


def _meaning(encoding: Encoding) -> object:
    fields = [each for each in densely_packed(encoding).fields if each.role not in CALIBRATED_ROLES]
    return fields, encoding.transposed, encoding.global_divides, encoding.is_plain


def _changing(dst: Any) -> Any:
    """Return a packed destination with only the parts that depend on the values."""
    if not isinstance(dst, QuantizedTensor):
        return dst
    parts = [each.part for each in dst.encoding.fields if each.role not in CALIBRATED_ROLES]
    return replace(dst, parts={part: each for part, each in dst.parts.items() if part in parts})


def _parts_for(encoding: Encoding, sinks: list[Sink]) -> tuple[str, ...]:
    parts = (each.part for each in encoding.fields if each.role not in CALIBRATED_ROLES)
    return tuple(part for part in parts if any(torch.is_tensor(dst) or part in dst.parts for dst, _ in sinks))
