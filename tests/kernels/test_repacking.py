"""Packing bits, against compressed-tensors and plain Python integers."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from shardload.formats.encoding import COLUMNS, ROWS, Field, Role
from shardload.kernels.repack import pack


def field_of(bits, axis=COLUMNS, dtype=torch.int32, **traits):
    return Field(Role.CODES, "codes", (dtype,), packed_bits=bits, packed_axis=axis, **traits)


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
@pytest.mark.parametrize("bits", range(1, 9))
def test_streams_are_those_of_compressed_tensors(bits, axis):
    generator = torch.Generator().manual_seed(bits)
    for shape in [(1, 1), (7, 33), (64, 96), (100, 1), (1, 75)]:
        codes = torch.randint(1 << bits, shape, generator=generator)
        words = pack_to_int32((codes - (1 << bits - 1)).to(torch.int8), bits, axis)
        assert torch.equal(pack(field_of(bits, axis), codes), words)


@pytest.mark.parametrize(
    ("field", "codes", "words"),
    [
        (field_of(4, interleaved=True), [0, 1, 2, 3, 4, 5, 6, 7], [0x75316420]),
        (field_of(4, less_one=True), [0, 2, 1, 1, 1, 1, 1, 3], [0x2000000F]),
        (field_of(3, less_one=True), [0, 2, 1], [0o017]),
        (field_of(6, dtype=torch.uint8), [63, 0, 1, 2], [0x3F, 0x10, 0x08]),
    ],
)
def test_the_other_producers_orders(field, codes, words):
    assert pack(field, torch.tensor([codes])).tolist() == [words]
