"""Launching the Triton kernels: once for all jobs of a batch that need the same compiled code."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import triton

from shardload import devices
from shardload.errors import warn
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Field, Role
from shardload.kernels import native, triton_decode, triton_repack
from shardload.kernels.jobs import JobFailed, Op, Operation, Status

_TILE_ELEMENTS = 2048
_MOST_JOBS = 65535  # the length of a grid's second axis
_KERNELS = {
    Op.FILL: triton_repack.copy,
    Op.COPY: triton_repack.copy,
    Op.DECODE: triton_decode.decode,
    Op.REPACK: triton_repack.repack,
    Op.REGROUP: triton_repack.regroup,
}


def reaches(device: torch.device) -> bool:
    return device.type == ("cpu" if triton.knobs.runtime.interpret else "cuda")


@cache
def can_launch() -> bool:
    """Return whether Triton can build its driver, and warn if it cannot. Each cause raises another kind of error."""
    try:
        _ = triton.runtime.driver.active
    except Exception as error:
        warn(
            f"Triton cannot start ({' '.join(str(error).split())}), so the GPU uses plain torch: the same values, "
            "many times slower. Triton needs a C compiler and Python's headers."
        )
        return False
    return True


def prepare(operations: Sequence[Operation], jobs: np.ndarray, addresses: np.ndarray) -> list["_KernelLaunch"]:
    alike: dict[tuple[Op, tuple[tuple[str, Any], ...]], list[tuple[Operation, np.ndarray]]] = {}
    # A tile is tall where the destination is contiguous down its columns, and flat for a single row.
    heights = np.where(jobs["count"][:, ROWS] == 1, 1, np.where(np.less(*jobs["strides"].T), 64, 8))
    for number, height in np.unique(np.stack([jobs["operation"], heights], 1), axis=0).tolist():
        operation = operations[number]
        own = jobs[(jobs["operation"] == number) & (heights == height)]
        compiled_for = tuple(constants(operation, height).items())
        alike.setdefault((operation.op, compiled_for), []).append((operation, own))
    launches = []
    for op, compiled_for in sorted(alike, key=itemgetter(0)):
        members = alike[op, compiled_for]
        device = members[0][0].device
        own = np.concatenate([member_jobs for _, member_jobs in members])
        table = np.concatenate([_table(operation, member_jobs, addresses) for operation, member_jobs in members])
        for start in range(0, len(own), _MOST_JOBS):
            some = slice(start, start + _MOST_JOBS)
            launches.append(_KernelLaunch(op, dict(compiled_for), own[some], table[some], device))
    return launches


@lru_cache(maxsize=1024)
def constants(operation: Operation, height: int) -> dict[str, Any]:
    """Return what the operation's kernel is compiled for."""
    source, tile = operation.source, {"HEIGHT": height, "WIDTH": _TILE_ELEMENTS // height}
    fields = {role.name: _settings(source.field(role) if source else None) for role in Role if role < Role.CODEBOOK}
    if source and operation.op is Op.DECODE:
        formula = {"DIVIDES": source.divides, "GLOBAL_DIVIDES": source.global_divides, "FACTOR": source.factor}
        formula |= {"HAS_CODEBOOK": bool(source.field(Role.CODEBOOK))}
        formula |= {"NESTED_BLOCKS": source.flat.nested_blocks if source.flat else 0}
        return fields | tile | formula | {"OUT": native.FLOAT_KINDS[operation.dtype]}
    if operation.op is Op.REPACK:
        return tile | {"CODES": fields["CODES"], "INTO": _settings(operation.into)}
    return {} if operation.op is Op.REGROUP else tile | {"CODES": fields["CODES"], "BYTES": operation.dtype.itemsize}


def _settings(field: Field | None) -> str | None:
    """Triton takes no structure as a constant, so the kernel parses this text while it is compiled."""
    if field is None:
        return None
    settings = {
        "kind": field.kind,
        "bits": field.bits,
        "axis": -1 if field.packed_axis is None else field.packed_axis,
        "word_bits": field.word_bits,
        "aligned": int(field.word_aligned),
        "interleaved": int(field.interleaved),
        "high_first": int(field.high_first),
        "less_one": int(field.less_one),
        "offset": field.offset,
        "height": field.cell[ROWS] % WHOLE,
        "width": field.cell[COLUMNS] % WHOLE,
    }
    return "".join(f" {key}={value}" for key, value in settings.items())


def _table(operation: Operation, jobs: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """Return the jobs with their operation and addresses written out, in the columns that triton_decode.py names."""
    table = np.zeros((len(jobs), triton_decode.JOB_LENGTH.value), np.int64)

    def put(first_column: Any, *columns: Any) -> None:
        for number, column in enumerate(columns, start=first_column.value):
            table[:, number] = column

    put(triton_decode.FIRST_ROW, jobs["first"][:, ROWS], jobs["step"][:, ROWS], jobs["count"][:, ROWS])
    put(triton_decode.FIRST_COLUMN, jobs["first"][:, COLUMNS], jobs["step"][:, COLUMNS], jobs["count"][:, COLUMNS])
    corner = 0 if operation.op is Op.REPACK else (jobs["place"] * jobs["strides"]).sum(1)
    put(triton_decode.ADDRESS, addresses[jobs["destination"]] + jobs["offset"] + corner)
    put(triton_decode.ROW_STRIDE, *jobs["strides"].T // operation.dtype.itemsize)
    put(triton_decode.PLACE_ROW, *jobs["place"].T)
    put(triton_decode.ARGUMENTS, *operation.arguments)
    put(triton_decode.SCALE_OFFSET, jobs["scale_offset"].astype(np.float32).view(np.int32))
    source = operation.source
    indexed_axis = None if source is None else source.indexed_axis
    put(triton_decode.INDEX_LENGTH, operation.matrix[COLUMNS if indexed_axis is None else indexed_axis])
    if source is not None:
        for slot, field in enumerate(source.fields):
            base_column = triton_decode.BASES.value + 2 * field.role
            table[:, base_column] = jobs["bases"][:, slot]
            table[:, base_column + 1] = field.row_bytes(operation.matrix[COLUMNS])
    return table


class _KernelLaunch:
    def __init__(
        self, op: Op, compiled_for: dict[str, Any], jobs: np.ndarray, table: np.ndarray, device: torch.device
    ) -> None:
        self._kernel, self._constants, self._jobs = _KERNELS[op], compiled_for, jobs
        tile = [compiled_for.get(side, WHOLE) for side in ("HEIGHT", "WIDTH")]
        tile_counts = -(-jobs["count"] // tile)
        self._grid = (int(tile_counts.prod(1).max()), len(jobs))
        self._table = devices.upload(torch.from_numpy(table), device)
        self._finds_faults = op in (Op.DECODE, Op.REGROUP)

    def __call__(self, staged: torch.Tensor) -> Callable[[], None] | None:
        with devices.on_device_of(staged):
            if self._constants.get("GROUP_INDEX"):
                fields = {role: self._constants[role] for role in ("SCALE", "GROUP_INDEX")}
                triton_decode.check_groups[self._grid[1:]](staged, self._table, **fields)
            self._kernel[self._grid](staged, self._table, **self._constants, enable_fp_fusion=False)
        return self._check if self._finds_faults else None

    def _check(self) -> None:
        table = self._table.cpu().numpy()
        has_bad_index = table[:, triton_decode.INDEX_VERDICT.value] < 0
        statuses = np.where(has_bad_index, Status.BAD_GROUP_INDEX, table[:, triton_decode.STATUS.value])
        failed = np.flatnonzero(statuses)
        if len(failed):
            self._table[:, triton_decode.STATUS.value] = 0  # the next run may have sound values
            raise JobFailed(statuses[failed[0]], self._jobs[failed[0]])
