"""The jobs for one kind of piece, which serve every weight of that kind."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, product
from typing import Any, TypeVar

import numpy as np
import torch

from shardload.arrays import positions_within
from shardload.boxes import Box, Shape, contiguous_strides, in_chunks, shape_of
from shardload.core.lazy import Piece
from shardload.core.quantized import QuantizedTensor
from shardload.core.sources import Sources
from shardload.formats.encoding import COLUMNS, MOST_FIELDS, ROWS, Encoding, stacked, unquantized
from shardload.kernels.jobs import JOB, Op, Operation
from shardload.storage.files import File
from shardload.storage.header import StoredTensor, TensorInfo

StoredClass = TypeVar("StoredClass", bound=StoredTensor)

_META = torch.device("meta")
# A template's row is a job's numbers, then the stride from source to source, and then each field's part.
_JOB_LENGTH = JOB.itemsize // 8
_ACROSS_SOURCES = _JOB_LENGTH
_FIRST_PART = _JOB_LENGTH + 1


class BoxAddress:
    """Where in one of a copy's destination tensors a box goes. Offsets and strides are in bytes."""

    def __init__(self, number: int, tensor: Any, place: Box, strides: Sequence[int], across_sources: int = 0) -> None:
        """`strides` are in elements, for the axes of `place`. `across_sources` is the stride from source to source."""
        size = tensor.dtype.itemsize
        self.number = number
        self.dtype = tensor.dtype
        self.device = getattr(tensor, "device", _META)
        self.offset = size * sum(indices.start * stride for indices, stride in zip(place, strides, strict=True))
        self.strides = [size * indices.step * stride for indices, stride in zip(place, strides, strict=True)]
        self.across_sources = size * across_sources


def memory_of(tensor: Any) -> object:
    """Return all that a template depends on, of a destination tensor."""
    if isinstance(tensor, TensorInfo):
        return tensor.dtype, tensor.shape
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def strides_of(tensor: Any) -> Sequence[int]:
    if isinstance(tensor, TensorInfo):
        return contiguous_strides(tensor.shape)
    return tuple(tensor.stride())


class Template:
    """Jobs whose addresses count from the start of a weight's parts, and the weights that they are used for."""

    def __init__(self, chunk_bytes: int) -> None:
        self.rows: list[tuple[int, ...]] = []
        self._chunk_bytes = chunk_bytes
        self._operations: dict[Operation, int] = {}
        self._parts: dict[str, int] = {}
        self._sources: Sources[QuantizedTensor] = Sources()
        self._uses: list[tuple[int, int, int]] = []

    def add(
        self,
        operation: Operation,
        view: BoxAddress,
        box: Box,
        shape: Shape = (),
        parts: Sequence[str] = (),
        place: tuple[int, int] = (0, 0),
    ) -> None:
        """Add a job for each matrix of `box`, which is in a stack of this `shape`. `parts` name the source's fields."""
        fields = operation.source.fields if operation.source else ()
        matrix_bytes = [0] * MOST_FIELDS
        part_numbers = [-1] * MOST_FIELDS
        for slot, (field, part) in enumerate(zip(fields, parts, strict=True)):
            part_numbers[slot] = self._parts.setdefault(part, len(self._parts))
            if len(parts) == 1 or "e" in field.axes:
                height, width = operation.matrix
                matrix_bytes[slot] = field.extent(ROWS, height) * field.row_bytes(width)
        number = self._operations.setdefault(operation, len(self._operations))
        if not all(box):
            return
        *stack, rows, columns = box
        first = (rows.start, columns.start)
        step = (rows.step if len(rows) > 1 else 1, columns.step if len(columns) > 1 else 1)
        rectangle = (*view.strides[-2:], *place, *first, *step, len(rows), len(columns))
        for stack_indices in product(*map(enumerate, stack)):
            offset = view.offset
            matrix = 0
            for (position, index), size, stride in zip(stack_indices, shape, view.strides, strict=False):
                offset += position * stride
                matrix = matrix * size + index
            bases = [matrix * nbytes for nbytes in matrix_bytes]
            job = (number, 0, view.number, offset, *rectangle, *bases, 0)  # `jobs` fills in the source and its offset
            self.rows.append((*job, view.across_sources, *part_numbers))

    def add_elements(self, part: str, dtype: torch.dtype, shape: Shape, box: Box, view: BoxAddress) -> None:
        """Add the jobs for a box of a tensor that stores each element as itself."""
        while len(shape) < 2:
            shape = (1, *shape)
            box = (range(1), *box)
            view.strides = [0, *view.strides]
        # A convolution's kernel would otherwise be thousands of tiny matrices.
        while len(shape) > 2 and shape_of(box[-2:]) == shape[-2:] and _adjacent(view.strides, shape):
            shape = (*shape[:-2], shape[-2] * shape[-1])
            box = (*box[:-2], range(shape[-1]))
            del view.strides[-2]
        # A single row is read only where it is needed, and a long one is read in parts.
        if len(box[-2]) == 1 or shape[-1] * dtype.itemsize > self._chunk_bytes:
            shape = (*shape[:-1], 1, shape[-1])
            box = (*box[:-1], range(1), box[-1])
            view.strides.insert(-1, 0)
        op = Op.COPY if dtype == view.dtype else Op.DECODE
        operation = Operation(op, view.dtype, view.device, unquantized(dtype), (shape[-2], shape[-1]))
        self.add(operation, view, box, shape, [part])

    def add_fill(self, value: int, shape: Shape, view: BoxAddress) -> None:
        view.strides = [0, 0, *view.strides]
        operation = Operation(Op.FILL, view.dtype, view.device, arguments=(value,))
        self.add(operation, view, tuple(map(range, (1, 1, *shape))))

    def use(self, sources: Sequence[QuantizedTensor], destination: int, step: int = 0) -> None:
        """Use the jobs for each source. `destination` is the position of the first tensor in the program's list.

        With a `step`, each source has that many tensors of its own. Without, the sources are a stack in one.
        """
        self._sources.extend(sources)
        self._uses.append((destination, step, len(sources) or 1))

    def has(self, op: Op) -> bool:
        return any(operation.op is op for operation in self._operations)

    @property
    def files(self) -> list[File]:
        """The file of each part that the jobs read."""
        return list(chain.from_iterable(map(self._sources.files, self._parts)))

    def stored_as(self, kind: type[StoredClass]) -> list[StoredClass]:
        """Return those of the parts that are of this class."""
        found = []
        for part in self._parts:
            if any(type(sample.parts[part]) is kind for sample in self._sources.samples()):
                found += [stored for stored in self._sources.stored(part) if isinstance(stored, kind)]
        return found

    def jobs(self, operations: dict[Operation, int], sources: Sources[Any], starts: Mapping[File, int]) -> np.ndarray:
        """Return the jobs of all uses. Their operations and sources are added to the program's."""
        table = np.array(self.rows, np.int64)
        destinations, steps, counts = np.array(self._uses).T
        source_count = counts.sum()
        # `jobs` has a row for each source, and a column for each of the template's jobs.
        jobs = np.tile(table[:, :_JOB_LENGTH], (source_count, 1)).view(JOB).reshape(source_count, -1)
        numbers = np.array([operations.setdefault(operation, len(operations)) for operation in self._operations])
        jobs["operation"] = numbers[table[:, 0]]
        jobs["source"] = len(sources) + np.arange(source_count)[:, None]

        positions = positions_within(counts)
        steps = steps.repeat(counts)
        jobs["destination"] += (destinations.repeat(counts) + positions * steps)[:, None]
        jobs["offset"] += np.where(steps, 0, positions)[:, None] * table[:, _ACROSS_SOURCES]

        # A last column of zeros serves the jobs that have fewer fields.
        addresses = np.zeros((source_count, len(self._parts) + 1), np.int64)
        for part, number in self._parts.items():
            addresses[:, number] = self._sources.addresses(part, starts)
        jobs["bases"] += addresses[:, table[:, _FIRST_PART:]]

        decoded = [operation.source for operation in self._operations if operation.op is Op.DECODE]
        if any(encoding and encoding.flat for encoding in decoded):
            jobs["scale_offset"] = np.array([source.scale_offset for source in self._sources])[:, None]
        sources.extend(self._sources)
        return jobs.ravel()


