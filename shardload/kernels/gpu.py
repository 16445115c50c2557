"""Describing work to the Triton kernel: one launch for all pieces of a batch that share an encoding."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import triton

from shardload.boxes import ceil_div
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Encoding, Role
from shardload.kernels import faults, native, triton_kernel
from shardload.planning.schedule import Band, Piece

_TILE_ELEMENTS = 2048
_MOST_JOBS = 65535  # the length of a grid's second axis


def handles(encoding: Encoding, into: torch.Tensor) -> bool:
    reachable = into.is_cpu if triton.knobs.runtime.interpret else into.is_cuda
    return reachable and encoding.quantized and into.dtype in native.FLOAT_KINDS


def prepare(work: Sequence[tuple[Band, Piece, torch.Tensor]]) -> list[Callable[[torch.Tensor], Callable[[], None]]]:
    alike: dict[tuple[Encoding, torch.dtype, bool], list[tuple[Band, Piece, torch.Tensor]]] = {}
    for band, piece, into in work:
        key = (band.weight.encoding, into.dtype, into.stride(-2) < into.stride(-1))
        alike.setdefault(key, []).append((band, piece, into))
    return [
        _Launch(pieces[start : start + _MOST_JOBS], constants(*key))
        for key, pieces in alike.items()
        for start in range(0, len(pieces), _MOST_JOBS)
    ]


@cache
def constants(encoding: Encoding, dtype: torch.dtype, down_columns: bool) -> dict[str, Any]:
    """What the kernel is compiled for. `down_columns` says that the destination is contiguous that way."""
    found: dict[str, Any] = {role.name: None for role in Role}
    for field in encoding.fields:
        settings = {
            "kind": field.kind,
            "bits": field.bits,
            "axis": -1 if field.packed_axis is None else field.packed_axis,
            "word_bits": field.word_bits,
            "aligned": int(field.word_aligned),
            "interleaved": int(field.interleaved),
            "less_one": int(field.less_one),
            "offset": field.offset,
            "height": field.cell[ROWS] % WHOLE,
            "width": field.cell[COLUMNS] % WHOLE,
        }
        # Triton takes no structure as a constant, so the kernel parses this while it is compiled.
        found[field.role.name] = "".join(f" {key}={value}" for key, value in settings.items())
    height = 64 if down_columns else 8
    tile = {"HEIGHT": height, "WIDTH": _TILE_ELEMENTS // height}
    return found | tile | {"GLOBAL_DIVIDES": encoding.global_divides, "OUT": native.FLOAT_KINDS[dtype]}


class _Launch:
    def __init__(self, work: Sequence[tuple[Band, Piece, torch.Tensor]], compiled_for: dict[str, Any]) -> None:
        self._work, self._constants = work, compiled_for
        height, width, device = compiled_for["HEIGHT"], compiled_for["WIDTH"], work[0][2].device
        tiles = max(ceil_div(len(piece.rows), height) * ceil_div(len(piece.columns), width) for _, piece, _ in work)
        self._grid = (tiles, len(work))
        jobs = torch.tensor([_job(*each) for each in work], device="cpu", pin_memory=device.type == "cuda")
        self._jobs = jobs.to(device, non_blocking=True)

    def __call__(self, staged: torch.Tensor) -> Callable[[], None]:
        with torch.cuda.device_of(staged):
            if self._constants["GROUP_INDEX"]:
                fields = {role: self._constants[role] for role in ("SCALE", "GROUP_INDEX")}
                triton_kernel.check_groups[self._grid[1:]](staged, self._jobs, **fields)
            triton_kernel.decode[self._grid](staged, self._jobs, **self._constants, enable_fp_fusion=False)
        return partial(_check, self._jobs, self._work)


def _check(jobs: torch.Tensor, work: Sequence[tuple[Band, Piece, torch.Tensor]]) -> None:
    for (band, _, into), job in zip(work, jobs.tolist(), strict=True):
        if job[0]:
            raise faults.overflow(band.weight, into.dtype)
        if job[-1] < 0:
            raise faults.bad_group_index(band.weight)


def _job(band: Band, piece: Piece, into: torch.Tensor) -> list[int]:
    """A row of the table that triton_kernel.py describes."""
    places = [0] * (2 * len(Role))
    for field, window in zip(band.weight.encoding.fields, band.windows, strict=True):
        row_bytes = field.extent(COLUMNS, band.matrix[1]) * field.dtype.itemsize
        places[2 * field.role : 2 * field.role + 2] = window.staged_at - window.first_row * row_bytes, row_bytes
    axis = band.weight.encoding.indexed_axis
    length = 0 if axis is None else band.matrix[axis]
    spans = [each for axis in (piece.rows, piece.columns) for each in (axis.start, axis.step, len(axis))]
    return [0, *spans, native.address_of(into, piece.start), *into.stride()[-2:], *places, length, 0]
