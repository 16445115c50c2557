"""Between a field's stored words and its codes, one to a byte, on any device."""

import torch
from torch.nn import functional

from shardload.formats.encoding import ROWS, Field

# Eight codes fill an int64. Each step joins neighbouring lanes of this many bits, or parts them.
_LANES = (8, 16, 32)


def pack(field: Field, codes: torch.Tensor) -> torch.Tensor:
    """The low bits of each code, with any `offset` already added, as a dense stream along the packed axis."""
    if field.packed_axis == ROWS:
        return _pack_rows(field, codes.mT).mT.contiguous()
    return _pack_rows(field, codes).contiguous()


def unpack(field: Field, words: torch.Tensor) -> torch.Tensor:
    """All the codes that `words` hold, as uint8, and after them perhaps some padding."""
    return _unpack_rows(field, words.mT).mT if field.packed_axis == ROWS else _unpack_rows(field, words)


def _pack_rows(field: Field, codes: torch.Tensor) -> torch.Tensor:
    bits, count = field.bits, codes.shape[-1]
    codes = codes.to(torch.uint8) - _taken_from_each(field) & (1 << bits) - 1
    codes = functional.pad(codes, (0, -count % 32))
    if field.interleaved:
        codes = codes.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
    stream = _viewed(codes, torch.int64)
    for lane in _LANES if bits < 8 else ():
        low = _repeated(lane, 2 * lane)
        stream = stream & low | (stream >> lane & low) << bits * lane // 8
    stream = _viewed(stream, torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    words: torch.Tensor = _viewed(stream, field.dtype)[..., : field.words(count)]
    return words - taken if (taken := _taken_from_word(field)) else words


def _unpack_rows(field: Field, words: torch.Tensor) -> torch.Tensor:
    bits, mask = field.bits, (1 << field.bits) - 1
    if field.word_aligned:
        shifts = torch.arange(0, field.word_bits - bits + 1, bits, dtype=words.dtype, device=words.device)
        return (words[..., None] >> shifts).to(torch.uint8).flatten(-2) & mask
    stream = _viewed(words + _taken_from_word(field), torch.uint8)
    stream = functional.pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    stream = _viewed(functional.pad(stream, (0, 8 - bits)).flatten(-2), torch.int64)
    for lane in reversed(_LANES):
        width = bits * lane // 8
        low = _repeated(width, 2 * lane)
        stream = stream & low | (stream >> width & low) << lane
    codes = _viewed(stream, torch.uint8)
    if field.interleaved:
        codes = codes.unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
    return codes + 1 & mask if _taken_from_each(field) else codes


def _viewed(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same bytes, row by row. torch's own view trips over the strides of axes of length one."""
    return rows.contiguous().as_strided((rows.numel(),), (1,)).view(dtype).view(*rows.shape[:-1], -1)


def _repeated(ones: int, every: int) -> int:
    return sum((1 << ones) - 1 << shift for shift in range(0, 64, every))


def _taken_from_each(field: Field) -> int:
    return int(field.less_one and field.word_bits % field.bits != 0)


def _taken_from_word(field: Field) -> int:
    whole_words = field.less_one and field.word_bits % field.bits == 0
    return ((1 << field.word_bits) - 1) // ((1 << field.bits) - 1) if whole_words else 0
