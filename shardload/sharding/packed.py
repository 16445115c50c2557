"""`packed`: which stored tensors hold a slice of a weight in its own format, and how to decode it from them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from shardload.boxes import Region, Shape, located, region_shape
from shardload.checkpoint.authority import is_complete_shape
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, Piece
from shardload.core.quantized import QuantizedTensor, bad_group_index, in_memory, slice_shapes
from shardload.core.sources import Sources
from shardload.errors import LayoutError
from shardload.formats.encoding import GRID_ROLES, ROWS, WHOLE, Encoding, Role, densely_packed, stacked
from shardload.formats.quant_state import restated
from shardload.formats.slicing import sliced, why_not_sliceable
from shardload.storage.header import ReadTensor, TensorInfo

_SPARE_STATE_BYTES = 24


class PackedWeight(msgspec.Struct, frozen=True, gc=False):
    """Which of a packed shard's tensors hold a region of a weight."""

    source: QuantizedTensor
    region: Region
    like: QuantizedTensor
    """The shape, the encoding, and a TensorInfo for each part. Like weights share it."""
    tensors: Sequence[TensorInfo]
    """For each of those parts, the shard's tensor that holds it, whole or in one `slot`."""
    slot: int | None = None

    @property
    def names(self) -> dict[str, str]:
        return {part: tensor.name for part, tensor in zip(self.like.parts, self.tensors, strict=True)}


class PackedWeights(NamedTuple):
    """Like weights of a packed shard. Each gets its `PackedWeight` only when the shard is decoded, saved or synced."""

    sources: Sequence[QuantizedTensor]
    region: Region
    like: QuantizedTensor
    tensors: Sequence[TensorInfo]
    """The tensors of each weight, end to end. If they are stacks, all weights share them."""
    is_stacked: bool = False

    def one_by_one(self) -> Iterator[PackedWeight]:
        count = len(self.like.parts)
        for number, source in enumerate(self.sources):
            if self.is_stacked:
                yield PackedWeight(source, self.region, self.like, self.tensors, slot=number)
            else:
                yield PackedWeight(source, self.region, self.like, self.tensors[number * count : (number + 1) * count])


def packed_like(
    weight: Weight, region: Region, cell: tuple[int, int] | None = None, shape: Shape | None = None
) -> QuantizedTensor:
    """Describe the stored tensors for a region that splits no cell. `cell` may be finer, and `shape` may add rows."""
    check_sliceable(weight, region)
    encoding = sliced(weight.encoding, region, cell)
    shape = shape or region_shape(region)
    shares_zeros = encoding.field(Role.ZERO) and encoding.cell[ROWS] != 1
    if (shares_zeros or not encoding.is_plain) and shape != region_shape(region):
        reason = "shares zero points between rows" if shares_zeros else f"is {weight.format}"
        raise LayoutError(
            f"{weight.name} {reason}, so it cannot stay packed and be padded with zero rows. Leave out vocab_multiple."
        )
    stored = weight.parts
    shapes = slice_shapes(encoding, shape, weight.shape)
    parts = {
        field.part: TensorInfo(stored[field.part].name, field.dtype, shapes[field.part]) for field in encoding.fields
    }
    if flat := encoding.flat:
        length = len(restated(flat.state, shape))
        parts[flat.state_part] = TensorInfo(stored[flat.state_part].name, torch.uint8, (length,))
    copy = stored.get("weight_shape")
    if copy or encoding.padded:
        name = copy.name if copy else _shape_name(weight)
        dtype = copy.dtype if copy and is_complete_shape(copy.dtype, copy.shape, len(shape)) else torch.int64
        parts["weight_shape"] = TensorInfo(name, dtype, (len(shape),))
    for part in encoding.unused:
        if part in stored and part not in parts:
            parts[part] = TensorInfo(stored[part].name, stored[part].dtype, stored[part].shape)
    return QuantizedTensor(weight.name, shape, encoding, parts)


def check_sliceable(weight: Weight, region: Region) -> None:
    if not weight.encoding.is_plain and (reason := why_not_sliceable(weight.encoding, weight.shape, region)):
        raise LayoutError(
            f"{weight.name} {weight.shape} cannot be cut to {region_shape(region)} and stay packed as {weight.format}: "
            f"{reason}. Leave out packed, or use a layout that keeps it whole, such as one with only ep and pp."
        )


def parts_like(like: QuantizedTensor, weight: Weight) -> list[TensorInfo]:
    """Return the parts of `like`, under the names that they have in another such weight."""
    stored = weight.parts
    return [
        TensorInfo(stored[part].name if part in stored else _shape_name(weight), info.dtype, info.shape)
        for part, info in like.parts.items()
    ]


def _shape_name(weight: Weight) -> str:
    name: str = weight.codes.name
    stem = name.removesuffix(weight.encoding.codes.part)
    return f"{stem}weight_shape" if stem != name else f"{name.removesuffix('packed')}shape"


