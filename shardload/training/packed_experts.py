"""An experts module that keeps its weights packed, and decodes only those that a batch is routed to."""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional

from shardload.boxes import Box, Region, Shape, as_region, ceil_div, located, narrowed, region_shape, runs_of, shape_of
from shardload.checkpoint.adapters import Factors
from shardload.checkpoint.computed import ComputedWeight
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, Piece, lazy
from shardload.core.memory import allocate
from shardload.core.quantized import QuantizedTensor
from shardload.core.run import Runner
from shardload.errors import LayoutError
from shardload.formats.encoding import WHOLE, densely_packed, stored_shapes
from shardload.formats.slicing import is_indivisible
from shardload.kernels.jobs import STAGING_SLACK
from shardload.models.entries import PackedModule
from shardload.models.swapping import swapped
from shardload.ranks.dtensors import is_dtensor
from shardload.storage.files import File
from shardload.storage.header import StoredTensor
from shardload.storage.memory import TensorFile
from shardload.training.sharded_experts import MatricesBySlot, ShardedExperts

_UNPLACED = File("", "", 0)


class Scratch:
    """A buffer for one decoded matrix, which all of a model's packed experts use in turn."""

    def __init__(self, elements: int = 0) -> None:
        self.elements, self.lock = elements, threading.Lock()
        self.release()

    def release(self) -> None:
        """Give up the buffer, and the runners, which keep the packed bytes alive."""
        self.runners: dict[tuple[int, str, int, bool], tuple[int, Runner]] = {}
        """By module, stack, slot and orientation: the address of the packed bytes, and the runner that decodes them."""
        self._buffer = torch.empty(0, device="meta")

    def buffer(self, like: torch.Tensor) -> torch.Tensor:
        if (self._buffer.dtype, self._buffer.device) != (like.dtype, like.device):
            with torch.inference_mode(False):
                (self._buffer,) = allocate([((self.elements,), like.dtype)], like.device)
            self.runners.clear()
        return self._buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self.elements,)


class _PackedBytes(nn.Parameter):
    """A parameter, so that FSDP shards it and peft finds it. It takes no gradient, even if its model is told to."""

    ds_shape: Shape
    """The whole stack's shape. peft reads it under this name, which is DeepSpeed's."""

    def requires_grad_(self, mode: bool = True) -> "_PackedBytes":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "_PackedBytes":
        copied: _PackedBytes = super().__deepcopy__(memo)
        vars(copied).update(vars(self))
        return copied


