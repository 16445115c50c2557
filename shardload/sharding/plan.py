"""What one rank will hold and read."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch

from shardload.allow import Allow, allowing
from shardload.boxes import Region, Shape, region_shape
from shardload.checkpoint.checkpoint import Checkpoint, check_whole, delivered_dtype, resolve_dtype
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, lazy, pad
from shardload.core.memory import collector_paused
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError, as_flag, listing
from shardload.formats.encoding import Grids, unquantized
from shardload.sharding.blocks import Block
from shardload.sharding.experts import Experts
from shardload.sharding.layout import Layout, Position
from shardload.sharding.packed import PackedWeight, check_alike, packed_like, parts_like, stack_of
from shardload.sharding.spec import ShardingSpec, cell_on
from shardload.sharding.stacking import check_stackable, shard_stacks, stack_as_stored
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
        return LoadOptions(
            self.dtype,
            as_flag("stack_experts", self.stack_experts),
            as_flag("packed", self.packed),
            as_flag("regrid", self.regrid),
        )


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
    _packed: dict[str, PackedWeight] = field(default_factory=dict, repr=False)
    _decodings: dict[str, tuple[LazyTensor, torch.dtype]] = field(default_factory=dict, repr=False)
    """What `decode` gives, where that is not simply one of the packed weights."""

    @cached_property
    def bytes_resident(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def bytes_read(self) -> int:
        """The bytes that a load reads from storage, with the default staging budget and no exchange."""
        return compile_copies(self._copies).bytes_read

    def _dense(self, name: str) -> tuple[LazyTensor, torch.dtype]:
        """Return the values and the dtype that a dense shard has under one of a packed shard's `regions`."""
        if name in self._decodings:
            return self._decodings[name]
        weight = self._packed[name]
        like = weight.like
        assert self._options.dtype is not None
        dtype = self._options.dtype if like.encoding.quantized else like.encoding.codes.dtype
        return pad(lazy(weight.source, weight.region), like.shape), dtype

    def _add(self, copy: Copy) -> None:
        self._copies.append(copy)
        self.tensors.update((tensor.name, tensor) for tensor in copy.tensors)


class PlanContents(NamedTuple):
    """What the rest of the package needs of a plan, beyond its public members."""

    options: LoadOptions
    copies: list[Copy]
    """What a load runs."""
    packed: dict[str, PackedWeight]
    """For each weight of a packed shard, the tensors that hold it."""


def contents_of(plan: Plan) -> PlanContents:
    return PlanContents(plan._options, plan._copies, plan._packed)


def plan_shard(
    ckpt: Checkpoint,
    layout: Layout,
    rank: int | Position,
    *,
    dtype: torch.dtype | None = None,
    stack_experts: bool = False,
    packed: bool = False,
    regrid: bool = False,
    allow: Allow = (),
) -> Plan:
    """Plan any rank's shard of an open checkpoint, with no I/O and no process group."""
    with collector_paused(), allowing(allow):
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
    """Return how a layout cuts the checkpoint. If the counts do not suit it, the error suggests other layouts."""
    if not isinstance(checkpoint, Checkpoint):
        raise CheckpointError(f"Planning needs an open Checkpoint: pass open_checkpoint({checkpoint!r}).")
    check_layout(layout)
    check_whole(checkpoint)
    try:
        return ShardingSpec(checkpoint, layout)
    except LayoutError as error:
        if layout.expert_map is not None or layout.stage_layers is not None:
            raise
        raise LayoutError(f"{error} {suggest_layouts(checkpoint, layout, layout.world_size)}".strip()) from None


