"""Filling the caller's own tensors from a checkpoint."""

import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.equal_weights import compare_among
from shardload.checkpoint.open import Source, open_among
from shardload.core.calls import phase, waiting
from shardload.core.destinations import resolve_device
from shardload.core.loader import Loader
from shardload.core.torn import whole_or_torn
from shardload.errors import LayoutError, with_note
from shardload.megatron.sharded import is_megatron
from shardload.models.accounting import account
from shardload.models.filling import Filling
from shardload.models.heads import NewHeads
from shardload.models.megatron import MegatronFilling
from shardload.models.targets import Target, Targets
from shardload.ranks.communicator import Group, together
from shardload.sharding.shard import Report

_PARTLY_WRITTEN = "The destination is now partly written: load a sound checkpoint into it before using it."


Destination = nn.Module | Mapping[str, Any] | Iterable[Target] | Iterable[nn.Module]


def fill(destination: Destination, source: Source, group: Group) -> Report:
    with together(group) as comm:
        checkpoint, started = open_among(comm, source), time.perf_counter()
        return fill_among(Loader(comm, checkpoint.files), destination, checkpoint, started, resolve_device(None))


def fill_among(
    loader: Loader,
    destination: Destination,
    checkpoint: Checkpoint,
    started: float,
    device: torch.device,
    strict: bool = True,
    rules: Mapping[str, str] | None = None,
    heads: NewHeads | None = None,
) -> Report:
    """Do the work of `load_into` on ranks that are already connected. `started` is when the call began."""
    comm = loader.comm
    comm.agree({"the checkpoint": [checkpoint.config, len(checkpoint.weights)], "`strict`": strict}, LayoutError)
    work: Filling | MegatronFilling | Targets
    compare = partial(compare_among, loader, checkpoint.weights)
    with phase("matching names"):
        if is_megatron(destination):
            work = MegatronFilling(destination, checkpoint, compare, is_alone=comm.size == 1)
        elif isinstance(destination, nn.Module | Mapping):
            work = Filling(destination, checkpoint, rules, heads, compare)
        else:
            compare(())
            work = Targets(destination, checkpoint)  # type: ignore[arg-type]
        accounts = account(checkpoint, work.claims, comm, strict)
    with phase("allocating"):
        copies = work.prepare(device)
        runner = loader.compile(copies)
    try:
        with whole_or_torn(lambda: (tensor for copy in copies for tensor in copy.tensors), destination):
            loader.run(runner)
            with phase("converting"):
                bytes_read = runner.program.bytes_read + work.finish()
            with waiting(comm):
                comm.gather(None, None)  # so that a late failure elsewhere also says what became of this rank's part
    except BaseException as error:
        with_note(error, _PARTLY_WRITTEN)
        raise
    return Report(bytes_read, time.perf_counter() - started, runner.kernel, **accounts)
