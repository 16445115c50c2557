"""The actions that write the slabs that arrive into the destination, and into the slots that relay them."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from shardload import devices
from shardload.boxes import as_slices, shape_of
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, Piece
from shardload.core.quantized import QuantizedTensor, in_memory
from shardload.formats.encoding import Role, stored_shapes
from shardload.quantize.actions import Action, ProgramAction
from shardload.quantize.axes import groups_run_down
from shardload.quantize.box_math import clip_with_place, relative
from shardload.quantize.readings import Readings, cast_into
from shardload.storage.header import StoredTensor
from shardload.storage.memory import TensorFile
from shardload.sync.requested_weight import Sink
from shardload.sync.schedule import Arrival, Transfer
from shardload.sync.slabs import aligned_slices, assembly_bytes_of
from shardload.sync.step_buffer import StepBuffer
from shardload.sync.whole_parts import PartCopy, copy_parts, whole_part_copies


class Receiver:
    """It writes into a destination's sinks."""

    def __init__(self, staging_bytes: int, paddings: list[Copy], readings: Readings) -> None:
        self._staging_bytes, self._readings = staging_bytes, readings
        self._clear_actions: list[Action] = []
        """They clear the words into which codes from several steps are added."""
        self._padding_actions = [ProgramAction(compile_copies(paddings))] if paddings else []

    @property
    def first_actions(self) -> Sequence[Action]:
        return *self._clear_actions, *self._padding_actions

    def direct_views(self, arrivals: Sequence[Arrival]) -> Callable[[Transfer], torch.Tensor | None]:
        first_sinks = {transfer: arrival.sinks[0] for arrival in arrivals for transfer in arrival.transfers}
        return lambda transfer: first_sinks[transfer].dst[as_slices(transfer.fragment.box)]

    def actions(self, arrivals: Sequence[Arrival], buffer: StepBuffer) -> list[Action]:
        writes = _StepWrites(buffer, self._readings)
        for arrival in arrivals:
            if arrival.weight.geometry.is_quantized:
                writes.add_quantized(arrival)
            else:
                writes.add_dense(arrival)
        return [*writes.actions(), *map(self._compile, writes.copies.values())]

    def _compile(self, copies: list[Copy]) -> Action:
        """Compile one step's copies.

        A program begins by zeroing the words that it adds codes to, which would erase an earlier step's codes. So the
        zeroing moves to `first_actions`, at the start of the run.
        """
        program = compile_copies(copies, self._staging_bytes)
        if len(program.prologue):
            only_prologue = dataclasses.replace(program, batches=[])
            only_prologue.prologue = program.prologue
            program.prologue = program.prologue[:0]
            self._clear_actions.append(ProgramAction(only_prologue))
        return ProgramAction(program)


class _StepWrites:
    """Collects one step's writes. From a GPU, slots first cross to the device of their sinks, with no wait for each."""

    def __init__(self, buffer: StepBuffer, readings: Readings) -> None:
        self._buffer, self._readings = buffer, readings
        self._gathering: list[Action] = []
        self._casts: list[Action] = []
        self._part_copies: list[PartCopy] = []
        self._downloads = False
        self.copies: dict[torch.device, list[Copy]] = {}
        """They read quantized slabs, on each device, once the actions have run."""

    def actions(self) -> list[Action]:
        waiting = [partial(devices.synchronize_stream, self._buffer.device)] if self._downloads else []
        copying = [partial(copy_parts, self._part_copies)] if self._part_copies else []
        return [*self._gathering, *waiting, *self._casts, *copying]

    def add_dense(self, arrival: Arrival) -> None:
        for transfer in arrival.transfers:
            (slot,) = transfer.slots
            (part_slice,) = transfer.fragment.slices
            views = [sink.dst[as_slices(transfer.fragment.box)] for sink in arrival.sinks]
            views += [relay.slots[0][as_slices(part_slice.box)] for relay in arrival.relays]
            for view in views:
                arrives_in_place = view.device == slot.device and view.is_set_to(slot)
                if not arrives_in_place:
                    values = self._moved(slot, view.device) if view.is_cpu and self._buffer.has(slot) else slot
                    self._casts.append(partial(cast_into, view, values, transfer.weight.name, self._readings))

    def add_quantized(self, arrival: Arrival) -> None:
        assembled = assemble(arrival, self._buffer)
        self._gathering += assembled.actions
        sinks_by_device: dict[torch.device, list[Sink]] = {}
        for sink in arrival.sinks:
            if part_copies := whole_part_copies(arrival, sink, assembled.stored):
                self._part_copies += part_copies
                continue
            device = sink.tensors[0].device if self._buffer.device.type == "cuda" else self._buffer.device
            sinks_by_device.setdefault(device, []).append(sink)
        for device, sinks in sinks_by_device.items():
            own = arrival._replace(sinks=sinks)
            parts = {part: self._moved(slot, device) for part, slot in assembled.stored.items()}
            if copies := _sink_copies(own, _as_stored_weight(own, parts, self._buffer.file_on(device))):
                self.copies.setdefault(device, []).extend(copies)

    def _moved(self, slot: torch.Tensor, device: torch.device) -> torch.Tensor:
        if slot.device == device:
            return slot
        twin = self._buffer.twin_of(slot, device)
        self._gathering.append(partial(twin.copy_, slot, non_blocking=True))
        self._downloads |= twin.is_cpu
        return twin


