"""What one rank will hold and read."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

import torch

from shardload.boxes import Region, Shape, region_shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, lazy, pad
from shardload.core.memory import collector_paused
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError, LayoutError, as_flag, listing, warn
from shardload.formats.encoding import Grids, unquantized
from shardload.sharding.blocks import Block
from shardload.sharding.experts import Experts
from shardload.sharding.layout import Layout, Position
from shardload.sharding.packed import PackedWeight, check_alike, packed_like, parts_like, stack_of
from shardload.sharding.spec import ShardingSpec, cell_on
from shardload.sharding.stacking import check_stackable, shard_stacks, stack_as_stored
from shardload.storage.header import TensorInfo

_MOST_SUGGESTIONS = 6
_MOST_REPLICATED = 0.05
"""The part of a rank's bytes that may be replicated before a plan mentions `cut_all`."""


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
        source, region, like = (weight := self._packed[name]).source, weight.region, weight.like
        assert self._options.dtype is not None
        dtype = self._options.dtype if like.encoding.quantized else like.encoding.codes.dtype
        return pad(lazy(source, region), like.shape), dtype

    def _add(self, copy: Copy) -> None:
        self._copies.append(copy)
        self.tensors.update((each.name, each) for each in copy.tensors)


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
    """Return how a layout cuts the checkpoint. If the counts do not suit it, the error suggests other layouts."""
    if not isinstance(checkpoint, Checkpoint):
        raise CheckpointError(f"Planning needs an open Checkpoint: pass open_checkpoint({checkpoint!r}).")
    check_layout(layout)
    checkpoint._check_whole()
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
        working.append(" ".join(f"{axis}={size}" for axis in ("tp", "ep", "pp") if (size := getattr(layout, axis)) > 1))
        if len(working) == _MOST_SUGGESTIONS:
            break
    quoted = listing(f"[{each}]" for each in working)
    return f"Layouts of {ranks} ranks that work: {quoted}." if working and ranks > 1 else ""


def _layouts_of(like: Layout, ranks: int, has_experts: bool) -> Iterator[Layout]:
    divisors = [size for size in range(1, min(ranks, 4096) + 1) if ranks % size == 0]
    for pp, tp in product(divisors, reversed(divisors)):
        for ep in dict.fromkeys((ranks // pp, 1) if has_experts else (1,)):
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
    options = options._replace(dtype=checkpoint._resolve_dtype(options.dtype))
    planner = _Planner(
        checkpoint, layout, Plan(position, options, spec.grids(options.regrid) if options.packed else {})
    )
    replicated: list[str] = []
    for block in spec.stages[position.pp] if blocks is None else blocks:
        planner.add(block)
        replicated += [weight.name for weight in block.uncovered() if weight.name in planner.plan.regions]
    plan = replace(planner.plan, replicated=tuple(replicated))
    if blocks is None and (advice := cut_all_advice(spec, plan)):
        warn(advice, stacklevel=3)
    return plan


def cut_all_advice(spec: ShardingSpec, plan: Plan) -> str:
    """Return a sentence if much of a rank's shard is replicated and `cut_all` would cut some of that, or nothing."""
    layout, packed, family = spec.layout, plan._packed, spec.checkpoint.model_config.family
    if layout.cut_all or layout.tp == 1 or not plan.replicated or not family.has_more_cuts:
        return ""
    held = (packed[name].tensors if name in packed else [plan.tensors[name]] for name in plan.replicated)
    part = sum(each.nbytes for each in chain(*held)) / max(plan.bytes_resident, 1)
    if part <= _MOST_REPLICATED:
        return ""
    stages = ShardingSpec(spec.checkpoint, Layout(rules=layout.rules, cut_all=True)).stages
    still_whole = (block.weights if type(block) is Block else block.uncovered() for block in stages[0])
    if {each.name for each in chain(*still_whole)}.issuperset(plan.replicated):
        return ""
    return (
        f"{part:.0%} of this rank's bytes are weights that every rank holds whole. Layout(cut_all=True) (--cut-all) "
        "would help: it also cuts fused QKV, linear attention and the like."
    )


class _Planner:
    """Fills a plan, block by block. Like weights with the same region share one copy."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout, plan: Plan) -> None:
        self._checkpoint, self._layout, self.plan = checkpoint, layout, plan
        self._dtype = checkpoint._resolve_dtype(plan._options.dtype)
        self._shared: dict[Hashable, tuple[QuantizedTensor, list[Weight], list[TensorInfo]]] = {}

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
        plan, dtype = self.plan, self._checkpoint._delivered_dtype(weight, self._dtype)
        stays_packed = plan._options.packed and weight.encoding.quantized
        if (shared := self._shared.get(key := (weight.signature, region, dtype, padded))) is None:
            src = pad(lazy(weight, region), padded)
            like, more_sources, more_tensors = self._shared[key] = self._slice(weight, region, src.shape, dtype), [], []
            plan._add(Copy(like if stays_packed else like.parts["weight"], src, more_sources, more_tensors))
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
        plan, cut = self.plan, experts.cut(min(experts.widths), self._layout, self.plan.position)
        slots = plan.experts[experts.name]
        for name, (src, region) in shard_stacks(experts, slots, cut).items():
            plan.regions[name] = region
            if plan._options.packed:
                plan._decodings[name] = src, self._dtype
            else:
                plan._add(Copy(TensorInfo(name, self._dtype, src.shape), src))
        for weights in experts.projections if plan._options.packed and None not in experts.mlps else ():
            check_alike(experts.name, weights)
            first = weights[0]
            region, dtype = (
                experts.mlps[0].region_for(first, cut),
                self._checkpoint._delivered_dtype(first, self._dtype),
            )
            like = self._slice(first, region, region_shape(region), dtype)
            stack = stack_of(like, len(slots), f"{experts.name}.{first.role.module}_proj", first.role.leaf)
            src = stack_as_stored(weights, slots).region(((range(len(slots)),), *region))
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
