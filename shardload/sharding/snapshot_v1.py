"""Snapshot format version 1, which docs/snapshots.md describes. These records are stored, so they never change."""

import hashlib
import json
import math
from typing import Annotated, Any

import msgspec

from shardload.boxes import Region, Shape, bounds_of, located, region_from, region_shape, volume
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, Piece, lazy, pad
from shardload.core.quantized import QuantizedTensor, slice_shapes, unchanged
from shardload.formats.encoding import COLUMNS, ROWS, Encoding, unquantized
from shardload.formats.method import QuantizationMethod
from shardload.formats.parts import encoding_of
from shardload.formats.slicing import sliced, why_not_sliceable
from shardload.sharding.packed import PackedWeight
from shardload.sharding.plan import Plan
from shardload.storage.files import File
from shardload.storage.header import DTYPE_CODES, DTYPES, MOST_READ_BYTES, ReadTensor, StoredTensor, TensorInfo

VERSION = 1

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_PositiveSize = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
_SavedShape = tuple[_Size, ...]
_SavedRegion = tuple[tuple[tuple[_Size, _Size], ...], ...]
_PartKey = tuple[str, str]
"""The names of a weight and of one of its parts."""


class RankEntry(msgspec.Struct):
    position: tuple[int, int, int, int]
    file: str
    size: int
    sha256: str
    header_sha256: str
    record: str
    record_sha256: str


class Manifest(msgspec.Struct, omit_defaults=True):
    version: int
    source: str
    layout: dict[str, Any]
    dtype: str
    stack_experts: bool
    packed: bool
    regrid: bool
    grids: list[tuple[tuple[_PositiveSize, _PositiveSize], tuple[_PositiveSize, _PositiveSize]]]
    source_config: dict[str, Any]
    source_modelopt_config: dict[str, Any]
    ranks: list[RankEntry]
    parts: list[list[str]] = []
    """For a snapshot that was saved to several hosts' disks, the tensor files of each. No load needs this."""
    sha256: str = ""
    """The checksum of all the other fields."""


class _SavedPart(msgspec.Struct, array_like=True):
    tensor: str
    source_dtype: str
    source_shape: _SavedShape


class _SavedWeight(msgspec.Struct):
    """A packed weight. Its encoding is not stored, since the source's config and parts give it again."""

    source_shape: _SavedShape
    region: _SavedRegion
    shape: _SavedShape
    cell: tuple[_PositiveSize, _PositiveSize] | None
    parts: dict[str, _SavedPart]
    slot: _Size | None


class _Move(msgspec.Struct, array_like=True):
    """A box of a weight, and its place in a dense tensor. It is the stored form of a `Piece`."""

    weight: str
    box: tuple[tuple[_Size, _Size, _PositiveSize], ...]
    index: tuple[int | tuple[int | None, int | None], ...]  # msgspec 0.23 crashes on a bounded int in this union
    transposed: bool


class _Decoding(msgspec.Struct):
    shape: _SavedShape
    dtype: str
    moves: list[_Move]


class RankRecord(msgspec.Struct):
    """One rank's part of the manifest."""

    experts: dict[str, tuple[int, ...]]
    replicated: tuple[str, ...]
    regions: dict[str, _SavedRegion]
    weights: dict[str, _SavedWeight] = {}
    decodings: dict[str, _Decoding] = {}


def checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content | {"sha256": ""}).encode()).hexdigest()


def manifest_text(manifest: Manifest) -> str:
    content = json.loads(json.dumps(msgspec.to_builtins(manifest)))
    return json.dumps(content | {"sha256": checksum(content)}, indent=1)


