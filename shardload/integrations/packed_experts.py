"""The experts module that keeps its weights packed, and decodes only those that a batch is routed to."""

import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from shardload.boxes import Box, Region, Shape, ceil_div, located, narrowed, region_shape
from shardload.catalog.weights import Weight
from shardload.formats.encoding import WHOLE, densely_packed
from shardload.integrations.assembly import Assembly
from shardload.integrations.sharded_experts import ShardedExperts
from shardload.integrations.slots import Keeper
from shardload.kernels.dispatch import Decoder
from shardload.loading.fills import Fill
from shardload.loading.memory import allocate
from shardload.loading.packing import part_fills, write_constants
from shardload.loading.resident import Arena, decoder, view_in
from shardload.planning.parts import cut_packed


class _Piece(NamedTuple):
    """A box of a weight in an arena, and its view of one slot's dense matrix."""

    weight: Weight
    box: Box
    strides: tuple[int, ...]
    offset: int


class Scratch:
    """One dense matrix, which all of a model's packed experts take turns to use."""

    def __init__(self, elements: int = 0) -> None:
        self.elements, self.lock = elements, threading.Lock()
        self.decoders: dict[tuple[int, str, int], Decoder] = {}
        """By module, stack and slot. They hold the buffer's address."""
        self._buffer = torch.empty(0, device="meta")

    def buffer(self, like: torch.Tensor) -> torch.Tensor:
        if (self._buffer.dtype, self._buffer.device) != (like.dtype, like.device):
            with torch.inference_mode(False):
                (self._buffer,) = allocate([((self.elements,), like.dtype)], like.device)
            self.decoders.clear()
        return self._buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self.elements,)


class PackedExperts(ShardedExperts, Keeper):
    """Each stack is a buffer of bytes, `<stack>_packed`, in which groups that a cut splits are kept whole."""

    def __init__(self, scratch: Scratch, *sharing: Any) -> None:
        super().__init__(*sharing)
        self._scratch = scratch
        self._pieces: dict[str, list[list[_Piece]]] = {}
        self.stand_ins = {name: self._parameters.pop(name) for name in (self._inner, "down_proj")}  # type: ignore[misc]
        scratch.elements = max(scratch.elements, *(math.prod(each.shape[1:]) for each in self.stand_ins.values()))

    def keep(self, key: str, assembly: Assembly, device: torch.device) -> list[Fill]:
        arena, region = Arena(), self.slices[key][1]
        matrix = torch.empty(1, *self.stand_ins[key].shape[1:], device="meta")
        kept: dict[tuple[str, Region], tuple[Weight, Weight]] = {}
        self._pieces[key] = [[] for _ in self.slots]
        for pieces, expert in zip(self._pieces[key], self.slots, strict=True):
            for weight, box, into, _ in assembly.fills(matrix, narrowed(region, 0, (range(expert, expert + 1),))):
                wider = _widened(weight, box)
                if (weight.name, wider) not in kept:
                    encoding = densely_packed(weight.encoding)
                    kept[weight.name, wider] = weight, arena.place(weight, encoding, region_shape(wider))
                local = kept[weight.name, wider][1]
                pieces.append(_Piece(local, located(box, wider), into.stride(), int(into.storage_offset())))
        buffer = self._buffers.get(f"{key}_packed")
        if buffer is None or len(buffer) != arena.nbytes:
            (buffer,) = allocate([((arena.nbytes,), torch.uint8)], device if buffer is None else buffer.device)
            self.register_buffer(f"{key}_packed", buffer, persistent=False)
        self._scratch.decoders.clear()
        return [fill for (_, wider), pair in kept.items() for fill in _fills(*pair, wider, buffer)]

    def _slots_to_run(self, routed: torch.Tensor) -> Iterable[int]:
        experts = set(routed.unique().tolist())
        return [slot for slot, expert in enumerate(self.slots) if expert in experts]

    def _project(self, name: str, slot: int, inputs: torch.Tensor, with_bias: bool) -> torch.Tensor:
        with self._scratch.lock:
            return super()._project(name, slot, inputs, with_bias)

    def _matrix(self, name: str, slot: int, inputs: torch.Tensor) -> torch.Tensor:
        dense, decoders, key = self._scratch.buffer(inputs), self._scratch.decoders, (id(self), name, slot)
        packed = self.get_buffer(f"{name}_packed")
        if key in decoders:
            decoders[key](packed)
        else:
            fills = [
                Fill(weight, box, dense.as_strided(tuple(map(len, box)), strides, offset))
                for weight, box, strides, offset in self._pieces[name][slot]
            ]
            decode = decoder(fills)
            for check in decode(packed):
                check()
            decoders[key] = decode
        shape: Shape = self.stand_ins[name].shape[1:]
        matrix = dense[: math.prod(shape)].view(shape)
        # A backward pass would find the next expert in the buffer.
        return matrix.clone() if inputs.requires_grad and torch.is_grad_enabled() else matrix


def _widened(weight: Weight, box: Box) -> Region:
    """The least region around a box that splits no group or block."""
    encoding = weight.encoding
    units = [1 if size == WHOLE else size for size in encoding.oriented(encoding.cell)]
    if encoding.indexed_axis is not None:
        units[encoding.indexed_axis] = WHOLE
    steps = (1, *encoding.oriented(tuple(units)))[-len(box) :]
    return tuple(
        (range(each[0] // step * step, min(ceil_div(each[-1] + 1, step) * step, size)),)
        for each, step, size in zip(box, steps, weight.shape, strict=True)
    )


def _fills(weight: Weight, local: Weight, region: Region, buffer: torch.Tensor) -> Iterable[Fill]:
    if not weight.encoding.quantized:
        yield Fill(weight, tuple(runs[0] for runs in region), view_in(buffer, local.codes))
        return
    packed = cut_packed(weight, region)
    for part, stored in local.parts.items():
        write_constants(packed, part, view_in(buffer, stored))
        yield from part_fills(packed, part, view_in(buffer, stored))
