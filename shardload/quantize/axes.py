"""The quantizer's axes. It works on matrices whose groups run along the rows, however they are stored."""

from functools import cache

from msgspec.structs import replace

from shardload.core.lazy import LazyTensor
from shardload.formats.encoding import COLUMNS, ROWS, Encoding


def groups_run_down(encoding: Encoding) -> bool:
    """Return whether the groups run down the stored columns, so that the quantizer works on the transpose."""
    rows, columns = encoding.fields[1].cell
    return rows > columns


@cache
def with_row_groups(encoding: Encoding) -> Encoding:
    """Return the encoding of the matrix that the quantizer works on."""
    if not groups_run_down(encoding):
        return encoding
    axes = {None: None, ROWS: COLUMNS, COLUMNS: ROWS}
    fields = (replace(field, cell=field.cell[::-1], packed_axis=axes[field.packed_axis]) for field in encoding.fields)
    return replace(encoding, fields=tuple(fields), transposed=not encoding.transposed)


def on_quantizer_axes(values: LazyTensor, encoding: Encoding) -> LazyTensor:
    """Return a weight's values with the groups of `encoding` along the last axis."""
    return values.transpose(-1, -2) if with_row_groups(encoding).transposed else values