class _Product(torch.autograd.Function):
    """Multiplies by a packed matrix. The backward pass decodes it again, so that no decoded copy is kept."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, multiply: Any) -> torch.Tensor:
        context.multiply, context.dtype = multiply, inputs.dtype
        return multiply(inputs, transposed=False)  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.multiply(gradient.to(context.dtype), transposed=True), None


class PackedExperts(ShardedExperts, PackedModule):
    """Keeps each stack as bytes, which are not in the state dict. Groups that a cut splits are kept whole."""

    def __init__(self, scratch: Scratch, original: Any, *sharing: Any) -> None:
        super().__init__(original, *sharing)
        self._scratch = scratch
        self._matrices: dict[str, list[LazyTensor]] = {}
        """Each stack's matrices, by slot. Their sources' offsets count from the start of the stack's bytes."""
        self._checked: set[tuple[object, ...]] = set()
        """The matrices and boxes that are known to fit a dtype. A check waits for the GPU."""
        self.placeholders = {name: getattr(original, name).detach() for name in (self._inner, "down_proj")}
        self.merged, self.whole_bytes = {}, {}
        for name in self.placeholders:
            del self._parameters[name]
            scratch.elements = max(scratch.elements, math.prod(region_shape(self.regions[name])[1:]))

    def allocate_packed(self, key: str, whole: LazyTensor, device: torch.device) -> list[Copy]:
        experts = whole.region(((range(whole.shape[0]),), *self.regions[key][1:])).unbind()
        kept: dict[tuple[str, Region], tuple[QuantizedTensor, LazyTensor]] = {}
        """Each slice of a weight as it lies in the buffer, and its source."""
        end = 0
        self._matrices[key], self.merged[key], self.whole_bytes[key] = [], [], self.bytes_for(whole)
        for expert in self.slots:
            matrix = experts[expert]
            pieces = []
            for piece in matrix.pieces:
                (weight,) = piece.sources
                wider = _widened(weight, piece.box)
                if (weight.name, wider) not in kept:
                    local, end = _placed(weight, region_shape(wider), end)
                    kept[weight.name, wider] = local, lazy(weight, wider)
                local, _ = kept[weight.name, wider]
                pieces.append(Piece((local,), located(piece.box, wider), piece.place, piece.axes))
            self._matrices[key].append(LazyTensor(matrix.shape, pieces))
        buffer = self._parameters.get(key)
        if buffer is None or len(buffer) != end + STAGING_SLACK:
            (new,) = allocate([((end + STAGING_SLACK,), torch.uint8)], device if buffer is None else buffer.device)
            buffer = self._parameters[key] = _PackedBytes(new, requires_grad=False)
            buffer.ds_shape = whole.shape
        self._scratch.runners.clear()
        self._checked.clear()
        return [Copy(_as_destination(local, buffer.data), src) for local, src in kept.values()]

    def bytes_for(self, whole: LazyTensor) -> int:
        pieces = (piece for piece in whole.pieces if piece.sources)
        return sum(len(piece.sources) * packed_bytes(piece.sources[0], as_region(piece.box)) for piece in pieces)

    def copy_stack(self, key: str, other: "PackedExperts") -> None:
        """Take a copy of one of another module's stacks, which must be cut as this one's is."""
        self._parameters[key] = copy.deepcopy(other._parameters[key])
        self._matrices[key], self.merged[key] = other._matrices[key], list(other.merged[key])
        self.whole_bytes[key], self.origin = other.whole_bytes[key], other.origin

    def contents(self) -> Iterator[torch.Tensor]:
        """Yield the tensors that decide this rank's values. The gaps between the parts hold anything."""
        for key, matrices in self._matrices.items():
            for matrix in matrices:
                for weight in matrix.sources:
                    yield from _parts_in(getattr(self, key).data, weight).values()
            for factors in self.merged[key]:
                yield from (factors.left * factors.scaling, factors.right)

    def check_in_reach(self) -> None:
        if any(is_dtensor(self._parameters.get(name)) for name in self.placeholders):
            raise LayoutError(
                "FSDP has sharded the packed experts, so they can be neither read nor replaced. Save the adapter, and "
                "load it onto a model from from_pretrained(..., packed=True)."
            )

    def decoded_stacks(self) -> dict[str, ComputedWeight]:
        """Return the stacks for `from_tensors`, with the experts of this rank that it is the first to hold."""
        self.check_in_reach()
        found = {}
        for name, stack in self.placeholders.items():
            irregular = self._irregular.get(name)
            slots = irregular.owned if irregular else range(len(self.slots))
            region = narrowed(self.regions[name], 0, runs_of(self.slots[slot] for slot in slots))
            found[name] = ComputedWeight(tuple(stack.shape), stack.dtype, region, partial(self._decode, name, slots))
        return found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **options: Any) -> torch.Tensor:
        stacks = (self._parameters[name] for name in self.placeholders)
        if self.ranks is not None and any(type(stack) is not _PackedBytes or stack._version for stack in stacks):
            raise LayoutError(
                "Each rank has its own packed experts, and FSDP or DDP has taken them for the same. Load the model "
                "again, and leave out DDP, or pass the experts as FSDP's ignored_params."
            )
        adapters = {}
        for name, merged in self.merged.items():
            to_own_device = partial(torch.Tensor.to, device=getattr(self, name).device)  # DataParallel copies none
            adapters[name] = [_converted(factors, to_own_device) for factors in merged] + self.adapters.get(name, [])
        with swapped(vars(self), adapters=adapters):
            return super().forward(*args, **options)  # type: ignore[no-any-return]

    def _apply(self, fn: Any, recurse: Any = True) -> Any:
        self._scratch.release()  # or a move would leave memory behind on the old device
        for name, merged in self.merged.items():
            self.merged[name] = [_converted(factors, fn) for factors in merged]
        return super()._apply(fn, recurse)

    def _replicate_for_data_parallel(self) -> Any:
        """Each of DataParallel's copies runs on a GPU and a thread of its own."""
        replica = super()._replicate_for_data_parallel()
        replica._scratch = Scratch(self._scratch.elements)
        return replica

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with swapped(vars(self), _parameters=self._floats()):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *args: Any) -> None:
        with swapped(vars(self), _parameters=(floats := self._floats())):
            super()._load_from_state_dict(*args)
        self._parameters.update(floats)

    def _decode(self, name: str, slots: Sequence[int], box: Box) -> torch.Tensor:
        file = TensorFile(name, getattr(self, name).data)
        values = torch.empty(shape_of(box), dtype=self.placeholders[name].dtype, device=file.tensor.device)
        for matrix, slot in zip(values, map(slots.__getitem__, box[0]), strict=True):
            src = _read_from(self._matrices[name][slot], file).region(as_region(box[1:]))
            key = name, slot, matrix.dtype, box[1:]
            Runner(compile_copies([Copy(matrix, src)])).run(check_values=key not in self._checked)
            self._checked.add(key)
            for factors in self.merged[name]:
                factors.add_to(matrix[None], (range(slot, slot + 1), *box[1:]))
        return values

    def _product(self, by_slot: MatricesBySlot, name: str, slot: int, inputs: torch.Tensor) -> torch.Tensor:
        multiply = partial(self._multiply, name, getattr(self, name), slot)
        return _Product.apply(inputs, multiply)  # type: ignore[no-any-return]

    def _multiply(self, name: str, packed: Any, slot: int, inputs: torch.Tensor, transposed: bool) -> torch.Tensor:
        # On a CPU, a product in 16 bits is up to ten times as slow if the matrix is not (out, in).
        is_turned = transposed and inputs.is_cpu and not self._is_in_out
        with self._scratch.lock:
            matrix = self._matrix(name, packed.data, slot, inputs, is_turned)
            return functional.linear(inputs, matrix if is_turned or self._is_in_out == transposed else matrix.T)

    def _matrix(self, name: str, packed: torch.Tensor, slot: int, like: torch.Tensor, is_turned: bool) -> torch.Tensor:
        dense, runners, key = self._scratch.buffer(like), self._scratch.runners, (id(self), name, slot, is_turned)
        src = self._matrices[name][slot].transpose(0, 1) if is_turned else self._matrices[name][slot]
        matrix = dense[: math.prod(src.shape)].view(src.shape)
        if key in runners and runners[key][0] == packed.data_ptr():
            runners[key][1].run(check_values=False)
        else:
            decoding = Copy(matrix, _read_from(src, TensorFile(name, packed)))
            runner = Runner(compile_copies([decoding], WHOLE, batch_bytes=WHOLE))
            runner.run(check_values=(name, slot, like.dtype) not in self._checked)
            self._checked.add((name, slot, like.dtype))
            runners[key] = packed.data_ptr(), runner
        return matrix


