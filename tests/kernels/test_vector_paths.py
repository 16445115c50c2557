"""The paths that only whole vectors take: keyed tables, bands, and turned nibbles."""

import random
from contextlib import suppress
from itertools import product

import pytest
import torch

from shardload import CheckpointError, open_checkpoint
from shardload.kernels import native
from tests.fuzzing.kernel import decode_case
from tests.support.checking import same_bits
from tests.support.making import named, packed_config, write

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E2M3 = [step / 8 for step in range(8)] + [(8 + step) / 8 * 2**binade for binade in range(3) for step in range(8)]
SIXTEEN_BITS = torch.bfloat16, torch.float16
pytestmark = pytest.mark.parametrize("kernel", native.C_KERNELS, indirect=True)


def packed(codes, bits):
    """Return the bytes of a stream along each row."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(-2).unflatten(-1, (-1, 8))
    return (stream << torch.arange(8)).sum(-1).to(torch.uint8)


def every_code(bits):
    """Return a row with all finite codes, and their values."""
    codes = torch.arange(256) % (1 << bits)
    if bits == 8:
        codes = codes.masked_fill(codes % 128 == 127, 0)
        return codes, codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    magnitudes = torch.tensor(E2M1 if bits == 4 else E2M3)
    return codes, torch.cat([magnitudes, -magnitudes])[codes]


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
@pytest.mark.parametrize(("form", "bits"), [("mxfp4-pack", 4), ("mxfp6-pack", 6), ("mxfp8", 8), ("nvfp4-pack", 4)])
def test_every_code_with_every_scale_byte(form, bits, dtype, kernel, tmp_path):
    codes, values = every_code(bits)
    group = 16 if form == "nvfp4-pack" else 32
    # A row's cells alternate between one byte and the next.
    keys = ((torch.arange(256)[:, None] + torch.arange(256 // group) % 2) % 256).to(torch.uint8)
    stored = packed(codes, bits).repeat(256, 1)
    parts = {"weight": stored.view(torch.float8_e4m3fn)} if bits == 8 else {"weight_packed": stored}
    if group == 16:
        parts |= {"weight_scale": keys.view(torch.float8_e4m3fn), "weight_global_scale": torch.tensor([0.03])}
        scales = parts["weight_scale"].float() / parts["weight_global_scale"]
    else:
        parts["weight_scale"], scales = keys, keys.view(torch.float8_e8m0fnu).float()
    scheme = {"num_bits": bits, "type": "float", "strategy": "tensor_group" if group == 16 else "group"}
    config = packed_config(**scheme, group_size=group) | {"format": f"{form}-quantized"}
    checkpoint = open_checkpoint(write(tmp_path, named("x", parts), quantization_config=config))
    expected = (values * scales.repeat_interleave(group, 1)).to(dtype)
    for row, wanted in enumerate(expected.masked_fill(expected.isnan(), torch.nan)):
        if wanted.isinf().any():
            with pytest.raises(CheckpointError, match="overflows"):
                checkpoint.read("x.weight", (slice(row, row + 1),), dtype=dtype)
        else:
            assert same_bits(checkpoint.read("x.weight", (slice(row, row + 1),), dtype=dtype)[0], wanted), row


def as_gptq(codes, zeros, scales, index, bits, group):
    parts = {"qweight": packed(codes, bits).view(torch.int32).T, "qzeros": packed(zeros.T, bits).view(torch.int32)}
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False, "desc_act": True}
    return parts | {"scales": scales.T, "g_idx": index}, config | {"bits": bits, "group_size": group}


def as_compressed_tensors(codes, zeros, scales, index, bits, group):
    parts = {
        "weight_packed": packed(codes, bits).view(torch.int32),
        "weight_zero_point": packed(zeros.T, bits).view(torch.int32).T,
        "weight_scale": scales,
        "weight_g_idx": index,
        "weight_shape": torch.tensor(codes.shape),
    }
    return parts, packed_config(num_bits=bits, strategy="group", group_size=group, symmetric=False)


@pytest.mark.parametrize("stored", [as_gptq, as_compressed_tensors])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("width", "group", "last_scale"), [(256, 32, torch.nan), (2400, 8, -0.37)])
def test_shuffled_groups(width, group, last_scale, bits, stored, kernel, tmp_path):
    generator, rows = torch.Generator().manual_seed(bits), 80
    codes = torch.randint(1 << bits, (rows, width), generator=generator)
    zeros = torch.randint(1 << bits, (rows, width // group), generator=generator)
    scales = torch.randn(zeros.shape, generator=generator).half()
    scales[-1, -1] = last_scale
    index = torch.randperm(width, generator=generator) // group
    parts, config = stored(codes, zeros, scales, index.int(), bits, group)
    checkpoint = open_checkpoint(write(tmp_path, named("x", parts), quantization_config=config))
    expected = (codes - zeros[:, index]) * scales.float()[:, index]
    boxes = (slice(None), slice(None)), (slice(3, 19), slice(40, 200)), (slice(8, 16), slice(4, 36))
    for box, dtype in product(boxes, SIXTEEN_BITS):
        wanted = expected[box].to(dtype).masked_fill(expected[box].isnan(), torch.nan)
        assert same_bits(checkpoint.read("x.weight", box, dtype=dtype), wanted), (box, dtype)


def test_random_encodings_match_plain_torch(kernel):
    compared = 0
    for seed in range(300):
        with suppress(CheckpointError):
            compared += decode_case(random.Random(seed), [native.TORCH, kernel]) == "right"
    assert compared > 250
