"""An experts module that keeps its weights packed, and decodes only those that a batch is routed to."""

import math
import threading
from collections.abc import Iterable
from typing import Any

import torch
from msgspec.structs import replace

from shardload.boxes import Box, Region, Shape, ceil_div, located, region_shape
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.core.memory import allocate
from shardload.core.quantized import QuantizedTensor
from shardload.core.run import Runner
from shardload.formats.encoding import WHOLE, densely_packed, stored_shapes
from shardload.integrations.entries import PackedModule
from shardload.integrations.transformers.sharded_experts import ShardedExperts
from shardload.kernels.jobs import STAGING_SLACK
from shardload.storage.files import File
from shardload.storage.header import StoredTensor
from shardload.storage.memory import TensorFile

_UNPLACED = File("", "", 0)


class Scratch:
    """A buffer for one decoded matrix, which all of a model's packed experts use in turn."""

    def __init__(self, elements: int = 0) -> None:
        self.elements, self.lock = elements, threading.Lock()
        self.runners: dict[tuple[int, str, int], tuple[int, Runner]] = {}
        """For each module, stack and slot, the address of its packed bytes and the runner that decodes them."""
        self._buffer = torch.empty(0, device="meta")

    def buffer(self, like: torch.Tensor) -> torch.Tensor:
        if (self._buffer.dtype, self._buffer.device) != (like.dtype, like.device):
            with torch.inference_mode(False):
                (self._buffer,) = allocate([((self.elements,), like.dtype)], like.device)
            self.runners.clear()
        return self._buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self.elements,)


class PackedExperts(ShardedExperts, PackedModule):
    """Keeps each stack in a buffer of bytes, `<stack>_packed`. Groups that a cut splits are kept whole."""

    def __init__(self, scratch: Scratch, *sharing: Any) -> None:
        super().__init__(*sharing)
        self._scratch = scratch
        self._matrices: dict[str, list[LazyTensor]] = {}
        """Each stack's matrices, by slot. Their sources' offsets count from the start of the stack's buffer."""
        self.placeholders = {name: self._parameters.pop(name) for name in (self._inner, "down_proj")}  # type: ignore[misc]
        scratch.elements = max(scratch.elements, *(math.prod(each.shape[1:]) for each in self.placeholders.values()))

    def allocate_packed(self, key: str, whole: LazyTensor, device: torch.device) -> list[Copy]:
        experts, kept, end = whole.region(((range(whole.shape[0]),), *self.slices[key][1][1:])).unbind(), {}, 0
        self._matrices[key] = []
        for matrix in (experts[expert] for expert in self.slots):
            pieces = []
            for piece in matrix.pieces:
                (weight,), wider = piece.sources, _widened(piece.sources[0], piece.box)
                if (weight.name, wider) not in kept:
                    local, end = _placed(weight, region_shape(wider), end)
                    kept[weight.name, wider] = local, lazy(weight, wider)
                pieces.append(Piece((kept[weight.name, wider][0],), located(piece.box, wider), piece.place, piece.axes))
            self._matrices[key].append(LazyTensor(matrix.shape, pieces))
        buffer = self._buffers.get(f"{key}_packed")
        if buffer is None or len(buffer) != end + STAGING_SLACK:
            (buffer,) = allocate([((end + STAGING_SLACK,), torch.uint8)], device if buffer is None else buffer.device)
            self.register_buffer(f"{key}_packed", buffer, persistent=False)
        self._scratch.runners.clear()
        return [Copy(_as_destination(local, buffer), src) for local, src in kept.values()]

    def _slots_to_run(self, routed: torch.Tensor) -> Iterable[int]:
        experts = set(routed.unique().tolist())
        return [slot for slot, expert in enumerate(self.slots) if expert in experts]

    def _project(self, name: str, slot: int, inputs: torch.Tensor, with_bias: bool) -> torch.Tensor:
        with self._scratch.lock:
            return super()._project(name, slot, inputs, with_bias)

    def _matrix(self, name: str, slot: int, inputs: torch.Tensor) -> torch.Tensor:
        dense, runners, key = self._scratch.buffer(inputs), self._scratch.runners, (id(self), name, slot)
        packed, src = self.get_buffer(f"{name}_packed"), self._matrices[name][slot]
        matrix = dense[: math.prod(src.shape)].view(src.shape)
        if key in runners and runners[key][0] == packed.data_ptr():
            runners[key][1].run(check_values=False)
        else:
            runner = Runner(
                compile_copies([Copy(matrix, _read_from(src, TensorFile(name, packed)))], WHOLE, batch_bytes=WHOLE)
            )
            runner.run()
            runners[key] = packed.data_ptr(), runner
        # A backward pass would find the next expert in the buffer.
        return matrix.clone() if inputs.requires_grad and torch.is_grad_enabled() else matrix


def _widened(weight: QuantizedTensor, box: Box) -> Region:
    """Return the smallest region around a box that splits no group or block."""
    encoding = weight.encoding
    units = [1 if size == WHOLE else size for size in encoding.oriented(encoding.cell)]
    if encoding.indexed_axis is not None:
        units[encoding.indexed_axis] = WHOLE
    steps = (1, *encoding.oriented(tuple(units)))[-len(box) :]
    return tuple(
        (range(each[0] // step * step, min(ceil_div(each[-1] + 1, step) * step, size)),)
        for each, step, size in zip(box, steps, weight.shape, strict=True)
    )


def _placed(weight: QuantizedTensor, shape: Shape, start: int) -> tuple[QuantizedTensor, int]:
    """Return a slice of the weight whose parts lie in a buffer from `start` on, and where they end."""
    encoding, parts = densely_packed(weight.encoding), {}
    shapes = stored_shapes(encoding, shape) if encoding.quantized else {"weight": shape}
    for field in encoding.fields:
        size = field.dtype.itemsize
        start, nbytes = ceil_div(start, size) * size, math.prod(shapes[field.part]) * size
        parts[field.part] = StoredTensor(field.part, field.dtype, shapes[field.part], _UNPLACED, start, nbytes)
        start += nbytes
    return QuantizedTensor(weight.name, shape, encoding, parts), start


def _as_destination(local: QuantizedTensor, buffer: torch.Tensor) -> torch.Tensor | QuantizedTensor:
    parts = {
        part: buffer[each.offset : each.offset + each.nbytes].view(each.dtype).view(each.shape)
        for part, each in local.parts.items()
    }
    return replace(local, parts=parts) if local.encoding.quantized else parts["weight"]


def _read_from(matrix: LazyTensor, file: File) -> LazyTensor:
    """Return the matrix with its sources in `file`. The buffer may have moved since they were placed."""

    def moved(source: QuantizedTensor) -> QuantizedTensor:
        return replace(source, parts={part: replace(each, file=file) for part, each in source.parts.items()})

    return LazyTensor(matrix.shape, [replace(each, sources=(moved(*each.sources),)) for each in matrix.pieces])