def suggest_layouts(checkpoint: Checkpoint, like: Layout, ranks: int) -> str:
    """Return a sentence that lists layouts of `ranks` ranks that suit the checkpoint, or nothing."""
    working = []
    for layout in _layouts_of(like, ranks, bool(checkpoint.expert_counts)):
        try:
            ShardingSpec(checkpoint, layout)
        except LayoutError:
            continue
        sizes = {"tp": layout.tp, "ep": layout.ep, "pp": layout.pp}
        working.append(" ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1))
        if len(working) == _MOST_SUGGESTIONS:
            break
    quoted = listing(f"[{suggestion}]" for suggestion in working)
    return f"Layouts of {ranks} ranks that work: {quoted}." if working and ranks > 1 else ""


def _layouts_of(like: Layout, ranks: int, has_experts: bool) -> Iterator[Layout]:
    divisors = [size for size in range(1, min(ranks, 4096) + 1) if ranks % size == 0]
    for pp, tp in product(divisors, reversed(divisors)):
        largest_ep = ranks // pp if has_experts else 1
        for ep in dict.fromkeys((largest_ep, 1)):
            layout = Layout(tp=tp, ep=ep, pp=pp, align=like.align, rules=like.rules, cut_all=like.cut_all)
            if layout.world_size == ranks:
                yield layout


def plan_position(
    spec: ShardingSpec, position: Position, options: LoadOptions, blocks: Iterable[Block] | None = None
) -> Plan:
    """Plan the position's whole stage, or some of its `blocks`."""
    if options.regrid and not options.packed:
        raise LayoutError(
            "regrid is for packed shards, and dense ones can be cut anywhere. Add packed, or leave it out."
        )
    checkpoint, layout = spec.checkpoint, spec.layout
    options = options._replace(dtype=resolve_dtype(checkpoint, options.dtype))
    grids = spec.grids(options.regrid) if options.packed else {}
    plan = Plan(position, options, grids)
    planner = _Planner(checkpoint, layout, plan)
    if blocks is None:
        blocks = spec.stages[position.pp]
    replicated: list[str] = []
    for block in blocks:
        planner.add(block)
        replicated += [weight.name for weight in block.uncovered() if weight.name in plan.regions]
    return replace(plan, replicated=tuple(replicated))


class _SharedCopy(NamedTuple):
    """The copy of one weight, and the lists through which like weights join it."""

    like: QuantizedTensor
    more_sources: list[Weight]
    more_tensors: list[TensorInfo]


class _Planner:
    """Fills a plan, block by block. Like weights with the same region share one copy."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout, plan: Plan) -> None:
        self._checkpoint = checkpoint
        self._layout = layout
        self.plan = plan
        self._dtype = resolve_dtype(checkpoint, plan._options.dtype)
        self._shared: dict[Hashable, _SharedCopy] = {}

    def add(self, block: Block) -> None:
        plan, packed = self.plan, self.plan._options.packed
        stacked: Collection[str] = ()
        if isinstance(block, Experts):
            plan.experts[block.name] = block.slots(self._layout, plan.position)
            if plan._options.stack_experts:
                self._add_stacks(block)
                stacked = block.projection_names
        for weight, region in block.shares(self._layout, plan.position):
            if weight.name not in stacked:
                plan.regions[weight.name] = region
            # Experts that are stored stacked stay so when they are packed.
            if weight.name not in stacked or (packed and weight.role.expert is None):
                self._add_weight(weight, region, block.padded_shape(weight, self._layout, plan.position))

    def _add_weight(self, weight: Weight, region: Region, padded: Shape | None) -> None:
        plan = self.plan
        dtype = delivered_dtype(self._checkpoint, weight, self._dtype)
        stays_packed = plan._options.packed and weight.encoding.quantized
        key = (weight.signature, region, dtype, padded)
        shared = self._shared.get(key)
        if shared is None:
            src = pad(lazy(weight, region), padded)
            like = self._slice(weight, region, src.shape, dtype)
            shared = self._shared[key] = _SharedCopy(like, [], [])
            dst = like if stays_packed else like.parts["weight"]
            plan._add(Copy(dst, src, shared.more_sources, shared.more_tensors))
            tensors = list(like.parts.values())
        else:
            like, more_sources, more_tensors = shared
            tensors = parts_like(like, weight) if stays_packed else [TensorInfo(weight.name, dtype, like.shape)]
            more_sources.append(weight)
            more_tensors += tensors
            for tensor in tensors:
                plan.tensors[tensor.name] = tensor
        if plan._options.packed:
            plan._packed[weight.name] = PackedWeight(weight, region, like, tensors)

    def _add_stacks(self, experts: Experts) -> None:
        check_stackable(experts)
        plan = self.plan
        cut = experts.cut(min(experts.widths), self._layout, plan.position)
        slots = plan.experts[experts.name]
        for name, (src, region) in shard_stacks(experts, slots, cut).items():
            plan.regions[name] = region
            if plan._options.packed:
                plan._decodings[name] = src, self._dtype
            else:
                plan._add(Copy(TensorInfo(name, self._dtype, src.shape), src))
        if plan._options.packed and None not in experts.mlps:
            for weights in experts.projections:
                self._add_packed_stack(experts, weights, cut)

    def _add_packed_stack(self, experts: Experts, weights: list[Weight], cut: range) -> None:
        """Stack the stored parts of one projection. `weights` has that projection of every expert."""
        check_alike(experts.name, weights)
        plan = self.plan
        slots = plan.experts[experts.name]
        first = weights[0]
        region = experts.mlps[0].region_for(first, cut)
        dtype = delivered_dtype(self._checkpoint, first, self._dtype)
        like = self._slice(first, region, region_shape(region), dtype)
        stack = stack_of(like, len(slots), f"{experts.name}.{first.role.module}_proj", first.role.leaf)
        every_slot = (range(len(slots)),)
        src = stack_as_stored(weights, slots).region((every_slot, *region))
        plan._add(Copy(stack if first.encoding.quantized else stack.parts["weight"], src))
        tensors = list(stack.parts.values())
        for slot, expert in enumerate(slots):
            plan._packed[weights[expert].name] = PackedWeight(weights[expert], region, like, tensors, slot)

    def _slice(self, weight: Weight, region: Region, shape: Shape, dtype: torch.dtype) -> QuantizedTensor:
        """Describe the tensors that hold a region of a weight."""
        if self.plan._options.packed and weight.encoding.quantized:
            return packed_like(weight, region, cell_on(self.plan._grids, weight.encoding), shape)
        return QuantizedTensor(
            weight.name, shape, unquantized(dtype), {"weight": TensorInfo(weight.name, dtype, shape)}
        )
