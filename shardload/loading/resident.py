"""Decoding packed weights that are already in memory, on the device where they are."""

import math
from collections.abc import Mapping, Sequence

import torch
from msgspec.structs import replace

from shardload.boxes import Shape, ceil_div, located, region_shape
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.formats.encoding import GRID_ROLES, WHOLE, Encoding, Role, stored_shapes
from shardload.kernels import dispatch, faults
from shardload.loading.fills import Fill, fills_for
from shardload.loading.memory import allocate
from shardload.planning.deliveries import Delivery
from shardload.planning.packed import Held
from shardload.planning.schedule import schedule
from shardload.storage.files import File
from shardload.storage.header import StoredTensor

_ALIGNMENT = 64
_NO_FILE = File("memory", "memory", 0)


class Arena:
    """Lays weights out in one buffer of bytes, from which the kernels decode as they do from staging."""

    def __init__(self) -> None:
        self._end = 0

    @property
    def nbytes(self) -> int:
        return self._end + dispatch.STAGING_SLACK

    def place(self, like: Weight, encoding: Encoding, shape: Shape) -> Weight:
        """A weight whose parts' offsets are in the buffer."""
        shapes, parts = stored_shapes(encoding, shape) if encoding.quantized else {"weight": shape}, {}
        for field in encoding.fields:
            nbytes = math.prod(shapes[field.part]) * field.dtype.itemsize
            parts[field.part] = StoredTensor(field.part, field.dtype, shapes[field.part], _NO_FILE, self._end, nbytes)
            self._end += ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
        return Weight(like.name, shape, encoding, parts, like.role)


def view_in(buffer: torch.Tensor, part: StoredTensor) -> torch.Tensor:
    return buffer[part.offset : part.offset + part.nbytes].view(part.dtype).view(part.shape)


def decoder(fills: Sequence[Fill]) -> dispatch.Decoder:
    """For weights that an `Arena` placed: a function of its buffer, to be called any number of times."""
    views = [fill.stored_view() for fill in fills]
    bands = [band for batch in schedule([fill.request for fill in fills], WHOLE) for band in batch.bands]
    for window in (window for band in bands for window in band.windows):
        window.staged_at = window.offset
    return dispatch.prepare([(band, piece, views[piece.request]) for band in bands for piece in band.pieces])


def decode_held(
    dense: Delivery, held: Mapping[str, Held], tensors: Mapping[str, torch.Tensor], device: torch.device
) -> torch.Tensor:
    """What a dense shard would hold as `dense`. One weight's bytes are copied at a time."""
    (result,) = allocate([(dense.shape, dense.dtype)], device)
    if (filled := region_shape(dense.region)) != dense.shape:
        result[filled[0] :].zero_()
    by_weight: dict[str, list[Fill]] = {}
    for fill in fills_for(dense.moves, result):
        if all(fill.box):
            by_weight.setdefault(fill.weight.name, []).append(fill)
    for name, fills in by_weight.items():
        weight, buffer = _in_one_buffer(held[name], tensors, device)
        for check in decoder([Fill(weight, located(each.box, held[name].region), each.into) for each in fills])(buffer):
            check()
    return result


def _in_one_buffer(
    held: Held, tensors: Mapping[str, torch.Tensor], device: torch.device
) -> tuple[Weight, torch.Tensor]:
    encoding, arena = held.encoding, Arena()
    parts = {field.part: tensors[held.tensors[field.part]].detach() for field in encoding.fields}
    if held.slot is not None:
        parts = {part: tensor[held.slot] for part, tensor in parts.items()}
    axis = encoding.indexed_axis
    if axis is not None and encoding.oriented(held.shape)[axis - 2] != encoding.oriented(held.source.shape)[axis - 2]:
        encoding = _without_group_index(held, axis, parts)
    weight = arena.place(held.source, encoding, held.shape)
    buffer = torch.empty(arena.nbytes, dtype=torch.uint8, device=device)
    for part, stored in weight.parts.items():
        if (parts[part].shape, parts[part].dtype) != (stored.shape, stored.dtype):
            raise LayoutError(
                f"{held.tensors[part]} is {tuple(parts[part].shape)} {parts[part].dtype}, but {weight.name} needs "
                f"{stored.shape} {stored.dtype}. Decode a shard whose tensors are as they were loaded."
            )
        view_in(buffer, stored).copy_(parts[part])
    return weight, buffer


def _without_group_index(held: Held, axis: int, parts: dict[str, torch.Tensor]) -> Encoding:
    """A slice may name more groups than its own length implies, so each element gets its scale written out."""
    fields = [field for field in held.encoding.fields if field.role is not Role.GROUP_INDEX]
    groups = next(parts[field.part] for field in held.encoding.fields if field not in fields).long()
    for at, field in enumerate(fields):
        if field.role not in GRID_ROLES or field.cell[axis] == WHOLE:
            continue
        if groups.min() < 0 or groups.max() >= parts[field.part].shape[axis - 2]:
            raise faults.bad_group_index(held.source)
        parts[field.part] = parts[field.part].index_select(axis - 2, groups)
        fields[at] = replace(field, cell=(1, field.cell[1]) if axis == 0 else (field.cell[0], 1))
    return replace(held.encoding, fields=tuple(fields))
