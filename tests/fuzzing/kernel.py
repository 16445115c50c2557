"""Random bytes in every encoding, shape, box and destination. The C kernels must do as plain torch does."""

import json
import math
import os
from functools import cache
from itertools import pairwise
from unittest import mock

import torch
from msgspec.structs import replace
from torch.utils._pytree import tree_map_only

from shardload import CheckpointError, LayoutError, ShardloadError, open_checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core import staging
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import lazy, pad
from shardload.core.run import Runner
from shardload.families.names import Kind, WeightRole
from shardload.formats.encoding import (
    GRID_ROLES,
    SCALE_DTYPES,
    WHOLE,
    Field,
    Role,
    stored_shapes,
    unquantized,
    word_aligned,
)
from shardload.formats.quant_state import without_offset
from shardload.kernels import native
from shardload.kernels.dithering import survey
from shardload.kernels.grids import Dither, Grid, Trials, numbers_of, on_grid
from shardload.kernels.rounding import ErrorSums, encode, extremes
from shardload.kernels.trials import costs, winners
from shardload.sharding.packed import PackedWeight, from_packed, packed_like
from shardload.sharding.spec import cell_on, cuts_inside_cells, finer_grids
from shardload.storage.files import File
from shardload.storage.header import ReadTensor, StoredTensor
from tests.support.checking import same_bits
from tests.support.making import MORE, QUANTIZED, REFERENCES

DEVICE = "cpu"
KERNELS = native.available_kernels()[::-1]


class _Bytes(File):
    def __init__(self, name, raw):
        super().__init__(name, name, len(raw))
        self._data = raw.numpy().data

    def read_into(self, requests):
        for offset, buffer in requests:
            buffer[:] = self._data[offset : offset + len(buffer)]


@cache
def _encodings():
    folders = [*map(REFERENCES.get, QUANTIZED), *MORE.values()]
    found = [weight.encoding for folder in folders for weight in open_checkpoint(folder).weights.values()]
    found = [
        *{encoding.label: encoding for encoding in found if encoding.flat}.values(),
        *(encoding for encoding in found if not encoding.flat),
    ]
    found += [replace(encoding, divides=True) for encoding in found if encoding.label.startswith("fp8/fp8")]
    return [*dict.fromkeys(encoding for encoding in found if encoding.quantized), *map(unquantized, SCALE_DTYPES)]


@cache
def _encodings_by_path():
    """Group them by what chooses a path in the vector code, so that rare paths are taken as often as common ones."""
    groups = {}
    for encoding in _encodings():
        codes = encoding.codes
        groups.setdefault((codes.kind, codes.packed_axis, encoding.indexed_axis), []).append(encoding)
    return list(groups.values())


def _varied(rng, encoding):
    size = rng.choice([1, 3, 8, 16, 20, 32, 48, 64, 128])
    bits = rng.randint(1, 8) if encoding.padded else rng.choice([2, 3, 4, 8]) if "gptq" in encoding.label else None
    if bits and encoding.indexed_axis is not None:
        bits = rng.choice([bits, 4, 8])
    fields = []
    for field in encoding.fields:
        if field.role in GRID_ROLES and not encoding.fixed_grid:
            field = replace(field, cell=tuple(extent if extent in (1, WHOLE) else size for extent in field.cell))
        if bits and field.packed_bits:
            field = replace(field, packed_bits=bits, offset=field.offset and 1 << bits - 1, word_aligned=False)
        if field.role is Role.SCALE and field.dtype in SCALE_DTYPES:
            field = replace(field, dtypes=(rng.choice(SCALE_DTYPES),))
        fields.append(field)
    varied = replace(encoding, fields=tuple(fields))
    return word_aligned(varied) if encoding.padded and rng.random() < 0.3 else varied


def _part(rng, generator, field, shape, groups):
    raw = torch.randint(0, 256, (math.prod(shape) * field.dtype.itemsize,), dtype=torch.uint8, generator=generator)
    if rng.random() < 0.05 or field.packed_bits or field.kind == "uint":
        return raw
    if field.role is Role.GROUP_INDEX:
        values = torch.randint(0, groups, shape, generator=generator)
        values = values.sort().values if rng.random() < 0.5 else values
        values[-1] = rng.choice([*[0] * 6, -1, -2, groups])
    elif field.kind == "e8m0":
        return raw % 16 + 116
    else:
        values = torch.randn(shape, generator=generator) * rng.choice([1, 1, 1, 1e-6, 1e-39, 100])
    return values.to(field.dtype).flatten().view(torch.uint8)


