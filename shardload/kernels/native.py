"""Calling the C kernel."""

import os
import struct
import warnings
from functools import cache, lru_cache

import numpy as np
import torch

from shardload.boxes import ceil_div
from shardload.errors import LayoutError
from shardload.formats.encoding import COLUMNS, Field, Role
from shardload.kernels.jobs import JOB, JobFailed, Op, Operation

AVX2, PORTABLE, TORCH = "native-avx2", "native-portable", "torch"
FLOAT_KINDS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
# These mirror csrc/kernel.h.
_KINDS = ("uint", "int", "e2m1", "e2m3", "e4m3", "e8m0", "bf16", "f16", "f32", None)
_FIELD, _OPERATION = struct.Struct("11q"), struct.Struct(f"{88 * (len(Role) + 1)}s9q")

try:
    from shardload.kernels import _native

    _MISSING = None
    if not hasattr(_native, "read") or (JOB.itemsize, _OPERATION.size) != (_native.JOB_BYTES, _native.OPERATION_BYTES):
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
    warnings.warn(
        f"shardload's native kernel is missing ({_MISSING}), so decoding uses plain torch: the same values, "
        "many times slower. Install a C compiler, then reinstall shardload.",
        stacklevel=2,
    )


def has_dtypes(operation: Operation) -> bool:
    """Return whether C and Triton know the operation's dtypes. Only plain torch converts to or from float64."""
    source = operation.source
    if operation.op is not Op.DECODE or source is None:
        return True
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
    fields = [*(source and source.field(role) for role in Role), operation.into]
    return _OPERATION.pack(
        b"".join(_describe_field(each, operation.matrix[COLUMNS]) if each else bytes(_FIELD.size) for each in fields),
        operation.op,
        *operation.matrix,
        bool(source and source.global_divides),
        _KINDS.index(FLOAT_KINDS.get(dtype)),
        dtype.itemsize,
        *(*operation.arguments, 0, 0, 0)[:3],
    )


def _describe_field(field: Field, columns: int) -> bytes:
    return _FIELD.pack(
        _KINDS.index(field.kind),
        field.bits,
        -1 if field.packed_axis is None else field.packed_axis,
        field.word_bits,
        field.word_aligned,
        field.interleaved,
        field.less_one,
        field.offset,
        *field.cell,
        field.row_bytes(columns),
    )


def encode(
    values: torch.Tensor,
    cell: tuple[int, int],
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bits: int,
    into: torch.Tensor,
) -> tuple[float, float]:
    """Quantize the values. Return the squared error, and the values' squared size. `bits` is 0 for E4M3."""
    grid = tuple(ceil_div(size, each) for size, each in zip(values.shape, cell, strict=True))
    for tensor, shape in ((values, values.shape), (scales, grid), (scales if zeros is None else zeros, grid)):
        if (tensor.shape, tensor.dtype, tensor.is_cpu, tensor.is_contiguous()) != (shape, torch.float32, True, True):
            raise ValueError(
                f"The C kernel needs a contiguous float32 {tuple(shape)}, not {tensor.dtype} {tensor.shape}."
            )
    addresses = (0 if each is None else each.data_ptr() for each in (values, scales, zeros, into))
    return _native.encode(*addresses, into.shape[1] * into.element_size(), *values.shape, *cell, bits)
