"""What a snapshot stores besides its tensors. docs/snapshots.md describes it, and old versions must stay readable."""

import math
from typing import Annotated, Any

import msgspec
import torch

from shardload.boxes import Region, located, region_shape, whole
from shardload.catalog.weights import Weight, stored_as_weight
from shardload.families.names import role_of
from shardload.formats.encoding import unquantized
from shardload.formats.method import QuantizationMethod
from shardload.formats.parts import encoding_of
from shardload.planning.deliveries import Delivery, Move
from shardload.planning.packed import Held
from shardload.planning.parts import cut_packed
from shardload.planning.plan import Plan
from shardload.storage.files import File
from shardload.storage.header import DTYPE_CODES, DTYPES, StoredTensor

VERSION = 1

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Step = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
_Shape = tuple[_Size, ...]
_Region = tuple[tuple[tuple[_Size, _Size], ...], ...]


class RankEntry(msgspec.Struct):
    position: tuple[int, int, int, int]
    file: str
    size: int
    sha256: str
    header_sha256: str
    record: str
    record_sha256: str


class Manifest(msgspec.Struct):
    version: int
    source: str
    layout: dict[str, Any]
    dtype: str
    stack_experts: bool
    packed: bool
    regrid: bool
    grids: list[tuple[tuple[_Step, _Step], tuple[_Step, _Step]]]
    source_config: dict[str, Any]
    source_modelopt_config: dict[str, Any]
    ranks: list[RankEntry]
    sha256: str = ""
    """Of all the above."""


class _Part(msgspec.Struct, array_like=True):
    tensor: str
    source_dtype: str
    source_shape: _Shape


class _Weight(msgspec.Struct):
    """Its encoding is not stored: the source's config and parts give it again."""

    source_shape: _Shape
    region: _Region
    shape: _Shape
    cell: tuple[_Step, _Step] | None
    parts: dict[str, _Part]
    slot: _Size | None


class _Move(msgspec.Struct, array_like=True):
    weight: str
    box: tuple[tuple[_Size, _Size, _Step], ...]
    index: tuple[int | tuple[int | None, int | None], ...]  # msgspec 0.23 crashes on a bounded int in this union
    transposed: bool


class _Decoding(msgspec.Struct):
    shape: _Shape
    dtype: str
    moves: list[_Move]


class Record(msgspec.Struct):
    """One rank's part of the manifest."""

    experts: dict[str, tuple[int, ...]]
    replicated: tuple[str, ...]
    regions: dict[str, _Region]
    weights: dict[str, _Weight] = {}
    decodings: dict[str, _Decoding] = {}


def record_of(plan: Plan) -> Record:
    record = Record(dict(plan.experts), plan.replicated, {name: _pairs(each) for name, each in plan.regions.items()})
    for name, held in plan._held.items():
        stored = held.source.parts
        parts = {
            part: _Part(tensor, DTYPE_CODES[stored[part].dtype], stored[part].shape)
            for part, tensor in held.tensors.items()
            if part in stored
        }
        cell = held.encoding.cell if held.encoding.quantized else None
        record.weights[name] = _Weight(held.source.shape, _pairs(held.region), held.shape, cell, parts, held.slot)
    for name, dense in plan._dense.items() if plan._form.packed else ():
        moves = [
            _Move(
                move.weight.name,
                tuple((each.start, each.stop, each.step) for each in move.box),
                tuple(each if isinstance(each, int) else (each.start, each.stop) for each in move.index),
                move.transposed,
            )
            for move in dense.moves
        ]
        record.decodings[name] = _Decoding(dense.shape, DTYPE_CODES[dense.dtype], moves)
    return record


