"""One rank's files of an export. Any thread may write any box of a weight into them, once and in any order."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol, Self

import torch

from shardload.boxes import Box, volume
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Field, Role
from shardload.quantize.axes import Matrices, groups_run_down, with_row_groups
from shardload.quantize.calibration import CALIBRATED_ROLES
from shardload.quantize.output import Output, written_tensors
from shardload.quantize.output_weight import OutputWeight
from shardload.storage.header import TensorInfo


class PieceWriter(Protocol):
    def write(self, name: str, piece: torch.Tensor, start: int = 0) -> None: ...


FileOpener = Callable[[str, list[TensorInfo]], AbstractContextManager[PieceWriter]]
"""It takes a file's name and its tensors."""


class ExportFiles:
    """A file is open from its first box to its last. `advance` is told the values that have been written."""

    def __init__(
        self, open_file: FileOpener, files: Mapping[str, list[Output]], advance: Callable[[int], None]
    ) -> None:
        self._open_file, self._files, self._advance = open_file, files, advance
        self._outputs = {output.name: (output, name) for name, outputs in files.items() for output in outputs}
        self._unwritten = {name: sum(output.elements for output in outputs) for name, outputs in files.items()}
        self._open: dict[str, tuple[PieceWriter, ExitStack]] = {}
        self._held: defaultdict[tuple[OutputWeight, int], dict[range, Matrices]] = defaultdict(dict)
        """The rows so far of each matrix that is stored transposed, which can only be written whole."""
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        for name in [name for name, elements in self._unwritten.items() if not elements]:
            self._writer(name)
            self._count(name, 0)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        """A file that is still open has failed, or lacks values."""
        for _, closing in self._open.values():
            closing.__exit__(kind, error, None)
        if error is None and any(self._unwritten.values()):
            raise ValueError("Some of an export's values were not written exactly once.")

    def write(self, weight: OutputWeight, box: Box, parts: Matrices) -> None:
        """Write the parts of whole rows. They may be integers of their own dtype's size."""
        output, name = self._outputs[weight.name]
        writer, geometry = self._writer(name), weight.geometry
        if not geometry.is_quantized:
            start = sum(indices.start * math.prod(geometry.spec.shape[axis + 1 :]) for axis, indices in enumerate(box))
            writer.write(output.name, parts[geometry.encoding.codes.part], start)
        else:
            if not any(indices.start for indices in box):
                _write_fixed_parts(writer, output, weight)
            matrix = geometry.matrices(box).start
            if not groups_run_down(output.encoding):
                _write_parts(writer, output, weight, matrix, box[-2].start, parts)
            elif whole := self._transposed(weight, matrix, box[-2], parts):
                _write_parts(writer, output, weight, matrix, 0, whole)
        self._count(name, volume(box))
        self._advance(volume(box))

    def _writer(self, name: str) -> PieceWriter:
        with self._lock:
            if name not in self._open:
                closing, tensors = ExitStack(), written_tensors(self._files[name])
                self._open[name] = closing.enter_context(self._open_file(name, tensors)), closing
            return self._open[name][0]

    def _count(self, name: str, elements: int) -> None:
        with self._lock:
            self._unwritten[name] -= elements
            if self._unwritten[name]:
                return
            _, closing = self._open.pop(name)
        closing.close()

    def _transposed(self, weight: OutputWeight, matrix: int, rows: range, parts: Matrices) -> Matrices | None:
        """Keep some rows. With the matrix's last, return all of its parts as they are stored."""
        fields, height = weight.geometry.sent_fields, weight.geometry.spec.shape[-2]
        if len(rows) == height:
            return {field.part: parts[field.part].T for field in fields}
        kept = {field.part: parts[field.part].clone() for field in fields}
        with self._lock:
            held = self._held[weight, matrix]
            held[rows] = kept
            if sum(map(len, held)) < height:
                return None
            del self._held[weight, matrix]
        in_order = [held[rows] for rows in sorted(held, key=lambda rows: rows.start)]
        whole = {}
        for field in fields:
            pieces = in_order[:1] if field.cell[ROWS] == WHOLE else in_order
            whole[field.part] = torch.cat([piece[field.part] for piece in pieces]).T
        return whole


def _write_parts(
    writer: PieceWriter, output: Output, weight: OutputWeight, matrix: int, top: int, parts: Matrices
) -> None:
    """Write the parts of stored rows from `top` on. A part that serves other rows or matrices too is written once."""
    geometry = weight.geometry
    rows, columns = output.encoding.oriented(geometry.encoding.oriented(geometry.spec.shape))[-2:]
    for field in geometry.spec.encoding.fields:
        is_first = (top == 0 or field.cell[ROWS] != WHOLE) and (matrix == 0 or "e" in field.axes)
        if is_first and field.role not in CALIBRATED_ROLES:
            first = matrix * field.extent(ROWS, rows) + field.extent(ROWS, top)
            stored = parts[field.part].view(field.dtype)
            writer.write(output.stored_name(field.part), stored, first * field.extent(COLUMNS, columns))


def _write_fixed_parts(writer: PieceWriter, output: Output, weight: OutputWeight) -> None:
    """Write the parts that do not depend on the values."""
    if output.states_shape:
        writer.write(output.stored_name("weight_shape"), torch.tensor(output.source.shape, device="cpu"))
    calibration = dict(weight.calibration)
    for field in output.encoding.fields:
        if field.part in calibration:
            stored = torch.frombuffer(bytearray(calibration[field.part]), dtype=field.dtype)
            writer.write(output.stored_name(field.part), stored)
        elif field.role in CALIBRATED_ROLES:
            writer.write(output.stored_name(field.part), _uncalibrated(field, output, weight))


def _uncalibrated(field: Field, output: Output, weight: OutputWeight) -> torch.Tensor:
    """Return a group index that only counts the groups, or channel scales of 1."""
    columns = torch.arange(weight.geometry.spec.shape[-1], device="cpu")
    group_size = with_row_groups(output.encoding).fields[1].cell[COLUMNS]
    row = columns // group_size if field.role is Role.GROUP_INDEX else torch.ones_like(columns)
    return row.to(field.dtype).repeat(weight.geometry.matrix_count if "e" in field.axes else 1)
