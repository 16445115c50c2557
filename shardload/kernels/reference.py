"""The kernel in plain torch. It runs on any device, and defines the bits that the C and Triton kernels must give."""

from collections.abc import Sequence

import numpy as np
import torch

from shardload import devices
from shardload.boxes import ceil_div
from shardload.formats.encoding import COLUMNS, ROWS, Encoding, Field, Role
from shardload.kernels.jobs import JobFailed, Op, Operation, Regroup, Status
from shardload.kernels.repack import code_bits

# These bound the temporaries, which are many times the packed size. Off the CPU, launches cost more.
_ELEMENTS_AT_ONCE = 1 << 18
_ELEMENTS_AT_ONCE_OFF_CPU = 1 << 21
_MANTISSA_BITS = {"e2m1": 1, "e2m3": 3}
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_Suspicion = tuple[torch.Tensor, Status, np.void]
"""A flag on a device, and how a job has failed if that is set."""


class Faults:
    """The bad values that a GPU may have found. On the CPU, a job raises at once."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[torch.Tensor, list[tuple[Status, np.void]]]] = {}
        """By the `id` of a table of jobs: the flags of its latest run, and what each stands for."""

    def add(self, jobs: np.ndarray, suspicions: list[_Suspicion]) -> None:
        flags = torch.stack([flag for flag, _, _ in suspicions])
        self._latest[id(jobs)] = flags, [(status, job) for _, status, job in suspicions]

    def flags(self) -> list[torch.Tensor]:
        return [flags.any() for flags, _ in self._latest.values()]

    def check(self) -> None:
        """Raise for the first job that found bad values. If any can have found some, this waits for its device."""
        found, self._latest = list(self._latest.values()), {}
        if not found:
            return
        device = found[0][0].device
        flags = torch.cat([own.to(device) for own, _ in found]).tolist()
        if any(flags):
            failures = [failure for _, own in found for failure in own]
            raise JobFailed(*failures[flags.index(True)])


def run(
    operations: Sequence[Operation],
    jobs: np.ndarray,
    destinations: Sequence[torch.Tensor],
    faults: Faults,
    staged: torch.Tensor,
) -> None:
    suspicions: list[_Suspicion] = []
    for job in jobs:
        operation, tensor = operations[job["operation"]], destinations[job["destination"]]
        source = _StagedRows(staged, operation, job, suspicions)
        height = max(1, (_ELEMENTS_AT_ONCE if tensor.is_cpu else _ELEMENTS_AT_ONCE_OFF_CPU) // len(source.columns))
        top, left = job["place"].tolist()
        for start in range(0, len(source.rows), height):
            values = source.values(source.rows[start : start + height])
            if operation.into is None:
                _view(tensor, job, [top + start, left], values.shape).view(values.dtype).copy_(values)
            else:
                _add_codes(operation.into, values, tensor, job, [top + start, left])
    if suspicions:
        faults.add(jobs, suspicions)


def _view(tensor: torch.Tensor, job: np.void, corner: list[int], shape: Sequence[int]) -> torch.Tensor:
    """Return a rectangle of the job's destination matrix."""
    size = tensor.element_size()
    offset = int(job["offset"] + job["strides"] @ corner) // size
    return tensor.as_strided(shape, (job["strides"] // size).tolist(), tensor.storage_offset() + offset)


def _add_codes(field: Field, codes: torch.Tensor, tensor: torch.Tensor, job: np.void, corner: list[int]) -> None:
    axis = field.packed_axis or ROWS
    skipped = corner[axis] % field.period(axis)
    corner[axis] = field.words(corner[axis] - skipped)
    words = code_bits(field, codes, skipped)
    # Words before the first code hold nothing of this job's, and others may be writing them.
    unused = field.first_word(skipped)
    corner[axis] += unused
    words = words.narrow(axis, unused, words.shape[axis] - unused)
    with devices.in_turn(tensor.device):  # two jobs may meet inside a word
        _view(tensor, job, corner, words.shape).add_(words)


class _StagedRows:
    """The staged rows of one job's matrix."""

    def __init__(self, staged: torch.Tensor, operation: Operation, job: np.void, suspicions: list[_Suspicion]) -> None:
        self._staged = staged
        self._operation = operation
        self._job = job
        self._suspicions = suspicions
        axes = zip(job["first"].tolist(), job["step"].tolist(), job["count"].tolist(), strict=True)
        self.rows, self.columns = (range(first, first + step * count, step) for first, step, count in axes)
        roles = (field.role for field in operation.source.fields) if operation.source else ()
        self._bases = dict(zip(roles, job["bases"].tolist(), strict=False))
        self._shuffle: tuple[int, torch.Tensor] | None = None
        if (encoding := operation.source) and (index := encoding.field(Role.GROUP_INDEX)):
            axis = index.cell.index(1)
            size = encoding.fields[1].cell[axis]
            self._shuffle = axis, _or_ordinary(self._groups(index, operation.matrix[axis], size), size)

    def values(self, rows: range) -> torch.Tensor:
        """Return what goes into the destination for these rows: values, codes, or stored elements as integers."""
        operation, device = self._operation, self._staged.device
        encoding, integer = operation.source, INTEGER_OF_SIZE[operation.dtype.itemsize]
        if encoding is None:
            value = operation.into.offset if operation.into else operation.arguments[0]
            return torch.full((len(rows), len(self.columns)), value, dtype=integer, device=device)
        if operation.op is Op.REGROUP:
            return self._regrouped(encoding.codes, *operation.arguments)[None].to(integer)
        if not encoding.quantized and encoding.codes.cell == (1, 1) and operation.op is not Op.REPACK:
            stored = self._elements(encoding.codes, rows, self.columns)
            if operation.op is Op.COPY:
                return stored.view(integer)
            if not operation.dtype.is_floating_point:
                return stored.to(operation.dtype)
            values = stored if stored.dtype == torch.float64 else stored.float()
            return self._rounded(values, [values])
        at = [torch.arange(axis.start, axis.stop, axis.step, device=device) for axis in (rows, self.columns)]
        if operation.op is Op.DECODE:
            return self._decoded(encoding, rows, at)
        codes = self._codes(encoding.codes, rows, at)
        return codes if operation.into is None else _recentred(codes.long(), encoding.codes, operation.into)

    def _decoded(self, encoding: Encoding, rows: range, at: list[torch.Tensor]) -> torch.Tensor:
        fields = [field for field in encoding.fields if field.role is not Role.GROUP_INDEX]
        tables, terms = {}, {}
        for field in fields:
            if field.entries:
                tables[field.role] = self._elements(field, range(1), range(field.entries))[0]
            else:
                terms[field.role] = _numbers(field, self._codes(field, rows, at))
        codes, scale = terms[Role.CODES], terms[Role.SCALE]
        if Role.CODEBOOK in tables:
            codes = tables[Role.CODEBOOK][codes.long()]
        if encoding.flat and encoding.flat.nested_blocks:
            grid = encoding.fields[1]
            block = at[ROWS][:, None] * grid.extent(COLUMNS, self._operation.matrix[COLUMNS]) + at[1] // grid.cell[1]
            nested = tables[Role.NESTED_SCALE][block // encoding.flat.nested_blocks]
            scale = tables[Role.SCALE_CODEBOOK][scale.long()] * nested + float(self._job["scale_offset"])
        if (second := terms.get(Role.GLOBAL_SCALE)) is not None:
            scale = scale / second if encoding.global_divides else scale * second
        steps = codes - terms[Role.ZERO] if Role.ZERO in terms else codes
        values = steps / scale if encoding.divides else steps * scale
        factors = [codes, scale]
        if (channel := terms.get(Role.CHANNEL_SCALE)) is not None:
            values, factors = values * channel, [*factors, channel]
        return self._rounded(values if encoding.factor == 1 else values * encoding.factor, factors)

    def _rounded(self, values: torch.Tensor, factors: list[torch.Tensor]) -> torch.Tensor:
        """Stored infinities and NaNs pass, NaNs in one form. A value made of finite parts must stay finite."""
        rounded = values.to(self._operation.dtype)
        if rounded.is_cpu and rounded.isfinite().all():
            return rounded
        overflowed = rounded.isinf()
        for factor in factors:
            overflowed &= factor.isfinite()
        self._fail_if(overflowed.any(), Status.OVERFLOW)
        return rounded.masked_fill(rounded.isnan(), torch.nan)

    def _fail_if(self, flag: torch.Tensor, status: Status) -> None:
        if not flag.is_cpu:
            self._suspicions.append((flag, status, self._job))
        elif flag:
            raise JobFailed(status, self._job)

    def _codes(self, field: Field, rows: range, at: list[torch.Tensor]) -> torch.Tensor:
        """Return the bits of the field's value for each element at these rows and columns, as integers."""
        cells = [indices // size for indices, size in zip(at, field.cell, strict=True)]
        first, stop = field.stored_rows(rows[0], rows[-1] + 1)
        if self._shuffle is not None and field.role in (Role.SCALE, Role.ZERO):
            axis, groups = self._shuffle
            cells[axis] = groups[at[axis]]
            if axis == ROWS:
                first, stop = 0, field.extent(ROWS, len(groups))
        width = field.extent(COLUMNS, self._operation.matrix[COLUMNS])
        stored = self._elements(field, range(first, stop), range(width)).view(INTEGER_OF_SIZE[field.dtype.itemsize])
        if field.packed_axis is None:
            return stored[cells[ROWS] - first][:, cells[COLUMNS]]
        if field.packed_axis == COLUMNS:
            return _unpack(field, stored[cells[ROWS] - first], cells[COLUMNS], 0)
        return _unpack(field, stored.T, cells[ROWS], first).T[:, cells[COLUMNS]]

    def _elements(self, field: Field, rows: range, columns: range) -> torch.Tensor:
        """Return stored elements of a field, which may lie at any alignment."""
        size = field.dtype.itemsize
        row_bytes = field.row_bytes(self._operation.matrix[COLUMNS])
        start = self._bases[field.role] + rows[0] * row_bytes + columns[0] * size
        raw = self._staged[start:][: (rows[-1] - rows[0]) * row_bytes + (columns[-1] - columns[0] + 1) * size]
        flat = (raw.clone() if raw.storage_offset() % size else raw).view(field.dtype)
        return flat.as_strided((len(rows), len(columns)), (rows.step * row_bytes // size, columns.step))

    def _groups(self, field: Field, length: int, size: int) -> torch.Tensor:
        groups = self._elements(field, range(1), range(length))[0].long()
        within_bounds = groups.clamp(-1, (length - 1) // size)
        self._fail_if((groups != within_bounds).any(), Status.BAD_GROUP_INDEX)
        return within_bounds

    def _regrouped(self, field: Field, size: int, mode: int, new_size: int) -> torch.Tensor:
        groups = self._groups(field, self._operation.matrix[COLUMNS], size)
        counting = torch.arange(len(groups), device=groups.device)
        groups = groups if mode == Regroup.KEEP else _or_ordinary(groups, size)
        if mode != Regroup.RENUMBER:
            return groups[self.columns.start : self.columns.stop]
        self._fail_if((groups != counting // size).any(), Status.UNEXPECTED_SHUFFLE)
        return (counting[: len(self.columns)] + int(self._job["place"][COLUMNS])) // new_size


def stored_numbers(field: Field, stored: torch.Tensor, matrix: tuple[int, int]) -> torch.Tensor:
    """Return the float32 numbers that a whole part stands for, in a weight with this stored shape."""
    words = stored.view(field.extent(ROWS, matrix[ROWS]), -1).view(INTEGER_OF_SIZE[field.dtype.itemsize])
    if (axis := field.packed_axis) is None:
        return _numbers(field, words)
    indices = torch.arange(ceil_div(matrix[axis], field.cell[axis]), device=stored.device)
    codes = _unpack(field, words, indices, 0) if axis == COLUMNS else _unpack(field, words.T, indices, 0).T
    return _numbers(field, codes)


def _or_ordinary(groups: torch.Tensor, size: int) -> torch.Tensor:
    """A -1 anywhere in a group index means ordinary groups."""
    return torch.where(groups.min() == -1, torch.arange(len(groups), device=groups.device) // size, groups)


def _recentred(codes: torch.Tensor, old: Field, new: Field) -> torch.Tensor:
    """Move the middle of one field's range of codes to the middle of another's. Zero points move with them."""
    old_middle = 1 << (old.bits - 1)
    new_middle = 1 << (new.bits - 1)
    unsigned = codes ^ old_middle if old.kind == "int" else codes
    moved = unsigned - old_middle + new_middle
    signed = moved ^ new_middle if new.kind == "int" else moved
    return signed & (2 * new_middle - 1)


def _unpack(field: Field, words: torch.Tensor, indices: torch.Tensor, first_word: int) -> torch.Tensor:
    """Return the values `indices` of each row of `words`, whose first column is word `first_word` of the stream."""
    bits = field.bits
    word_bits = field.word_bits
    mask = (1 << field.bits) - 1
    word_mask = (1 << word_bits) - 1
    straddles = word_bits % bits != 0 and not field.word_aligned
    words = words.long() & word_mask
    if field.less_one and not straddles:
        words = (words + word_mask // mask) & word_mask
    if field.interleaved:
        indices = indices // 8 * 8 + indices % 8 // 2 + indices % 2 * 4
    if field.high_first:
        indices = indices ^ 1
    if straddles:
        words = words | words.roll(-1, dims=1) << word_bits
        word, shift = indices * bits // word_bits, indices * bits % word_bits
    else:
        word, shift = indices // (word_bits // bits), indices % (word_bits // bits) * bits
    codes = words[:, word - first_word] >> shift
    return (codes + 1 if field.less_one and straddles else codes) & mask


def _numbers(field: Field, codes: torch.Tensor) -> torch.Tensor:
    sign = 1 << (field.bits - 1)
    codes = codes if field.packed_bits else codes.view(field.dtype)
    if field.code == "e8m0":
        return codes.view(torch.float8_e8m0fnu).float()
    if field.code == "int":
        return ((codes ^ sign) - sign).float()
    if field.code in _MANTISSA_BITS:
        steps = 1 << _MANTISSA_BITS[field.code]
        # The first binade counts evenly from zero, and each later one doubles the spacing.
        sizes = [
            code / steps if code < steps else (1 + code % steps / steps) * 2 ** (code // steps - 1)
            for code in range(sign)
        ]
        table = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float32, device="cpu")
        return devices.upload(table, codes.device)[codes]
    return codes.float() - field.offset if field.offset else codes.float()