def record_of(plan: Plan) -> RankRecord:
    regions = {name: bounds_of(region) for name, region in plan.regions.items()}
    record = RankRecord(dict(plan.experts), plan.replicated, regions)
    if not plan._options.packed:
        return record
    for name, packed in plan._packed.items():
        stored, tensor = packed.source.parts, packed.like
        parts = {
            part: _SavedPart(tensor_name, DTYPE_CODES[stored[part].dtype], stored[part].shape)
            for part, tensor_name in packed.names.items()
            if part in stored
        }
        cell = tensor.encoding.cell if tensor.encoding.quantized else None
        record.weights[name] = _SavedWeight(
            packed.source.shape, bounds_of(packed.region), tensor.shape, cell, parts, packed.slot
        )
    for name in plan.regions:
        dense, dtype = plan._dense(name)
        moves = [_move_of(single) for piece in dense.pieces for single in piece.one_by_one()]
        record.decodings[name] = _Decoding(dense.shape, DTYPE_CODES[dtype], moves)
    return record


def _move_of(piece: Piece) -> _Move:
    places = zip(piece.place, piece.axes, strict=True)
    index = tuple(run.start if axis is None else (run.start, run.stop) for run, axis in places)
    box = tuple((run.start, run.stop, run.step) for run in piece.box)
    axes = [axis for axis in piece.axes if axis is not None]
    return _Move(piece.sources[0].name, box, index, axes != sorted(axes))


def describing_ranges(
    record: RankRecord, stored: dict[str, StoredTensor], method: QuantizationMethod | None
) -> dict[_PartKey, tuple[File, int, int]]:
    """Return where the small parts lie whose bytes describe a packed weight, and which `restore` therefore needs."""
    if method is None:
        return {}
    ranges = {}
    for name, saved in record.weights.items():
        for part in saved.parts.keys() & method.read_parts:
            tensor = stored[saved.parts[part].tensor]
            length = tensor.nbytes if saved.slot is None else tensor.nbytes // tensor.shape[0]
            start = (saved.slot or 0) * length
            _require(length <= MOST_READ_BYTES and start < tensor.nbytes, f"{tensor.name} has another size")
            ranges[name, part] = tensor.file, tensor.offset + start, length
    return ranges


def restore(
    plan: Plan,
    record: RankRecord,
    stored: dict[str, StoredTensor],
    method: QuantizationMethod | None,
    contents: dict[_PartKey, bytes],
) -> None:
    """Fill an empty plan, so that it copies the `stored` tensors. `method` is None unless the shard is packed.

    `contents` has the bytes of the `describing_ranges`.

    The kernels trust a plan, so everything is checked against the tensors. A misfit raises one of Python's own errors.
    """
    for tensor in stored.values():
        plan._add(Copy(TensorInfo(tensor.name, tensor.dtype, tensor.shape), lazy(unchanged(tensor))))
    plan.regions.update((name, region_from(pairs)) for name, pairs in record.regions.items())
    if method is None:
        _require(plan.regions.keys() == stored.keys(), "its regions name other tensors")
    else:
        for name, weight in record.weights.items():
            plan._packed[name] = _packed(name, weight, stored, method, contents)
    for name, region in plan.regions.items():
        shape = (stored if method is None else record.decodings)[name].shape
        _require(_fits(region, shape), f"the region of {name} is not its tensor's")
        if method is not None:
            saved = record.decodings[name]
            pieces = [_piece(move, saved, region_shape(region), plan._packed[move.weight]) for move in saved.moves]
            filled = sum(volume(piece.box) for piece in pieces)
            _require(filled == math.prod(region_shape(region)), "its boxes do not fill their tensor")
            plan._decodings[name] = pad(LazyTensor(region_shape(region), pieces), shape), DTYPES[saved.dtype]


