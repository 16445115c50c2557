"""Working out a rank's plan: the copies that fill its shard."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, cycle, repeat
from typing import Any, NamedTuple

import torch

from shardload.allow import Allow, allowing
from shardload.boxes import Region, Shape, region_shape
from shardload.checkpoint.checkpoint import Checkpoint, delivered_dtype, resolve_dtype
from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import renumbered
from shardload.collector import collector_paused
from shardload.core.compile import Copy
from shardload.core.lazy import lazy, pad
from shardload.core.quantized import QuantizedTensor
from shardload.core.sources import Sources
from shardload.errors import LayoutError
from shardload.formats.encoding import unquantized
from shardload.sharding.blocks import Block
from shardload.sharding.experts import ExpertRun, Experts
from shardload.sharding.layout import Layout, Position
from shardload.sharding.layout_checks import sharding_spec
from shardload.sharding.packed import PackedWeights, check_alike, packed_like, parts_like, stack_of
from shardload.sharding.plan import LoadOptions, Plan
from shardload.sharding.spec import ShardingSpec, cell_on
from shardload.sharding.stacking import check_stackable, shard_stacks, stack_as_stored
from shardload.storage.header import TensorInfo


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
        parts = {"weight": TensorInfo(weight.name, dtype, shape)}
        return QuantizedTensor(weight.name, shape, unquantized(dtype), parts)


def _in_experts(tensor: TensorInfo, module: str, experts: Sequence[int]) -> list[TensorInfo]:
    """Return one expert's tensor under the name that it has in each of these."""
    return list(map(TensorInfo, renumbered(tensor.name, module, experts), repeat(tensor.dtype), repeat(tensor.shape)))


def _interleaved(columns: list[list[Any]]) -> list[Any]:
    return list(chain.from_iterable(zip(*columns, strict=True)))
