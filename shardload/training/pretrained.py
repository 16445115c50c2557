"""`from_pretrained`: a transformers model that is ready to run or train, divided among the ranks of a group."""

import dataclasses
import inspect
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint, resolve_dtype, version_of
from shardload.checkpoint.locate import HUB_ID
from shardload.checkpoint.open import Source
from shardload.core.calls import logged, phase
from shardload.core.destinations import Device, resolve_device
from shardload.core.head_start import HeadStart
from shardload.core.loader import Loader
from shardload.core.progress import Progress
from shardload.errors import LayoutError, listing, masked_source, warn
from shardload.families.names import is_activation_scale
from shardload.formats.registry import quantizes_activations
from shardload.models.building import LOADED_FROM, build_on_meta
from shardload.models.heads import NewHeads
from shardload.models.keywords import Keywords, ModelOptions, parse_keywords
from shardload.models.load import fill_among
from shardload.models.saved_adapter import SavedAdapter, open_adapted
from shardload.ranks.communicator import Communicator, Group, Timeout, seconds_in
from shardload.ranks.launched import join_launched_job
from shardload.ranks.process import default_group
from shardload.sharding.layout import Layout
from shardload.sharding.layout_checks import check_job_size, check_layout
from shardload.sharding.load import job_shape, outcome_of
from shardload.sharding.shard import Report
from shardload.storage.directories import FOLDER_FILES, Access
from shardload.training.loaded import equip
from shardload.training.model_device import check_device, select_device
from shardload.training.parallelism import Parallelism
from shardload.training.peft_hook import record_revision


def from_pretrained(
    source: Source,
    layout: Layout | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: Device = None,
    packed: bool = False,
    trust_remote_code: bool = False,
    timeout: Timeout = None,
    group: Group = None,
    model_class: Any = None,
    progress: Progress = False,
    allow: Allow = (),
    **keywords: Any,
) -> Any:
    """Return a checkpoint's transformers model, decoded, in eval mode, with this rank's share of the weights.

    All ranks of the group must call this. Each run of `tp` adjacent ranks must then pass the model the same batch.

    Args:
        source: Anything that `open_checkpoint` takes or returns, or a peft adapter's folder.
        layout: By default every rank gets the whole model. One that cannot run is refused before any reading.
        dtype: By default the model's. Modules that the model keeps in float32 stay so.
        device: By default the accelerator that was set as current, else the rank's own, else the CPU.
        packed: Keep quantized experts packed, and decode those that each batch is routed to. They train by LoRA.
        trust_remote_code: Run the modelling code that comes with the checkpoint.
        timeout: How long, in seconds, a slow rank is waited for.
        group: By default the default group, which a layout of several ranks starts under torchrun if need be.
        model_class: A model class or an Auto class. By default the one that the config names.
        progress: As for `load_shard`.
        allow: The names of refusals to lift. Each such refusal gives its own.
        keywords: Those of transformers' `from_pretrained`, and settings of the config.
    """
    started = time.perf_counter()
    if layout is None:
        layout = Layout()
    if group is None:
        alone = isinstance(layout, Layout) and layout.world_size == 1
        group = default_group() if alone else join_launched_job(seconds_in(timeout))
    with logged("from_pretrained", source) as call, call.together(group, timeout) as comm, allowing(allow):
        layout, options = check_layout(layout), parse_keywords(keywords, dtype, device, model_class, trust_remote_code)
        options = dataclasses.replace(options, device=select_device(comm, layout, options.device))
        checkpoint, adapter = open_adapted(comm, source, options.access)
        with HeadStart(checkpoint.files.values(), layout.world_size) as head_start:  # the model takes long to build
            loader = Loader(comm, checkpoint.files, progress=progress, job=job_shape(layout), head_start=head_start)
            model, report, _, heads = load_model(loader, checkpoint, layout, started, options, packed)
        _name_model(model, source, checkpoint, adapter, options.access)
        if adapter is not None:
            adapter.attach(model)
            model.eval()
        call.outcome = f"{outcome_of(report)}, into a {type(model).__name__} under {layout}"
    with suppress(ImportError):  # a script cannot use a Trainer that does not import, and can still run the model
        from shardload.training.trainers import watch_trainers

        watch_trainers()
    if not options.output_loading_info:
        return model
    keys = {"missing_keys": heads.new, "unexpected_keys": heads.left_out, "mismatched_keys": heads.resized}
    return model, keys | {"error_msgs": []}


