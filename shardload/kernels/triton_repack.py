"""The jobs that keep a weight packed, for GPUs. triton_decode.py describes their table."""

import triton
import triton.language as tl

from shardload.kernels.triton_decode import (
    ADDRESS,
    ARGUMENTS,
    BASES,
    COLUMN_COUNT,
    COLUMN_STRIDE,
    FIRST_COLUMN,
    INDEX_LENGTH,
    JOB_LENGTH,
    PLACE_COLUMN,
    PLACE_ROW,
    ROW_STRIDE,
    STATUS,
    little_endian,
    setting,
    stored_at,
    stored_code,
    tile_of,
)


@triton.jit
def do_nothing(staged: tl.tensor) -> None:
    pass


@triton.jit
def copy(
    staged: tl.tensor,
    jobs: tl.tensor,
    CODES: tl.constexpr,
    BYTES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Run COPY jobs, or FILL jobs if CODES is None. Elements of eight bytes move as two halves."""
    job, down, along, rows, columns, mask = tile_of(jobs, HEIGHT, WIDTH)
    out = tl.load(job + ADDRESS) + (down * tl.load(job + ROW_STRIDE) + along * tl.load(job + COLUMN_STRIDE)) * BYTES
    for half in tl.static_range((BYTES + 3) // 4):
        if CODES is None:
            bits = (out * 0 + (tl.load(job + ARGUMENTS) >> 32 * half)).to(tl.uint32)
        else:
            bits = little_endian(stored_at(staged, job, rows, columns, 0, CODES) + 4 * half, mask, min(BYTES, 4))
        if BYTES == 1:
            tl.store(out.to(tl.pointer_type(tl.uint8)), bits.to(tl.uint8), mask=mask)
        elif BYTES == 2:
            tl.store(out.to(tl.pointer_type(tl.uint16)), bits.to(tl.uint16), mask=mask)
        else:
            tl.store((out + 4 * half).to(tl.pointer_type(tl.uint32)), bits, mask=mask)


@triton.jit
def _add_to_word(address: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    """Atomics have 32 bits, so a word of one byte is added in its place among its neighbours."""
    shifted = (bits << address % 4 * 8).to(tl.int32)
    tl.atomic_add((address // 4 * 4).to(tl.pointer_type(tl.int32)), shifted, mask=mask & (bits != 0), sem="relaxed")


@triton.jit
def repack(
    staged: tl.tensor,
    jobs: tl.tensor,
    CODES: tl.constexpr,
    INTO: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    BITS: tl.constexpr = setting(INTO, "bits")
    WORD: tl.constexpr = setting(INTO, "word_bits")
    job, down, along, rows, columns, mask = tile_of(jobs, HEIGHT, WIDTH)
    if CODES is None:
        code = (down + along) * 0 + setting(INTO, "offset")
    else:
        code = stored_code(staged, job, rows, columns, mask, 0, CODES).to(tl.int64)
        FROM_MIDDLE: tl.constexpr = 1 << setting(CODES, "bits") - 1
        if setting(CODES, "kind") == "int":
            code = code ^ FROM_MIDDLE
        code = (code - FROM_MIDDLE + (1 << BITS - 1)) & ((1 << BITS) - 1)
        if setting(INTO, "kind") == "int":
            code = code ^ (1 << BITS - 1)
    code = code.to(tl.int64)
    if setting(INTO, "less_one") and WORD % BITS != 0:
        code = (code - 1) & ((1 << BITS) - 1)
    AXIS: tl.constexpr = setting(INTO, "axis")
    if AXIS == 0:
        index, line = down + tl.load(job + PLACE_ROW), along + tl.load(job + PLACE_COLUMN)
    else:
        index, line = along + tl.load(job + PLACE_COLUMN), down + tl.load(job + PLACE_ROW)
    if setting(INTO, "interleaved"):
        index = index // 8 * 8 + index % 8 // 2 + index % 2 * 4
    step = tl.load(job + ROW_STRIDE + AXIS) * (WORD // 8)
    word = (
        tl.load(job + ADDRESS) + line * tl.load(job + COLUMN_STRIDE - AXIS) * (WORD // 8) + index * BITS // WORD * step
    )
    code = code << index * BITS % WORD
    high = code >> WORD
    _add_to_word(word, code - (high << WORD), mask)
    if WORD % BITS != 0:
        _add_to_word(word + step, high, mask)


@triton.jit
def _entries(staged: tl.tensor, job: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return little_endian(staged + tl.load(job + BASES) + 4 * index, mask, 4).to(tl.int32, bitcast=True).to(tl.int64)


@triton.jit
def regroup(staged: tl.tensor, jobs: tl.tensor) -> None:
    """One program checks a whole group index, and then writes its slice. jobs.py numbers the modes and faults."""
    job = jobs + tl.program_id(1) * JOB_LENGTH
    length, size, mode = tl.load(job + INDEX_LENGTH), tl.load(job + ARGUMENTS), tl.load(job + ARGUMENTS + 1)
    least, most, moved = tl.zeros([1024], tl.int64), tl.zeros([1024], tl.int64), tl.zeros([1024], tl.int64)
    start = length * 0
    while start < length:
        index = start + tl.arange(0, 1024)
        groups = _entries(staged, job, index, index < length)
        moved |= ((index < length) & (groups != index // size)).to(tl.int64)
        least, most, start = tl.minimum(least, groups), tl.maximum(most, groups), start + 1024
    shuffled = (tl.min(least) == 0) & (tl.max(moved) == 1)
    out_of_range = (tl.min(least) < -1) | (tl.max(most) > (length - 1) // size)
    tl.store(job + STATUS, tl.where(out_of_range, 2, tl.where(shuffled & (mode == 2), 3, 0)).to(tl.int64))
    count, done = tl.load(job + COLUMN_COUNT), length * 0
    while done < count:
        along = done + tl.arange(0, 1024)
        taken = tl.load(job + FIRST_COLUMN) + along
        kept = tl.where(shuffled | (mode == 0), _entries(staged, job, taken, along < count), taken // size)
        kept = tl.where(mode == 2, (tl.load(job + PLACE_COLUMN) + along) // tl.load(job + ARGUMENTS + 2), kept)
        out = tl.load(job + ADDRESS).to(tl.pointer_type(tl.int32)) + along * tl.load(job + COLUMN_STRIDE)
        tl.store(out, kept.to(tl.int32), mask=along < count)
        done += 1024
