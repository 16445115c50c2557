"""Describing work to the C kernel. The layouts here mirror csrc/kernel.h."""

import os
import struct
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import mul

import torch

from shardload.boxes import ceil_div
from shardload.errors import LayoutError
from shardload.formats.encoding import COLUMNS, Encoding, Role
from shardload.kernels import faults
from shardload.planning.schedule import Band, Piece

try:
    from shardload.kernels import _native

    _MISSING = None
except ImportError as error:
    _MISSING = str(error)

AVX2, PORTABLE, TORCH = "native-avx2", "native-portable", "torch"
STAGING_SLACK = 64

_KINDS = ("uint", "int", "e2m1", "e2m3", "e4m3", "e8m0", "bf16", "f16", "f32", "verbatim")
FLOAT_KINDS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_OK, _OVERFLOW = 0, 1
_FIELD = struct.Struct("11q")
_MATRIX = struct.Struct("3q")
_RECTANGLE = struct.Struct(f"{len(Role) + 11}q")


def chosen_kernel(*others: str) -> str:
    """The fastest kernel for this CPU, unless SHARDLOAD_KERNEL names another, or one of `others`."""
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


def handles(encoding: Encoding, into: torch.Tensor) -> bool:
    if not into.is_cpu:
        return False
    stored = encoding.codes.dtype
    if encoding.quantized:
        return into.dtype in FLOAT_KINDS
    return stored == into.dtype or (stored in FLOAT_KINDS and into.dtype in FLOAT_KINDS)


def prepare(work: Sequence[tuple[Band, Piece, torch.Tensor]], kernel: str) -> Callable[[memoryview], None]:
    """A function that decodes each piece into its destination, in one call that holds no GIL.

    It takes the staged bytes, with STAGING_SLACK more, and may be called any number of times.
    """
    jobs, use_avx2 = b"".join([_job(*each) for each in work]), kernel == AVX2
    if len(jobs) != len(work) * _native.JOB_BYTES:
        raise ImportError("shardload's native kernel was built from other sources. Reinstall shardload.")

    def run(staging: memoryview) -> None:
        status, done = _native.decode(staging, jobs, use_avx2)
        if status != _OK:
            band, _, into = work[done]
            raise (
                faults.overflow(band.weight, into.dtype) if status == _OVERFLOW else faults.bad_group_index(band.weight)
            )

    return run


def encode(
    values: torch.Tensor,
    cell: tuple[int, int],
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bits: int,
    into: torch.Tensor,
) -> tuple[float, float]:
    """The squared error, and the values' squared size. `bits` is 0 for E4M3."""
    grid = tuple(ceil_div(size, each) for size, each in zip(values.shape, cell, strict=True))
    for tensor, shape in ((values, values.shape), (scales, grid), (scales if zeros is None else zeros, grid)):
        if (tensor.shape, tensor.dtype, tensor.is_cpu, tensor.is_contiguous()) != (shape, torch.float32, True, True):
            raise ValueError(
                f"The C kernel needs a contiguous float32 {tuple(shape)}, not {tensor.dtype} {tensor.shape}."
            )
    addresses = (0 if each is None else each.data_ptr() for each in (values, scales, zeros, into))
    return _native.encode(*addresses, into.shape[1] * into.element_size(), *values.shape, *cell, bits)


def address_of(into: torch.Tensor, start: tuple[int, ...]) -> int:
    return into.data_ptr() + (sum(map(mul, start, into.stride())) * into.element_size() if any(start) else 0)


def _job(band: Band, piece: Piece, into: torch.Tensor) -> bytes:
    encoding = band.weight.encoding
    description, row_bytes, out_kind = _describe(encoding, band.matrix, into.dtype)
    bases = [0] * len(Role)
    for field, window, width in zip(encoding.fields, band.windows, row_bytes, strict=True):
        bases[field.role] = window.staged_at - window.first_row * width
    rows, columns, size, strides = piece.rows, piece.columns, into.element_size(), into.stride()
    return description + _RECTANGLE.pack(
        *bases,
        *(rows.start, rows.step if len(rows) > 1 else 1, len(rows)),
        *(columns.start, columns.step if len(columns) > 1 else 1, len(columns)),
        *(address_of(into, piece.start), strides[-2] * size, strides[-1] * size, out_kind, size),
    )


@lru_cache(maxsize=1024)
def _describe(encoding: Encoding, matrix: tuple[int, int], dtype: torch.dtype) -> tuple[bytes, list[int], int]:
    """The part of a job that all pieces of like matrices share, each field's row length, and the output kind."""
    fields, widths = [bytes(_FIELD.size)] * len(Role), []
    for field in encoding.fields:
        widths.append(field.extent(COLUMNS, matrix[1]) * field.dtype.itemsize)
        fields[field.role] = _FIELD.pack(
            _KINDS.index(field.kind or "verbatim"),
            field.bits,
            -1 if field.packed_axis is None else field.packed_axis,
            field.word_bits,
            field.word_aligned,
            field.interleaved,
            field.less_one,
            field.offset,
            *field.cell,
            widths[-1],
        )
    verbatim = not encoding.quantized and encoding.codes.dtype == dtype
    out_kind = _KINDS.index("verbatim" if verbatim else FLOAT_KINDS[dtype])
    return b"".join(fields) + _MATRIX.pack(*matrix, encoding.global_divides), widths, out_kind
