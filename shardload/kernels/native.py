"""Calling the C kernel."""

import os
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from shardload.boxes import ceil_div
from shardload.errors import LayoutError, warn
from shardload.formats.encoding import COLUMNS, RARE_FP8_DTYPES, Field, Role
from shardload.kernels.jobs import JOB, JobFailed, Op, Operation

AVX2, PORTABLE, TORCH = "native-avx2", "native-portable", "torch"
FLOAT_KINDS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
# These mirror csrc/kernel.h.
_KINDS = ("uint", "int", "e2m1", "e2m3", "e4m3", "e8m0", "book", "bf16", "f16", "f32", None)
_FIELD, _OPERATION = struct.Struct("12q"), struct.Struct(f"{96 * (len(Role) + 1)}s11qd")
_GRID = struct.Struct("14q2d3qd")
_COSTS = 3  # the sums for each cell, as in csrc/encode.c

try:
    from shardload.kernels import _native

    _MISSING = None
    if not hasattr(_native, "compare") or (JOB.itemsize, _OPERATION.size) != (
        _native.JOB_BYTES,
        _native.OPERATION_BYTES,
    ):
        _MISSING = "it was built from other sources"
except ImportError as error:
    _MISSING = str(error)


def chosen_kernel(*others: str) -> str:
    """Return the fastest kernel for this CPU, unless SHARDLOAD_KERNEL names another, or one of `others`."""
    available = [TORCH] if _MISSING else [AVX2, PORTABLE, TORCH][0 if _native.HAS_AVX2 else 1 :]
    available += others
    wanted = os.environ.get("SHARDLOAD_KERNEL")
    if wanted and wanted not in available:
        raise LayoutError(f"SHARDLOAD_KERNEL is {wanted!r}, but this installation has {', '.join(available)}.")
    if _MISSING and not wanted:
        _say_missing()
    return wanted or available[0]


@cache
def _say_missing() -> None:
    warn(
        f"shardload's native kernel is missing ({_MISSING}), so decoding uses plain torch: the same values, "
        "many times slower. Install a C compiler, then reinstall shardload.",
        stacklevel=2,
    )


def has_dtypes(operation: Operation) -> bool:
    """Return whether C and Triton know the operation's dtypes. Only plain torch has float64 and the rare FP8s."""
    source = operation.source
    if operation.op is not Op.DECODE or source is None:
        return True
    if source.codes.dtype in RARE_FP8_DTYPES:
        return False
    return operation.dtype in FLOAT_KINDS and (source.quantized or source.codes.dtype in FLOAT_KINDS)


def run(kernel: str, operations: bytes, jobs: np.ndarray, addresses: np.ndarray, staged: torch.Tensor) -> None:
    """Run the jobs in one call that does not hold the GIL. `operations` are from `describe`."""
    status, done = _native.run(staged.data_ptr(), operations, jobs, addresses, kernel == AVX2)
    if status:
        raise JobFailed(status, jobs[done])


def can_read() -> bool:
    return _MISSING is None


def read(descriptor: int, reads: np.ndarray, staged: torch.Tensor, addresses: np.ndarray, threads: int) -> None:
    """Make some of a batch's reads, in one call that does not hold the GIL. Raise EOFError if the file is too short."""
    _native.read(descriptor, reads, staged.data_ptr(), addresses, threads)


@lru_cache(maxsize=1024)
def describe(operation: Operation) -> bytes:
    """Return the operation as the C kernel's struct."""
    source, dtype = operation.source, operation.dtype
    fields, columns = [bytes(_FIELD.size)] * (len(Role) + 1), operation.matrix[COLUMNS]
    for field_index, field in enumerate(source.fields if source else ()):
        fields[field.role] = _describe_field(field, columns, field_index)
    if operation.into:
        fields[-1] = _describe_field(operation.into, columns, 0)
    return _OPERATION.pack(
        b"".join(fields),
        operation.op,
        *operation.matrix,
        bool(source and source.divides),
        bool(source and source.global_divides),
        source.flat.nested_blocks if source and source.flat else 0,
        _KINDS.index(FLOAT_KINDS.get(dtype)),
        dtype.itemsize,
        *(*operation.arguments, 0, 0, 0)[:3],
        source.factor if source else 1,
    )


def _describe_field(field: Field, columns: int, field_index: int) -> bytes:
    return _FIELD.pack(
        _KINDS.index(field.kind),
        field.bits,
        -1 if field.packed_axis is None else field.packed_axis,
        field.word_bits,
        field.word_aligned,
        field.interleaved + 2 * field.high_first,
        field.less_one,
        field.offset,
        *field.cell,
        field.row_bytes(columns),
        field_index,
    )


def compare(a: torch.Tensor, b: torch.Tensor) -> tuple[float, float, float] | None:
    """Return the sums of (b - a)² and of a², and the largest |b - a|, in float32. Return None if C cannot."""
    if _MISSING or not all(side.dtype in FLOAT_KINDS and side.is_cpu and side.is_contiguous() for side in (a, b)):
        return None
    first, second = ((side.data_ptr(), _KINDS.index(FLOAT_KINDS[side.dtype])) for side in (a, b))
    return _native.compare(*first, *second, min(a.numel(), b.numel()))


def extremes(values: torch.Tensor, cell: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = torch.zeros(2, *_grid_shape(values, cell), dtype=torch.float32, device="cpu")
    _native.extremes(_describe_grid(values, cell), low.data_ptr(), high.data_ptr())
    return low, high


def encode(
    values: torch.Tensor, cell: tuple[int, int], grid: Any, numbers: Any, into: torch.Tensor, packs: bool
) -> tuple[float, float]:
    """Write the values' codes, packed along the rows or a byte each. Return their squared error and squared size."""
    out = (into.data_ptr(), into.stride(0) * into.element_size(), packs)
    return _native.encode(_describe_grid(values, cell, (*grid, None, None), numbers, out))


def cell_costs(
    values: torch.Tensor, cell: tuple[int, int], grid: Any, numbers: Any, units: torch.Tensor, slack: float
) -> torch.Tensor:
    costs = torch.zeros(*units.shape, _COSTS, dtype=torch.int64, device="cpu")
    _native.encode(_describe_grid(values, cell, (*grid, units, costs), numbers, slack=slack))
    return costs


def _describe_grid(
    values: torch.Tensor,
    cell: tuple[int, int],
    grids: Sequence[torch.Tensor | None] = (None,) * 4,
    numbers: Sequence[float] = (0,) * 6,
    out: tuple[int, int, bool] = (0, 0, False),
    slack: float = 0,
) -> bytes:
    """Return the C kernel's struct. `grids` are the scales, zero points, units and costs."""
    shape = _grid_shape(values, cell)
    sound = values.dtype in (torch.bfloat16, torch.float32) and values.is_contiguous()
    forms = [(shape, torch.float32)] * 3 + [((*shape, _COSTS), torch.int64)]
    for grid, form in zip(grids, forms, strict=True):
        if grid is not None:
            sound &= (grid.shape, grid.dtype) == form and grid.is_cpu and grid.is_contiguous()
    if not sound:
        raise ValueError(f"The C kernel needs contiguous values, and contiguous float32 grids of {shape}.")
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (values, *grids))
    return _GRID.pack(*addresses, *out, values.element_size(), *values.shape, *cell, *numbers, slack)


def _grid_shape(values: torch.Tensor, cell: tuple[int, int]) -> tuple[int, int]:
    return ceil_div(values.shape[0], cell[0]), ceil_div(values.shape[1], cell[1])
