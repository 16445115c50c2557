"""What one rank will hold and read."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch

from shardload.boxes import Region, Shape, region_shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weights import Weight
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, lazy, pad
from shardload.core.memory import collector_paused
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError, as_flag, listing
from shardload.families.blocks import Block
from shardload.families.experts import Experts
from shardload.formats.encoding import Grids, unquantized
from shardload.sharding.layout import Layout, Position
from shardload.sharding.packed import PackedWeight, check_alike, packed_like, renamed, stack_of
from shardload.sharding.spec import ShardingSpec, cell_on
from shardload.sharding.stacking import check_stackable, projections, shard_stacks, stack_as_stored
from shardload.storage.header import TensorInfo

_MOST_SUGGESTIONS = 6


class LoadOptions(NamedTuple):
    """How a shard's tensors are delivered."""

    dtype: torch.dtype | None = None
    stack_experts: bool = False
    packed: bool = False
    regrid: bool = False

    def checked(self) -> "LoadOptions":
        """Return the same options as plain values. Raise for one of the wrong type."""
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise LayoutError(f"`dtype` must be a torch dtype, such as torch.bfloat16, not {self.dtype!r}.")
        return LoadOptions(self.dtype, *map(as_flag, self._fields[1:], self[1:]))


@dataclass(frozen=True)
class Plan:
    """What one rank will hold and read."""

    position: Position
    _options: LoadOptions = field(repr=False)
    _grids: Grids = field(repr=False)
    tensors: dict[str, TensorInfo] = field(default_factory=dict, repr=False)
    """Each has `.shape` and `.dtype`, so that callers can allocate first."""
    regions: dict[str, Region] = field(default_factory=dict, repr=False)
    """Per axis, a tuple of step-1 ranges. The dense tensor is their outer product, in order."""
    experts: dict[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    """For each `<experts>` module, the global expert id in each local slot."""
    replicated: tuple[str, ...] = field(default=(), repr=False)
    """The weights that are whole because no rule covers them."""
    _copies: list[Copy] = field(default_factory=list, repr=False)
    """What a load runs."""
    _dense: dict[str, tuple[LazyTensor, torch.dtype]] = field(default_factory=dict, repr=False)
    """For a packed shard, each tensor of the dense one."""
    _packed: dict[str, PackedWeight] = field(default_factory=dict, repr=False)

    @cached_property
    def bytes_resident(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def bytes_read(self) -> int:
        """From storage, with the default staging budget and no exchange."""
        return compile_copies(self._copies).bytes_read

    def _add_copy(self, dst: TensorInfo | QuantizedTensor, src: LazyTensor) -> None:
        self._copies.append(Copy(dst, src))
        for tensor in dst.parts.values() if isinstance(dst, QuantizedTensor) else [dst]:
            self.tensors[tensor.name] = tensor

    def _add_dense(self, name: str, src: LazyTensor, region: Region, dtype: torch.dtype) -> None:
        self.regions[name] = region
        if self._options.packed:
            self._dense[name] = src, dtype
        else:
            self._add_copy(TensorInfo(name, dtype, src.shape), src)


def plan_shard(
    ckpt: Checkpoint,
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
        options = LoadOptions(dtype, stack_experts, packed, regrid).checked()
        return plan_position(sharding_spec(ckpt, layout), layout.position(rank), options)


def check_layout(layout: object) -> Layout:
    if not isinstance(layout, Layout):
        raise LayoutError(f"`layout` must be a Layout, such as Layout(tp=2), not {layout!r}.")
    return layout


def check_job_size(checkpoint: Checkpoint | None, layout: Layout, ranks: int) -> None:
    if ranks % layout.world_size:
        others = suggest_layouts(checkpoint, layout, ranks) if checkpoint else ""
        raise LayoutError(
            f"{layout} needs {layout.world_size} ranks or a multiple, but this job has {ranks}. Run "
            f"`torchrun --nproc-per-node {layout.world_size}`. {others}".strip()
        )


def sharding_spec(checkpoint: Checkpoint, layout: Layout) -> ShardingSpec:
    """Refuses an impossible layout with the ones that would work."""
    if not isinstance(checkpoint, Checkpoint):
        raise CheckpointError(f"Planning needs an open Checkpoint: pass open_checkpoint({checkpoint!r}).")
    check_layout(layout)
    try:
        return ShardingSpec(checkpoint, layout)
    except LayoutError as error:
        if layout.expert_map is not None or layout.stage_layers is not None:
            raise
        raise LayoutError(f"{error} {suggest_layouts(checkpoint, layout, layout.world_size)}".strip()) from None


def suggest_layouts(checkpoint: Checkpoint, like: Layout, ranks: int) -> str:
    """A sentence that lists layouts of `ranks` ranks that suit the checkpoint, or nothing."""
    working = []
    for layout in _layouts_of(like, ranks, bool(checkpoint.expert_counts)):
        try:
            ShardingSpec(checkpoint, layout)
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


def plan_position(
    spec: ShardingSpec, position: Position, options: LoadOptions, blocks: Iterable[Block] | None = None
) -> Plan:
    """For the position's whole stage, or for some of its `blocks`."""
    if options.regrid and not options.packed:
        raise LayoutError(
            "regrid is for packed shards, and dense ones can be cut anywhere. Add packed, or leave it out."
        )
    checkpoint, layout = spec.checkpoint, spec.layout
    dtype, replicated = checkpoint._resolve_dtype(options.dtype), []
    plan = Plan(position, options._replace(dtype=dtype), spec.grids(options.regrid) if options.packed else {})
    for block in spec.stages[position.pp] if blocks is None else blocks:
        stacked: Collection[str] = ()
        if isinstance(block, Experts):
            plan.experts[block.name] = block.slots(layout, position)
            if options.stack_experts:
                _add_stacks(plan, checkpoint, block, layout, dtype)
                stacked = block.projection_names
        for weight, region in block.shares(layout, position):
            # Experts that are stored stacked stay so when they are packed.
            packed = options.packed and not (weight.name in stacked and weight.role.expert is not None)
            if weight.name in stacked and not packed:
                continue
            src, delivered = lazy(weight, region), checkpoint._delivered_dtype(weight, dtype)
            src = pad(src, block.padded_shape(weight, layout, position))
            if weight.name not in stacked:
                plan._add_dense(weight.name, src, region, delivered)
            if packed:
                tensor = _packed_slice(plan, weight, region, src.shape, delivered)
                plan._packed[weight.name] = PackedWeight(weight, region, tensor)
                plan._add_copy(tensor if weight.encoding.quantized else tensor.parts["weight"], src)
        replicated += [weight.name for weight in block.uncovered() if weight.name in plan.regions]
    return replace(plan, replicated=tuple(replicated))


def _add_stacks(plan: Plan, checkpoint: Checkpoint, experts: Experts, layout: Layout, dtype: torch.dtype) -> None:
    check_stackable(experts)
    slots, cut = plan.experts[experts.name], experts.cut(min(experts.widths), layout, plan.position)
    for name, (src, region) in shard_stacks(experts, slots, cut).items():
        plan._add_dense(name, src, region, dtype)
    for weights in projections(experts) if plan._options.packed and None not in experts.mlps else ():
        check_alike(experts.name, weights)
        first = weights[0]
        region, module = experts.mlps[0].region_for(first, cut), f"{experts.name}.{first.role.module}_proj"
        one = _packed_slice(plan, first, region, region_shape(region), checkpoint._delivered_dtype(first, dtype))
        one = renamed(one, module, first.role.leaf)
        all_slots = stack_of(one, len(slots))
        src = stack_as_stored(weights, slots).region(((range(len(slots)),), *region))
        plan._add_copy(all_slots if first.encoding.quantized else all_slots.parts["weight"], src)
        for slot, expert in enumerate(slots):
            plan._packed[weights[expert].name] = PackedWeight(weights[expert], region, one, slot)


def _packed_slice(plan: Plan, weight: Weight, region: Region, shape: Shape, dtype: torch.dtype) -> QuantizedTensor:
    if weight.encoding.quantized:
        return packed_like(weight, region, cell_on(plan._grids, weight.encoding), shape)
    return QuantizedTensor(weight.name, shape, unquantized(dtype), {"weight": TensorInfo(weight.name, dtype, shape)})
