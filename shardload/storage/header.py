"""What a safetensors header describes, and reading its text within limits."""

import math
from collections.abc import Callable, Iterable, Sequence

import msgspec
import torch

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.jsonfile import beyond_limit, stand_in

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_HEADER_BYTES_IN_ALL = 256 << 20
MAX_TENSORS = 1_000_000
MAX_AXES = 16
MOST_READ_BYTES = 4096  # of a ReadTensor
LENGTH_BYTES = 8

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class TensorInfo(msgspec.Struct, frozen=True, gc=False):
    name: str
    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StoredTensor(TensorInfo, frozen=True, gc=False):
    file: File
    offset: int
    nbytes: int


class ReadTensor(StoredTensor, frozen=True, gc=False):
    """A small tensor that describes a weight, and so is read on opening."""

    content: bytes

    @classmethod
    def of(cls, stored: StoredTensor, content: bytes) -> "ReadTensor":
        return cls(stored.name, stored.dtype, stored.shape, stored.file, stored.offset, stored.nbytes, content)


class OpaqueTensor(StoredTensor, frozen=True, gc=False):
    """A tensor that torch has no dtype for. It passes for a vector of its bytes."""

    code: str
    stated_shape: Shape


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read_headers(files: Sequence[File], check: Callable[[], None] = lambda: None) -> list[bytes]:
    starts = read_ranges([(file, 0, min(file.size, 64)) for file in files], check)
    lengths = [_header_length(file, start) for file, start in zip(files, starts, strict=True)]
    if sum(lengths) > MAX_HEADER_BYTES_IN_ALL:
        raise beyond_limit(
            f"The checkpoint of {files[0].path}", f"{sum(lengths):,} bytes of headers", MAX_HEADER_BYTES_IN_ALL
        )
    return read_ranges([(file, LENGTH_BYTES, length) for file, length in zip(files, lengths, strict=True)], check)


def _header_length(file: File, start: bytes) -> int:
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        what = stand_in(start) or (
            f"not a safetensors file: it declares a header of {length} bytes, and the limit is "
            f"{MAX_HEADER_BYTES}. Download it again"
        )
        raise CheckpointError(f"{file.path} is {what}.")
    if LENGTH_BYTES + length > file.size:
        raise cut_short(file, LENGTH_BYTES + length)
    return length


def check_tensor_count(source: str, headers: Iterable[bytes]) -> None:
    """Refuse too many tensors before parsing. Each has four colons, and anything else with so many is as costly."""
    if (count := sum(header.count(b":") for header in headers) // 4) > MAX_TENSORS:
        raise beyond_limit(source, f"about {count:,} tensors", MAX_TENSORS)


def cut_short(file: File, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{file.path} is truncated: it has {file.size} bytes and its header calls for {needed}. "
        "The download or copy was probably cut short; repeat it."
    )
