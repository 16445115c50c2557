"""Bringing the reference's scales and zero points to the ranks that quantize. They are read once, and never change.

A matrix's grid is one tensor of (scales and zero points, cells down, cells across), on the quantizer's axes. A scale of
zero stands for one that is not known.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch

from shardload.boxes import Box, as_slices, shape_of, volume
from shardload.core.quantized import QuantizedTensor
from shardload.core.tiles import batches
from shardload.formats.encoding import GRID_ROLES, Encoding, Field, Role
from shardload.kernels.grids import Grid
from shardload.kernels.reference import stored_numbers
from shardload.quantize.axes import groups_run_down
from shardload.quantize.box_math import relative
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.scales import next_power_of_two
from shardload.quantize.source_layout import RankSet
from shardload.ranks.links import Links
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File

BATCH_BYTES = 32 << 20
_Matrix = tuple[OutputWeight, int]
FileRange = tuple[File, int, int]


class ReferenceGrids(Protocol):
    """One weight's reference, as a rank can read it."""

    def ranges(self, matrix: int, roles: Sequence[Role]) -> list[FileRange]:
        """Return what must be read from files for these fields of a matrix."""

    def numbers(self, matrix: int, roles: Sequence[Role], contents: Iterator[bytes]) -> list[torch.Tensor]:
        """Return those of the fields that the weight has, taking from `contents` what was read for them."""


class StoredGrids(NamedTuple):
    """The grids of a weight in a checkpoint's files."""

    weight: QuantizedTensor

    def ranges(self, matrix: int, roles: Sequence[Role]) -> list[FileRange]:
        ranges = []
        for field in fields_with(self.weight.encoding, roles):
            part = self.weight.parts[field.part]
            count = self.weight.shape[0] if "e" in field.axes else 1
            nbytes = part.nbytes // count
            ranges.append((part.file, part.offset + matrix % count * nbytes, nbytes))
        return ranges

    def numbers(self, matrix: int, roles: Sequence[Role], contents: Iterator[bytes]) -> list[torch.Tensor]:
        encoding, numbers = self.weight.encoding, []
        for field in fields_with(encoding, roles):
            stored = torch.frombuffer(bytearray(next(contents)), dtype=field.dtype)
            numbers.append(matrix_numbers(self.weight, field, stored))
        return numbers


class Reference(NamedTuple):
    """Who can read one weight's reference."""

    readers: RankSet
    is_whole: bool
    """Each reader has all of it. Otherwise each has a part, and the parts are merged."""
    own: ReferenceGrids | None

    def is_read_by(self, rank: int) -> bool:
        """Return whether a rank needs no other's help."""
        return self.is_whole and rank in self.readers


class _KeptGrid(NamedTuple):
    """Some cells of a matrix, and their grid."""

    cells: Box
    grid: torch.Tensor


class _GridRound(NamedTuple):
    provided: list[_Matrix]
    """The matrices whose grids this rank reads for others."""
    expected: dict[int, list[_Matrix]]
    """Those that it is sent, by the rank that provides them."""


