"""`load_into`: filling the caller's own tensors."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source, open_among
from shardload.core.destinations import Device, resolve_device
from shardload.core.exchange import Mode
from shardload.core.loader import Loader
from shardload.errors import LayoutError, as_flag, with_note
from shardload.integrations.accounting import account
from shardload.integrations.filling import Filling
from shardload.integrations.targets import Target, Targets
from shardload.ranks.communicator import Group, Timeout, together
from shardload.sharding.shard import Report

_PARTLY_WRITTEN = "The destination is now partly written: load a sound checkpoint into it before using it."


Destination = nn.Module | Mapping[str, Any] | Iterable[Target]


def load_into(
    destination: Destination,
    source: Source,
    *,
    group: Group = None,
    strict: bool = True,
    device: Device = None,
    exchange: Mode = "auto",
    timeout: Timeout = None,
) -> Report:
    """Fill a module, a state dict or `Target`s in place. All that metadata can show is checked before any write.

    Args:
        destination: Its tensors may be DTensors, of which this rank fills its part, or on the meta device.
        source: Anything that `open_checkpoint` takes or returns.
        group: If given, all of its ranks must call this. They fail together, and may hold different names.
        strict: Refuse unless every name is filled and every stored weight is accounted for.
        device: Where tensors on the meta device get their memory. By default the CPU, or their mesh's device.
        exchange: As for `load_shard`.
        timeout: How long, in seconds, a slow rank is waited for.
    """
    started = time.perf_counter()
    with together(group, timeout) as comm:
        checkpoint = open_among(comm, source)
        loader = Loader(comm, checkpoint.files, exchange)
        return fill_among(loader, destination, checkpoint, started, resolve_device(device), as_flag("strict", strict))


def fill_among(
    loader: Loader,
    destination: Destination,
    checkpoint: Checkpoint,
    started: float,
    device: torch.device,
    strict: bool = True,
    rules: Mapping[str, str] | None = None,
) -> Report:
    """Do the work of `load_into` on ranks that are already connected. `started` is when the call began."""
    comm = loader.comm
    comm.agree({"the checkpoint": [checkpoint.config, len(checkpoint.weights)], "`strict`": strict}, LayoutError)
    work: Filling | Targets
    if isinstance(destination, nn.Module | Mapping):
        work = Filling(destination, checkpoint, rules)
    else:
        work = Targets(destination, checkpoint)
    accounts = account(checkpoint, work.claims, comm, strict)
    runner = loader.compile(work.prepare(device))
    try:
        loader.run(runner)
        bytes_read = runner.program.bytes_read + work.finish()
        comm.gather(None, None)  # so that a late failure elsewhere also says what became of this rank's part
    except BaseException as error:
        with_note(error, _PARTLY_WRITTEN)
        raise
    return Report(bytes_read, time.perf_counter() - started, runner.kernel, **accounts)
