"""The actions that fill a fragment's slots from this rank's source."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from shardload.boxes import as_slices
from shardload.errors import LayoutError
from shardload.quantize.actions import Action
from shardload.quantize.axes import Matrices
from shardload.quantize.box_math import bounding_box, with_source_axes
from shardload.quantize.calibration import read_calibrations
from shardload.quantize.encoder import Encoder
from shardload.quantize.geometry import SourceShard, Treatment
from shardload.sync.requested_weight import RequestedWeight
from shardload.sync.schedule import Transfer
from shardload.sync.slabs import part_slices

_SlotCopy = tuple[str, tuple[slice, ...], torch.Tensor]
"""A part of a quantized tile, the index of the slice that is sent, and the slot for it."""


class Sender:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._source = encoder, encoder.source
        self._calibration_checked: set[RequestedWeight] = set()

    def source_view(self, transfer: Transfer) -> torch.Tensor | None:
        """Return the source's own memory for an unquantized fragment, if it has the values in their order."""
        shard = _shard_of(transfer)
        if shard.axes != tuple(range(len(shard.box))):
            return None
        return self._source.view(transfer.weight.sources[shard.source_index], shard.box)

    def actions(self, transfers: Sequence[Transfer], thread: int, shared: list[Action]) -> list[Action]:
        """Return the actions with which `thread` fills some transfers' slots. Those for any thread go to `shared`."""
        actions: list[Action] = []
        copies = []
        for transfer in transfers:
            if transfer.weight.geometry.is_quantized:
                action, uses_buffer = self._encoding_action(transfer, thread)
                (actions if uses_buffer else shared).append(action)
                continue
            shard, (slot,), view = _shard_of(transfer), transfer.slots, self.source_view(transfer)
            source, dst = transfer.weight.sources[shard.source_index], with_source_axes(slot, shard.box, shard.axes)
            if not self._source.is_in_memory(source):
                copies.append(self._source.copy_of(dst, source, shard.box))
            elif view is None or not slot.is_set_to(view):  # otherwise it is sent straight from the source's memory
                actions.append(self._source.read_action(dst, source, shard.box))
        if copies:  # each program waits for its GPU, so there is only one
            actions.append(self._source.copy_action(copies))
        return actions

    def _encoding_action(self, transfer: Transfer, thread: int) -> tuple[Action, bool]:
        """Also return whether the action uses the thread's buffer."""
        weight, fragment = transfer.weight, transfer.fragment
        if weight.geometry.spec.treatment is Treatment.PASSED:
            self._check_calibration(weight)
        tile_box = weight.geometry.aligned(fragment.box)
        slices = part_slices(weight.geometry, tile_box, fragment.box, fragment.parts)
        copies = [(field.part, as_slices(box), slot) for (field, box), slot in zip(slices, transfer.slots, strict=True)]
        slots = {part: slot for part, _, slot in copies}
        encode, uses_buffer = self._encoder.bind(weight, tile_box, thread, transfer.slab.shares_words, slots)
        return partial(_fill, encode, copies), uses_buffer

    def _check_calibration(self, weight: RequestedWeight) -> None:
        if weight in self._calibration_checked:
            return
        self._calibration_checked.add(weight)
        (source,) = weight.sources
        if next(read_calibrations([self._source.readable(source)])) != weight.calibration:
            raise LayoutError(
                f"{source.name} has another group order or smoothing in the source than in the destination, and a "
                "sync changes neither. Load the destination from the source instead."
            )


def _shard_of(transfer: Transfer) -> SourceShard:
    """An unquantized fragment is one shard's part of its slab."""
    box = transfer.fragment.box
    return next(shard for shard in transfer.weight.geometry.shards_in(bounding_box([box])) if shard.place == box)


def _fill(encode: Callable[[], Matrices], copies: list[_SlotCopy]) -> None:
    parts = encode()
    for part, index, slot in copies:
        if parts[part] is not slot:
            slot.copy_(parts[part].view(slot.dtype)[index], non_blocking=slot.is_cuda)