class References:
    """Every rank must create it, and call `share` before any grid is used.

    A rank keeps the grids of all that it holds of the source. With `once`, it reads its own as it needs them.
    """

    def __init__(
        self, references: Mapping[OutputWeight, Reference], rank: int, device: torch.device, once: bool
    ) -> None:
        self._references, self._rank, self._device = references, rank, device
        self._held: dict[_Matrix, _KeptGrid] = {}
        self._read_one = lru_cache(maxsize=4)(lambda weight, matrix: next(_read(references, [(weight, matrix)])))
        for weight, reference in references.items():
            box = weight.geometry.held_box(rank)
            if box is None or not weight.is_written or (once and reference.is_read_by(rank)):
                continue
            cells, encoding = weight.geometry.cells(box), weight.geometry.encoding
            shape = len(fields_with(encoding, GRID_ROLES)), *shape_of(cells)
            for matrix in weight.geometry.matrices(box):
                grid = torch.zeros(shape, dtype=_compact_dtype(encoding), device=device)
                self._held[weight, matrix] = _KeptGrid(cells, grid)

    def planes_of(self, weight: OutputWeight, matrix: int, cells: Box) -> Callable[[], torch.Tensor]:
        """Return a function that gives the reference's scales and zero points for some cells, as they are kept."""
        if (weight, matrix) in self._held:
            held_cells, grid = self._held[weight, matrix]
            planes = grid[:, *as_slices(relative(cells, held_cells))]
            return lambda: planes
        return lambda: self._read_one(weight, matrix)[:, *as_slices(cells)]

    def as_grid(self, weight: OutputWeight, planes: torch.Tensor) -> Grid:
        scales, *zeros = planes.to(self._device, torch.float32, non_blocking=self._device.type == "cuda").contiguous()
        return Grid(next_power_of_two(scales) if weight.geometry.spec.powers_of_two else scales, *zeros)

    def global_scales(self, matrices: Sequence[_Matrix]) -> list[float]:
        """Return the reference's global scale for each matrix of which this rank is to read it, and otherwise zero."""
        own = {}
        for turn, (weight, matrix) in enumerate(matrices):
            reference = self._references.get(weight)
            if reference and reference.own is not None and self._rank in _providers(reference, turn):
                own[weight, matrix] = reference.own
        read = _read_fields([(grids, matrix) for (_, matrix), grids in own.items()], (Role.GLOBAL_SCALE,))
        scales = {key: float(numbers[0]) for key, numbers in zip(own, read, strict=True)}
        return [scales.get(matrix, 0.0) for matrix in matrices]

    def share(self, links: Links) -> None:
        """Read what this rank can, and swap the rest, in rounds that bound the memory."""
        own = [key for key in self._held if self._references[key[0]].is_read_by(self._rank)]
        for batch in batches(own, lambda key: _grid_bytes(key[0]), BATCH_BYTES):
            for key, grid in zip(batch, _read(self._references, batch), strict=True):
                cells, held = self._held[key]
                held.copy_(grid[:, *as_slices(cells)])
        for provided, expected in self._rounds():
            self._swap(links, provided, expected)

    def _rounds(self) -> list[_GridRound]:
        rounds: defaultdict[int, _GridRound] = defaultdict(lambda: _GridRound([], {}))
        provided_bytes = Counter[int]()
        for turn, (weight, reference) in enumerate(self._references.items()):
            if not weight.is_written or not lacks_reference(weight, reference):
                continue
            for provider in _providers(reference, turn):
                for matrix in range(weight.geometry.matrix_count):
                    provided, expected = rounds[provided_bytes[provider] // BATCH_BYTES]
                    provided_bytes[provider] += _grid_bytes(weight)
                    if provider == self._rank:
                        provided.append((weight, matrix))
                    if (weight, matrix) in self._held and not reference.is_read_by(self._rank):
                        expected.setdefault(provider, []).append((weight, matrix))
        return [rounds[number] for number in sorted(rounds)]

    def _swap(self, links: Links, provided: list[_Matrix], expected: dict[int, list[_Matrix]]) -> None:
        outgoing: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        for (weight, matrix), grid in zip(provided, _read(self._references, provided), strict=True):
            geometry, reference = weight.geometry, self._references[weight]
            for rank, box in geometry.held_boxes.items():
                if matrix in geometry.matrices(box) and not reference.is_read_by(rank):
                    outgoing[rank].append(grid[:, *as_slices(geometry.cells(box))].flatten())
        sends = {rank: torch.cat(grids).to(links.device) for rank, grids in outgoing.items()}
        sizes = {rank: [self._held[key].grid.numel() for key in keys] for rank, keys in expected.items()}
        receives = {
            rank: torch.empty(sum(counts), dtype=torch.float32, device=links.device) for rank, counts in sizes.items()
        }
        if self._rank in sends:
            receives[self._rank] = sends.pop(self._rank)
        posted = [(message, rank) for rank, message in receives.items() if rank != self._rank]
        links.post(posted, [(message, rank) for rank, message in sends.items()])
        links.wait()
        for rank, keys in expected.items():
            for key, flat in zip(keys, receives[rank].split(sizes[rank]), strict=True):
                held = self._held[key].grid
                grid = flat.view(held.shape).to(held)
                held.copy_(torch.where(grid[0] != 0, grid, held) if held[0].any() else grid)


def lacks_reference(weight: OutputWeight, reference: Reference) -> bool:
    """Return whether any rank that holds some of a weight's values must be sent its reference."""
    return not reference.is_whole or not weight.geometry.is_held_only_by(reference.readers)


def fields_with(encoding: Encoding, roles: Sequence[Role]) -> list[Field]:
    return [field for role in roles if (field := encoding.field(role))]


def matrix_numbers(weight: QuantizedTensor, field: Field, stored: torch.Tensor) -> torch.Tensor:
    """Return the numbers in one matrix's part of a weight, on the quantizer's axes."""
    rows, columns = weight.encoding.oriented(weight.shape)[-2:]
    numbers = stored_numbers(field, stored, (rows, columns))
    return numbers.T if groups_run_down(weight.encoding) else numbers


def _read(references: Mapping[OutputWeight, Reference], matrices: Sequence[_Matrix]) -> Iterator[torch.Tensor]:
    """Yield the grids of some matrices that this rank can read."""
    readable = [(own, matrix) for weight, matrix in matrices if (own := references[weight].own) is not None]
    for numbers in _read_fields(readable, GRID_ROLES):
        yield torch.stack(numbers).contiguous()


def _read_fields(matrices: Sequence[tuple[ReferenceGrids, int]], roles: Sequence[Role]) -> Iterator[list[torch.Tensor]]:
    """Read some fields of all the matrices at once, and yield each matrix's numbers."""
    contents = iter(read_ranges([found for grids, matrix in matrices for found in grids.ranges(matrix, roles)]))
    for grids, matrix in matrices:
        yield grids.numbers(matrix, roles, contents)


def _providers(reference: Reference, turn: int) -> RankSet:
    readers = reference.readers
    return (readers[turn % len(readers)],) if reference.is_whole else readers


def _grid_bytes(weight: OutputWeight) -> int:
    geometry = weight.geometry
    return 8 * volume(geometry.cells(geometry.whole))


def _compact_dtype(encoding: Encoding) -> torch.dtype:
    """Return the smallest dtype that holds an encoding's scales and zero points."""
    kinds = {field.kind for field in fields_with(encoding, GRID_ROLES)}
    if "f32" in kinds or {"f16", "bf16"} <= kinds:
        return torch.float32
    return torch.float16 if "f16" in kinds else torch.bfloat16