def _name_model(
    model: Any, source: Source, checkpoint: Checkpoint, adapter: SavedAdapter | None, access: Access
) -> None:
    """peft records the model's name and revision as an adapter's base, so they must lead back to these very weights."""
    revision = access.revision
    if adapter is not None and adapter.base_name is not None:
        name, revision = adapter.base_name, adapter.settings.get("revision")
    elif isinstance(source, Checkpoint) or access.subfolder or os.path.basename(source) in FOLDER_FILES:
        name, revision = checkpoint.source, None
    else:
        name = os.fsdecode(source)
    name = masked_source(name)
    if not os.path.exists(name) and (hub_id := HUB_ID.fullmatch(name)):
        name, revision = hub_id["repository"], hub_id["revision"] or revision
    if version := version_of(checkpoint):
        revision = str(version)  # the newest will soon be another
    model.name_or_path = model.config.name_or_path = name
    directories = checkpoint.directory, adapter and adapter.directory
    setattr(model, LOADED_FROM, tuple(directory.location for directory in directories if directory))
    if revision is not None:
        record_revision(model, revision)


class FilledModel(NamedTuple):
    model: Any
    report: Report
    experts: dict[str, tuple[int, ...]]
    """This rank's expert ids in each experts module."""
    heads: NewHeads


def load_model(
    loader: Loader, checkpoint: Checkpoint, layout: Layout, started: float, options: Keywords, packed: bool
) -> FilledModel:
    """Build, divide and fill the model."""
    comm, dtype, device = loader.comm, resolve_dtype(checkpoint, options.dtype), resolve_device(options.device)
    build, trusts = partial(build_on_meta, checkpoint, dtype, check=comm.check), options.model.trust_remote_code
    with phase("building the model"):
        model = build(options.model)
    parallelism = Parallelism(model, checkpoint, layout, comm.rank, packed)
    check_job_size(None, layout, comm.size)
    _check_group(comm, layout)
    facts = {"the layout": dataclasses.astuple(layout), "the dtype": dtype, "`packed`": packed}
    if layout.world_size > 1:
        facts["the model's class or settings"] = [type(model).__name__, dict(options.model.overrides)]
    comm.agree(facts, LayoutError)
    check_device(comm, layout, device)
    with phase("dividing the model"):
        division = parallelism.division()
        division.apply(model, comm, device)
    heads = NewHeads(
        comm,
        checkpoint,
        partial(build, options.model),
        lambda model_class: build(ModelOptions(model_class, trust_remote_code=trusts)),
        options.ignore_mismatched_sizes,
    )
    report = fill_among(loader, model, checkpoint, started, device, rules=layout.rules, heads=heads)
    if division.packed:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in heads.new)
    if trusts:
        model.to(device)  # its buffers were built on the CPU
    parameters = inspect.signature(type(model).__init__).parameters
    arguments = {key: value for key, value in options.model.overrides.items() if key in parameters}
    equip(model, comm, division, device, arguments)
    if comm.rank == 0:
        for note in _notes(checkpoint, report, heads, packed and not division.packed):
            warn(f"{checkpoint.source} {note}", stacklevel=3)
    return FilledModel(model, report, parallelism.experts, heads)


def _notes(checkpoint: Checkpoint, report: Report, heads: NewHeads, packs_nothing: bool) -> Iterator[str]:
    """Yield what to warn of, as sentences that lack their subject, the source."""
    if packs_nothing:
        yield "has no quantized routed experts, so nothing stays packed."
    if fresh := sorted(heads.new | {name for name, *_ in heads.resized}):
        yield f"has no values for {listing(fresh)}, which are newly initialised and need training."
    if heads.left_out:
        yield f"also has {listing(sorted(heads.left_out))}, which this model has no place for."
    if quantizes_activations(checkpoint.config) or any(map(is_activation_scale, report.skipped)):
        yield (
            "also quantizes activations or the KV cache, and this model will not: it computes on decoded weights, so "
            "its outputs differ slightly from those of an engine that does."
        )


def _check_group(comm: Communicator, layout: Layout) -> None:
    """torch's meshes count ranks as the default group does, and transformers' pipeline sends on that group."""
    if layout.world_size == 1 or comm.group is default_group():
        return
    if default_group() is None or dist.get_process_group_ranks(comm.group)[comm.rank] != dist.get_rank():
        raise LayoutError(f"{layout} needs a `group` within the default group. For separate jobs, use load_shard.")
    if layout.pp > 1:
        raise LayoutError(f"transformers runs the stages of {layout} only on the default group. Leave out `group`.")
