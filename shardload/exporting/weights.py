"""An export's outputs as the quantizer takes them, with the ranks that hold their values and their references."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from msgspec.structs import replace

from shardload.boxes import shape_of
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece, lazy, stack
from shardload.core.loader import Loader
from shardload.core.quantized import QuantizedTensor, in_memory, unchanged
from shardload.errors import LayoutError
from shardload.families.family import Family
from shardload.families.fusing import fused_name
from shardload.formats.encoding import GRID_ROLES, Encoding, Role, stacked, stored_shapes
from shardload.quantize.calibration import Calibration, calibrated_fields, read_calibrations
from shardload.quantize.geometry import Geometries
from shardload.quantize.output import Output
from shardload.quantize.output_weight import Specs
from shardload.quantize.references import Reference, StoredGrids
from shardload.quantize.source_layout import RankSet, SourceLayout
from shardload.quantize.source_reader import SourceReader
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.storage.files import File
from shardload.storage.header import StoredTensor
from shardload.storage.memory import ComputedFile
from shardload.sync.announcements import Requested
from shardload.sync.requested_weight import RequestedWeight

_REFERENCE_ROLES = (*GRID_ROLES, Role.GLOBAL_SCALE, Role.GROUP_INDEX, Role.CHANNEL_SCALE)


def weights_of(
    comm: Communicator, outputs: Sequence[Output], checkpoint: Checkpoint, reader: SourceReader, family: Family
) -> Requested:
    """Return a weight for each output, none of which must be empty. Every rank must call this."""
    outputs = [_with_chunks_stacked(_with_padding_as_source(output)) for output in outputs]
    sources_by_output = [output.source.sources for output in outputs]
    sources = list({id(source): source for of_output in sources_by_output for source in of_output}.values())
    references = [output.reference for output in outputs if output.reference is not None]
    visibility = _Visibility(comm, [*sources, *references])
    _bring_together(comm, outputs, sources, visibility, reader)
    geometries = Geometries(SourceLayout(comm, sources, reader))
    source_ids = {id(source): index for index, source in enumerate(sources)}
    specs = Specs(checkpoint)
    calibrations, differing = _calibrations(comm, outputs, specs, visibility)
    # Fused modules share a global scale, so one may keep its own only if all do.
    with_global_scale = [index for index, output in enumerate(outputs) if output.encoding.field(Role.GLOBAL_SCALE)]
    if not all(specs.has_same_codes(outputs[index]) and index not in differing for index in with_global_scale):
        differing.update(with_global_scale)
    requested = Requested([], {})
    for index, (output, of_output) in enumerate(zip(outputs, sources_by_output, strict=True)):
        calibration = calibrations.get(index, ())
        spec = specs.spec_of(output, calibration, may_pass=index not in differing)
        geometry = geometries.geometry(spec, [source_ids[id(source)] for source in of_output])
        fused = fused_name(output.name, family) if output.encoding.field(Role.GLOBAL_SCALE) else ""
        weight = RequestedWeight(output.name, geometry, of_output, calibration, fused)
        requested.weights.append(weight)
        if output.reference is not None and weight.is_rounded:
            readers = visibility.reference_readers(output.reference)
            own = StoredGrids(output.reference) if comm.rank in readers else None
            requested.references[weight] = Reference(readers, is_whole=True, own=own)
    return requested


class _Visibility:
    """Which ranks see the files of some weights."""

    def __init__(self, comm: Communicator, weights: Sequence[QuantizedTensor]) -> None:
        self.files = list(dict.fromkeys([part.file for weight in weights for part in weight.parts.values()]))
        self._positions = {file: position for position, file in enumerate(self.files)}
        self._seen_by_rank = gather_once(comm, bytes([file.visible for file in self.files]), bytes)
        self.is_complete = not any(0 in seen for seen in set(self._seen_by_rank))
        self.readers = cache(self._readers)

    def reference_readers(self, reference: QuantizedTensor) -> RankSet:
        fields = [field for field in reference.encoding.fields if field.role in _REFERENCE_ROLES]
        if readers := self.readers(*{reference.parts[field.part].file for field in fields}):
            return readers
        raise LayoutError(
            f"No rank sees all the scales and zero points of {reference.name} in the checkpoint to be like. Put its "
            "files where one rank sees them all."
        )

    def weight_readers(self, weight: QuantizedTensor) -> RankSet:
        return self.readers(*{part.file for part in weight.parts.values()})

    def _readers(self, *files: File) -> RankSet:
        positions = [self._positions[file] for file in files]
        return tuple([rank for rank, seen in enumerate(self._seen_by_rank) if all(seen[at] for at in positions)])


def _with_padding_as_source(output: Output) -> Output:
    """Give the pieces that are zeros a source, which every rank holds."""
    values = output.source
    if all(piece.sources for piece in values.pieces):
        return output
    name, dtype, axes = f"the padding of {output.name}", output.source_dtype, tuple(range(len(values.shape)))
    file = ComputedFile(name, values.shape, dtype, lambda box: torch.zeros(shape_of(box), dtype=dtype, device="cpu"))
    zeros = unchanged(StoredTensor(name, dtype, values.shape, file, 0, file.size))
    pieces = [piece if piece.sources else Piece((zeros,), piece.place, piece.place, axes) for piece in values.pieces]
    return output._replace(source=LazyTensor(values.shape, pieces))


def _with_chunks_stacked(output: Output) -> Output:
    """A matrix whose chunks each have their own scales is stored just as a stack of them would be."""
    if not output.encoding.chunk_rows:
        return output
    matrices = output.source.unbind() if len(output.source.shape) == 3 else [output.source]
    source = stack([chunk for matrix in matrices for chunk in matrix.split(output.encoding.chunk_rows)])
    reference = output.reference
    if reference is not None:
        encoding = _as_stack(reference.encoding)
        shapes = stored_shapes(encoding, source.shape)
        parts = {part: replace(reference.parts[part], shape=shape) for part, shape in shapes.items()}
        reference = QuantizedTensor(reference.name, source.shape, encoding, parts)
    return output._replace(source=source, encoding=_as_stack(output.encoding), reference=reference)


def _as_stack(encoding: Encoding) -> Encoding:
    unchunked = replace(encoding, chunk_rows=0)
    return unchunked if "e" in encoding.codes.axes else stacked(unchunked)


def _calibrations(
    comm: Communicator, outputs: Sequence[Output], specs: Specs, visibility: _Visibility
) -> tuple[dict[int, Calibration], set[int]]:
    """Return the references' calibrations by output, and the outputs whose source may have another."""
    own_references, own_sources = {}, {}
    for index, output in enumerate(outputs):
        if (reference := output.reference) is None:
            continue
        source = output.source.pieces[0].sources[0]
        could_pass = source.encoding.quantized and specs.has_same_codes(output)
        if not calibrated_fields(reference) and not (could_pass and calibrated_fields(source)):
            continue
        readers = visibility.reference_readers(reference)
        if readers[index % len(readers)] == comm.rank:
            own_references[index] = reference
            if could_pass and comm.rank in visibility.weight_readers(source):
                own_sources[index] = source
    of_references = dict(zip(own_references, read_calibrations(list(own_references.values())), strict=True))
    of_sources = dict(zip(own_sources, read_calibrations(list(own_sources.values())), strict=True))
    own = [(index, calibration, of_sources.get(index) != calibration) for index, calibration in of_references.items()]
    calibrations, differing = {}, set()
    for of_rank in comm.gather(own, list[tuple[int, Calibration, bool]]):
        for index, calibration, differs in of_rank:
            calibrations[index] = calibration
            if differs:
                differing.add(index)
    return calibrations, differing


