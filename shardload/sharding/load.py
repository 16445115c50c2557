"""Loading one rank's shard."""

import dataclasses
import time
from collections.abc import Mapping

import torch

from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.equal_weights import same_values
from shardload.checkpoint.open import Source, discover_files, open_discovered
from shardload.collector import collector_paused
from shardload.core.calls import logged, phase, waiting
from shardload.core.compile import Copy
from shardload.core.destinations import Device, Write, check_apart, resolve_device, writable
from shardload.core.exchange import Mode
from shardload.core.head_start import HeadStart
from shardload.core.loader import Loader
from shardload.core.memory import allocate
from shardload.core.progress import Progress
from shardload.core.sharing import JobShape
from shardload.errors import LayoutError, listing, warn
from shardload.families.config import ModelConfig
from shardload.families.names import Kind, role_of
from shardload.formats.registry import packed_config, with_quantization
from shardload.ranks.communicator import Communicator, Group, Timeout
from shardload.ranks.process import default_rank
from shardload.sharding.layout import Layout, Position
from shardload.sharding.layout_checks import check_layout, sharding_spec
from shardload.sharding.plan import LoadOptions, Plan
from shardload.sharding.planner import plan_position
from shardload.sharding.provenance import Provenance, provenance_of
from shardload.sharding.shard import Origin, Report, Shard, Unpickled
from shardload.sharding.snapshot_reader import Snapshot
from shardload.storage.directories import Access


def load_shard(
    source: Source,
    layout: Layout,
    *,
    rank: int | Position | None = None,
    group: Group = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    stack_experts: bool = False,
    packed: bool = False,
    regrid: bool = False,
    out: Mapping[str, torch.Tensor] | None = None,
    exchange: Mode = "auto",
    staging_bytes: int | None = None,
    timeout: Timeout = None,
    progress: Progress = False,
    allow: Allow = (),
) -> Shard:
    """Read one rank's share of a checkpoint.

    Args:
        source: Anything that `open_checkpoint` takes or returns, or a snapshot's folder.
        layout: How the model is shared out.
        rank: By default this process's rank in `group`, else in the default group, else `RANK`.
        group: If given, all of its ranks must call this, and they fail together. None never communicates.
        dtype: By default the model's.
        device: By default the CPU.
        stack_experts: Deliver `<experts>.gate_up_proj` and `<experts>.down_proj`, each (slots, out, in).
        packed: Deliver quantized weights as their parts, in their own format, and not decoded.
        regrid: Where a packed cut splits a group or block, repeat the scales on a finer grid.
        out: The caller's own tensors or strided views, for any of the plan's names, filled in place.
        exchange: Whether bytes that several ranks need are read by one and sent: "always", "never", or "auto" for
            remote sources and network file systems.
        staging_bytes: The budget for buffers that hold stored bytes until they are decoded.
        timeout: How long, in seconds, a slow rank is waited for.
        progress: True shows a bar on the first rank. A function is called with this rank's (done, total).
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    started = time.perf_counter()
    with logged("load_shard", source) as call, call.together(group, timeout) as comm, allowing(allow):
        if out is not None and not isinstance(out, Mapping):
            raise LayoutError(f"`out` must be a dict from the plan's names to tensors, not a {type(out).__name__}.")
        options = LoadOptions(dtype, stack_experts, packed, regrid).checked()
        opened = open_for_shards(comm, source)
        position = check_layout(layout).position(_own_rank(layout, rank, comm))
        shard = load_position(
            comm, opened, layout, position, options, started, device, out, exchange, staging_bytes, progress
        )
        call.outcome = f"{outcome_of(shard.report)}, for {position} of {layout}"
        return shard


def outcome_of(report: Report) -> str:
    """Return what the log says of a load."""
    return f"read {report.bytes_read:,} bytes with the {report.kernel} kernel"


def open_for_shards(comm: Communicator, source: Source, access: Access | None = None) -> Checkpoint | Snapshot:
    with phase("opening"):
        found = discover_files(comm, source, access)
        if isinstance(found, Checkpoint) or not found.is_snapshot:
            return open_discovered(found)
        return Snapshot(found)


def _own_rank(layout: Layout, rank: int | Position | None, comm: Communicator) -> int | Position:
    if rank is not None:
        return rank
    if comm.group is not None:
        if comm.size < layout.world_size:
            raise LayoutError(f"{layout} needs {layout.world_size} ranks, but the group has {comm.size}.")
        return comm.rank
    rank = default_rank()
    if rank is None and layout.world_size > 1:
        raise LayoutError(
            f"{layout} has {layout.world_size} ranks, and nothing says which this process is. "
            "Pass `rank`, or launch it with torchrun."
        )
    return rank or 0


def load_position(
    comm: Communicator,
    opened: Checkpoint | Snapshot,
    layout: Layout,
    position: Position,
    options: LoadOptions,
    started: float,
    device: Device = None,
    out: Mapping[str, torch.Tensor] | None = None,
    exchange: Mode = "auto",
    staging_bytes: int | None = None,
    progress: Progress = False,
) -> Shard:
    """Plan, allocate, compile and run one position's shard. No rank writes until all have passed their checks."""
    out = out or {}
    device = resolve_device(device)
    # Of a snapshot, a rank needs only its own file.
    with HeadStart(() if isinstance(opened, Snapshot) else opened.files.values(), layout.world_size) as head_start:
        with phase("planning"), collector_paused():
            if isinstance(opened, Snapshot):
                plan, shared_files = opened.plan(layout, position, options)
            else:
                plan = plan_position(sharding_spec(opened, layout), position, options)
                shared_files = opened.files
            views = _checked_views(plan, out)
            _check_apart(opened, plan, views)
            copies = _bound_copies(plan, views, device)
        with waiting(comm):
            comm.agree({"the layout": dataclasses.astuple(layout), "the config": opened.config}, LayoutError)
        loader = Loader(comm, shared_files, exchange, staging_bytes, progress, _readers(opened, layout), head_start)
        runner = loader.compile(copies)
        loader.run(runner)
    tensors = {name: out.get(name, views[name]) for name in plan.tensors}
    _warn_of_untied_head(ModelConfig(opened.config), tensors)
    if options.packed:
        config = packed_config(opened.config, opened.modelopt_config, plan._grids)
    else:
        config = with_quantization(opened.config, {})
    report = Report(runner.program.bytes_read, time.perf_counter() - started, runner.kernel, plan.replicated)
    origin = _origin(opened, layout, plan, provenance_of(comm, opened.files))
    return Shard(tensors, plan.regions, plan.experts, config, report, origin)


