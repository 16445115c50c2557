"""The jobs for one kind of piece, which serve every weight of that kind."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import product
from operator import mul
from typing import Any

import numpy as np
import torch

from shardload.boxes import Box, Shape, in_chunks
from shardload.core.lazy import Piece
from shardload.core.quantized import QuantizedTensor
from shardload.formats.encoding import COLUMNS, MOST_FIELDS, ROWS, Encoding, stacked, unquantized
from shardload.kernels.jobs import JOB, Op, Operation
from shardload.storage.files import File
from shardload.storage.header import StoredTensor, TensorInfo

_META = torch.device("meta")


class BoxAddress:
    """Where in one of a copy's destination tensors a box goes. Offsets and strides are in bytes."""

    def __init__(self, number: int, tensor: Any, place: Box, strides: Sequence[int], across_sources: int = 0) -> None:
        """`strides` are in elements, for the axes of `place`. `across_sources` is the stride from source to source."""
        size = tensor.dtype.itemsize
        self.number, self.dtype, self.device = number, tensor.dtype, getattr(tensor, "device", _META)
        self.offset = size * sum(each.start * stride for each, stride in zip(place, strides, strict=True))
        self.strides = [size * each.step * stride for each, stride in zip(place, strides, strict=True)]
        self.across_sources = size * across_sources