def dense_template(template: Template, dst: Any, piece: Piece) -> None:
    """Add the jobs that put a piece's values into a tensor."""
    strides = strides_of(dst)
    across_sources = 0
    for source_axis, place, stride in zip(piece.axes, piece.place, strides, strict=True):
        if source_axis is None and len(place) > 1:
            across_sources += stride * place.step
    view = BoxAddress(0, dst, piece.place, strides, across_sources)
    # From here on, the strides are in the order of the source's axes.
    stride_along = dict(zip(piece.axes, view.strides, strict=True))
    view.strides = [stride_along.get(axis, 0) for axis in range(len(piece.box))]
    if not piece.sources:
        return template.add_fill(0, shape_of(piece.box), view)
    encoding: Encoding = piece.sources[0].encoding
    shape = piece.sources[0].shape
    if not encoding.quantized:
        return template.add_elements(encoding.codes.part, encoding.codes.dtype, shape, piece.box, view)
    view.strides = list(encoding.oriented(tuple(view.strides)))
    return _add_decoding(template, encoding, encoding.oriented(shape), encoding.oriented(piece.box), view)


def _add_decoding(template: Template, encoding: Encoding, shape: Shape, box: Box, view: BoxAddress) -> None:
    """Add the jobs for a box, which is in stored order, of the matrices that the kernels see."""
    count, *matrix = encoding.matrices(*shape[-2:])
    source = stacked(encoding) if encoding.chunk_rows else encoding
    operation = Operation(Op.DECODE, view.dtype, view.device, source, (matrix[ROWS], matrix[COLUMNS]))
    add = partial(template.add, operation, view, parts=[field.part for field in encoding.fields])
    *stack, rows, columns = box
    if encoding.chunk_rows:
        view.strides.insert(-2, 0)
        for chunk, skipped, own in in_chunks(rows, encoding.chunk_rows):
            add((*stack, range(chunk, chunk + 1), own, columns), (*shape[:-2], count), place=(skipped, 0))
    elif tuple(matrix) == shape[-2:] or not all(box):
        add(box, shape)
    elif rows.step == 1 and len(columns) == shape[-1] and _adjacent(view.strides, shape):
        # The kernels see the matrix as one long row, of which this is one run.
        add((range(1), range(rows.start * shape[-1], rows.stop * shape[-1])))
    else:
        for position, row in enumerate(rows):
            start = row * shape[-1]
            add((range(1), range(start + columns.start, start + columns.stop, columns.step)), place=(position, 0))


def _adjacent(strides: Sequence[int], shape: Shape) -> bool:
    """Return whether each row of a destination starts where the last one ends."""
    return strides[-2] == strides[-1] * shape[-1]
