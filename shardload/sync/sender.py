"""The actions that fill a fragment's slots from this rank's source: by casting, by quantizing, or unchanged."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from shardload.boxes import Box, as_region, as_slices
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.formats.encoding import Field, stored_shapes
from shardload.kernels.rounding import as_stored
from shardload.quantize.quantize import quantize
from shardload.storage.header import dtype_name
from shardload.sync.actions import Action
from shardload.sync.box_math import shape_of
from shardload.sync.geometry import PartSlice
from shardload.sync.requested_weight import RequestedWeight, read_calibration
from shardload.sync.schedule import Transfer
from shardload.sync.source_reader import not_finite
from shardload.sync.split_scales import ScalesForTile, SplitScales
from shardload.sync.step_buffer import INTEGER_OF_SIZE
from shardload.sync.tile_reader import HeldTile, TileReader

_SlotCopy = tuple[str, tuple[slice, ...], torch.Tensor]
"""A part of a quantized tile, the index of the slice that is sent, and the slot for it."""


class Sender:
    def __init__(self, tiles: TileReader, split_scales: SplitScales) -> None:
        self._tiles = tiles
        self._split_scales = split_scales
        self._source = tiles.source
        self._staging_bytes = tiles.budget.step_bytes
        self._calibration_checked: set[RequestedWeight] = set()

    def source_view(self, transfer: Transfer) -> torch.Tensor | None:
        """Return the source's own memory for an unquantized fragment, if it has the values."""
        (shard,) = transfer.weight.geometry.shards_in(transfer.fragment.box)
        return self._source.view(transfer.weight.sources[0], shard.box)

    def actions(self, transfer: Transfer, thread: int) -> list[Action]:
        """Return the actions with which `thread` fills a transfer's slots."""
        weight, fragment = transfer.weight, transfer.fragment
        if not weight.geometry.is_quantized:
            return self._dense_actions(transfer)
        tile_box = weight.geometry.aligned(fragment.box)
        slices = weight.geometry.slices(tile_box, fragment.box, fragment.parts)
        if weight.is_passed_through:
            return self._pass_through_actions(transfer, tile_box, slices, thread)
        tile = self._tiles.tile(weight, tile_box, thread)
        scales_for = self._split_scales.for_tile(weight, tile_box, tile, thread)
        masks_codes = transfer.slab.shares_words and not tile.is_whole
        copies = []
        for (field, box), slot in zip(slices, transfer.slots, strict=True):
            copies.append((field.part, as_slices(box), slot))
        return [partial(_quantize_tile, weight, tile, scales_for, masks_codes, copies)]

    def _dense_actions(self, transfer: Transfer) -> list[Action]:
        (shard,) = transfer.weight.geometry.shards_in(transfer.fragment.box)
        (slot,) = transfer.slots
        source_weight = transfer.weight.sources[0]
        view = self._source.view(source_weight, shard.box)
        if view is not None and slot.is_set_to(view):
            return []  # it is sent straight from the source's memory
        return [self._source.read_action(slot, source_weight, shard.box, self._staging_bytes)]

    def _pass_through_actions(
        self, transfer: Transfer, aligned: Box, slices: Sequence[PartSlice], thread: int
    ) -> list[Action]:
        """Load the stored parts of the aligned box into the thread's buffer, and copy their slices to the slots."""
        weight = transfer.weight
        (source_weight,) = weight.sources
        self._check_calibration(weight)
        geometry = weight.geometry
        encoding = geometry.spec.encoding
        box = geometry.encoding.oriented(aligned)
        shapes = stored_shapes(encoding, shape_of(box))
        whole_parts = geometry.slices(aligned, aligned, transfer.fragment.parts)
        memory = self._tiles.buffer(sum(whole.nbytes + 4 for whole in whole_parts), thread)
        parts = {}
        slot_copies: list[Action] = []
        start = 0
        for (field, sent_box), whole, slot in zip(slices, whole_parts, transfer.slots, strict=True):
            flat = memory[start : start + whole.nbytes]
            start += whole.nbytes + -whole.nbytes % 4  # the next part begins on a word
            parts[field.part] = flat.view(field.dtype).view(shapes[field.part])
            matrix = weight.quantizer_view(flat.view(slot.dtype), whole)
            slot_copies.append(partial(slot.copy_, matrix[as_slices(sent_box)]))
        loaded = QuantizedTensor(source_weight.name, shape_of(box), encoding, parts)
        load = self._source.copy_action(Copy(loaded, lazy(source_weight, as_region(box))), self._staging_bytes)
        return [load, *slot_copies]

    def _check_calibration(self, weight: RequestedWeight) -> None:
        (source_weight,) = weight.sources
        if weight not in self._calibration_checked and read_calibration(source_weight) != weight.calibration:
            raise LayoutError(
                f"{source_weight.name} has another group order or smoothing in the source than in the destination, "
                "and a sync changes neither. Load the destination from the source instead."
            )
        self._calibration_checked.add(weight)


def _quantize_tile(
    weight: RequestedWeight, tile: HeldTile, scales_for: ScalesForTile, masks_codes: bool, copies: list[_SlotCopy]
) -> None:
    values = tile.read()
    parts, squared_error, squared_values = quantize(values, weight.quantizer, scales_for(values))
    if not math.isfinite(squared_error + squared_values):
        raise _unquantizable(weight, values)
    if masks_codes:
        field = weight.quantizer.encoding.codes
        parts[field.part] = _held_codes_only(parts[field.part], field, tile)
    for part, index, slot in copies:
        slot.copy_(parts[part].view(slot.dtype)[index])


def _held_codes_only(codes: torch.Tensor, field: Field, tile: HeldTile) -> torch.Tensor:
    """Return a tile's packed codes with zero bits for the values that other senders hold."""
    mask = torch.zeros_like(tile.values, dtype=torch.uint8)
    for place in tile.held_places:
        mask[as_slices(place[-2:])] = (1 << field.bits) - 1
    word = INTEGER_OF_SIZE[field.dtype.itemsize]
    return codes.view(word) & as_stored(field, mask).view(word)


def _unquantizable(weight: RequestedWeight, values: torch.Tensor) -> CheckpointError:
    names = listing(dict.fromkeys(source.name for source in weight.sources), 2)
    if not values.isfinite().all():
        return not_finite(names)
    return CheckpointError(
        f"{names} has a value of {values.abs().max():g}, which is too large to quantize with "
        f"{dtype_name(weight.quantizer.scale.dtype)} scales. Fix the source."
    )