def restore(
    record: Record, stored: dict[str, StoredTensor], method: QuantizationMethod | None
) -> tuple[dict[str, Delivery], dict[str, Delivery], dict[str, Held]]:
    """A plan's tensors, dense deliveries and held weights. `method` is None unless the shard is packed.

    The kernels trust a plan, so all is held against the tensors. A misfit raises one of Python's own errors.
    """
    tensors = {}
    for name, each in stored.items():
        move = Move(stored_as_weight(each, role_of(name)), tuple(map(range, each.shape)))
        tensors[name] = Delivery(each.shape, each.dtype, whole(each.shape), (move,))
    regions = {name: _region(each) for name, each in record.regions.items()}
    if method is None:
        _require(regions.keys() == stored.keys(), "its regions name other tensors")
        dense = {name: Delivery(stored[name].shape, stored[name].dtype, each, ()) for name, each in regions.items()}
        held = {}
    else:
        held = {name: _held(name, each, stored, method) for name, each in record.weights.items()}
        dense = {name: _dense(record.decodings[name], each, held) for name, each in regions.items()}
    for name, delivery in dense.items():
        _require(_fits(delivery.region, delivery.shape), f"the region of {name} is not its tensor's")
    return tensors, dense, held


def _held(name: str, saved: _Weight, stored: dict[str, StoredTensor], method: QuantizationMethod) -> Held:
    region, names, nowhere = (
        _region(saved.region),
        {part: each.tensor for part, each in saved.parts.items()},
        File("", "", 0),
    )
    parts = {
        part: StoredTensor(each.tensor, DTYPES[each.source_dtype], each.source_shape, nowhere, 0, 0)
        for part, each in saved.parts.items()
    }
    encoding = encoding_of(name, parts, method) if saved.cell else unquantized(stored[names["weight"]].dtype)
    source = Weight(name, saved.source_shape, encoding, parts, role_of(name))
    ends = (run.stop <= size for runs, size in zip(region, source.shape, strict=True) for run in runs)
    _require(all(ends) and _fits(region, saved.shape), f"the region of {name} is out of bounds")
    expected = {"weight": (saved.shape, encoding.codes.dtype)}
    if saved.cell:
        _require(encoding.quantized and len(saved.shape) == len(encoding.codes.axes), f"{name} has other axes")
        _require(math.prod(saved.shape) <= 8 * stored[names[encoding.codes.part]].nbytes, f"{name} is too large")
        packed = cut_packed(source, region, saved.cell, saved.shape)
        encoding, cuts = packed.encoding, [(field.part, packed.parts[field.part]) for field in encoding.fields]
        _require(all(math.prod(cut.shape) == math.prod(cut.matrices) for _, cut in cuts), f"{name} splits a block")
        expected = {part: (cut.shape, cut.dtype) for part, cut in cuts}
    for part, facts in expected.items():
        tensor = stored[names[part]]
        _require(saved.slot is None or saved.slot < tensor.shape[0], f"{tensor.name} has no slot {saved.slot}")
        _require((tensor.shape[saved.slot is not None :], tensor.dtype) == facts, f"{tensor.name} does not fit {name}")
    return Held(source, encoding, region, saved.shape, names, saved.slot)


def _dense(saved: _Decoding, region: Region, held: dict[str, Held]) -> Delivery:
    result, moves = torch.empty(saved.shape, device="meta"), []
    for each in saved.moves:
        source, box = held[each.weight], tuple(range(*axis) for axis in each.box)
        index = tuple(part if isinstance(part, int) else slice(*part) for part in each.index)
        into = result[index].mT if each.transposed else result[index]
        _require(into.shape == tuple(map(len, box)), f"a box of {each.weight} does not fit its place")
        floats = DTYPES[saved.dtype].is_floating_point and DTYPES[saved.dtype].itemsize > 1
        kept = not source.encoding.quantized and source.encoding.codes.dtype == DTYPES[saved.dtype]
        _require(floats or kept, f"{each.weight} cannot become {saved.dtype}")
        if all(box):
            located(box, source.region)
        moves.append(Move(source.source, box, index, each.transposed))
    filled = sum(math.prod(map(len, move.box)) for move in moves)
    _require(filled == math.prod(region_shape(region)), "its boxes do not fill their tensor")
    return Delivery(saved.shape, DTYPES[saved.dtype], region, tuple(moves))


def _fits(region: Region, shape: tuple[int, ...]) -> bool:
    """Only the first axis may be padded."""
    held = region_shape(region)
    return len(held) == len(shape) and held[1:] == shape[1:] and held[:1] <= shape[:1]


def _pairs(region: Region) -> _Region:
    return tuple(tuple((run.start, run.stop) for run in runs) for runs in region)


def _region(pairs: _Region) -> Region:
    return tuple(tuple(range(*run) for run in runs) for runs in pairs)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
