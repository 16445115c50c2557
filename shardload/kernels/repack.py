"""Packing codes into a field's words, in plain torch."""

import torch
from torch.nn import functional

from shardload.formats.encoding import ROWS, Field

# Eight codes fill an int64. Each step joins neighbouring lanes of this many bits.
_LANES = (8, 16, 32)


def pack(field: Field, codes: torch.Tensor) -> torch.Tensor:
    """Return the stored words for `codes`, to which any `offset` is already added, as a dense stream."""
    words = code_bits(field, codes)
    empty = empty_word(field)
    return words + empty if empty else words


def empty_word(field: Field) -> int:
    """Return a word before any code is added to it. GPTQ subtracts one from all of a word's values at once."""
    whole_words = field.less_one and field.word_bits % field.bits == 0
    return -(((1 << field.word_bits) - 1) // ((1 << field.bits) - 1)) if whole_words else 0


def code_bits(field: Field, codes: torch.Tensor, skipped: int = 0) -> torch.Tensor:
    """Return what `codes` add to empty words, if `skipped` other values come before them in the stream."""
    down_columns = field.packed_axis == ROWS
    bits = field.bits
    codes = codes.mT if down_columns else codes
    count = skipped + codes.shape[-1]
    subtracts_one = field.less_one and field.word_bits % bits != 0
    codes = (codes.to(torch.uint8) - int(subtracts_one)) & ((1 << bits) - 1)
    codes = functional.pad(codes, (skipped, -count % 32))
    if field.interleaved:
        codes = codes.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
    stream = _viewed(codes, torch.int64)
    if bits < 8:
        for lane in _LANES:
            low = sum(((1 << lane) - 1) << shift for shift in range(0, 64, 2 * lane))
            stream = (stream & low) | (((stream >> lane) & low) << (bits * lane // 8))
    stream = _viewed(stream, torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    words = _viewed(stream, field.dtype)[..., : field.words(count)]
    return (words.mT if down_columns else words).contiguous()


def _viewed(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the same bytes, row by row. torch's own view trips over the strides of axes of length one."""
    return rows.contiguous().as_strided((rows.numel(),), (1,)).view(dtype).view(*rows.shape[:-1], -1)
