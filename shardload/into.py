"""`load_into`: filling the caller's own tensors. Dense weights reach packed experts by one run of a sync."""

import time

from torch import nn

from shardload.allow import Allow, allowing
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source, open_among
from shardload.core.calls import logged
from shardload.core.destinations import Device, resolve_device
from shardload.core.exchange import Mode
from shardload.core.loader import Loader
from shardload.core.progress import Progress
from shardload.errors import LayoutError, as_flag
from shardload.models.entries import PackedModule
from shardload.models.load import Destination, fill_among
from shardload.ranks.communicator import Group, Timeout
from shardload.sharding.load import outcome_of
from shardload.sharding.shard import Report


def load_into(
    destination: Destination,
    source: Source,
    *,
    group: Group = None,
    strict: bool = True,
    device: Device = None,
    exchange: Mode = "auto",
    timeout: Timeout = None,
    progress: Progress = False,
    allow: Allow = (),
) -> Report:
    """Fill a module, a state dict or `Target`s in place. All that metadata can show is checked before any write.

    Args:
        destination: Its tensors may be DTensors, of which this rank fills its part, or on the meta device. Or it
            is a Megatron model, a list of its chunks, or its `sharded_state_dict()`.
        source: Anything that `open_checkpoint` takes or returns.
        group: If given, all of its ranks must call this. They fail together, and may hold different names.
        strict: Refuse unless every name is filled and every stored weight is accounted for.
        device: Where tensors on the meta device get their memory. By default the CPU, or their mesh's device.
        exchange: As for `load_shard`. "always" is refused where dense weights are quantized for packed experts.
        timeout: How long, in seconds, a slow rank is waited for.
        progress: As for `load_shard`.
        allow: The names of refusals to lift. Each such refusal gives its own.
    """
    started = time.perf_counter()
    with logged("load_into", source) as call:
        with call.together(group, timeout) as comm, allowing(allow):
            checkpoint = open_among(comm, source)
            loader = Loader(comm, checkpoint.files, exchange, progress=progress)
            strict = as_flag("strict", strict)
            resolved_device = resolve_device(device)
            if not any(comm.gather(_needs_quantizing(destination, checkpoint), bool)):
                report = fill_among(loader, destination, checkpoint, started, resolved_device, strict)
                call.outcome = outcome_of(report)
                return report
            # Only this path needs the sync, which takes a while to import.
            from shardload.sync.destination_kinds import destination_for
            from shardload.sync.sync import WeightSync

            if comm.size > 1:
                _check_sync_can_honour(exchange, checkpoint)
            into = destination_for(destination, resolved_device)
        sync = WeightSync(into, checkpoint, group=group, strict=strict, timeout=timeout, allow=allow)
        return sync.run(progress=progress)


def _needs_quantizing(destination: Destination, source: Checkpoint) -> bool:
    """Return whether the destination has packed experts, and the source's experts are dense."""
    if not isinstance(destination, nn.Module):
        return False
    if not any(isinstance(module, PackedModule) for module in destination.modules()):
        return False
    weights = source.weights.values()
    return not any(weight.encoding.quantized and weight.role.block in source.expert_counts for weight in weights)


def _check_sync_can_honour(exchange: Mode, source: Checkpoint) -> None:
    """In a sync a rank reads all that it can see for itself, and is sent the rest."""
    if exchange in ("always", True):
        raise LayoutError(
            f"exchange={exchange!r} cannot be used where dense weights are quantized for packed experts, since each "
            'rank then reads all that it can see for itself. Pass exchange="auto".'
        )
    if exchange in ("never", False) and not all(file.visible for file in source.files.values()):
        raise LayoutError(
            f"exchange={exchange!r} needs every rank to see all of {source.source}, and this one does not. Pass "
            'exchange="auto".'
        )
