"""The decoder for GPUs. Like the others, it knows formats only by their fields.

Staged fields have no alignment, so all loads are of bytes. The bus sets the pace, and not these loads.
"""

from typing import Any

import triton
import triton.language as tl

# Each job is a row of int64s. These are its columns.
STATUS = tl.constexpr(0)  # the kernel sets it
FIRST_ROW, ROW_STEP, ROW_COUNT = map(tl.constexpr, (1, 2, 3))
FIRST_COLUMN, COLUMN_STEP, COLUMN_COUNT = map(tl.constexpr, (4, 5, 6))
ADDRESS = tl.constexpr(7)  # of the destination
ROW_STRIDE, COLUMN_STRIDE = map(tl.constexpr, (8, 9))  # the destination's, in elements
BASES = tl.constexpr(10)  # two for each role: where the field's row 0 would be in the staged bytes, and a row's length
INDEX_LENGTH = tl.constexpr(28)  # of the group index
INDEX_VERDICT = tl.constexpr(29)  # from `check_groups`: 1 to follow the index, 0 to ignore it, -1 if it is wrong
PLACE_ROW, PLACE_COLUMN = map(tl.constexpr, (30, 31))  # the rectangle's place in the destination's matrix
ARGUMENTS = tl.constexpr(32)  # the operation has up to three
SCALE_OFFSET = tl.constexpr(35)  # the bits of the float32 that is added to nested scales
JOB_LENGTH = tl.constexpr(36)


@triton.constexpr_function
def setting(field: str, name: str) -> Any:
    word = field.split(f" {name}=")[1].split()[0]
    return word if name == "kind" else int(word)


