"""The C kernel's job for a whole tile, against the rule in plain torch."""

import os
import random
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from shardload.formats.encoding import WHOLE, Encoding, Field, Role
from shardload.kernels import native, native_rounding
from shardload.kernels.grids import Grid, on_grid
from shardload.kernels.reference import stored_numbers
from shardload.quantize.fitting import Fitting, Given
from shardload.quantize.scales import Quantizer, next_power_of_two
from shardload.quantize.tile_job import TileJob
from tests.support.checking import same_bits

pytestmark = pytest.mark.skipif(native.chosen_kernel() == native.TORCH, reason="there is no C kernel")
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def kernel(name):
    return mock.patch.dict(os.environ, SHARDLOAD_KERNEL=name)


def random_quantizer(rng):
    bits = rng.choice([2, 3, 4, 4, 4, 5, 8])
    unsigned = Field(Role.CODES, "codes", (torch.int32,), code="uint", packed_bits=bits, packed_axis=1)
    codes = rng.choice(
        [
            unsigned,
            replace(unsigned, packed_axis=0),
            *[replace(unsigned, offset=1 << bits - 1)] * 3,
            replace(unsigned, packed_bits=4, code="int", dtypes=(torch.uint8,)),
            replace(unsigned, packed_bits=4, code="e2m1", dtypes=(torch.uint8,)),
            *[Field(Role.CODES, "codes", (torch.float8_e4m3fn,))] * 3,
            Field(Role.CODES, "codes", (torch.int8,)),
        ]
    )
    is_float = codes.kind in ("e2m1", "e4m3")
    cell = rng.choice([(1, 16), (1, 20), (1, 32), (1, 96), (1, 128), (1, 128), (1, WHOLE), (4, 32), (24, 128)])
    scale = Field(Role.SCALE, "scales", (rng.choice([torch.bfloat16, *FLOATS]),), cell=cell)
    if is_float and rng.random() < 0.3:
        scale = replace(scale, dtypes=(torch.uint8,), code="e8m0")
    fields = [codes, scale]
    if not is_float and (rng.random() < 0.3 or (codes.kind == "uint" and not codes.offset)):
        fields.append(Field(Role.ZERO, "zeros", (torch.float16,), cell=cell))
    encoding = Encoding("random", tuple(fields), fixed_grid=scale.kind == "e8m0" and rng.random() < 0.7)
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, *FLOATS])
    return Quantizer(encoding, dtype, symmetric=rng.random() < 0.3, powers_of_two=rng.random() < 0.1)


def fitted_both_ways(rng):
    """A release, and values whose rows are its original, copies of it, tuned from it, or far from it."""
    quantizer, generator = random_quantizer(rng), torch.Generator().manual_seed(rng.getrandbits(32))
    shape = rng.randint(1, 40), rng.choice([256, 640, 1024, rng.randint(1, 700)])
    size = rng.choice([1, 0.02, 0.02, 1e-4, 1e-6])
    values = (torch.randn(shape, generator=generator) * size).to(quantizer.dtype).to(quantizer.tile_dtype)
    if rng.random() < 0.3:
        values[:, : rng.randrange(200)] *= rng.choice([0, -0.0, 1e-4])
    given = Given(seed=rng.getrandbits(32), corner=(rng.randrange(999), rng.randrange(999)), band=1 << rng.randrange(6))
    planes = release = None
    if rng.random() < 0.85:
        parts, _ = Fitting(values, replace(quantizer, search=rng.random() < 0.6), given, {}).quantize()
        planes = torch.stack(
            [stored_numbers(field, parts[field.part], shape) for field in quantizer.encoding.fields[1:]]
        )
        release = on_grid(values, quantizer.scale.cell, Grid(*planes), quantizer.numbers).decoded()
        noise = torch.randn(shape, generator=generator) * size
        kinds = [
            values,
            release,
            release.half(),
            release * 2,
            *(release + noise * share for share in (1e-3, 0.01, 0.1)),
        ]
        kinds = torch.stack([kind.float() for kind in rng.sample(kinds, rng.choice([1, 1, 2, len(kinds)]))])
        values = kinds[torch.randint(len(kinds), shape[:1], generator=generator), torch.arange(shape[0])]
        values = values.to(quantizer.dtype).to(quantizer.tile_dtype)
        values[rng.randrange(shape[0]), rng.randrange(shape[1])] *= rng.choice([1, 9])
        if rng.random() < 0.2:
            planes[0, rng.randrange(planes.shape[1])] = 0  # unknown scales
        scales, *zeros = planes
        given = given._replace(reference=Grid(next_power_of_two(scales) if quantizer.powers_of_two else scales, *zeros))
        quantizer = replace(quantizer, has_reference=True, dithers=rng.random() < 0.8)
        if quantizer.scale.dtype in FLOATS:
            planes = planes.to(quantizer.scale.dtype).repeat(1, 1, 2)[..., : planes.shape[-1]]
    with kernel(native.TORCH):
        expected, expected_sums = Fitting(values, quantizer, given, {}).quantize(release)
    for name, adds_sums in (
        (native.chosen_kernel(), False),
        (rng.choice(native.available_kernels()[:-1]), True),
    ):
        with kernel(name):
            parts, sums = TileJob(values, quantizer, given, {}).run(planes, release, adds_sums)
        assert [part for part in expected if not same_bits(parts[part], expected[part])] == [], (quantizer, shape)
    assert sums[:2] == pytest.approx(expected_sums[:2].tolist(), rel=1e-4)
    assert sums[2 : len(expected_sums)] == pytest.approx(expected_sums[2:].tolist(), abs=1e-4 * sums.squared_change)


@pytest.mark.parametrize("seed", range(3))
def test_a_job_gives_the_bits_of_plain_torch(seed):
    rng = random.Random(seed)
    for _ in range(120):
        fitted_both_ways(rng)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_job_leaves_a_value_that_it_cannot_vouch_for(value):
    rng = random.Random(0)
    for _ in range(20):
        quantizer = random_quantizer(rng)
        values = torch.ones(3, 256, dtype=quantizer.tile_dtype)
        values[rng.randrange(3), rng.randrange(256)] = value
        assert TileJob(values, quantizer, Given(), {}).run(None, None, adds_sums=False) is None


@pytest.mark.parametrize("name", [native.chosen_kernel(), native.PORTABLE])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn])
def test_c_finds_a_nan_or_an_infinity_in_any_place(dtype, name):
    largest = torch.finfo(dtype).max
    bad = [torch.nan, -torch.nan, *([torch.inf, -torch.inf] if dtype in FLOATS else [])]
    finite = torch.tensor([largest, -largest, 0] * 201).to(dtype)
    with kernel(name):
        assert native_rounding.is_finite(finite[1:])
        for place in range(1, len(finite)):
            values = finite.clone()
            values[place] = bad[place % len(bad)]
            assert native_rounding.is_finite(values[1:]) is False
            assert native_rounding.is_finite(values[:place])
