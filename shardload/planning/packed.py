"""`packed`: a rank's weights as the stored tensors of their own format."""

import math
from collections.abc import Iterator

import msgspec
import torch

from shardload.boxes import Region, Shape, region_boxes
from shardload.catalog.catalog import Catalog
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.families.blocks import MLP, is_projection
from shardload.families.experts import Experts
from shardload.formats.encoding import Encoding, Grids, densely_packed, unquantized
from shardload.planning.deliveries import Delivery, Move, deliver
from shardload.planning.grids import cell_on
from shardload.planning.layout import Layout, Position
from shardload.planning.parts import Packed, cut_packed


class PartDelivery(msgspec.Struct, frozen=True, gc=False):
    """One part of a packed weight, or the same part of each slot's expert."""

    shape: Shape
    dtype: torch.dtype
    part: str
    weights: tuple[Packed, ...]
    stacked: bool = False

    @property
    def moves(self) -> list[Move]:
        return [move for weight in self.weights for move in weight.parts[self.part].moves]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"Delivery(shape={self.shape}, dtype={self.dtype})"


class Held(msgspec.Struct, frozen=True, gc=False):
    """How to find a region of a weight among a packed shard's tensors."""

    source: Weight
    encoding: Encoding
    region: Region
    shape: Shape
    tensors: dict[str, str]
    """The name of each part."""
    slot: int | None = None


class Packer:
    """Gathers one rank's packed tensors."""

    def __init__(self, catalog: Catalog, dtype: torch.dtype, grids: Grids) -> None:
        self._catalog, self._dtype, self._grids = catalog, dtype, grids
        self.tensors: dict[str, Delivery | PartDelivery] = {}
        self.held: dict[str, Held] = {}

    def add(self, weight: Weight, region: Region, padded_shape: Shape | None = None) -> None:
        if not weight.encoding.quantized:
            dtype = self._catalog.delivered_dtype(weight, self._dtype)
            self.tensors[weight.name] = dense = deliver(weight, region, dtype, padded_shape)
            self.held[weight.name] = Held(weight, unquantized(dtype), region, dense.shape, {"weight": weight.name})
            return
        packed = cut_packed(weight, region, cell_on(self._grids, weight.encoding), padded_shape)
        for part, cut in packed.parts.items():
            self.tensors[cut.name] = PartDelivery(cut.shape, cut.dtype, part, (packed,))
        names = {part: cut.name for part, cut in packed.parts.items()}
        self.held[weight.name] = Held(weight, packed.encoding, region, packed.shape, names)

    def add_stacks(self, experts: Experts, layout: Layout, position: Position) -> None:
        """Experts that are stored one by one, as a stack for each part of each projection."""
        (width,) = experts.widths
        slots, cut = experts.slots(layout, position), experts.cut(width, layout, position)
        for module, members in _like_projections(experts):
            region = experts.mlps[0].region_for(members[0], cut)
            if members[0].encoding.quantized:
                self._add_packed_stack(module, members, slots, region)
            else:
                self._add_dense_stack(f"{module}.{members[0].role.leaf}", members, slots, region)

    def _add_packed_stack(self, module: str, members: list[Weight], slots: tuple[int, ...], region: Region) -> None:
        cell = cell_on(self._grids, members[0].encoding)
        sample, *packed = (cut_packed(members[expert], region, cell) for expert in (0, *slots))
        names = {part: f"{module}.{part}" for part in sample.parts}
        for part, cut in sample.parts.items():
            self.tensors[names[part]] = PartDelivery((len(slots), *cut.shape), cut.dtype, part, tuple(packed), True)
        for slot, each in enumerate(packed):
            self.held[each.source.name] = Held(each.source, each.encoding, region, each.shape, names, slot)

    def _add_dense_stack(self, name: str, members: list[Weight], slots: tuple[int, ...], region: Region) -> None:
        dtype = self._catalog.delivered_dtype(members[0], self._dtype)
        shape, moves = deliver(members[0], region, dtype).shape, []
        for slot, expert in enumerate(slots):
            weight = members[expert]
            moves += [Move(weight, box, (slot, *index)) for box, index in region_boxes(region)]
            self.held[weight.name] = Held(weight, unquantized(dtype), region, shape, {"weight": name}, slot)
        self.tensors[name] = Delivery((len(slots), *shape), dtype, ((range(len(slots)),), *region), tuple(moves))


def _like_projections(experts: Experts) -> Iterator[tuple[str, list[Weight]]]:
    """Each projection's name, with its weight or bias from every expert. All ranks check all experts."""
    by_expert = [_projections(experts.mlps[expert]) for expert in range(experts.count)]
    for key, first in by_expert[0].items():
        members = [each.get(key) or next(iter(each.values())) for each in by_expert]
        for other in members:
            if _storage(other) != _storage(first):
                raise LayoutError(
                    f"The experts of {experts.name} cannot be stacked and stay packed: {_described(first)}, but "
                    f"{_described(other)}. Leave out stack_experts, or packed."
                )
        yield f"{experts.name}.{key[0]}_proj", members


def _projections(mlp: MLP) -> dict[tuple[str, str], Weight]:
    return {(each.role.module, each.role.leaf): each for each in mlp.weights if is_projection(each)}


def _storage(weight: Weight) -> object:
    encoding = weight.encoding
    if not encoding.quantized:
        return weight.role.module, weight.shape
    return weight.role.module, densely_packed(encoding), weight.parts.keys() - {"weight_shape"}


def _described(weight: Weight) -> str:
    return f"{weight.name} is {weight.format} ({', '.join(weight.parts)})"