def _flattened(rng, encoding, shape):
    """Return bitsandbytes' encoding for another shape, and its tensor of JSON."""
    nested = encoding.flat.nested_blocks and rng.choice([3, 256])
    state = json.dumps({"blocksize": 64, "shape": shape, "nested_offset": nested and rng.random()}).encode()
    entries = -(-math.prod(shape) // (64 * (nested or 1)))
    fields = tuple(
        replace(field, entries=entries) if field.role is Role.NESTED_SCALE else field for field in encoding.fields
    )
    flat = replace(encoding.flat, shape=shape, state=without_offset(state), nested_blocks=nested)
    file = _Bytes("state", torch.tensor(list(state), dtype=torch.uint8))
    part = ReadTensor("state", torch.uint8, (len(state),), file, 0, len(state), state)
    return replace(encoding, fields=fields, flat=flat), {flat.state_part: part}


def _weight(rng, largest=None, unit=1):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    encoding = _varied(rng, rng.choice(_encodings() if unit == 1 else rng.choice(_encodings_by_path())))
    sizes = [rng.choice([rng.randint(1, 70), 32 * rng.randint(1, 10)]) for _ in range(2)]
    if rng.random() < 0.15:
        sizes[axis := rng.randrange(2)], sizes[1 - axis] = rng.randint(2000, 4200), rng.randint(1, 40)
    if rng.random() < 0.03:
        sizes = [rng.randint(257, 700) for _ in range(2)]
    sizes = [rng.randint(1, largest) for _ in sizes] if largest else sizes
    sizes = [-(-size // unit) * unit for size in sizes]
    sizes[1] = -(-sizes[1] // 32) * 32 if "b" in encoding.codes.axes else sizes[1]
    if encoding.chunk_rows:
        encoding, sizes[0] = replace(encoding, chunk_rows=sizes[0]), sizes[0] * rng.randint(1, 3)
    shape = encoding.oriented((*[rng.randint(1, 2)][: "e" in encoding.codes.axes], *sizes))
    encoding, parts = _flattened(rng, encoding, shape) if encoding.flat else (encoding, {})
    shapes = stored_shapes(encoding, shape) if encoding.quantized else {"weight": shape}
    axis = encoding.indexed_axis
    groups = 1 if axis is None else -(-sizes[axis] // encoding.fields[1].cell[axis])
    for field in encoding.fields:
        raw = _part(rng, generator, field, shapes[field.part], groups)
        parts[field.part] = StoredTensor(
            field.part, field.dtype, shapes[field.part], _Bytes(field.part, raw), 0, len(raw)
        )
    return Weight("x", shape, encoding, parts, WeightRole(Kind.UNKNOWN))


def _run(kernel, copy, batch_bytes=None):
    """Return the error, if any. Buffers are from malloc and of the least size, so the sanitizer sees stray accesses."""
    exact = mock.patch.object(staging, "huge_buffer", lambda size: torch.zeros(size, dtype=torch.uint8).numpy().data)
    try:
        with exact, mock.patch.dict(os.environ, SHARDLOAD_KERNEL=kernel):
            Runner(compile_copies([copy], batch_bytes=batch_bytes)).run()
    except ShardloadError as error:
        return error
    return None


def _decoded(kernel, weight, box, into, batch_bytes):
    return _run(kernel, Copy(into, lazy(weight, tuple((run,) for run in box))), batch_bytes) or into


def repack_case(rng, kernels=KERNELS, largest=None):
    """All kernels must write the same words, which must decode to the source's values."""
    weight = _weight(rng, largest)
    if not weight.encoding.quantized:
        return
    if weight.encoding.indexed_axis is not None:
        weight = replace(weight, encoding=replace(weight.encoding, shuffled=rng.random() < 0.7))
    region = []
    for axis, size in enumerate(weight.shape):
        unit = weight.group_size(axis) if axis + 2 >= len(weight.shape) else 1
        unit = unit if weight.encoding.fixed_grid else rng.choice([1, 1, 8, unit])
        cuts = sorted({0, size, *(rng.randint(0, size) // unit * unit for _ in range(3))})
        runs = [range(*pair) for pair in pairwise(cuts)]
        region.append((range(size),) if rng.random() < 0.3 else tuple(runs[rng.randrange(len(runs)) :: 2]))
    region = tuple(region)
    src = lazy(weight, region)
    if len(src.shape) == 2 and rng.random() < 0.3:
        src = pad(src, (src.shape[0] + rng.randint(1, 40), src.shape[1]))
    try:
        cell = cell_on(finer_grids((weight, cut) for cut in cuts_inside_cells(weight, region)), weight.encoding)
        planned = packed_like(weight, region, cell, src.shape)
    except LayoutError:
        return
    results, batch_bytes = [], rng.choice([300, 3000, None])
    for kernel in kernels:
        device = DEVICE if kernel == "triton" else "cpu"
        parts = {
            info.name: torch.full((info.nbytes,), len(results) + 1, dtype=torch.uint8, device=device)
            .view(info.dtype)
            .view(info.shape)
            for info in planned.parts.values()
        }
        error = _run(kernel, Copy(planned, src).bound(parts), batch_bytes)
        results.append(str(error) if error else {name: tensor.cpu() for name, tensor in parts.items()})
    expected, *others = results
    if isinstance(expected, str):
        assert set(others) == {expected}, (weight, region)
        return
    assert all(same_bits(result[name], expected[name]) for result in others for name in expected), (
        weight,
        region,
        cell,
    )
    values = [torch.zeros(src.shape), torch.zeros(src.shape)]
    if _run(native.PORTABLE, Copy(values[0], src)) is None:
        again = from_packed(src, {"x": PackedWeight(weight, region, planned, list(planned.parts.values()))}, expected)
        assert _run(native.PORTABLE, Copy(values[1], again)) is None
        assert same_bits(*values), (weight, region, cell)


def round_both_ways(rng, kernel=None, device="cpu"):
    kernel = kernel or rng.choice([native.chosen_kernel(), native.PORTABLE])
    bits, shape = rng.randint(2, 8), (rng.randint(1, 9), rng.choice([512, 1024, rng.randint(1, 1200)]))
    packed = Field(Role.CODES, "x", (torch.int32,), code="uint", packed_bits=bits, packed_axis=1)
    field = rng.choice(
        [
            packed,
            replace(packed, offset=1 << bits - 1),
            replace(packed, packed_bits=4, packed_axis=0, code="int", dtypes=(torch.uint8,)),
            replace(packed, packed_bits=4, code="e2m1", dtypes=(torch.uint8,)),
            replace(packed, packed_bits=6, code="e2m3", dtypes=(torch.uint8,)),
            Field(Role.CODES, "x", (rng.choice([torch.float8_e4m3fn, torch.int8]),)),
        ]
    )
    cell = (rng.choice([1, 4, WHOLE]), rng.choice([1, 16, 20, 128, 520, WHOLE]))
    generator, numbers = torch.Generator().manual_seed(rng.getrandbits(32)), numbers_of(field)
    cells = [-(-size // extent) for size, extent in zip(shape, cell, strict=True)]
    values, noise = (torch.randn(sizes, generator=generator).bfloat16() for sizes in (shape, cells))
    values = values.masked_fill(values.abs() < 0.01, -0.0).to(rng.choice([torch.bfloat16, torch.float32]))
    scales = (noise.float() + 2**-9).masked_fill(noise == -(2**-9), 1) * rng.choice([1, 1 / 64])
    zeros = (noise.float() * 2).round().clamp(numbers.least, numbers.most) * (not numbers.mantissa_bits)
    grid, count = Grid(scales, rng.choice([None, zeros])), rng.choice([1, 2, 3, 5, 12])
    release = on_grid(values, cell, grid, numbers).decoded()
    copies = [values, release, release.half(), release.half().bfloat16(), release + values / 50]
    picks = torch.randint(rng.choice([1, len(copies)]), (1, *shape), generator=generator)
    values = torch.stack([copy.to(values.dtype) for copy in rng.sample(copies, len(copies))]).gather(0, picks)[0]
    flags = torch.rand(shape[0], cells[1], generator=generator) < 0.8
    dither = rng.choice([None, Dither(flags, rng.getrandbits(33), rng.randrange(5000), rng.random() < 0.5)])
    factors = torch.tensor([1, *rng.choices([1, -1, 0.9, 1.1, 2], k=count - 1)]).view(-1, 1, 1)
    grids = Grid(scales * factors, grid.zeros if grid.zeros is None else zeros.repeat(count, 1, 1))
    settled = rng.choice([None, torch.rand(cells, generator=generator) < 0.3])
    trials = Trials(
        grids, rng.randint(1, count), rng.random() < 0.5, 256 / scales.abs(), settled, bias_weight=rng.choice([8, 24])
    )
    if rng.random() < 0.5:
        low, high = extremes(values, cell)
        trials = trials._replace(units=2048 / torch.maximum(high, -low).clamp(min=1e-9), is_bounded=True)
    measures_change = rng.random() < 0.5

    def results(name, device):
        there, on, tried, dithering, released = tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device), (values, grid, trials, dither, release)
        )
        with mock.patch.dict(os.environ, SHARDLOAD_KERNEL=name):
            codes, sums = encode(there, cell, on, numbers, field, dithering, released if measures_change else None)
            measured = [function(there, cell, numbers, tried) for function in (costs, winners)]
            measured += codes, survey(there, cell, on, numbers), torch.stack(extremes(there, cell)) + 0.0
        return ErrorSums(*sums.tolist()), [tensor.cpu() for tensor in measured]

    (expected_sums, expected), (sums, actual) = results(native.TORCH, "cpu"), results(kernel, device)
    assert list(map(same_bits, actual, expected)) == [True] * len(expected), (field, shape, cell)
    for ours, theirs in zip(sums, expected_sums, strict=True):
        assert math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-5 * expected_sums.squared_change)


def _range_in(rng, size, unit):
    unit = 1 if size % unit else unit
    start = rng.choice([0, rng.randrange(0, size, unit)])
    stop = rng.choice([size, rng.randrange(start + unit, size + 1, unit)])
    return range(start, stop, rng.choice([1, 1, 1, 1, 2, 3]) if unit == 1 else 1)


def decode_case(rng, kernels=KERNELS):
    """All kernels must do as the first does."""
    unit = rng.choice([1, 1, 1, 8, 32, 32])  # some paths take only whole vectors
    weight = _weight(rng, unit=unit)
    box = tuple(_range_in(rng, size, unit) for size in weight.shape)
    *stack, rows, columns = map(len, box)
    dtype, form, batch_bytes = (
        rng.choice([*SCALE_DTYPES, torch.bfloat16]),
        rng.choice("ppttg"),
        rng.choice([3000, 1 << 21, 1 << 21]),
    )

    def destination():
        if form == "t":
            return torch.zeros(*stack, columns, rows, dtype=dtype).mT
        return torch.zeros(*stack, rows, columns, 1 + (form == "g"), dtype=dtype)[..., -1]

    expected, *others = (_decoded(kernel, weight, box, destination(), batch_bytes) for kernel in kernels)
    if any(run.step > 1 for run in box) and any(
        "overflows" in str(result) for result in others if not torch.is_tensor(result)
    ):
        # The C kernels also decode what a step skips, so they may find an overflow there.
        unstepped = tuple(range(run.start, run.stop) for run in box)
        expected = _decoded(
            native.TORCH, weight, unstepped, torch.zeros(*map(len, unstepped), dtype=dtype), batch_bytes
        )
    if isinstance(expected, CheckpointError):
        assert {str(result) for result in others} == {str(expected)}, (weight, box)
        raise expected
    assert all(torch.is_tensor(result) and same_bits(result, expected) for result in others), (weight, box, dtype, form)
    return "right"


def case(rng, folder):
    round_both_ways(rng)
    repack_case(rng)
    return decode_case(rng)
