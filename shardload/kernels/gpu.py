"""Launching the Triton kernels: once for all jobs of a batch that need the same compiled code."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from shardload import devices
from shardload.arrays import divided_up
from shardload.errors import warn
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Field, Role
from shardload.kernels import native, triton_decode, triton_repack
from shardload.kernels.jobs import JOB, JobFailed, Op, Operation, Status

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
def can_launch(device: torch.device) -> bool:
    """Try an empty kernel, and warn if it fails. A missing compiler, header or library each raises another error."""
    staged = torch.empty(1, dtype=torch.uint8, device=device)
    try:
        with devices.on_device_of(staged):
            triton_repack.do_nothing[(1,)](staged)
    except Exception as error:
        warn(
            f"Triton cannot start ({' '.join(str(error).split())}), so the GPU uses plain torch: the same values, "
            "more slowly. Triton needs a C compiler and Python's headers."
        )
        return False
    return True


class JobTable:
    """The jobs of many batches, written out and uploaded at once. For each batch alone, that would outlast its copy."""

    def __init__(
        self,
        operations: Sequence[Operation],
        batches: Sequence[np.ndarray],
        addresses: np.ndarray,
        device: torch.device,
    ) -> None:
        jobs = np.concatenate(batches, dtype=JOB)
        variants, variant_of = _variants(operations, jobs)
        batch_of = np.arange(len(batches)).repeat([len(batch) for batch in batches])
        launch_of = batch_of * len(variants) + variant_of
        order = launch_of.argsort(kind="stable")
        self._jobs = jobs.take(order)
        self._table = devices.upload(torch.from_numpy(_table(operations, self._jobs, addresses)), device)
        self._finds_faults = any(variant.op in (Op.DECODE, Op.REGROUP) for variant in variants)

        tiles = np.array([variant.tile for variant in variants])[variant_of]
        tile_counts = divided_up(jobs["count"], tiles).prod(1)[order]
        self.launches: list[list[_KernelLaunch]] = [[] for _ in batches]
        """Each batch's launches, in order."""
        numbers, starts = np.unique(launch_of[order], return_index=True)
        for number, (start, stop) in zip(numbers.tolist(), pairwise([*starts.tolist(), len(jobs)]), strict=True):
            batch, variant = divmod(number, len(variants))
            for first in range(start, stop, _MOST_JOBS):
                some = slice(first, min(first + _MOST_JOBS, stop))
                launch = _KernelLaunch(variants[variant], self._table[some], int(tile_counts[some].max()))
                self.launches[batch].append(launch)

    def flags(self) -> list[torch.Tensor]:
        if not self._finds_faults:
            return []
        statuses = self._table[:, triton_decode.STATUS.value]
        verdicts = self._table[:, triton_decode.INDEX_VERDICT.value]
        return [((statuses != 0) | (verdicts < 0)).any()]

    @torch.inference_mode()
    def check(self) -> None:
        """Raise for the first job that found bad values. If any can find some, this waits for the current stream."""
        if not self._finds_faults:
            return
        table = self._table.cpu().numpy()
        has_bad_index = table[:, triton_decode.INDEX_VERDICT.value] < 0
        statuses = np.where(has_bad_index, Status.BAD_GROUP_INDEX, table[:, triton_decode.STATUS.value])
        failed = np.flatnonzero(statuses)
        if len(failed):
            self._table[:, triton_decode.STATUS.value] = 0  # the next run may have sound values
            raise JobFailed(statuses[failed[0]], self._jobs[failed[0]])


class _Variant(NamedTuple):
    """A kernel, and what it is compiled for."""

    op: Op
    constants: dict[str, Any]

    @property
    def tile(self) -> tuple[int, int]:
        return self.constants.get("HEIGHT", WHOLE), self.constants.get("WIDTH", WHOLE)


class _KernelLaunch:
    def __init__(self, variant: _Variant, table: torch.Tensor, most_tiles: int) -> None:
        self._kernel = _KERNELS[variant.op]
        self._constants = variant.constants
        self._table = table
        self._grid = (most_tiles, len(table))

    def __call__(self, staged: torch.Tensor) -> None:
        with devices.on_device_of(staged):
            if self._constants.get("GROUP_INDEX"):
                fields = {role: self._constants[role] for role in ("SCALE", "GROUP_INDEX")}
                triton_decode.check_groups[self._grid[1:]](staged, self._table, **fields)
            self._kernel[self._grid](staged, self._table, **self._constants, enable_fp_fusion=False)


def _variants(operations: Sequence[Operation], jobs: np.ndarray) -> tuple[list[_Variant], np.ndarray]:
    """Return the variants that the jobs need, in the order of `Op`, and each job's position among them."""
    # A tile is tall where the destination is contiguous down its columns, and flat for a single row.
    heights = np.where(jobs["count"][:, ROWS] == 1, 1, np.where(np.less(*jobs["strides"].T), 64, 8))
    pairs, pair_of = np.unique(heights * len(operations) + jobs["operation"], return_inverse=True)
    needed = []
    for pair in pairs.tolist():
        height, number = divmod(pair, len(operations))
        needed.append(_Variant(operations[number].op, constants(operations[number], height)))
    variants: list[_Variant] = []
    for variant in sorted(needed, key=attrgetter("op")):
        if variant not in variants:
            variants.append(variant)
    return variants, np.array([variants.index(variant) for variant in needed])[pair_of]


@lru_cache(maxsize=1024)
def constants(operation: Operation, height: int) -> dict[str, Any]:
    """Return what the operation's kernel is compiled for."""
    source = operation.source
    tile = {"HEIGHT": height, "WIDTH": _TILE_ELEMENTS // height}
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


def _table(operations: Sequence[Operation], jobs: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """Return the jobs with their operations and addresses written out, in the columns that triton_decode.py names."""
    table = np.empty((len(jobs), triton_decode.JOB_LENGTH.value), np.int64)
    numbers = jobs["operation"].copy()
    for number in np.unique(numbers).tolist():
        own = np.flatnonzero(numbers == number)
        table[own] = _rows(operations[number], jobs.take(own), addresses)
    return table


def _rows(operation: Operation, jobs: np.ndarray, addresses: np.ndarray) -> np.ndarray:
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
