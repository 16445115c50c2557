"""What one rank will hold and read."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch

from shardload.boxes import Region
from shardload.catalog.catalog import Catalog
from shardload.collector import collector_paused
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.families.blocks import Block
from shardload.families.experts import Experts
from shardload.formats.encoding import Grids
from shardload.planning.deliveries import Delivery, deliver
from shardload.planning.layout import Layout, Position
from shardload.planning.packed import Held, Packer, PartDelivery
from shardload.planning.schedule import Request, schedule
from shardload.planning.spec import ShardingSpec
from shardload.planning.stacking import stacked_experts

_MOST_SUGGESTIONS = 6


class Form(NamedTuple):
    """How a shard's tensors are delivered."""

    dtype: torch.dtype | None = None
    stack_experts: bool = False
    packed: bool = False
    regrid: bool = False


@dataclass(frozen=True)
class Plan:
    position: Position
    tensors: Mapping[str, Delivery | PartDelivery] = field(repr=False)
    """Each has `.shape` and `.dtype`, so that callers can allocate first."""
    experts: Mapping[str, tuple[int, ...]] = field(repr=False)
    """For each `<experts>` module, the global expert id in each local slot."""
    replicated: tuple[str, ...] = field(repr=False)
    """The weights that are whole because no rule covers them."""
    _form: Form = field(repr=False)
    _dense: Mapping[str, Delivery] = field(repr=False)
    _held: Mapping[str, Held] = field(repr=False)
    _grids: Grids = field(repr=False)

    @cached_property
    def regions(self) -> Mapping[str, Region]:
        """Per axis, a tuple of step-1 ranges. The dense tensor is their outer product, in order."""
        return {name: tensor.region for name, tensor in self._dense.items()}

    @cached_property
    def bytes_resident(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def bytes_read(self) -> int:
        """From storage, with the default staging budget and no exchange."""
        moves = (move for tensor in self.tensors.values() for move in tensor.moves)
        requests = [Request(move.weight, move.box, not move.transposed) for move in moves]
        return sum(batch.nbytes for batch in schedule(requests))


def plan_shard(
    ckpt: Catalog,
    layout: Layout,
    rank: int | Position,
    *,
    dtype: torch.dtype | None = None,
    stack_experts: bool = False,
    packed: bool = False,
    regrid: bool = False,
) -> Plan:
    """Plan any rank's shard of an open checkpoint, with no I/O and no process group."""
    with collector_paused():
        return plan_position(
            sharding_spec(ckpt, layout), layout.position(rank), Form(dtype, stack_experts, packed, regrid)
        )


def check_layout(layout: object) -> Layout:
    if not isinstance(layout, Layout):
        raise LayoutError(f"`layout` must be a Layout, such as Layout(tp=2), not {layout!r}.")
    return layout


def check_job_size(catalog: Catalog | None, layout: Layout, ranks: int) -> None:
    if ranks % layout.world_size:
        others = suggest_layouts(catalog, layout, ranks) if catalog else ""
        raise LayoutError(
            f"{layout} needs {layout.world_size} ranks or a multiple, but this job has {ranks}. Run "
            f"`torchrun --nproc-per-node {layout.world_size}`. {others}".strip()
        )


def sharding_spec(catalog: Catalog, layout: Layout) -> ShardingSpec:
    """Refuses an impossible layout with the ones that would work."""
    if not isinstance(catalog, Catalog):
        raise CheckpointError(f"Planning needs an open Checkpoint: pass open_checkpoint({catalog!r}).")
    check_layout(layout)
    try:
        return ShardingSpec(catalog, layout)
    except LayoutError as error:
        if layout.expert_map is not None or layout.stage_layers is not None:
            raise
        raise LayoutError(f"{error} {suggest_layouts(catalog, layout, layout.world_size)}".strip()) from None


def suggest_layouts(catalog: Catalog, like: Layout, ranks: int) -> str:
    """A sentence that lists layouts of `ranks` ranks that suit the checkpoint, or nothing."""
    working = []
    for layout in _layouts_of(like, ranks, bool(catalog.expert_counts)):
        try:
            ShardingSpec(catalog, layout)
        except LayoutError:
            continue
        working.append(" ".join(f"{axis}={size}" for axis in ("tp", "ep", "pp") if (size := getattr(layout, axis)) > 1))
        if len(working) == _MOST_SUGGESTIONS:
            break
    quoted = listing(f"[{each}]" for each in working)
    return f"Layouts of {ranks} ranks that work: {quoted}." if working and ranks > 1 else ""


def _layouts_of(like: Layout, ranks: int, has_experts: bool) -> Iterator[Layout]:
    divisors = [size for size in range(1, min(ranks, 4096) + 1) if ranks % size == 0]
    for pp, tp in product(divisors, reversed(divisors)):
        for ep in dict.fromkeys((ranks // pp, 1) if has_experts else (1,)):
            layout = Layout(tp=tp, ep=ep, pp=pp, align=like.align, rules=like.rules)
            if layout.world_size == ranks:
                yield layout


def plan_position(spec: ShardingSpec, position: Position, form: Form, blocks: Iterable[Block] | None = None) -> Plan:
    """For the position's whole stage, or for some of its `blocks`."""
    if form.regrid and not form.packed:
        raise LayoutError(
            "regrid is for packed shards, and dense ones can be cut anywhere. Add packed, or leave it out."
        )
    catalog, layout = spec.catalog, spec.layout
    dtype, grids = catalog.resolve_dtype(form.dtype), spec.grids(form.regrid) if form.packed else {}
    packer = Packer(catalog, dtype, grids)
    dense: dict[str, Delivery] = {}
    experts: dict[str, tuple[int, ...]] = {}
    replicated: list[str] = []
    for block in spec.stages[position.pp] if blocks is None else blocks:
        stacked: Collection[str] = ()
        parts_stacked = False
        if isinstance(block, Experts):
            experts[block.name] = block.slots(layout, position)
            if form.stack_experts:
                dense.update(stacked_experts(block, layout, position, dtype))
                stacked, parts_stacked = block.projection_names, form.packed and None not in block.mlps
            if parts_stacked:
                packer.add_stacks(block, layout, position)
        for weight, region in block.shares(layout, position):
            padded = block.padded_shape(weight, layout, position)
            if weight.name not in stacked:
                dense[weight.name] = deliver(weight, region, catalog.delivered_dtype(weight, dtype), padded)
            if form.packed and not (parts_stacked and weight.name in stacked):
                packer.add(weight, region, padded)
        replicated += (weight.name for weight in block.uncovered() if weight.name in dense)
    tensors = packer.tensors if form.packed else dense
    return Plan(position, tensors, experts, tuple(replicated), form._replace(dtype=dtype), dense, packer.held, grids)
