"""From a safetensors header to a table. Each header is validated once, in full, and trusted from then on."""

import math
import re
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import torch

from shardload.boxes import Shape
from shardload.errors import CheckpointError
from shardload.storage.files import File
from shardload.storage.header import DTYPES, LENGTH_BYTES, MAX_AXES, MAX_TENSORS, cut_short
from shardload.storage.jsonfile import check_value_count
from shardload.storage.table import TensorKind, TensorTable

try:
    from shardload.storage._native import parse_header as _parse_in_c
except ImportError:  # the kernel's module is then missing too, and says so

    def _parse_in_c(text: bytes, /) -> tuple[list[str], dict[bytes, int], bytes, bytes | None] | None:
        return None


_NARROW_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_EXPERT = re.compile(r"(.*experts\.)(0|[1-9][0-9]{0,8})(\..*)", re.DOTALL)  # csrc/header.c mirrors this

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_StatedAxes = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_AXES)]


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: _StatedAxes
    data_offsets: tuple[_Count, _Count]


class _StatedKind(NamedTuple):
    """A `TensorKind` as the header states it."""

    before: str
    after: str
    code: str
    shape: _StatedAxes


class Stated(NamedTuple):
    """What a header says, before it is checked."""

    names: list[str]
    kinds: list[_StatedKind]
    """In the order of their first tensors."""
    rows: np.ndarray
    """Each tensor's kind, its expert or -1, and its `data_offsets`."""


_decode_names = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode
_decode_kinds = msgspec.json.Decoder(list[_StatedKind]).decode


def parse_header(file: File, header: bytes) -> TensorTable:
    """Return the file's tensors, which must fill the rest of it exactly, with no hole and no overlap."""
    check_value_count(file.path, header, 10 * MAX_TENSORS)
    stated = read_in_c(header) or read_in_python(file, header)
    kind_of, experts, starts, stops = stated.rows.T
    kinds = _checked_kinds(file, stated)
    base = LENGTH_BYTES + len(header)
    end = base + _end_of(file, stated.names, starts, stops, base)
    if end > file.size:
        raise cut_short(file, end)
    if end < file.size:
        raise _damaged(file, f"it has {file.size} bytes, but its header accounts for only {end}")
    columns = np.stack([kind_of, experts, np.zeros_like(starts), base + starts])
    return TensorTable(stated.names, kinds, [file], columns)


def read_in_c(header: bytes) -> Stated | None:
    """Return None for a header that is unusual in any way."""
    parsed = _parse_in_c(header)
    if parsed is None:
        return None
    names, kinds, rows, metadata = parsed
    with suppress(ValueError):
        _decode_names(metadata or b"{}")
        if len(set(names)) == len(names):
            table = np.frombuffer(rows, np.int64).reshape(-1, 4)
            return Stated(names, _decode_kinds(b"[%b]" % b",".join(kinds)), table)
    return None


def read_in_python(file: File, header: bytes) -> Stated:
    try:
        entries = _decode_names(header)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not a JSON object ({error})") from None
    entries.pop("__metadata__", None)
    kinds: dict[_StatedKind, int] = {}
    rows = []
    for name, text in entries.items():
        try:
            entry = _decode_entry(text)
        except (ValueError, RecursionError) as error:
            raise _damaged(file, f"the header entry of {name} is malformed ({error})") from None
        match = _EXPERT.fullmatch(name)
        before, expert, after = match.groups() if match else (name, "-1", "")
        kind = _StatedKind(before, after, entry.dtype, entry.shape)
        rows.append((kinds.setdefault(kind, len(kinds)), int(expert), *entry.data_offsets))
    return Stated(list(entries), list(kinds), np.array(rows, np.int64).reshape(-1, 4))


def _checked_kinds(file: File, stated: Stated) -> list[TensorKind]:
    """Return the kinds as torch sees them. Each tensor must have the size of its kind."""
    kind_of, _, starts, stops = stated.rows.T
    sizes = stops - starts
    _, first_rows = np.unique(kind_of, return_index=True)
    first_sizes = sizes[first_rows]
    kinds = []
    for kind, row, nbytes in zip(stated.kinds, first_rows.tolist(), first_sizes.tolist(), strict=True):
        _check_size(file, stated.names[row], kind.code, kind.shape, nbytes)
        kinds.append(_for_torch(kind, nbytes))
    for row in np.flatnonzero(sizes != first_sizes[kind_of]):
        kind = stated.kinds[kind_of[row]]
        _check_size(file, stated.names[row], kind.code, kind.shape, int(sizes[row]))
    return kinds


def _for_torch(kind: _StatedKind, nbytes: int) -> TensorKind:
    before, after, code, shape = kind
    if code not in _NARROW_BITS:
        return TensorKind(before, after, DTYPES[code], shape, nbytes)
    if code == "F4" and shape and shape[-1] % 2 == 0:  # torch holds these in pairs along the last axis
        return TensorKind(before, after, DTYPES[code], (*shape[:-1], shape[-1] // 2), nbytes)
    return TensorKind(before, after, torch.uint8, (nbytes,), nbytes, opaque=(code, shape))


def _check_size(file: File, name: str, code: str, shape: Shape, stated_bytes: int) -> None:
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


def _end_of(file: File, names: list[str], starts: np.ndarray, stops: np.ndarray, base: int) -> int:
    """Return the bytes of all tensors. Each must start where the one before it ends."""
    order = np.lexsort((stops, starts))
    ends = np.concatenate([[0], stops[order]])
    misplaced = np.flatnonzero(starts[order] != ends[:-1])
    if len(misplaced):
        row = order[misplaced[0]]
        start = int(starts[row])
        end = int(ends[misplaced[0]])
        fault = "overlaps the tensor before it" if start < end else "follows a hole"
        raise _damaged(file, f"{names[row]} {fault}: it starts at byte {base + start}, not {base + end}")
    return int(ends[-1])


def _damaged(file: File, fault: str) -> CheckpointError:
    return CheckpointError(f"{file.path} is damaged: {fault}. Download or export it again.")
