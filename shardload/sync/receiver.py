"""Writing the bands that arrive into the destination, and into the slots that pass them on."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import torch

from shardload.boxes import as_slices
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, Piece
from shardload.core.quantized import QuantizedTensor, in_memory
from shardload.core.run import Runner
from shardload.formats.encoding import Role, stored_shapes
from shardload.storage.header import StoredTensor
from shardload.sync.schedule import Arrival, Transfer, hull_spans, scratch_bytes
from shardload.sync.sender import Action, upright_view
from shardload.sync.sources import cast_into
from shardload.sync.staging import Buffer
from shardload.sync.tiling import cut_by_box, relative


class Receiver:
    def __init__(self, staging_bytes: int) -> None:
        self._staging_bytes = staging_bytes
        self.clearing: list[Action] = []
        """These must begin a run. They clear the words into which codes from several steps are added."""

    def actions(self, arrivals: Sequence[Arrival], buffer: Buffer) -> list[Action]:
        actions: list[Action] = []
        copies: list[Copy] = []
        for arrival in arrivals:
            if arrival.transfers[0].output.tiling.is_quantized:
                copies += _copies(arrival, _assembled(arrival, buffer, actions), buffer)
            else:
                actions += _dense_actions(arrival)
        if not copies:
            return actions
        program = compile_copies(copies, self._staging_bytes)
        if len(program.prologue):
            prologue, clearing = program.prologue, dataclasses.replace(program, batches=[])
            program.prologue, clearing.prologue = prologue[:0], prologue
            self.clearing.append(Runner(clearing).run)
        return [*actions, Runner(program).run]


def _copies(arrival: Arrival, staged: dict[str, torch.Tensor], buffer: Buffer) -> list[Copy]:
    """Return the copies from a band, which stands for a small weight of its own."""
    output, band = arrival.transfers[0].output, arrival.transfers[0].band
    encoding, oriented = output.tiling.form.encoding, output.tiling.encoding.oriented
    hull, shape = oriented(band.hull), oriented(tuple(map(len, band.hull)))
    shapes, parts = stored_shapes(encoding, shape), {}
    for field in encoding.fields:
        if (slot := staged.get(field.part)) is not None:
            offset = int(slot.storage_offset()) * slot.element_size()
            parts[field.part] = StoredTensor(
                field.part, field.dtype, shapes[field.part], buffer.file, offset, slot.nbytes
            )
    if output.calibration and any(torch.is_tensor(each.dst) for each in arrival.sinks):
        rows = output.calibrated(hull[0].start, buffer.device)
        own = {each.part: rows[each.role] for each in encoding.fields if each.role in rows}
        parts |= in_memory(output.name, shape, encoding, own).parts
    weight, copies = QuantizedTensor(output.name, shape, encoding, parts), []
    for dst, piece in arrival.sinks:
        if found := cut_by_box(piece.box, piece.place, piece.axes, oriented(band.whole.box)):
            inner = Piece((weight,), relative(found[0], hull), found[1], piece.axes)
            copies.append(Copy(dst, LazyTensor(tuple(dst.shape), [inner])))
    return copies


def in_place(arrivals: Sequence[Arrival]) -> Callable[[Transfer], torch.Tensor]:
    """Return a function that gives the destination's own memory for an unquantized fragment."""
    sinks = {transfer: arrival.sinks[0] for arrival in arrivals for transfer in arrival.transfers}
    return lambda transfer: sinks[transfer].dst[as_slices(transfer.fragment.box)]


def _dense_actions(arrival: Arrival) -> list[Action]:
    actions: list[Action] = []
    for transfer in arrival.transfers:
        (slot,), (span,) = transfer.slots, transfer.fragment.spans
        views = [sink.dst[as_slices(transfer.fragment.box)] for sink in arrival.sinks]
        views += (relay.slots[0][as_slices(span.box)] for relay in arrival.relays)
        others = (each for each in views if each.device != slot.device or not each.is_set_to(slot))
        actions += (partial(cast_into, each, slot, transfer.output.name) for each in others)
    return actions


def _assembled(arrival: Arrival, buffer: Buffer, actions: list[Action]) -> dict[str, torch.Tensor]:
    """Return the parts of a band's hull, as they are stored. Add the actions that fill them and pass them on."""
    first = arrival.transfers[0]
    spans = hull_spans(first.output.tiling, first.band)
    stored = parts = first.slots
    if scratch_bytes(first.output.tiling, first.band):
        stored = buffer.take(spans)
        parts = [upright_view(first.output, *each) for each in zip(stored, spans, strict=True)]
        joins = first.band.shares_words and len(arrival.transfers) > 1 and spans[0].field.role is Role.CODES
        actions += [parts[0].zero_] * joins
        for transfer in arrival.transfers:
            for part, (field, box), slot in zip(parts, transfer.fragment.spans, transfer.slots, strict=True):
                view = part[as_slices(box)]
                actions.append(partial(view.bitwise_or_ if joins and field.role is Role.CODES else view.copy_, slot))
    for relay in arrival.relays:
        for part, span, slot in zip(parts, relay.fragment.spans, relay.slots, strict=True):
            actions.append(partial(slot.copy_, part[as_slices(span.box)]))
    return {span.field.part: each for span, each in zip(spans, stored, strict=True)}
