"""A transformers model that runs, shared out over the default group."""

import dataclasses
import time
import warnings
from typing import Any, NamedTuple

import torch

from shardload.errors import LayoutError
from shardload.families.model import is_activation_scale
from shardload.formats.producers import quantizes_activations
from shardload.integrations.building import build_on_meta
from shardload.integrations.into import fill_among
from shardload.integrations.parallelism import Parallelism
from shardload.loading.checkpoint import Checkpoint, Source, open_among
from shardload.loading.destinations import Device, resolve_device
from shardload.loading.report import Report
from shardload.loading.running import Progress
from shardload.planning.layout import Layout
from shardload.planning.rules import apply_rules
from shardload.ranks.peers import Peers, Timeout, together
from shardload.ranks.process import default_device, default_group, join_launched_job


class Loaded(NamedTuple):
    model: Any
    report: Report
    experts: dict[str, tuple[int, ...]]


def from_pretrained(
    source: Source,
    layout: Layout | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    trust_remote_code: bool = False,
    timeout: Timeout = None,
) -> Any:
    """A checkpoint's transformers model, decoded, in eval mode, with this rank's share of the weights.

    If there is a default group, all of its ranks must call this, and then pass the model the same batch.
    Under torchrun, a layout of several ranks starts the default group if need be.

    Args:
        source: A folder, a file or an open `Checkpoint`.
        layout: By default every rank gets the whole model. One that cannot run is refused before any reading.
        dtype: By default the model's. Modules that the model keeps in float32 stay so.
        device: By default the rank's accelerator, or the CPU.
        trust_remote_code: Run the modelling code that comes with the checkpoint.
        timeout: How long, in seconds, a slow rank is waited for.
    """
    started, layout = time.perf_counter(), Layout() if layout is None else layout
    if not isinstance(layout, Layout):
        raise LayoutError(f"`layout` must be a Layout, such as Layout(tp=2), not {layout!r}.")
    with together(join_launched_job() if layout.world_size > 1 else default_group(), timeout) as peers:
        return load_model(peers, open_among(peers, source), layout, started, dtype, device, trust_remote_code).model


def load_model(
    peers: Peers,
    checkpoint: Checkpoint,
    layout: Layout,
    started: float,
    dtype: torch.dtype | None,
    device: Device,
    trust_remote_code: bool,
    progress: Progress | None = None,
) -> Loaded:
    where, dtype = resolve_device(default_device() if device is None else device), checkpoint.resolve_dtype(dtype)
    model = build_on_meta(checkpoint, dtype, trust_remote_code)
    parallelism = Parallelism(model, checkpoint, layout, peers.rank)
    if peers.size % layout.world_size:
        raise LayoutError(
            f"{layout} needs {layout.world_size} ranks or a multiple, but this job has {peers.size}. "
            f"Launch it with `torchrun --nproc-per-node {layout.world_size}`."
        )
    _, stackings = apply_rules(layout.rules or {}, checkpoint.weights.values())
    peers.agree({"the layout": dataclasses.astuple(layout), "the dtype": dtype}, LayoutError)
    if where.type != "cpu":
        torch.accelerator.set_device_index(where)
    parallelism.apply(where)
    report = fill_among(peers, model, checkpoint, started, where, stackings=stackings, progress=progress)
    if trust_remote_code:
        model.to(where)  # its buffers were built on the CPU
    if peers.rank == 0 and (quantizes_activations(checkpoint.config) or any(map(is_activation_scale, report.skipped))):
        warnings.warn(
            f"{checkpoint.source} also quantizes activations or the KV cache, and this model will not: it computes "
            "on decoded weights, so its outputs differ slightly from those of an engine that does.",
            stacklevel=3,
        )
    return Loaded(model, report, parallelism.experts)
