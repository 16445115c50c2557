"""Formats as data. A weight is `(value(code) - zero) * scale`, and an `Encoding` says where each term lies.

Rows and columns here are those of one matrix as it is stored. A weight with three axes is a stack of them.
"""

import enum
import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import TypeVar

import msgspec
import torch
from msgspec.structs import replace

from shardload.boxes import Shape, ceil_div
from shardload.storage.header import TensorInfo, dtype_name

Axis = TypeVar("Axis")
ROWS, COLUMNS = 0, 1
WHOLE = 1 << 40
"""The size of a block that spans its whole axis."""

Parts = Mapping[str, TensorInfo]
"""A weight's stored tensors, by suffix: "weight_packed", "weight_scale" and so on."""


class Role(enum.IntEnum):
    CODES = 0
    SCALE = 1
    ZERO = 2
    GROUP_INDEX = 3
    GLOBAL_SCALE = 4
    CHANNEL_SCALE = 5
    CODEBOOK = 6
    """The 16 numbers that codes of the kind "book" stand for."""
    SCALE_CODEBOOK = 7
    """The 256 numbers that a byte of the scales stands for, if those are quantized too."""
    NESTED_SCALE = 8
    """What such a number is multiplied by. There is one for each `Flat.nested_blocks` scales."""


MOST_FIELDS = 6
GRID_ROLES = (Role.SCALE, Role.ZERO)
"""The fields that have a value for each group or block."""
Grids = Mapping[tuple[int, int], tuple[int, int]]
"""For each block shape (an encoding's `cell`), a finer one on which its scales are repeated."""
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
RARE_FP8_DTYPES = (torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
"""Only the kernel in plain torch decodes these, and nothing writes them."""
FP8_DTYPES = (torch.float8_e4m3fn, *RARE_FP8_DTYPES)
_KINDS = {
    torch.uint8: "uint",
    torch.int8: "int",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
}


class Field(msgspec.Struct, frozen=True, cache_hash=True):
    """One stored tensor of a weight: what its bits mean, and which of the weight's elements each serves."""

    role: Role
    part: str
    dtypes: tuple[torch.dtype, ...]
    """The dtypes that are allowed. `Encoding.as_stored` narrows them to the one that is stored."""
    axes: str = "rc"
    """The stored shape, a letter an axis: e(xperts), r(ows), c(olumns), 1, b (columns in sixteens), or f(lattened)."""
    cell: tuple[int, int] = (1, 1)
    """How many rows and columns of the weight share one value."""
    code: str | None = None
    """How bits become a number, where the dtype does not say: uint, int, e2m1, e2m3, e8m0 or book."""
    packed_bits: int | None = None
    packed_axis: int | None = None
    word_aligned: bool = False
    """No value straddles a word, so a word's top bits may be unused."""
    interleaved: bool = False
    """A word holds values 0, 2, 4, 6, 1, 3, 5, 7."""
    less_one: bool = False
    """GPTQ subtracted one: from all of a word's values at once, or, if they straddle words, from each."""
    offset: int = 0
    """What was added to make the values unsigned."""
    high_first: bool = False
    """A byte's first value is in its high nibble."""
    entries: int = 0
    """The length of a table that all of the weight shares. Its `cell` is whole."""

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    @property
    def kind(self) -> str | None:
        return self.code or _KINDS.get(self.dtype)

    @property
    def word_bits(self) -> int:
        return self.dtype.itemsize * 8

    @property
    def bits(self) -> int:
        return self.packed_bits or self.word_bits

    def words(self, values: int) -> int:
        if self.word_aligned:
            return ceil_div(values, self.word_bits // self.bits)
        return ceil_div(values * self.bits, self.word_bits)

    def capacity(self, words: int) -> int:
        """Return the most values that `words` hold. This is also the first value that ends beyond them."""
        if self.word_aligned:
            return words * (self.word_bits // self.bits)
        return words * self.word_bits // self.bits

    def period(self, axis: int) -> int:
        """Return the fewest values along an axis that fill whole words."""
        if axis != self.packed_axis:
            return 1
        return self.word_bits // (self.bits if self.word_aligned else math.gcd(self.bits, self.word_bits))

    def first_word(self, value: int) -> int:
        if self.word_aligned:
            return value // (self.word_bits // self.bits)
        return value * self.bits // self.word_bits

    def extent(self, axis: int, size: int) -> int:
        """Return the stored length of an axis on which the weight has `size` elements."""
        if self.entries and axis == COLUMNS:
            return self.entries
        values = ceil_div(size, self.cell[axis])
        return self.words(values) if axis == self.packed_axis else values

    def row_bytes(self, columns: int) -> int:
        """Return the length of one stored row, for a weight with this many columns."""
        return self.extent(COLUMNS, columns) * self.dtype.itemsize

    def stored_rows(self, start: int, stop: int) -> tuple[int, int]:
        """Return the stored rows that the weight's rows [start, stop) need."""
        first = start // self.cell[ROWS]
        return self.first_word(first) if self.packed_axis == ROWS else first, self.extent(ROWS, stop)


FP8_CODES = Field(Role.CODES, "weight", FP8_DTYPES)


class Flat(msgspec.Struct, frozen=True):
    """A matrix that is stored as one long row, so that its blocks may run on from one of its rows to the next."""

    shape: Shape
    state_part: str
    """The tensor of JSON that is the only record of the shape."""
    state: bytes
    """That JSON, without the offset that each weight has for itself."""
    nested_blocks: int = 0


class Encoding(msgspec.Struct, frozen=True, cache_hash=True):
    """How a weight's stored tensors give its values."""

    label: str
    fields: tuple[Field, ...]
    """The codes come first."""
    transposed: bool = False
    """The weight's last two axes are stored the other way round."""
    global_divides: bool = False
    padded: bool = False
    """Rows are padded to whole words, so the header does not give the weight's width."""
    unused: tuple[str, ...] = ()
    """Parts that may be stored and play no role in the values."""
    fixed_grid: bool = False
    """The format allows no other block shape."""
    shuffled: bool = False
    """The config announces that the group index scatters each group along its axis."""
    divides: bool = False
    """The scale divides the codes."""
    factor: float = 1.0
    """A constant that multiplies each value last. No encoding has a channel scale too."""
    chunk_rows: int = 0
    """The matrix is chunks of this many rows, and each chunk has all of its own scales."""
    flat: Flat | None = None
    shares_scale: bool = False
    """Other weights have the same stored tensor for their scale."""
    fault: str = ""
    """Why the weight cannot be decoded. Reading it raises this, and the other weights are not affected."""

    @property
    def codes(self) -> Field:
        return self.fields[0]

    @property
    def quantized(self) -> bool:
        return len(self.fields) > 1

    @property
    def is_plain(self) -> bool:
        """Whether it is one grid of scales that multiply, as the quantizer writes and engines repack."""
        is_rare = self.shares_scale or self.codes.dtype in RARE_FP8_DTYPES
        return not (self.divides or self.factor != 1 or self.flat or self.chunk_rows or is_rare)

    def field(self, role: Role) -> Field | None:
        return next((field for field in self.fields if field.role is role), None)

    @property
    def cell(self) -> tuple[int, int]:
        """The block shape: how many elements share a scale, along the weight's last two axes."""
        rows, columns = self.oriented(self.fields[1].cell if self.quantized else (1, 1))
        return rows, columns

    @property
    def indexed_axis(self) -> int | None:
        """The stored axis that the group index runs along, if there is one."""
        index = self.field(Role.GROUP_INDEX)
        return None if index is None else index.cell.index(1)

    def oriented(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Put one item per axis from the weight's order into stored order, or back."""
        return (*axes[:-2], axes[-1], axes[-2]) if self.transposed else axes

    def matrices(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Return the count, rows and columns of the matrices that the kernels see in a stored one of this size."""
        if self.chunk_rows:
            return rows // self.chunk_rows, self.chunk_rows, columns
        return (1, 1, rows * columns) if self.flat and columns % self.cell[COLUMNS] else (1, rows, columns)

    def as_stored(self, parts: Parts) -> "Encoding":
        return _with_dtypes(self, tuple([parts[field.part].dtype for field in self.fields]))


@cache
def unquantized(dtype: torch.dtype, unused: tuple[str, ...] = ()) -> Encoding:
    return Encoding(dtype_name(dtype), (Field(Role.CODES, "weight", (dtype,)),), unused=unused)


@cache
def word_aligned(encoding: Encoding) -> Encoding:
    """Return the encoding in which no value straddles a word. Widths that divide a word pack alike either way."""
    if encoding.codes.word_bits % encoding.codes.bits == 0:
        return encoding
    fields = tuple(replace(field, word_aligned=field.packed_axis is not None) for field in encoding.fields)
    return replace(encoding, label=f"{encoding.label}/word-aligned", fields=fields)


@cache
def densely_packed(encoding: Encoding, cell: tuple[int, int] | None = None) -> Encoding:
    """Return the encoding with no unused bits between values, and with the block shape `cell` if that is given."""
    rows, columns = encoding.oriented(cell or encoding.cell)
    fields = tuple(
        replace(field, word_aligned=False, cell=(rows, columns) if field.role in GRID_ROLES else field.cell)
        for field in encoding.fields
    )
    return replace(encoding, label=encoding.label.removesuffix("/word-aligned"), fields=fields)


@cache
def stacked(encoding: Encoding) -> Encoding:
    """Return the encoding of a stack of such matrices, in which each has all of its own parts."""
    return replace(encoding, fields=tuple(replace(field, axes=f"e{field.axes}") for field in encoding.fields))


def stored_shape(encoding: Encoding, field: Field, shape: Shape) -> Shape:
    """Return a field's shape, for a weight whose `shape` is given in stored order."""
    *stack, rows, columns = shape
    count, rows, columns = encoding.matrices(rows, columns)
    height = count * field.extent(ROWS, rows)
    width = field.extent(COLUMNS, columns)
    sizes = {"e": stack, "r": [height], "c": [width], "1": [1], "b": [width // 16, 16], "f": [height * width]}
    return tuple(size for letter in field.axes for size in sizes[letter])


@lru_cache(maxsize=4096)
def stored_shapes(encoding: Encoding, shape: Shape) -> dict[str, Shape]:
    """Return the shape of each part, for a weight of `shape`."""
    return {field.part: stored_shape(encoding, field, encoding.oriented(shape)) for field in encoding.fields}


def header_shape(encoding: Encoding, stored: Shape) -> Shape:
    """Return the weight's shape, given its codes'. Where rows are padded, the width is only an upper bound."""
    if encoding.flat:
        return encoding.flat.shape
    codes = encoding.codes
    sizes = [*stored[:-2], stored[-2] * stored[-1]] if "b" in codes.axes else list(stored)
    if codes.packed_axis is not None:
        sizes[codes.packed_axis - 2] = codes.capacity(sizes[codes.packed_axis - 2])
    return encoding.oriented(tuple(sizes))


def group_on(grids: Grids, size: int) -> int:
    """Return the group size that `size` becomes after regridding."""
    return grids.get((1, size), (1, size))[COLUMNS]


def grid_label(cell: tuple[int, int]) -> str:
    sizes = sorted(size for size in cell if size != WHOLE)
    if len(sizes) < 2:
        return "channel" if sizes else "tensor"
    return f"g{sizes[1]}" if sizes[0] == 1 else f"block{cell[0]}x{cell[1]}"


def axes_of(parts: Parts, part: str, *choices: str) -> str:
    """Return the choice that has as many axes as the stored part, or else the first."""
    count = len(parts[part].shape) if part in parts else -1
    return next((axes for axes in choices if len(axes) == count), choices[0])


def scale_field(parts: Parts, part: str, block: tuple[int, int] | None = None) -> Field:
    """Return the field of a matrix's scales. With no `block`, their shape says if each row has its own."""
    shape = parts[part].shape if part in parts else ()
    if block and (part not in parts or shape not in ((), (1,))):
        return Field(Role.SCALE, part, SCALE_DTYPES, "rc", block)
    if math.prod(shape) == 1:
        return Field(Role.SCALE, part, SCALE_DTYPES, axes_of(parts, part, "", "1", "11"), (WHOLE, WHOLE))
    return Field(Role.SCALE, part, SCALE_DTYPES, axes_of(parts, part, "r", "r1"), (1, WHOLE))


@cache
def _with_dtypes(encoding: Encoding, dtypes: tuple[torch.dtype, ...]) -> Encoding:
    fields = (replace(field, dtypes=(dtype,)) for field, dtype in zip(encoding.fields, dtypes, strict=True))
    return replace(encoding, fields=tuple(fields))
