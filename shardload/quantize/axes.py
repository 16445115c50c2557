"""The quantizer's axes. It works on matrices whose groups run along the rows, however they are stored."""

from functools import cache

import torch
from msgspec.structs import replace

from shardload.core.lazy import LazyTensor
from shardload.formats.encoding import COLUMNS, ROWS, Encoding, Field

Matrices = dict[str, torch.Tensor]
"""The parts of a box, by name. A quantized weight's are matrices on the quantizer's axes."""


def groups_run_down(encoding: Encoding) -> bool:
    """Return whether the groups run down the stored columns, so that the quantizer works on the transpose."""
    rows, columns = encoding.fields[1].cell
    return rows > columns


@cache
def with_row_groups(encoding: Encoding) -> Encoding:
    """Return the encoding of the matrix that the quantizer works on."""
    if not groups_run_down(encoding):
        return encoding
    return replace(encoding, fields=tuple(map(transposed_field, encoding.fields)), transposed=not encoding.transposed)


def transposed_field(field: Field) -> Field:
    other_axis = {None: None, ROWS: COLUMNS, COLUMNS: ROWS}
    return replace(field, cell=field.cell[::-1], packed_axis=other_axis[field.packed_axis])


def on_quantizer_axes(values: LazyTensor, encoding: Encoding) -> LazyTensor:
    """Return a weight's values with the groups of `encoding` along the last axis."""
    return values.transpose(-1, -2) if with_row_groups(encoding).transposed else values