def _bring_together(
    comm: Communicator, outputs: Sequence[Output], sources: Sequence[Any], visibility: _Visibility, reader: SourceReader
) -> None:
    """Load onto one rank each quantized weight that none sees whole, such as one that straddles two hosts' files."""
    if visibility.is_complete:
        return
    groups = [[source] for source in sources if source.encoding.quantized and not visibility.weight_readers(source)]
    for output in outputs:  # what is carried from several weights must be in one place too
        if output.is_carried and len(set(map(visibility.weight_readers, output.source.sources))) > 1:
            groups.append(output.source.sources)
    if not groups:
        return
    copies, loaded = [], {}
    places = {source.name: (source, turn % comm.size) for turn, group in enumerate(groups) for source in group}
    for name, (source, rank) in places.items():
        reader.brought[name] = None
        if rank == comm.rank:
            loaded[name] = _empty_parts(source.parts)
            copies += [Copy(tensor, lazy(unchanged(source.parts[part]))) for part, tensor in loaded[name].items()]
    files = {str(position): file for position, file in enumerate(visibility.files)}
    Loader(comm, files).compile(copies).run()
    for name, parts in loaded.items():
        source, _ = places[name]
        reader.brought[name] = replace(source, parts=in_memory(name, source.shape, source.encoding, parts).parts)


def _empty_parts(parts: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {part: torch.empty(stored.shape, dtype=stored.dtype, device="cpu") for part, stored in parts.items()}