@triton.jit
def little_endian(at: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    value = tl.load(at, mask=mask, other=0).to(tl.uint32)
    for byte in tl.static_range(1, BYTES):
        value |= tl.load(at + byte, mask=mask, other=0).to(tl.uint32) << (8 * byte)
    return value


@triton.jit
def _packed_code(
    line: tl.tensor, word_step: tl.tensor, index: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    """Value `index` of the stream whose words start at `line`, `word_step` bytes apart."""
    BITS: tl.constexpr = setting(FIELD, "bits")
    WORD: tl.constexpr = setting(FIELD, "word_bits")
    ONES: tl.constexpr = (1 << BITS) - 1
    if setting(FIELD, "interleaved"):
        index = index // 8 * 8 + index % 8 // 2 + index % 2 * 4
    bit = (index ^ setting(FIELD, "high_first")) * BITS
    if setting(FIELD, "aligned"):
        bit += index // (WORD // BITS) * (WORD % BITS)
    if setting(FIELD, "less_one") and WORD % BITS == 0:
        word = little_endian(line + bit // WORD * word_step, mask, 4) + ((1 << 32) - 1) // ONES
        code = word >> (bit % WORD).to(tl.uint32)
    else:
        code = little_endian(line + bit // WORD * word_step + bit % WORD // 8, mask, 1)
        if 8 % BITS != 0:
            last = bit + (BITS - 1)
            code |= little_endian(line + last // WORD * word_step + last % WORD // 8, mask, 1) << 8
        code = (code >> (bit % 8).to(tl.uint32)) + setting(FIELD, "less_one")
    return code & ONES


@triton.jit
def _minifloat(code: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    BIAS: tl.constexpr = (1 << (EXPONENT - 1)) - 1
    size = code & ((1 << (EXPONENT + MANTISSA)) - 1)
    subnormal = (size.to(tl.float32) * 2.0 ** (1 - BIAS - MANTISSA)).to(tl.uint32, bitcast=True)
    bits = tl.where(size < (1 << MANTISSA), subnormal, (size << (23 - MANTISSA)) + ((127 - BIAS) << 23))
    if EXPONENT == 4:
        bits = tl.where(size == 0x7F, 0x7FC00000, bits)
    return (bits | (code >> (EXPONENT + MANTISSA) << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _number(code: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    KIND: tl.constexpr = setting(FIELD, "kind")
    SIGN: tl.constexpr = 1 << (setting(FIELD, "bits") - 1)
    if KIND == "uint" or KIND == "book":
        value = (code.to(tl.int32) - setting(FIELD, "offset")).to(tl.float32)
    elif KIND == "int":
        value = ((code.to(tl.int32) ^ SIGN) - SIGN).to(tl.float32)
    elif KIND == "e2m1":
        value = _minifloat(code, 2, 1)
    elif KIND == "e2m3":
        value = _minifloat(code, 2, 3)
    elif KIND == "e4m3":
        value = _minifloat(code, 4, 3)
    elif KIND == "e8m0":
        value = tl.where(code == 0, 1 << 22, tl.where(code == 255, 0x7FC00000, code << 23)).to(tl.float32, bitcast=True)
    elif KIND == "f16":
        value = code.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "bf16":
        value = (code << 16).to(tl.float32, bitcast=True)
    else:
        value = code.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _cell_of(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return index * 0 if SIZE == 0 else index // SIZE


@triton.jit
def stored_at(
    staged: tl.tensor, job: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROLE: tl.constexpr, FIELD: tl.constexpr
) -> tl.tensor:
    """Return the address of the word that serves these rows and columns, if it were not packed."""
    first, row_bytes = staged + tl.load(job + BASES + 2 * ROLE), tl.load(job + BASES + 2 * ROLE + 1)
    rows, columns = _cell_of(rows, setting(FIELD, "height")), _cell_of(columns, setting(FIELD, "width"))
    return first + rows * row_bytes + columns * (setting(FIELD, "word_bits") // 8)


@triton.jit
def stored_code(
    staged: tl.tensor,
    job: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    ROLE: tl.constexpr,
    FIELD: tl.constexpr,
) -> tl.tensor:
    """Return the bits of a field's value for each element of the tile."""
    AXIS: tl.constexpr = setting(FIELD, "axis")
    BYTES: tl.constexpr = setting(FIELD, "word_bits") // 8
    if AXIS == 0:
        line, row_bytes = stored_at(staged, job, rows * 0, columns, ROLE, FIELD), tl.load(job + BASES + 2 * ROLE + 1)
        code = _packed_code(line, row_bytes, _cell_of(rows, setting(FIELD, "height")), mask, FIELD)
    elif AXIS == 1:
        line = stored_at(staged, job, rows, columns * 0, ROLE, FIELD)
        code = _packed_code(line, BYTES, _cell_of(columns, setting(FIELD, "width")), mask, FIELD)
    else:
        code = little_endian(stored_at(staged, job, rows, columns, ROLE, FIELD), mask, BYTES)
    return code


@triton.jit
def _term(
    staged: tl.tensor,
    job: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    ROLE: tl.constexpr,
    FIELD: tl.constexpr,
) -> tl.tensor:
    return _number(stored_code(staged, job, rows, columns, mask, ROLE, FIELD), FIELD)


@triton.jit
def _entry(staged: tl.tensor, job: tl.tensor, index: tl.tensor, mask: tl.tensor, ROLE: tl.constexpr) -> tl.tensor:
    """Look up a table of float32s."""
    at = staged + tl.load(job + BASES + 2 * ROLE) + 4 * index.to(tl.int64)
    return little_endian(at, mask, 4).to(tl.float32, bitcast=True)


@triton.jit
def tile_of(jobs: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """Return this program's job; its tile, counted in the rectangle and then in the source; and the tile's mask."""
    job = jobs + tl.program_id(1) * JOB_LENGTH
    row_count, column_count = tl.load(job + ROW_COUNT), tl.load(job + COLUMN_COUNT)
    across = tl.cdiv(column_count, WIDTH)
    down = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    along = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    rows = tl.load(job + FIRST_ROW) + down * tl.load(job + ROW_STEP)
    columns = tl.load(job + FIRST_COLUMN) + along * tl.load(job + COLUMN_STEP)
    return job, down, along, rows, columns, (down < row_count) & (along < column_count)


@triton.jit
def _size_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.uint32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _store(address: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, OUT: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even, with NaNs in one form. Returns where the result is infinite."""
    size, bits = _size_bits(values), values.to(tl.uint32, bitcast=True)
    is_nan = size > 0x7F800000
    if OUT == "f32":
        tl.store(address.to(tl.pointer_type(tl.uint32)) + offsets, tl.where(is_nan, 0x7FC00000, bits), mask=mask)
        infinite = size == 0x7F800000
    else:
        if OUT == "bf16":
            half = tl.where(is_nan, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
            infinite = (half & 0x7FFF) == 0x7F80
        else:
            half = tl.where(is_nan, 0x7E00, values.to(tl.float16).to(tl.uint16, bitcast=True))
            infinite = (half & 0x7FFF) == 0x7C00
        tl.store(address.to(tl.pointer_type(tl.uint16)) + offsets, half, mask=mask)
    return infinite


@triton.jit
def _group_of(staged: tl.tensor, job: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return little_endian(staged + tl.load(job + BASES + 6) + 4 * index, mask, 4).to(tl.int32, bitcast=True)


@triton.jit
def _regrouped(staged: tl.tensor, job: tl.tensor, index: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """For each index, one whose ordinary group is the group that it is in."""
    followed = tl.where(mask, tl.load(job + INDEX_VERDICT), 0) == 1
    return tl.where(followed, _group_of(staged, job, index, followed).to(tl.int64) * SIZE, index)


@triton.jit
def check_groups(staged: tl.tensor, jobs: tl.tensor, SCALE: tl.constexpr, GROUP_INDEX: tl.constexpr) -> None:
    """Stored values choose which scale is read, so all of them are checked before any is used."""
    SIZE: tl.constexpr = setting(SCALE, "height" if setting(GROUP_INDEX, "height") == 1 else "width")
    job = jobs + tl.program_id(0) * JOB_LENGTH
    length = tl.load(job + INDEX_LENGTH)
    least, most, start = tl.zeros([1024], tl.int32), tl.zeros([1024], tl.int32), length * 0
    while start < length:
        index = start + tl.arange(0, 1024)
        groups = _group_of(staged, job, index, index < length)
        least, most, start = tl.minimum(least, groups), tl.maximum(most, groups), start + 1024
    out_of_range = (tl.min(least) < -1) | (tl.max(most) > _cell_of(length - 1, SIZE))
    tl.store(job + INDEX_VERDICT, tl.where(out_of_range, -1, tl.min(least) + 1))  # a -1 anywhere means ordinary groups


@triton.jit
def decode(
    staged: tl.tensor,
    jobs: tl.tensor,
    CODES: tl.constexpr,
    SCALE: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP_INDEX: tl.constexpr,
    GLOBAL_SCALE: tl.constexpr,
    CHANNEL_SCALE: tl.constexpr,
    DIVIDES: tl.constexpr,
    GLOBAL_DIVIDES: tl.constexpr,
    FACTOR: tl.constexpr,
    HAS_CODEBOOK: tl.constexpr,
    NESTED_BLOCKS: tl.constexpr,
    OUT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    job, down, along, rows, columns, mask = tile_of(jobs, HEIGHT, WIDTH)
    values = _term(staged, job, rows, columns, mask, 0, CODES)
    if HAS_CODEBOOK:
        values = _entry(staged, job, values, mask, 6)
    grid_rows, grid_columns = rows, columns
    if GROUP_INDEX is not None:
        if setting(GROUP_INDEX, "height") == 1:
            grid_rows = _regrouped(staged, job, rows, down < tl.load(job + ROW_COUNT), setting(SCALE, "height"))
        else:
            grid_columns = _regrouped(
                staged, job, columns, along < tl.load(job + COLUMN_COUNT), setting(SCALE, "width")
            )
    finite = mask & (_size_bits(values) < 0x7F800000)
    if SCALE is not None:
        scale = _term(staged, job, grid_rows, grid_columns, mask, 1, SCALE)
        if NESTED_BLOCKS != 0:
            block = rows * tl.load(job + BASES + 3) + columns // setting(SCALE, "width")
            scale = _entry(staged, job, scale, mask, 7) * _entry(staged, job, block // NESTED_BLOCKS, mask, 8)
            scale += tl.load(job + SCALE_OFFSET).to(tl.int32).to(tl.float32, bitcast=True)
        if GLOBAL_SCALE is not None:
            second = _term(staged, job, rows, columns, mask, 4, GLOBAL_SCALE)
            scale = tl.math.div_rn(scale, second) if GLOBAL_DIVIDES else scale * second
        if ZERO is not None:
            values -= _term(staged, job, grid_rows, grid_columns, mask, 2, ZERO)
        values = tl.math.div_rn(values, scale) if DIVIDES else values * scale
        finite = finite & (_size_bits(scale) < 0x7F800000)
    if FACTOR != 1:
        values = values * FACTOR
    if CHANNEL_SCALE is not None:
        channel = _term(staged, job, rows, columns, mask, 5, CHANNEL_SCALE)
        values, finite = values * channel, finite & (_size_bits(channel) < 0x7F800000)

    offsets = down * tl.load(job + ROW_STRIDE) + along * tl.load(job + COLUMN_STRIDE)
    overflowed = _store(tl.load(job + ADDRESS), offsets, values, mask, OUT) & finite
    tl.store(job + STATUS + offsets * 0, 1, mask=overflowed)
