"""`stack_experts`: one (slots, out, in) tensor for gate and up and one for down, however they were stored."""

import torch

from shardload.boxes import Region, joined, region_shape, runs_of
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.families.blocks import MLP, is_projection
from shardload.families.experts import Experts
from shardload.families.table import OUT_IN
from shardload.planning.deliveries import Delivery, Move
from shardload.planning.layout import Layout, Position


def stacked_experts(experts: Experts, layout: Layout, position: Position, dtype: torch.dtype) -> dict[str, Delivery]:
    hidden = _common_hidden_size(experts)
    (width,) = experts.widths
    slots, cut = experts.slots(layout, position), experts.cut(width, layout, position)
    sample = [each for each in next(iter(experts.mlps.values())).weights if is_projection(each)]
    gated = any(weight.role.module in ("gate", "gate_up") for weight in sample)

    def name_of(weight: Weight) -> str:
        projection = "down" if weight.role.module == "down" else "gate_up" if gated else "up"
        return f"{experts.name}.{projection}_proj{'_bias' if weight.role.leaf == 'bias' else ''}"

    def region_of(weight: Weight) -> Region:
        inner = joined((cut, range(width + cut.start, width + cut.stop))) if gated else (cut,)
        axes = ((range(hidden),), (cut,)) if weight.role.module == "down" else (inner, (range(hidden),))
        return (runs_of(slots), *(axes[:1] if weight.role.leaf == "bias" else axes))

    moves: dict[str, list[Move]] = {name_of(weight): [] for weight in sample}
    for slot, expert in enumerate(slots):
        mlp = experts.mlps.get(expert) or experts.mlps[None]
        for weight in filter(is_projection, mlp.weights):
            moves[name_of(weight)] += _moves(mlp, weight, expert, slot, cut, gated)
    regions = {name_of(weight): region_of(weight) for weight in sample}
    return {name: Delivery(region_shape(each), dtype, each, tuple(moves[name])) for name, each in regions.items()}


def _moves(mlp: MLP, weight: Weight, expert: int, slot: int, cut: range, gated: bool) -> list[Move]:
    module, axis = weight.role.module, mlp.width_axis(weight)
    first, second = slice(0, len(cut)), slice(len(cut), 2 * len(cut))
    sources = mlp.halves(cut) if module == "gate_up" else (cut,)
    places = {"gate": [first], "up": [second if gated else first], "gate_up": [first, second]}
    box = [range(size) for size in weight.shape]
    where: int | slice = slot
    if weight.role.expert is None:
        box[0], where = range(expert, expert + 1), slice(slot, slot + 1)
    transposed = mlp.stacking != OUT_IN and weight.role.leaf == "weight"
    moves = []
    for source, place in zip(sources, places.get(module, [slice(None)]), strict=True):
        if axis is not None:
            box[axis] = source
        moves.append(Move(weight, tuple(box), (where, place), transposed))
    return moves


def _common_hidden_size(experts: Experts) -> int:
    """Refuses experts that would leave any element of a stack unfilled, or fill it twice."""
    mlps = experts.mlps
    if len(mlps) != (1 if None in mlps else experts.count):
        raise _unstackable(experts, "they are not all made of gate, up and down projections, stored one way")
    if len(experts.widths) > 1:
        raise _unstackable(experts, f"their widths differ: {sorted(experts.widths)}")
    sizes = set()
    for mlp in mlps.values():
        members = list(filter(is_projection, mlp.weights))
        for leaf in ("weight", "bias"):
            inner = sorted(
                each.role.module for each in members if each.role.leaf == leaf and each.role.module != "down"
            )
            gated = any(each.role.module in ("gate", "gate_up") for each in members)
            if inner and inner not in ([["gate", "up"], ["gate_up"]] if gated else [["up"]]):
                raise _unstackable(experts, f"{mlp.name} has a {leaf} for {' and '.join(inner)} alone")
        for weight in members:
            axis = mlp.width_axis(weight)
            if axis is None or weight.role.leaf == "weight":
                sizes.add(weight.shape[-2 if axis == -1 and len(weight.shape) > 1 else -1])
    if len(sizes) != 1:
        raise _unstackable(experts, f"their hidden sizes differ: {sorted(sizes)}")
    return sizes.pop()


def _unstackable(experts: Experts, reason: str) -> LayoutError:
    return LayoutError(f"The experts of {experts.name} cannot be stacked: {reason}. Leave out stack_experts.")
