"""Calling the C kernel."""

import os
import struct
from functools import cache, lru_cache

import numpy as np
import torch

from shardload.errors import LayoutError, warn
from shardload.formats.encoding import COLUMNS, RARE_FP8_DTYPES, Field, Role
from shardload.kernels.jobs import JOB, JobFailed, Op, Operation

AVX512, AVX2, PORTABLE, TORCH = "native-avx512", "native-avx2", "native-portable", "torch"
FLOAT_KINDS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
# These mirror csrc/kernel.h.
C_KERNELS = (PORTABLE, AVX2, AVX512)
_KINDS = ("uint", "int", "e2m1", "e2m3", "e4m3", "e8m0", "book", "bf16", "f16", "f32", None)
_FIELD = struct.Struct("12q")
_OPERATION = struct.Struct(f"{96 * (len(Role) + 1)}s11qd")

try:
    from shardload.kernels import _native

    _IS_CURRENT = (
        hasattr(_native, "BEST_INSTRUCTIONS")
        and JOB.itemsize == _native.JOB_BYTES
        and _OPERATION.size == _native.OPERATION_BYTES
    )
    _MISSING = None if _IS_CURRENT else "it was built from other sources"
except ImportError as error:
    _MISSING = str(error)


def available_kernels() -> list[str]:
    """Return the kernels that run on this CPU, the fastest first."""
    return [TORCH] if _MISSING else [*C_KERNELS[_native.BEST_INSTRUCTIONS :: -1], TORCH]


def chosen_kernel(*others: str) -> str:
    """Return the fastest kernel for this CPU, unless SHARDLOAD_KERNEL names another, or one of `others`."""
    available = [*available_kernels(), *others]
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
    status, done = _native.run(staged.data_ptr(), operations, jobs, addresses, C_KERNELS.index(kernel))
    if status:
        raise JobFailed(status, jobs[done])


@lru_cache(maxsize=1024)
def describe(operation: Operation) -> bytes:
    """Return the operation as the C kernel's struct."""
    source, dtype = operation.source, operation.dtype
    fields = [bytes(_FIELD.size)] * (len(Role) + 1)
    columns = operation.matrix[COLUMNS]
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
