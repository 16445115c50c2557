"""What one rank will hold and read."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, cycle, product, repeat
from typing import Any, NamedTuple

import torch

from shardload.allow import Allow, allowing
from shardload.boxes import Region, Shape, region_shape
from shardload.checkpoint.checkpoint import Checkpoint, check_whole, delivered_dtype, resolve_dtype
from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import renumbered
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import LazyTensor, lazy, pad
from shardload.core.memory import collector_paused
from shardload.core.quantized import QuantizedTensor
from shardload.core.sources import Sources
from shardload.errors import CheckpointError, LayoutError, as_flag, listing
from shardload.formats.encoding import Grids, unquantized
from shardload.sharding.blocks import Block
from shardload.sharding.experts import ExpertRun, Experts
from shardload.sharding.layout import Layout, Position
from shardload.sharding.packed import PackedWeight, PackedWeights, check_alike, packed_like, parts_like, stack_of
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
    _packed_alike: list[PackedWeights] = field(default_factory=list, repr=False)
    _decodings: dict[str, tuple[LazyTensor, torch.dtype]] = field(default_factory=dict, repr=False)
    """What `decode` gives, where that is not simply one of the packed weights."""

    @cached_property
    def bytes_resident(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def bytes_read(self) -> int:
        """The bytes that a load reads from storage, with the default staging budget and no exchange."""
        return compile_copies(self._copies).bytes_read

    @cached_property
    def _packed(self) -> dict[str, PackedWeight]:
        return {packed.source.name: packed for alike in self._packed_alike for packed in alike.one_by_one()}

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


class PlanContents:
    """What the rest of the package needs of a plan, beyond its public members."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.options = plan._options
        self.copies = plan._copies
        """What a load runs."""

    @property
    def packed(self) -> dict[str, PackedWeight]:
        """For each weight of a packed shard, the tensors that hold it."""
        return self._plan._packed


def contents_of(plan: Plan) -> PlanContents:
    return PlanContents(plan)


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
    more_sources: Sources[Weight]
    more_tensors: list[TensorInfo]


class _Planner:
    """Fills a plan, block by block. Like weights with the same region share one copy."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout, plan: Plan) -> None:
        self._checkpoint = checkpoint
        self._layout = layout
        self.plan = plan
        self._dtype = resolve_dtype(checkpoint, plan._options.dtype)
        self._shared: dict[Hashable, _SharedCopy] = {}
        self._regions: dict[Hashable, list[Region]] = {}
        """For each kind of block, the region of each of its weights."""

    def add(self, block: Block) -> None:
        if isinstance(block, Experts):
            return self._add_experts(block)
        layout, position = self._layout, self.plan.position
        if block.signature not in self._regions:
            self._regions[block.signature] = [region for _, region in block.shares(layout, position)]
        for weight, region in zip(block.weights, self._regions[block.signature], strict=True):
            self.plan.regions[weight.name] = region
            self._add_weight(weight, region, block.padded_shape(weight, layout, position))

    def _add_experts(self, experts: Experts) -> None:
        plan = self.plan
        plan.experts[experts.name] = experts.slots(self._layout, plan.position)
        stacked: Collection[str] = ()
        if plan._options.stack_experts:
            self._add_stacks(experts)
            stacked = {sample.name for weights in experts.projections for sample in weights.samples()}
        for run in experts.runs(self._layout, plan.position):
            apart = ExpertRun([], [], run.experts)
            for sample, region in zip(run.samples, run.regions, strict=True):
                if sample.name not in stacked:
                    apart.samples.append(sample)
                    apart.regions.append(region)
                elif plan._options.packed and sample.role.expert is None:
                    self._add_weight(sample, region)  # experts that are stored stacked stay so when they are packed
            self._add_run(experts, apart)

    def _add_run(self, experts: Experts, run: ExpertRun) -> None:
        """Plan a run's first expert. The others get the same tensors under their own numbers."""
        plan, others = self.plan, run.experts[1:]
        other_names: list[list[str]] = []
        other_tensors: list[list[TensorInfo]] = []
        for weights, region in zip(experts.columns(run), run.regions, strict=True):
            first = weights[0]
            plan.regions[first.name] = region
            shared, tensors = self._add_weight(first, region)
            if others:
                by_part = [_in_experts(tensor, experts.name, others) for tensor in tensors]
                self._join(shared, weights[1:], region, _interleaved(by_part))
                other_names.append(renumbered(first.name, experts.name, others))
                other_tensors += by_part
        plan.regions.update(zip(_interleaved(other_names), cycle(run.regions)))
        plan.tensors.update({tensor.name: tensor for tensor in _interleaved(other_tensors)})

    def _add_weight(
        self, weight: Weight, region: Region, padded: Shape | None = None
    ) -> tuple[_SharedCopy, list[TensorInfo]]:
        """Return the copy that brings the weight, and the tensors that hold it."""
        plan = self.plan
        dtype = delivered_dtype(self._checkpoint, weight, self._dtype)
        stays_packed = plan._options.packed and weight.encoding.quantized
        key = (weight.signature, region, dtype, padded)
        if shared := self._shared.get(key):
            like = shared.like
            tensors = parts_like(like, weight) if stays_packed else [TensorInfo(weight.name, dtype, like.shape)]
            self._join(shared, (weight,), region, tensors)
            plan.tensors.update({tensor.name: tensor for tensor in tensors})
            return shared, tensors
        src = pad(lazy(weight, region), padded)
        like = self._slice(weight, region, src.shape, dtype)
        shared = self._shared[key] = _SharedCopy(like, Sources(), [])
        plan._add(Copy(like if stays_packed else like.parts["weight"], src, shared.more_sources, shared.more_tensors))
        tensors = list(like.parts.values())
        if plan._options.packed:
            plan._packed_alike.append(PackedWeights((weight,), region, like, tensors))
        return shared, tensors

    def _join(self, shared: _SharedCopy, weights: Sequence[Weight], region: Region, tensors: list[TensorInfo]) -> None:
        shared.more_sources.extend(weights)
        shared.more_tensors.extend(tensors)
        if self.plan._options.packed:
            self.plan._packed_alike.append(PackedWeights(weights, region, shared.like, tensors))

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

    def _add_packed_stack(self, experts: Experts, weights: Sources[Weight], cut: range) -> None:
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
        plan._packed_alike.append(PackedWeights(weights.take(slots), region, like, tensors, is_stacked=True))

    def _slice(self, weight: Weight, region: Region, shape: Shape, dtype: torch.dtype) -> QuantizedTensor:
        """Describe the tensors that hold a region of a weight."""
        if self.plan._options.packed and weight.encoding.quantized:
            return packed_like(weight, region, cell_on(self.plan._grids, weight.encoding), shape)
        return QuantizedTensor(
            weight.name, shape, unquantized(dtype), {"weight": TensorInfo(weight.name, dtype, shape)}
        )


def _in_experts(tensor: TensorInfo, module: str, experts: Sequence[int]) -> list[TensorInfo]:
    """Return one expert's tensor under the name that it has in each of these."""
    return list(map(TensorInfo, renumbered(tensor.name, module, experts), repeat(tensor.dtype), repeat(tensor.shape)))


def _interleaved(columns: list[list[Any]]) -> list[Any]:
    return list(chain.from_iterable(zip(*columns, strict=True)))
