"""safetensors headers. Each is validated once, in full, and trusted from then on."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Annotated

import msgspec
import torch

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File
from shardload.storage.jsonfile import beyond_limit, check_value_count, stand_in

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
_NARROW_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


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


_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_AXES)]
    data_offsets: tuple[_Count, _Count]


_decode_names = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode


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
        raise _cut_short(file, LENGTH_BYTES + length)
    return length


def check_tensor_count(source: str, headers: Iterable[bytes]) -> None:
    """Refuse too many tensors before parsing. Each has four colons, and anything else with so many is as costly."""
    if (count := sum(header.count(b":") for header in headers) // 4) > MAX_TENSORS:
        raise beyond_limit(source, f"about {count:,} tensors", MAX_TENSORS)


def parse_header(file: File, header: bytes) -> dict[str, StoredTensor]:
    """Return the file's tensors, which must fill the rest of it exactly, with no hole and no overlap."""
    check_value_count(file.path, header, 10 * MAX_TENSORS)
    try:
        entries = _decode_names(header)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not a JSON object ({error})") from None
    entries.pop("__metadata__", None)
    try:
        described = list(map(_decode_entry, entries.values()))
    except (ValueError, RecursionError):
        described = [_entry(file, name, text) for name, text in entries.items()]
    # Tens of thousands of tensors have only a few dtypes and shapes between them.
    kinds: dict[tuple[str, Shape, int], tuple[torch.dtype, Shape, int]] = {}
    tensors, base, end = {}, LENGTH_BYTES + len(header), 0
    for name, entry in zip(entries, described, strict=True):
        start, stop = entry.data_offsets
        key = (entry.dtype, entry.shape, stop - start)
        dtype, shape, nbytes = kinds.get(key) or kinds.setdefault(key, _checked(file, name, *key))
        tensors[name] = StoredTensor(name, dtype, shape, file, base + start, nbytes)
        end = stop if start == end else -1
    if any(_is_opaque(code, shape) for code, shape, _ in kinds):
        for name, entry in zip(entries, described, strict=True):
            if _is_opaque(entry.dtype, entry.shape):
                raw = tensors[name]
                tensors[name] = OpaqueTensor(
                    name, raw.dtype, raw.shape, file, raw.offset, raw.nbytes, entry.dtype, entry.shape
                )
    # Most headers list their tensors in the file's order.
    end = base + end if end >= 0 else _end_of(file, tensors.values(), base)
    if end > file.size:
        raise _cut_short(file, end)
    if end < file.size:
        raise _damaged(file, f"it has {file.size} bytes, but its header accounts for only {end}")
    return tensors


def _end_of(file: File, tensors: Iterable[StoredTensor], end: int) -> int:
    for tensor in sorted(sorted(tensors, key=attrgetter("nbytes")), key=attrgetter("offset")):
        if tensor.offset != end:
            fault = "overlaps the tensor before it" if tensor.offset < end else "follows a hole"
            raise _damaged(file, f"{tensor.name} {fault}: it starts at byte {tensor.offset}, not {end}")
        end += tensor.nbytes
    return end


def _entry(file: File, name: str, raw: msgspec.Raw) -> _HeaderEntry:
    try:
        return _decode_entry(raw)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"the header entry of {name} is malformed ({error})") from None


def _is_opaque(code: str, shape: Shape) -> bool:
    """torch holds 4-bit floats in pairs along the last axis, and has no 6-bit ones."""
    return code in _NARROW_BITS and (code not in DTYPES or not shape or shape[-1] % 2 == 1)


def _checked(file: File, name: str, code: str, shape: Shape, stated_bytes: int) -> tuple[torch.dtype, Shape, int]:
    """Return the dtype and shape that torch gives the tensor, and its size."""
    if code not in DTYPES and code not in _NARROW_BITS:
        raise CheckpointError(f"{file.path}: {name} has dtype {code}, which shardload does not read.")
    bits = _NARROW_BITS.get(code) or DTYPES[code].itemsize * 8
    nbytes, spare_bits = divmod(math.prod(shape) * bits, 8)
    if spare_bits:
        raise _damaged(file, f"{name} is {code} {shape}, which fills no whole number of bytes")
    if stated_bytes != nbytes:
        raise _damaged(file, f"{name} is {code} {shape}, which takes {nbytes} bytes, not {stated_bytes}")
    if not nbytes and math.prod(filter(None, shape)) >= 2**40:
        raise _damaged(file, f"{name} is empty, but has the shape {shape}")
    if _is_opaque(code, shape):
        return torch.uint8, (nbytes,), nbytes
    return DTYPES[code], (*shape[:-1], shape[-1] // 2) if code == "F4" else shape, nbytes


def _cut_short(file: File, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{file.path} is truncated: it has {file.size} bytes and its header calls for {needed}. "
        "The download or copy was probably cut short; repeat it."
    )


def _damaged(file: File, fault: str) -> CheckpointError:
    return CheckpointError(f"{file.path} is damaged: {fault}. Download or export it again.")
