"""`from_pretrained`: a transformers model that is ready to run, divided among the ranks of the default group."""

import dataclasses
import time
import warnings
from typing import Any

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source, open_among
from shardload.core.destinations import Device, resolve_device
from shardload.core.loader import Loader
from shardload.errors import LayoutError
from shardload.families.names import is_activation_scale
from shardload.formats.registry import quantizes_activations
from shardload.integrations.into import fill_among
from shardload.integrations.transformers.building import build_on_meta
from shardload.integrations.transformers.parallelism import Parallelism
from shardload.ranks.communicator import Timeout, seconds_in, together
from shardload.ranks.process import default_group, join_launched_job, rank_device
from shardload.sharding.layout import Layout
from shardload.sharding.plan import check_job_size, check_layout
from shardload.sharding.shard import Report


def from_pretrained(
    source: Source,
    layout: Layout | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    packed: bool = False,
    trust_remote_code: bool = False,
    timeout: Timeout = None,
) -> Any:
    """Return a checkpoint's transformers model, decoded, in eval mode, with this rank's share of the weights.

    If there is a default group, all of its ranks must call this, and then pass the model the same batch.
    Under torchrun, a layout of several ranks starts the default group if need be.

    Args:
        source: Anything that `open_checkpoint` takes or returns.
        layout: By default every rank gets the whole model. One that cannot run is refused before any reading.
        dtype: By default the model's. Modules that the model keeps in float32 stay so.
        device: By default the accelerator that was set as current, else the rank's own, else the CPU.
        packed: Keep quantized experts packed, and decode those that each batch is routed to. For inference.
        trust_remote_code: Run the modelling code that comes with the checkpoint.
        timeout: How long, in seconds, a slow rank is waited for.
    """
    started, layout = time.perf_counter(), Layout() if layout is None else layout
    alone = isinstance(layout, Layout) and layout.world_size == 1
    with together(default_group() if alone else join_launched_job(seconds_in(timeout)), timeout) as comm:
        layout, device = check_layout(layout), _select_device(device)
        checkpoint = open_among(comm, source)
        loader = Loader(comm, checkpoint.files)
        return load_model(loader, checkpoint, layout, started, dtype, device, packed, trust_remote_code)[0]


def load_model(
    loader: Loader,
    checkpoint: Checkpoint,
    layout: Layout,
    started: float,
    dtype: torch.dtype | None,
    device: torch.device,
    packed: bool,
    trust_remote_code: bool,
) -> tuple[Any, Report, dict[str, tuple[int, ...]]]:
    """Build, divide and fill the model. Return it, the report, and this rank's expert ids in each experts module."""
    comm, dtype = loader.comm, checkpoint._resolve_dtype(dtype)
    model = build_on_meta(checkpoint, dtype, trust_remote_code, comm.check)
    parallelism = Parallelism(model, checkpoint, layout, comm.rank, packed)
    check_job_size(None, layout, comm.size)
    comm.agree({"the layout": dataclasses.astuple(layout), "the dtype": dtype, "`packed`": packed}, LayoutError)
    parallelism.apply(comm, device)
    report = fill_among(loader, model, checkpoint, started, device, rules=layout.rules)
    if parallelism.keeps_packed:
        model.requires_grad_(False)
        model.save_pretrained = _refuse_to_save
    elif packed and comm.rank == 0:
        warnings.warn(f"{checkpoint.source} has no quantized routed experts, so nothing stays packed.", stacklevel=3)
    if trust_remote_code:
        model.to(device)  # its buffers were built on the CPU
    if comm.rank == 0 and (quantizes_activations(checkpoint.config) or any(map(is_activation_scale, report.skipped))):
        warnings.warn(
            f"{checkpoint.source} also quantizes activations or the KV cache, and this model will not: it computes "
            "on decoded weights, so its outputs differ slightly from those of an engine that does.",
            stacklevel=3,
        )
    return model, report, parallelism.experts


def _select_device(device: Device) -> torch.device:
    """Return the model's device, and make it the current one, as NCCL and DTensors expect."""
    where = resolve_device(rank_device(device))
    if where.type != "cpu":
        torch.accelerator.set_device_index(where)
    return where


def _refuse_to_save(*args: object, **options: object) -> None:
    raise LayoutError("Packed experts are not in the state dict, so saving would lose them. Use export_checkpoint.")