def packed_bytes(weight: QuantizedTensor, region: Region) -> int:
    """Return the bytes that are kept for a region of a weight."""
    kept = {_widened(weight, box) for box in product(*region) if all(box)}
    return sum(_placed(weight, region_shape(region), 0)[1] for region in kept)


def _converted(factors: Factors, convert: Callable[[torch.Tensor], torch.Tensor]) -> Factors:
    return factors._replace(left=convert(factors.left), right=convert(factors.right))


def _widened(weight: QuantizedTensor, box: Box) -> Region:
    """Return the smallest region around a box that splits no group or block."""
    encoding = weight.encoding
    units = [1 if size == WHOLE else size for size in encoding.oriented(encoding.cell)]
    if encoding.indexed_axis is not None:
        units[encoding.indexed_axis] = WHOLE
    if is_indivisible(encoding, weight.shape):
        units = [WHOLE, WHOLE]
    elif encoding.chunk_rows:
        units[0] = encoding.chunk_rows
    steps = (1, *encoding.oriented(tuple(units)))[-len(box) :]
    return tuple(
        (range(span[0] // step * step, min(ceil_div(span[-1] + 1, step) * step, size)),)
        for span, step, size in zip(box, steps, weight.shape, strict=True)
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
    if flat := encoding.flat:  # decoding takes an offset from its content, so it needs no place
        parts[flat.state_part] = weight.parts[flat.state_part]
    return QuantizedTensor(weight.name, shape, encoding, parts), start


def _parts_in(buffer: torch.Tensor, local: QuantizedTensor) -> dict[str, torch.Tensor]:
    return {
        part: buffer[stored.offset : stored.offset + stored.nbytes].view(stored.dtype).view(stored.shape)
        for part, stored in local.parts.items()
        if stored.file.path == _UNPLACED.path
    }


def _as_destination(local: QuantizedTensor, buffer: torch.Tensor) -> torch.Tensor | QuantizedTensor:
    parts = _parts_in(buffer, local)
    return replace(local, parts=parts) if local.encoding.quantized else parts["weight"]


def _read_from(matrix: LazyTensor, file: File) -> LazyTensor:
    """Return the matrix with its sources in `file`. The buffer may have moved since they were placed."""

    def moved(source: QuantizedTensor) -> QuantizedTensor:
        return replace(source, parts={part: replace(tensor, file=file) for part, tensor in source.parts.items()})

    return LazyTensor(matrix.shape, [replace(piece, sources=(moved(*piece.sources),)) for piece in matrix.pieces])