def _bound_copies(plan: Plan, views: dict[str, torch.Tensor], device: torch.device) -> list[Copy]:
    """Add the tensors that `views` lacks to it, and return the plan's copies into all of them."""
    are_alike = all(view.is_contiguous() and view.device == device for view in views.values())
    fresh = [name for name in plan.tensors if name not in views]
    specs = [(plan.tensors[name].shape, plan.tensors[name].dtype) for name in fresh]
    with phase("allocating"):
        views.update(zip(fresh, allocate(specs, device), strict=True))
    copies = [copy.bound(views) for copy in plan._copies]
    return copies if are_alike else [single for copy in copies for single in copy.one_by_one()]


def job_shape(layout: Layout) -> JobShape:
    """An `expert_map` may give one expert to several ranks."""
    return JobShape(layout.world_size // layout.pp, layout.pp, layout.ep if layout.expert_map is None else 1)


def _readers(opened: Checkpoint | Snapshot, layout: Layout) -> JobShape:
    """A snapshot has a file for each position, so only replicas read the same bytes, as if each were a stage."""
    return JobShape(pp=layout.world_size) if isinstance(opened, Snapshot) else job_shape(layout)


def _origin(opened: Checkpoint | Snapshot, layout: Layout, plan: Plan, provenance: Provenance) -> Origin:
    described = (opened.source, opened.config, opened.modelopt_config)
    files = tuple(opened.files.values())
    if isinstance(opened, Checkpoint):
        return Origin(*described, layout, plan, provenance, Unpickled(opened), files)
    # The shard holds what was saved, so that is what another snapshot of it must record.
    files += tuple(opened.read_files)
    return Origin(*described, opened.layout, plan, provenance, Unpickled(None), files, opened.states_cut_all)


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


def _check_apart(opened: Checkpoint | Snapshot, plan: Plan, views: Mapping[str, torch.Tensor]) -> None:
    if isinstance(opened, Snapshot):
        return check_apart([Write(name, view) for name, view in views.items()])
    writes = [Write(name, view, opened.weights.get(name), plan.regions.get(name)) for name, view in views.items()]
    check_apart(writes, same_values)


def _warn_of_untied_head(model: ModelConfig, tensors: Mapping[str, torch.Tensor]) -> None:
    if not model.ties_head:
        return
    outside_layers = (name for name in tensors if name.endswith(".weight") and ".layers." not in name)
    held = {role_of(name, model.family).kind: name for name in outside_layers}
    head, embedding = held.get(Kind.HEAD), held.get(Kind.EMBEDDING)
    if head and not (embedding and torch.equal(tensors[head], tensors[embedding].to(tensors[head]))):
        warn(
            f"The config sets tie_word_embeddings, but the checkpoint stores a head of its own, {head}"
            f"{', which differs from the embedding' if embedding else ''}. The stored head is loaded.",
            stacklevel=4,
        )
