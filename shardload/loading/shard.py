"""Loading one rank's shard."""

import dataclasses
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from shardload.boxes import Region, region_shape
from shardload.errors import LayoutError, listing
from shardload.families.names import Kind
from shardload.loading.checkpoint import Checkpoint, Source, open_among
from shardload.loading.destinations import Device, resolve_device, writable
from shardload.loading.executor import Execution, Fill
from shardload.loading.memory import allocate
from shardload.loading.report import Report
from shardload.loading.running import Progress, node_threads, run_among
from shardload.planning.layout import Layout, Position
from shardload.planning.plan import Plan, plan_shard
from shardload.ranks.peers import Group, Peers, Timeout, together
from shardload.ranks.process import default_rank


@dataclass(frozen=True, eq=False)
class Shard:
    tensors: dict[str, torch.Tensor] = field(repr=False)
    regions: Mapping[str, Region] = field(repr=False)
    """Per axis, a tuple of step-1 ranges. The tensor is their outer product, in order."""
    experts: Mapping[str, tuple[int, ...]] = field(repr=False)
    """For each `<experts>` module, the global expert id in each local slot."""
    report: Report


def load_shard(
    source: Source,
    layout: Layout,
    *,
    rank: int | Position | None = None,
    group: Group = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    stack_experts: bool = False,
    out: Mapping[str, torch.Tensor] | None = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
) -> Shard:
    """Read and decode one rank's share of a checkpoint.

    Args:
        source: A folder, a file or an open `Checkpoint`.
        layout: How the model is shared out.
        rank: By default this process's rank in `group`, else in the default group, else `RANK`.
        group: If given, all of its ranks must call this, and they fail together. None never communicates.
        dtype: By default the model's.
        device: By default the CPU.
        stack_experts: Deliver `<experts>.gate_up_proj` and `<experts>.down_proj`, each (slots, out, in).
        out: The caller's own tensors or strided views, for any of the plan's names, filled in place.
        staging_bytes: The budget for buffers that hold stored bytes until they are decoded.
        timeout: How long, in seconds, a slow rank is waited for.
    """
    started = time.perf_counter()
    with together(group, timeout) as peers:
        checkpoint = open_among(peers, source)
        plan = plan_shard(checkpoint, layout, _own_rank(layout, rank, peers), dtype=dtype, stack_experts=stack_experts)
        return load_plan(checkpoint, layout, plan, peers, started, device, out, staging_bytes)


def _own_rank(layout: Layout, rank: int | Position | None, peers: Peers) -> int | Position:
    world_size = getattr(layout, "world_size", 1)  # planning refuses what is no layout
    if rank is not None:
        return rank
    if peers.group is not None:
        if peers.size < world_size:
            raise LayoutError(f"{layout} needs {world_size} ranks, but the group has {peers.size}.")
        return peers.rank
    rank = default_rank()
    if rank is None and world_size > 1:
        raise LayoutError(
            f"{layout} has {world_size} ranks, and nothing says which this process is. "
            "Pass `rank`, or launch it with torchrun."
        )
    return rank or 0


def load_plan(
    checkpoint: Checkpoint,
    layout: Layout,
    plan: Plan,
    peers: Peers,
    started: float,
    device: Device = None,
    out: Mapping[str, torch.Tensor] | None = None,
    staging_bytes: int | None = None,
    progress: Progress | None = None,
) -> Shard:
    """No rank writes anything until all have passed their checks."""
    out = out or {}
    views = _checked_views(plan, out)
    fresh = [name for name in plan.tensors if name not in out]
    specs = [(plan.tensors[name].shape, plan.tensors[name].dtype) for name in fresh]
    views.update(zip(fresh, allocate(specs, resolve_device(device)), strict=True))
    peers.agree({"the layout": dataclasses.astuple(layout), "the config": checkpoint.config}, LayoutError)
    execution = Execution(list(_fills(plan, views)), node_threads(peers), staging_bytes)
    run_among(peers, execution, progress)
    for name, delivery in plan.tensors.items():
        if (filled := region_shape(delivery.region)) != delivery.shape:
            views[name][filled[0] :].zero_()
    tensors = {name: out.get(name, views[name]) for name in plan.tensors}
    _warn_of_untied_head(checkpoint, tensors)
    report = Report(execution.bytes_read, time.perf_counter() - started, execution.kernel, plan.replicated)
    return Shard(tensors, plan.regions, plan.experts, report)


def _checked_views(plan: Plan, out: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if strays := [name for name in out if name not in plan.tensors]:
        raise LayoutError(f"`out` names {listing(strays)}, which this rank does not get. See plan_shard(...).tensors.")
    views = {name: writable(name, tensor) for name, tensor in out.items()}
    for name, view in views.items():
        planned = plan.tensors[name]
        if (view.shape, view.dtype) != (planned.shape, planned.dtype):
            raise LayoutError(
                f"out[{name!r}] is {tuple(view.shape)} {view.dtype}, but this rank gets {planned.shape} "
                f"{planned.dtype}. Allocate it from plan_shard(...).tensors, or pass `dtype`."
            )
    return views


def _fills(plan: Plan, tensors: Mapping[str, torch.Tensor]) -> Iterator[Fill]:
    for name, delivery in plan.tensors.items():
        for move in delivery.moves:
            into = tensors[name][move.index] if move.index else tensors[name]
            yield Fill(move.weight, move.box, into.mT if move.transposed else into)


def _warn_of_untied_head(checkpoint: Checkpoint, tensors: Mapping[str, torch.Tensor]) -> None:
    if not checkpoint.model.ties_head:
        return
    weights = (checkpoint.weights.get(name) for name in tensors)
    held = {each.place.kind: each.name for each in weights if each and each.place.leaf == "weight"}
    head, embedding = held.get(Kind.HEAD), held.get(Kind.EMBEDDING)
    if head and not (embedding and torch.equal(tensors[head], tensors[embedding].to(tensors[head].device))):
        warnings.warn(
            f"The config sets tie_word_embeddings, but the checkpoint stores a head of its own, {head}"
            f"{', which differs from the embedding' if embedding else ''}. The stored head is loaded.",
            stacklevel=4,
        )
