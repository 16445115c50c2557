"""Turning any box of an output weight into its stored parts, from the values that this rank holds."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

from shardload.boxes import Box, as_region, shape_of
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.quantized import QuantizedTensor
from shardload.formats.encoding import ROWS, Field, stored_shapes
from shardload.quantize.axes import Matrices, groups_run_down
from shardload.quantize.carrying import Carry
from shardload.quantize.geometry import Treatment
from shardload.quantize.output_weight import OutputWeight
from shardload.quantize.readings import Readings
from shardload.quantize.references import Reference
from shardload.quantize.rounder import Rounder
from shardload.quantize.run_memory import RunMemory
from shardload.quantize.settings import EncoderSettings
from shardload.quantize.source_reader import SourceReader
from shardload.quantize.tile_reader import HeldTile, TileReader
from shardload.ranks.links import Links


class BoundBox(NamedTuple):
    encode: Callable[[], Matrices]
    uses_buffer: bool = True
    """Without a thread's buffer, any thread may encode it."""


class Encoder:
    """Every rank must create it with the same weights, call `share` once, and call `settle` before each pass.

    A box that splits a row or a band must be bound before `settle`. What is encoded counts only once
    `readings` have been taken, and have had no wrong guess.
    """

    def __init__(
        self,
        weights: Sequence[OutputWeight],
        references: dict[OutputWeight, Reference],
        source: SourceReader,
        settings: EncoderSettings,
    ) -> None:
        self.source, self.readings, self.memory = source, source.readings, RunMemory()
        self.rank, self.threads, self.tile_elements = settings.rank, settings.threads, settings.tile_elements
        self._tiles = TileReader(source, self.memory, self.threads, self.tile_elements)
        self._rounder = Rounder(weights, references, self._tiles, self.memory, settings)
        self.sums = self._rounder.sums
        """The errors of what this rank has rounded, if the source is read once."""
        self.bytes_sent, self.bytes_received = self._rounder.bytes_sent, self._rounder.bytes_received
        """Those of the measures that travel in each pass."""

    def share(self, links: Links) -> None:
        """Bring the reference's scales to the ranks that need them."""
        self._rounder.share(links)

    def settle(self, links: Links, pool: Executor) -> None:
        """Measure all that spans tiles or ranks, from the source's current values."""
        self._rounder.settle(links, pool)

    def close(self) -> None:
        """Let go of the source now, and not at the next garbage collection."""
        self._rounder.close()

    def bind(
        self, weight: OutputWeight, aligned: Box, thread: int, masks: bool = False, slots: Matrices | None = None
    ) -> BoundBox:
        """Return a function with which `thread` gets a box's parts. They last until it encodes the next box.

        With `masks`, the codes of values that this rank does not hold have zero bits. `slots` are where some parts will
        go. A part that is its slot is there already.
        """
        treatment = weight.geometry.spec.treatment
        if treatment is Treatment.PASSED:
            return BoundBox(self._passing(weight, aligned, thread))
        if treatment is Treatment.CARRIED:
            return BoundBox(partial(self._carried, weight, aligned))
        shards = [shard for shard in weight.geometry.shards_in(aligned) if self.rank in shard.holders]
        if treatment is Treatment.CAST:
            field = weight.geometry.encoding.codes
            tile = self._tiles.tile(weight, aligned, shards, field.dtype, thread)
            return BoundBox(partial(_cast, weight, field, tile, self.readings))
        encode, tile = self._rounder.bind(weight, aligned, shards, thread, masks, slots or {})
        return BoundBox(encode, uses_buffer=bool(tile.read_actions))

    def _passing(self, weight: OutputWeight, aligned: Box, thread: int) -> Callable[[], Matrices]:
        """Load the source's own parts of a box into the thread's buffer."""
        source, geometry = self.source.readable(weight.sources[0]), weight.geometry
        encoding, box = geometry.spec.encoding, geometry.encoding.oriented(aligned)
        shapes, rows = stored_shapes(encoding, shape_of(box)), encoding.oriented(shape_of(box))[-2]
        sizes = {field: math.prod(shapes[field.part]) * field.dtype.itemsize for field in encoding.fields}
        memory = self._tiles.buffer(sum(sizes.values()) + 4 * len(sizes), thread)
        parts, matrices, start = {}, {}, 0
        for field, nbytes in sizes.items():
            parts[field.part] = memory[start : start + nbytes].view(field.dtype).view(shapes[field.part])
            start += nbytes + -nbytes % 4  # the next part begins on a word
            matrix = parts[field.part].view(field.extent(ROWS, rows), -1)
            matrices[field.part] = matrix.T if groups_run_down(encoding) else matrix
        loaded = QuantizedTensor(source.name, shape_of(box), encoding, parts)
        load = self.source.copy_action([Copy(loaded, lazy(source, as_region(box)))])

        def passed() -> Matrices:
            load()
            for part in parts.values():
                self.readings.require_finite(part, source.name)
            return matrices

        return passed

    def _carried(self, weight: OutputWeight, aligned: Box) -> Matrices:
        values = weight.values(list(map(self.source.readable, weight.sources))).region(as_region(aligned))
        rows = values.unbind()[0] if len(aligned) > 2 else values
        carry = Carry(rows, weight.geometry.spec.encoding, self.source.device)
        self.source.copy_action(carry.copies)()
        return carry.parts()


def _cast(weight: OutputWeight, field: Field, tile: HeldTile, readings: Readings) -> Matrices:
    values = tile.read()
    readings.require_finite(values, weight.source_names)
    return {field.part: values}