def stack_of(like: QuantizedTensor, count: int, module: str, leaf: str) -> QuantizedTensor:
    """Describe a stack of `count` such slices, as the parts of `module`'s weight or bias."""
    parts = {
        part: TensorInfo(f"{module}.{leaf if part == 'weight' else part}", info.dtype, (count, *info.shape))
        for part, info in like.parts.items()
    }
    if flat := like.encoding.flat:  # the experts' JSON differs in length, so spaces pad it
        parts[flat.state_part] = replace(parts[flat.state_part], shape=(count, len(flat.state) + _SPARE_STATE_BYTES))
    return QuantizedTensor(like.name, (count, *like.shape), stacked(like.encoding), parts)


def check_alike(module: str, weights: Sources[Weight]) -> None:
    """Refuse one projection's weights unless all experts store it the same way. Every rank checks every expert."""
    first = _storage(weights[0])
    for other in {weight.signature: weight for weight in reversed(list(weights.samples()))}.values():
        if _storage(other) != first:
            described = (
                f"{weight.name} is {weight.format} ({', '.join(weight.parts)})" for weight in (weights[0], other)
            )
            raise LayoutError(
                f"The experts of {module} cannot be stacked and stay packed: {', but '.join(described)}. Leave out "
                "stack_experts, or packed."
            )


def _storage(weight: Weight) -> object:
    encoding, parts = weight.encoding, weight.parts
    if not encoding.quantized:
        return weight.shape
    if flat := encoding.flat:
        return replace(encoding, flat=replace(flat, state=b""))
    unused = [part for part in encoding.unused if part in parts and part != "weight_shape"]
    return densely_packed(encoding), [(part, parts[part].shape, parts[part].dtype) for part in unused]


def from_packed(
    dense: LazyTensor, packed: Mapping[str, PackedWeight], tensors: Mapping[str, torch.Tensor]
) -> LazyTensor:
    """Return the same values as `dense`, read from a packed shard's `tensors` and not from the checkpoint."""
    pieces = [piece for piece in dense.pieces if not piece.sources]
    sources: dict[str, QuantizedTensor] = {}
    for shared in dense.pieces:
        for piece in shared.one_by_one():
            if not all(piece.box):
                continue
            name = piece.sources[0].name
            weight = packed[name]
            if name not in sources:
                sources[name] = _source(weight, tensors)
            pieces.append(Piece((sources[name],), located(piece.box, weight.region), piece.place, piece.axes))
    return LazyTensor(dense.shape, pieces)


def _source(weight: PackedWeight, tensors: Mapping[str, torch.Tensor]) -> QuantizedTensor:
    name, shape, encoding = weight.source.name, weight.like.shape, weight.like.encoding
    names = weight.names
    parts = {}
    for field in encoding.fields:
        planned = weight.like.parts[field.part]
        part = tensors[names[field.part]].detach()
        if weight.slot is not None:
            part = part[weight.slot]
        parts[field.part] = part
        if (part.shape, part.dtype) != (planned.shape, planned.dtype):
            raise LayoutError(
                f"{names[field.part]} is {tuple(part.shape)} {part.dtype}, but {name} needs {planned.shape} "
                f"{planned.dtype}. Decode a shard whose tensors are as they were loaded."
            )
    axis = encoding.indexed_axis
    if axis is not None and encoding.oriented(shape)[axis - 2] != encoding.oriented(weight.source.shape)[axis - 2]:
        encoding = _without_group_index(weight, axis, parts)
    source = in_memory(name, shape, encoding, parts)
    if (flat := encoding.flat) and flat.nested_blocks:
        state = tensors[names[flat.state_part]][... if weight.slot is None else weight.slot]
        source.parts[flat.state_part] = ReadTensor.of(source.codes, state.cpu().numpy().tobytes())
    return source


def _without_group_index(weight: PackedWeight, axis: int, parts: dict[str, torch.Tensor]) -> Encoding:
    """A slice may name more groups than its own length implies, so each element gets its scale written out."""
    encoding = weight.like.encoding
    fields = [field for field in encoding.fields if field.role is not Role.GROUP_INDEX]
    groups = next(parts[field.part] for field in encoding.fields if field not in fields).long()
    for at, field in enumerate(fields):
        if field.role not in GRID_ROLES or field.cell[axis] == WHOLE:
            continue
        if groups.min() < 0 or groups.max() >= parts[field.part].shape[axis - 2]:
            raise bad_group_index(weight.source)
        parts[field.part] = parts[field.part].index_select(axis - 2, groups)
        fields[at] = replace(field, cell=(1, field.cell[1]) if axis == 0 else (field.cell[0], 1))
    return replace(encoding, fields=tuple(fields))