def _packed(
    name: str,
    saved: _SavedWeight,
    stored: dict[str, StoredTensor],
    method: QuantizationMethod,
    contents: dict[_PartKey, bytes],
) -> PackedWeight:
    region = region_from(saved.region)
    parts = {
        part: TensorInfo(saved_part.tensor, DTYPES[saved_part.source_dtype], saved_part.source_shape)
        for part, saved_part in saved.parts.items()
    }
    for part in parts.keys() & method.read_parts:
        parts[part] = ReadTensor.of(stored[parts[part].name], contents[name, part])
    encoding = encoding_of(name, parts, method) if saved.cell else unquantized(stored[parts["weight"].name].dtype)
    source = QuantizedTensor(name, saved.source_shape, encoding, parts)
    ends = (run.stop <= size for runs, size in zip(region, source.shape, strict=True) for run in runs)
    _require(all(ends) and _fits(region, saved.shape), f"the region of {name} is out of bounds")
    shapes = {"weight": saved.shape}
    if saved.cell:
        _require(encoding.quantized and len(saved.shape) == len(encoding.codes.axes), f"{name} has other axes")
        _require(not why_not_sliceable(encoding, source.shape, region), f"{name} cannot be cut so")
        encoding = sliced(encoding, region, saved.cell)
        _require(encoding.is_plain or saved.shape == region_shape(region), f"{name} is padded")
        _require(not encoding.flat or encoding.flat.shape == saved.shape, f"the quant_state of {name} is another's")
        shapes = slice_shapes(encoding, saved.shape, source.shape)
        _require(_have_all_values(shapes, encoding, saved.shape), f"{name} splits a block")

    tensors = {}
    for part, info in parts.items():
        tensor = stored[info.name]
        _require(saved.slot is None or saved.slot < tensor.shape[0], f"{tensor.name} has no slot {saved.slot}")
        shape = tensor.shape if saved.slot is None else tensor.shape[1:]
        tensors[part] = TensorInfo(tensor.name, tensor.dtype, shape)
    for field in encoding.fields:
        held = tensors[field.part]
        _require((held.shape, held.dtype) == (shapes[field.part], field.dtype), f"{held.name} does not fit {name}")
    like = QuantizedTensor(name, saved.shape, encoding, tensors)
    return PackedWeight(source, region, like, list(tensors.values()), saved.slot)


def _have_all_values(shapes: dict[str, Shape], encoding: Encoding, shape: Shape) -> bool:
    """Return whether parts of these shapes serve a whole weight. A part may leave out only an axis of length 1."""
    sizes = encoding.oriented(shape)
    count, rows, columns = encoding.matrices(*sizes[-2:])
    for field in encoding.fields:
        experts = sizes[0] if "e" in field.axes and len(sizes) > 2 else 1
        needed = count * experts * field.extent(ROWS, rows) * field.extent(COLUMNS, columns)
        if math.prod(shapes[field.part]) < needed:
            return False
    return True


def _piece(move: _Move, saved: _Decoding, shape: Shape, weight: PackedWeight) -> Piece:
    box = tuple(range(*axis) for axis in move.box)
    index = (*move.index, *[(None, None)] * (len(shape) - len(move.index)))
    place = tuple(
        range(size)[at : at + 1] if isinstance(at, int) else range(size)[slice(*at)]
        for size, at in zip(shape, index, strict=True)
    )
    order = list(range(len(box)))
    if move.transposed:
        order[-2:] = reversed(order[-2:])
    axes = tuple(None if isinstance(at, int) else order.pop(0) for at in index)
    lengths = [1 if axis is None else len(box[axis]) for axis in axes]
    _require(not order and lengths == list(map(len, place)), f"a box of {move.weight} does not fit its place")
    dtype = DTYPES[saved.dtype]
    encoding = weight.like.encoding
    kept = not encoding.quantized and encoding.codes.dtype == dtype
    _require(kept or (dtype.is_floating_point and dtype.itemsize > 1), f"{move.weight} cannot become {saved.dtype}")
    if all(box):
        located(box, weight.region)  # raises unless the box lies in the region
    return Piece((weight.source,), box, place, axes)


def _fits(region: Region, shape: tuple[int, ...]) -> bool:
    """Return whether a tensor of `shape` holds the region. Only the first axis may be padded."""
    held = region_shape(region)
    return len(held) == len(shape) and held[1:] == shape[1:] and held[:1] <= shape[:1]


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
