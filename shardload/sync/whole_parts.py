"""Slabs that a packed destination stores just as they arrive. Each part is then one copy of bytes."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from msgspec.structs import replace

from shardload.boxes import Box
from shardload.formats.encoding import COLUMNS, GRID_ROLES, ROWS, WHOLE, Encoding
from shardload.quantize.axes import groups_run_down
from shardload.quantize.box_math import clip_with_place
from shardload.sync.requested_weight import Sink
from shardload.sync.schedule import Arrival

PartCopy = tuple[torch.Tensor, torch.Tensor]
"""Some contiguous host memory of a destination, and the slot with its bytes."""


def whole_part_copies(arrival: Arrival, sink: Sink, slots: Mapping[str, torch.Tensor]) -> list[PartCopy] | None:
    """Return the copies that write a slab into a sink, or None if the slab is not whole rows of its parts."""
    dst, place = sink.dst, _place_of(arrival, sink)
    if place is None:
        return None
    *stack, rows, _ = place
    copies = []
    for field in dst.encoding.fields:
        part, slot = dst.parts.get(field.part), slots.get(field.part)
        if part is None or slot is None or not (part.is_cpu and slot.is_cpu and part.is_contiguous()):
            return None
        unit = field.cell[ROWS] * field.period(ROWS)
        if rows.start % unit or rows.stop % unit or (stack and "e" not in field.axes):
            return None
        first = (stack[0].start if stack else 0) * field.extent(ROWS, dst.shape[-2]) + field.extent(ROWS, rows.start)
        matrix = part.view(-1, field.extent(COLUMNS, dst.shape[-1]))
        copies.append((matrix[first : first + field.extent(ROWS, len(rows))], slot))
    fits = all(view.nbytes == slot.nbytes and slot.is_contiguous() for view, slot in copies)
    return copies if fits else None


def copy_parts(copies: Sequence[PartCopy]) -> None:
    """Copy the bytes on this thread. torch would start threads of its own for these."""
    for view, slot in copies:
        ctypes.memmove(view.data_ptr(), slot.data_ptr(), slot.nbytes)


def _place_of(arrival: Arrival, sink: Sink) -> Box | None:
    """Return where all of a slab goes in a packed sink, if that is whole rows of one matrix in the same encoding."""
    (dst, piece), slab = sink, arrival.slab
    if torch.is_tensor(dst) or not _are_stored_alike(arrival.weight.geometry.spec.encoding, dst.encoding):
        return None
    clipped = clip_with_place(piece.box, piece.place, piece.axes, slab.whole.box)
    if not clipped or clipped[0] != slab.aligned_box or piece.axes[-2:] != (len(piece.box) - 2, len(piece.box) - 1):
        return None
    place = clipped[1]
    return place if len(place) <= 3 and place[-2].step == 1 and place[-1] == range(dst.shape[-1]) else None


@cache
def _are_stored_alike(sent: Encoding, held: Encoding) -> bool:
    if sent.transposed or held.transposed or groups_run_down(sent) or not held.is_plain:
        return False
    if any(field.role not in GRID_ROLES or field.cell[ROWS] == WHOLE for field in sent.fields[1:]):
        return False
    return [replace(field, axes="") for field in sent.fields] == [replace(field, axes="") for field in held.fields]