def memory_of(tensor: Any) -> object:
    """Return all that a template depends on, of a destination tensor."""
    if isinstance(tensor, TensorInfo):
        return tensor.dtype, tensor.shape
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def strides_of(tensor: Any) -> Sequence[int]:
    if isinstance(tensor, TensorInfo):
        return [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
    return tuple(tensor.stride())


class Template:
    """Jobs whose addresses count from the start of a weight's parts, and the weights that they are used for."""

    def __init__(self, chunk_bytes: int) -> None:
        self.rows: list[tuple[int, ...]] = []
        self._chunk_bytes = chunk_bytes
        self._operations: dict[Operation, int] = {}
        self._parts: dict[str, int] = {}
        self._sources: list[QuantizedTensor] = []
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
        matrix_bytes, numbers = [0] * MOST_FIELDS, [-1] * MOST_FIELDS
        for slot, (field, part) in enumerate(
            zip(operation.source.fields if operation.source else (), parts, strict=True)
        ):
            numbers[slot] = self._parts.setdefault(part, len(self._parts))
            if len(parts) == 1 or "e" in field.axes:
                rows, columns = operation.matrix
                matrix_bytes[slot] = field.extent(ROWS, rows) * field.row_bytes(columns)
        number = self._operations.setdefault(operation, len(self._operations))
        rows_and_columns = [(each.start, each.step if len(each) > 1 else 1, len(each)) for each in box[-2:]]
        rectangle = (
            *view.strides[-2:],
            *place,
            *(each for pair in zip(*rows_and_columns, strict=True) for each in pair),
        )
        for leading in product(*map(enumerate, box[:-2])) if all(box) else ():
            offset, matrix = view.offset, 0
            for (at, index), size, stride in zip(leading, shape, view.strides, strict=False):
                offset, matrix = offset + at * stride, matrix * size + index
            bases = [matrix * each for each in matrix_bytes]
            self.rows.append((number, 0, view.number, offset, *rectangle, *bases, 0, view.across_sources, *numbers))

    def add_elements(self, part: str, dtype: torch.dtype, shape: Shape, box: Box, view: BoxAddress) -> None:
        """Add the jobs for a box of a tensor that stores each element as itself."""
        while len(shape) < 2:
            shape, box, view.strides = (1, *shape), (range(1), *box), [0, *view.strides]
        # A convolution's kernel would otherwise be thousands of tiny matrices.
        while len(shape) > 2 and tuple(map(len, box[-2:])) == shape[-2:] and _adjacent(view.strides, shape):
            shape, box = (*shape[:-2], shape[-2] * shape[-1]), (*box[:-2], range(shape[-2] * shape[-1]))
            del view.strides[-2]
        # A single row is read only where it is needed, and a long one is read in parts.
        if len(box[-2]) == 1 or shape[-1] * dtype.itemsize > self._chunk_bytes:
            shape, box = (*shape[:-1], 1, shape[-1]), (*box[:-1], range(1), box[-1])
            view.strides.insert(-1, 0)
        op, matrix = Op.COPY if dtype == view.dtype else Op.DECODE, (shape[-2], shape[-1])
        self.add(Operation(op, view.dtype, view.device, unquantized(dtype), matrix), view, box, shape, [part])

    def add_fill(self, value: int, shape: Shape, view: BoxAddress) -> None:
        view.strides = [0, 0, *view.strides]
        self.add(
            Operation(Op.FILL, view.dtype, view.device, arguments=(value,)), view, tuple(map(range, (1, 1, *shape)))
        )

    def use(self, sources: Sequence[QuantizedTensor], destination: int, step: int = 0) -> None:
        """Use the jobs for each source. `destination` is the position of the first tensor in the program's list.

        With a `step`, each source has that many tensors of its own. Without, the sources are a stack in one.
        """
        self._sources += sources
        self._uses.append((destination, step, len(sources) or 1))

    def has(self, op: Op) -> bool:
        return any(operation.op is op for operation in self._operations)

    @cached_property
    def stored_parts(self) -> list[StoredTensor]:
        return [source.parts[part] for source in self._sources for part in self._parts]

    def jobs(self, operations: dict[Operation, int], sources: list[Any], starts: Mapping[File, int]) -> np.ndarray:
        """Return the jobs of all uses. Their operations and sources are added to the program's."""
        table, width = np.array(self.rows, np.int64), JOB.itemsize // 8
        destinations, steps, counts = np.array(self._uses).T
        total = counts.sum()
        numbers = np.array([operations.setdefault(each, len(operations)) for each in self._operations])
        table[:, 0] = numbers[table[:, 0]]
        jobs = np.tile(table[:, :width], (total, 1)).view(JOB).reshape(total, -1)
        jobs["source"] = len(sources) + np.arange(total)[:, None]
        positions, steps = positions_within(counts), steps.repeat(counts)
        jobs["destination"] += (destinations.repeat(counts) + positions * steps)[:, None]
        jobs["offset"] += np.where(steps, 0, positions)[:, None] * table[:, width]
        # A last column of zeros serves the jobs that have fewer fields.
        addresses = np.zeros((total, len(self._parts) + 1), np.int64)
        addresses[:, :-1] = np.reshape(
            [starts[part.file] + part.offset for part in self.stored_parts], (total, len(self._parts))
        )
        jobs["bases"] += addresses[:, table[:, width + 1 :]]
        if any(each.op is Op.DECODE and each.source and each.source.flat for each in self._operations):
            jobs["scale_offset"] = np.array([each.scale_offset for each in self._sources])[:, None]
        sources += self._sources
        return jobs.ravel()


def dense_template(template: Template, dst: Any, piece: Piece) -> None:
    """Add the jobs that put a piece's values into a tensor."""
    strides = strides_of(dst)
    counting = (axis is None and len(place) > 1 for axis, place in zip(piece.axes, piece.place, strict=True))
    across = sum(map(mul, counting, map(mul, strides, (each.step for each in piece.place))))
    view = BoxAddress(0, dst, piece.place, strides, across)
    along = dict(zip(piece.axes, view.strides, strict=True))
    view.strides = [along.get(axis, 0) for axis in range(len(piece.box))]
    if not piece.sources:
        return template.add_fill(0, tuple(map(len, piece.box)), view)
    encoding: Encoding = piece.sources[0].encoding
    shape = piece.sources[0].shape
    if not encoding.quantized:
        return template.add_elements(encoding.codes.part, encoding.codes.dtype, shape, piece.box, view)
    shape, view.strides = encoding.oriented(shape), list(encoding.oriented(tuple(view.strides)))
    return _add_decoding(template, encoding, shape, encoding.oriented(piece.box), view)


def _add_decoding(template: Template, encoding: Encoding, shape: Shape, box: Box, view: BoxAddress) -> None:
    """Add the jobs for a box, which is in stored order, of the matrices that the kernels see."""
    count, *matrix = encoding.matrices(*shape[-2:])
    source = stacked(encoding) if encoding.chunk_rows else encoding
    operation = Operation(Op.DECODE, view.dtype, view.device, source, (matrix[ROWS], matrix[COLUMNS]))
    add = partial(template.add, operation, view, parts=[each.part for each in encoding.fields])
    *stack, rows, columns = box
    if encoding.chunk_rows:
        view.strides.insert(-2, 0)
        for chunk, skipped, own in in_chunks(rows, encoding.chunk_rows):
            add((*stack, range(chunk, chunk + 1), own, columns), (*shape[:-2], count), place=(skipped, 0))
    elif tuple(matrix) == shape[-2:] or not all(box):
        add(box, shape)
    elif rows.step == 1 and len(columns) == shape[-1] and _adjacent(view.strides, shape):
        add((range(1), range(rows.start * shape[-1], rows.stop * shape[-1])))
    else:
        for at, start in enumerate(row * shape[-1] for row in rows):
            add((range(1), range(start + columns.start, start + columns.stop, columns.step)), place=(at, 0))


def positions_within(counts: np.ndarray) -> np.ndarray:
    """Return 0 to count - 1 for each of `counts`, end to end."""
    positions: np.ndarray = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return positions


def _adjacent(strides: Sequence[int], shape: Shape) -> bool:
    return strides[-2] == strides[-1] * shape[-1]