class Assembled(NamedTuple):
    """The parts of a quantized slab's aligned box, and the actions that fill them and relay them."""

    stored: dict[str, torch.Tensor]
    matrices: dict[str, torch.Tensor]
    """The same memory, on the quantizer's axes."""
    actions: list[Action]


def assemble(arrival: Arrival, buffer: StepBuffer) -> Assembled:
    weight, slab = arrival.weight, arrival.slab
    slices = aligned_slices(weight.geometry, slab)
    actions: list[Action] = []
    if assembly_bytes_of(weight.geometry, slab):
        stored = buffer.take(slices, is_quantized=True)
        matrices = stored
        if groups_run_down(weight.geometry.spec.encoding):
            matrices = [slot.view(slot.shape[::-1]).T for slot in stored]
        merges_codes = slab.shares_words and len(arrival.transfers) > 1 and slices[0].field.role is Role.CODES
        if merges_codes:
            actions.append(matrices[0].zero_)
        for transfer in arrival.transfers:
            for matrix, (field, box), slot in zip(matrices, transfer.fragment.slices, transfer.slots, strict=True):
                view = matrix[as_slices(box)]
                write = view.bitwise_or_ if merges_codes and field.role is Role.CODES else view.copy_
                actions.append(partial(write, slot))
    else:
        stored = matrices = arrival.transfers[0].slots
    for relay in arrival.relays:
        for matrix, (_, box), slot in zip(matrices, relay.fragment.slices, relay.slots, strict=True):
            actions.append(partial(slot.copy_, matrix[as_slices(box)]))
    parts = slab.whole.parts
    return Assembled(dict(zip(parts, stored, strict=True)), dict(zip(parts, matrices, strict=True)), actions)


def _as_stored_weight(arrival: Arrival, assembled: dict[str, torch.Tensor], file: TensorFile) -> QuantizedTensor:
    """Describe an assembled slab as a small weight that is stored in the buffer, where a load's copies can read it."""
    weight = arrival.weight
    encoding = weight.geometry.spec.encoding
    box = weight.geometry.encoding.oriented(arrival.slab.aligned_box)
    shape = shape_of(box)
    shapes = stored_shapes(encoding, shape)
    parts = {}
    for field in encoding.fields:
        if field.part in assembled:
            slot = assembled[field.part]
            offset = int(slot.storage_offset()) * slot.element_size()
            parts[field.part] = StoredTensor(field.part, field.dtype, shapes[field.part], file, offset, slot.nbytes)
    # A dense sink decodes the slab, and for that needs the calibrated parts too.
    if weight.calibration and any(torch.is_tensor(sink.dst) for sink in arrival.sinks):
        rows = weight.calibration_rows(box[0].start, file.tensor.device)
        calibrated = {field.part: rows[field.role] for field in encoding.fields if field.role in rows}
        parts |= in_memory(weight.name, shape, encoding, calibrated).parts
    return QuantizedTensor(weight.name, shape, encoding, parts)


def _sink_copies(arrival: Arrival, stored_slab: QuantizedTensor) -> list[Copy]:
    """Return the destination's own copies, clipped to a slab and reading from it."""
    oriented = arrival.weight.geometry.encoding.oriented
    aligned = oriented(arrival.slab.aligned_box)
    arrived = oriented(arrival.slab.whole.box)
    copies = []
    for dst, piece in arrival.sinks:
        if clipped := clip_with_place(piece.box, piece.place, piece.axes, arrived):
            box, place = clipped
            from_slab = Piece((stored_slab,), relative(box, aligned), place, piece.axes)
            copies.append(Copy(dst, LazyTensor(tuple(dst.shape), [from_slab])))
    return copies
