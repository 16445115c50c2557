"""Reading the current values of what this rank holds of the source, from its memory or from files."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from shardload.boxes import Box, Region, as_region, as_slices, located, shape_of, whole
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.computed import MergedFile
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import lazy
from shardload.core.run import Runner
from shardload.core.tiles import bounded_tiles
from shardload.quantize.actions import Action, ProgramAction
from shardload.quantize.readings import CHECKED_ELEMENTS, Readings, cast_into
from shardload.storage.fetching import Fetcher
from shardload.storage.writer import bytes_of


class SourceReader:
    """A weight is a plain tensor in memory, or is computed by merging adapters, or is read as a load would read it.

    With `once`, as in an export, each read is compiled only when it is made, and then forgotten.
    """

    def __init__(self, checkpoint: Checkpoint, once: bool = False) -> None:
        self.once = once
        self.fetcher = Fetcher()
        """Whoever reads `once` must close it."""
        self.readings = Readings()
        """Whoever reads or checks values must take these, which raises for a GPU's bad values."""
        self.staging_bytes: int | None = None
        """The most for one read from files."""
        self._live = checkpoint if isinstance(checkpoint, LiveCheckpoint) else None
        merged = {file.name: file.weight for file in checkpoint.files.values() if isinstance(file, MergedFile)}
        self._computed = self._live.computed if self._live else merged
        current, slices = (self._live.current(), self._live.slices) if self._live else ({}, {})
        self.tensors: dict[str, list[torch.Tensor]] = {}
        """The values of this rank's slices of each tensor that it has in memory."""
        for name, own in slices.items():
            if name in checkpoint.files:
                self.tensors[name] = [local_slice.values(current[local_slice.holder]) for local_slice in own]
        self._regions: dict[str, Region] = {}
        """What this rank holds of each plain or computed weight."""
        for weight in checkpoint.weights.values():
            if weight.name in self.tensors and not weight.encoding.quantized:
                self._regions[weight.name] = slices[weight.name][0].region
        for name, computed in self._computed.items():
            self._regions[name] = computed.region
        self.brought: dict[str, Weight | None] = {}
        """The weights whose parts were brought together on one rank. On the others they are None."""
        self.device = next((own[0].device for own in self.tensors.values() if not own[0].is_cpu), torch.device("cpu"))
        """Where the values are quantized."""
        self.bytes_read = 0
        """The bytes that one run reads from files."""

    def gather_adapters(self) -> None:
        if self._live:
            self._live.gather_adapters()

    def drop_adapters(self) -> None:
        """Let go of what `gather_adapters` took. It must be called again before any value is read."""
        if self._live:
            for computed in self._computed.values():
                computed.factors = []

    def held_region(self, weight: Weight) -> Region | None:
        """Return what this rank can read of a weight, if anything."""
        if weight.name in self._regions:
            return self._regions[weight.name]
        if weight.name in self.brought:
            return whole(weight.shape) if self.brought[weight.name] else None
        is_visible = all(part.file.visible for part in weight.parts.values())
        return whole(weight.shape) if is_visible else None

    def view(self, weight: Weight, box: Box) -> torch.Tensor | None:
        """Return the source's own memory for a box, or None if its values have to be read, decoded or merged."""
        is_plain = weight.name in self._regions and weight.name not in self._computed
        return self._plain_view(weight, box) if is_plain else None

    def readable(self, weight: Weight) -> Weight:
        """Return what this rank reads for a weight in files."""
        return self.brought.get(weight.name) or weight

    def has_adapters(self, weights: Iterable[Weight]) -> bool:
        """Return whether any of the weights is merged. A rank that holds none of it cannot tell, and need not."""
        return any(weight.name in self._computed and self._computed[weight.name].is_merged for weight in weights)

    def read_action(self, dst: torch.Tensor, weight: Weight, box: Box, is_exact: bool = False) -> Action:
        """Return an action that puts a box's current values into `dst`.

        With `is_exact`, adapters are added in the dtype of `dst`, where that is wider than the weight's.
        """
        if weight.name not in self._regions:
            if self.once and (start := _start_in_file(dst, weight, box)) is not None:
                return partial(self.fetcher.read, [(weight.codes.file, start, bytes_of(dst))])
            return self.copy_action([self.copy_of(dst, weight, box)])
        if computed := self._computed.get(weight.name):
            local_box = located(box, computed.region)
            dtype = torch.promote_types(dst.dtype, computed.dtype) if is_exact else None
            return lambda: cast_into(dst, computed.values(local_box, dtype), weight.name, self.readings)
        return partial(cast_into, dst, self._plain_view(weight, box), weight.name, self.readings)

    def copy_of(self, dst: torch.Tensor, weight: Weight, box: Box) -> Copy:
        """Return the copy that reads a box of a weight which is not a plain tensor in memory."""
        return Copy(dst, lazy(self.readable(weight), as_region(box)))

    def copy_action(self, copies: list[Copy]) -> Action:
        """Return an action that runs some copies, as a load would."""
        if self.once:
            return lambda: Runner(compile_copies(copies, self.staging_bytes)).run()
        program = compile_copies(copies, self.staging_bytes)
        if not self.tensors:
            self.bytes_read += program.bytes_read
        return ProgramAction(program, self.readings.run)

    def is_in_memory(self, weight: Weight) -> bool:
        return weight.name in self._regions

    def adapter_tensors(self) -> Iterator[torch.Tensor]:
        for computed in self._computed.values():
            for factors in computed.factors:
                yield from (factors.left, factors.right)

    def check_finite(self, weight: Weight) -> None:
        """Check all that this rank holds of a weight."""
        for tensor in self._checked_tensors(weight):
            self.readings.require_finite(tensor, weight.name)

    def _checked_tensors(self, weight: Weight) -> Iterator[torch.Tensor]:
        if weight.name in self._regions and weight.name in self.tensors:
            yield from self.tensors[weight.name]
        if weight.name in self._computed:
            for factors in self._computed[weight.name].factors:
                yield from (factors.left, factors.right)
        if weight.name not in self._regions and (weight.encoding.quantized or weight.codes.dtype.is_floating_point):
            for box in bounded_tiles(weight.shape, CHECKED_ELEMENTS):
                values = torch.empty(shape_of(box), dtype=_decoded_dtype(weight), device=self.device)
                program = compile_copies([Copy(values, lazy(weight, as_region(box)))], self.staging_bytes)
                self.readings.run(Runner(program))
                yield values

    def _plain_view(self, weight: Weight, box: Box) -> torch.Tensor:
        local_box = located(box, self._regions[weight.name])
        return self.tensors[weight.name][0][as_slices(local_box)]


def _start_in_file(dst: torch.Tensor, weight: Weight, box: Box) -> int | None:
    """Return where a box begins in its file, if one range of bytes is all that `dst` needs. Compiling costs more."""
    if weight.encoding.quantized or weight.encoding.fault or weight.codes.dtype != dst.dtype:
        return None
    if not dst.is_cpu or not dst.is_contiguous() or weight.codes.shape != weight.shape:
        return None
    first, last = 0, 0
    for indices, size in zip(box, weight.shape, strict=True):
        first, last = first * size + indices[0], last * size + indices[-1]
    return int(weight.codes.offset + first * dst.itemsize) if last + 1 - first == dst.numel() else None


def _decoded_dtype(weight: Weight) -> torch.dtype:
    return torch.float32 if weight.encoding.quantized else weight.codes.dtype
