"""Every kernel gives compressed-tensors' bits, and torch's rounding."""

import random
import subprocess
import sys

import pytest
import torch

from shardload import CheckpointError, Layout, load_shard, open_checkpoint
from tests.support.checking import same_bits
from tests.support.decoding import DTYPES, fp8_checkpoint, random_slice
from tests.support.making import COMMITTED, copy_of, edited_tensors, named, packed_config, random_packed, write


@pytest.mark.parametrize("bits", range(1, 9))
def test_random_weights_and_boxes_match_compressed_tensors(bits, kernel, tmp_path):
    rng, generator = random.Random(bits), torch.Generator().manual_seed(bits)
    for case in range(30):
        strategy = rng.choice(["tensor", "channel", "group", "group", "group"])
        group = rng.choice([1, 5, 8, 16, 20, 32, 48, 64, 128]) if strategy == "group" else None
        shape = (rng.randint(1, 140), rng.choice([rng.randint(1, 300), 256, rng.randint(2040, 2400)]))
        parts, settings, expected = random_packed(
            generator, shape, bits, strategy, group, rng.random() < 0.5, rng.choice(DTYPES)
        )
        folder = write(tmp_path / str(case), named("x", parts), quantization_config=packed_config(**settings))
        checkpoint, dtype = open_checkpoint(folder), rng.choice(DTYPES)
        for _ in range(3):
            box = tuple(random_slice(rng, size) for size in shape)
            assert same_bits(checkpoint.read("x.weight", box, dtype=dtype), expected[box].to(dtype)), (settings, box)
        # The whole weight, in many small batches, into a transposed or a gapped view.
        into = rng.choice([torch.empty(shape[::-1], dtype=dtype).T, torch.empty((*shape, 2), dtype=dtype)[..., 1]])
        shard = load_shard(checkpoint, Layout(), dtype=dtype, out={"x.weight": into}, staging_bytes=8192)
        assert same_bits(into, expected.to(dtype)), (settings, shape)
        assert shard.report.kernel == kernel


@pytest.mark.parametrize("target", DTYPES, ids=str)
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_floats_are_rounded_as_torch_rounds_them(source, target, kernel, tmp_path):
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if source == torch.float32:  # every high half, with the low halves around the ties of both formats
        lows = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
        values = (patterns[:, None] << 16 | lows).view(source).flatten()
    else:
        values = patterns.short().view(source)
    values = values[values.isfinite() & values.to(target).isfinite() | values.isinf()]
    assert same_bits(open_checkpoint(write(tmp_path, {"x": values})).read("x", dtype=target), values.to(target))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [0.37, -3.0117, 0.0, 1e-29, 1e-37])
@pytest.mark.parametrize("with_nan", [True, False])
def test_every_fp8_code(with_nan, scale, dtype, kernel, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    codes = codes if with_nan else codes.masked_fill(codes % 128 == 127, 0)  # a NaN takes the slow path
    expected = (codes.view(torch.float8_e4m3fn).float() * scale).to(dtype)
    actual = fp8_checkpoint(tmp_path, codes, scale).read("x.weight", dtype=dtype)
    assert same_bits(actual, expected.masked_fill(expected.isnan(), torch.nan))


@pytest.mark.parametrize("column", [0, 40, 69])
def test_a_finite_value_that_overflows_is_an_error(column, kernel, tmp_path):
    codes = torch.zeros(3, 70, dtype=torch.uint8)
    codes[1, column] = 0xFE  # -448
    checkpoint = fp8_checkpoint(tmp_path / "fp8", codes, 200.0)
    assert checkpoint.read("x.weight", dtype=torch.float32).min() == -89600
    with pytest.raises(CheckpointError, match=r"x\.weight .* overflows float16"):
        checkpoint.read("x.weight", dtype=torch.float16)
    plain = open_checkpoint(write(tmp_path / "plain", {"x": codes.bfloat16() * 1000}))
    with pytest.raises(CheckpointError, match="overflows float16"):
        plain.read("x", dtype=torch.float16)


def test_a_code_that_would_overflow_but_is_not_used_is_no_error(kernel, tmp_path):
    parts = {
        "weight_packed": torch.full((2, 8), 0x99999999 - (1 << 32), dtype=torch.int32),  # all ones
        "weight_scale": torch.full((2, 1), 60000.0),
        "weight_shape": torch.tensor([2, 64]),
    }
    config = packed_config(num_bits=4, strategy="channel")
    checkpoint = open_checkpoint(write(tmp_path, named("x", parts), quantization_config=config))
    assert (checkpoint.read("x.weight", dtype=torch.float16) == 60000).all()


@pytest.mark.parametrize("group", [4, 1 << 30, -2])
def test_a_group_index_out_of_range_is_an_error(group, kernel, tmp_path):
    folder = copy_of(COMMITTED / "ct-qwen3_moe-w4a16-g32-asym-gidx-old", tmp_path)
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight_g_idx"][5] = group
    with pytest.raises(CheckpointError, match=r"g_idx of model\.layers\.0\.self_attn\.q_proj\.weight"):
        load_shard(folder, Layout())


def test_a_missing_extension_is_said_once(moe):
    script = f"""
import sys, warnings
sys.modules["shardload.kernels._native"] = None
warnings.simplefilter("always")
import shardload
print([shardload.load_shard({str(moe)!r}, shardload.Layout()).report.kernel for _ in range(2)])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "['torch', 'torch']"
    assert result.stderr.count("native kernel is missing") == 1
