"""Filling the slots of the fragments that this rank takes from its source."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from shardload.boxes import Box, as_slices
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.formats.encoding import Role, stored_shapes
from shardload.kernels.rounding import as_stored
from shardload.quantize.quantize import FixedScales, groups_run_down, quantize
from shardload.storage.header import dtype_name
from shardload.sync.ranges import Ranges
from shardload.sync.requests import RequestedWeight, calibration_of
from shardload.sync.schedule import Transfer
from shardload.sync.sources import not_finite
from shardload.sync.staging import INTEGERS
from shardload.sync.tile_reader import HeldTile, TileReader
from shardload.sync.tiling import Span

Action = Callable[[], object]


class Sender:
    def __init__(self, tiles: TileReader, ranges: Ranges) -> None:
        self._tiles, self._ranges, self._holdings = tiles, ranges, tiles.holdings
        self._compared: set[RequestedWeight] = set()

    def in_place(self, transfer: Transfer) -> torch.Tensor | None:
        """Return the source's own memory for an unquantized fragment, if it has the values."""
        (patch,) = transfer.output.tiling.patches_in(transfer.fragment.box)
        return self._holdings.view(transfer.output.sources[0], patch.box)

    def actions(self, transfer: Transfer) -> list[Action]:
        output, slots, box = transfer.output, transfer.slots, transfer.fragment.box
        if not output.tiling.is_quantized:
            (patch,), view = output.tiling.patches_in(box), self.in_place(transfer)
            if view is not None and slots[0].is_set_to(view):
                return []
            return [self._holdings.filler(slots[0], output.sources[0], patch.box, self._tiles.budget.step_bytes)]
        hull = output.tiling.hull(box)
        spans = output.tiling.spans(hull, box, [each.field.part for each in transfer.fragment.spans])
        if output.is_stored_so:
            return self._passing_on(output, hull, spans, slots)
        tile = self._tiles.tile(output, hull)
        cuts = [(each.field.part, as_slices(each.box), slot) for each, slot in zip(spans, slots, strict=True)]
        masks = transfer.band.shares_words and not tile.is_whole
        return [partial(_quantize, output, tile, self._ranges.giver(output, hull, tile), masks, cuts)]

    def _passing_on(
        self, output: RequestedWeight, hull: Box, spans: Sequence[Span], slots: list[torch.Tensor]
    ) -> list[Action]:
        (weight,), tiling = output.sources, output.tiling
        if output not in self._compared and calibration_of(weight) != output.calibration:
            raise LayoutError(
                f"{weight.name} has another group order or smoothing in the source than in the destination, and a "
                "sync changes neither. Load the destination from the source instead."
            )
        self._compared.add(output)
        box, encoding = tiling.encoding.oriented(hull), tiling.form.encoding
        shape, parts, actions = tuple(map(len, box)), {}, list[Action]()
        wholes = tiling.spans(hull, hull, [each.field.part for each in spans])
        memory = self._tiles.buffer(sum(each.nbytes + 4 for each in wholes))
        for (field, cut), whole, slot in zip(spans, wholes, slots, strict=True):
            flat, memory = memory[: whole.nbytes], memory[whole.nbytes + -whole.nbytes % 4 :]
            parts[field.part] = flat.view(field.dtype).view(stored_shapes(encoding, shape)[field.part])
            words = upright_view(output, flat.view(slot.dtype), whole)
            actions.append(partial(slot.copy_, words[as_slices(cut)]))
        copy = Copy(QuantizedTensor(weight.name, shape, encoding, parts), lazy(weight, tuple((each,) for each in box)))
        return [self._holdings.copier(copy, self._tiles.budget.step_bytes), *actions]


def upright_view(output: RequestedWeight, stored: torch.Tensor, span: Span) -> torch.Tensor:
    """Return a part that lies in its stored order as the matrix that the quantizer gives."""
    rows, columns = map(len, span.box)
    return stored.view(columns, rows).T if groups_run_down(output.tiling.form.encoding) else stored.view(rows, columns)


def _quantize(
    output: RequestedWeight,
    tile: HeldTile,
    giver: Callable[[torch.Tensor], FixedScales],
    masks: bool,
    cuts: list[tuple[str, tuple[slice, ...], torch.Tensor]],
) -> None:
    values, quantizer = tile.read(), output.quantizer
    parts, error, size = quantize(values, quantizer, giver(values))
    if not math.isfinite(error + size):
        name = listing(dict.fromkeys(each.name for each in output.sources), 2)
        if not values.isfinite().all():
            raise not_finite(name)
        raise CheckpointError(
            f"{name} has a value of {values.abs().max():g}, which is too large to quantize with "
            f"{dtype_name(quantizer.scale.dtype)} scales. Mend the source."
        )
    if masks:
        codes, held = quantizer.encoding.field(Role.CODES), torch.zeros_like(values, dtype=torch.uint8)
        assert codes is not None
        for place in tile.places:
            held[as_slices(place[-2:])] = (1 << codes.bits) - 1
        words = INTEGERS[codes.dtype.itemsize]
        parts[codes.part] = parts[codes.part].view(words) & as_stored(codes, held).view(words)
    for part, cut, slot in cuts:
        slot.copy_(parts[part].view(slot.dtype)[cut])
