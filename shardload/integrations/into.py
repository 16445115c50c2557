"""Loading into the caller's own storage."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardload.boxes import as_box
from shardload.errors import LayoutError, ShardloadError
from shardload.integrations.accounting import Claims, account
from shardload.integrations.filling import Filling, check_dtype
from shardload.loading.checkpoint import Checkpoint, Source, open_among
from shardload.loading.destinations import Device, resolve_device, writable
from shardload.loading.executor import Execution, Fill
from shardload.loading.report import Report
from shardload.loading.running import Progress, node_threads, run_among
from shardload.ranks.peers import Group, Peers, Timeout, together

_PARTLY_WRITTEN = "The destination is now partly written: load a sound checkpoint into it before using it."


class Target(NamedTuple):
    """This box of this weight goes into this tensor or view. A box of None is the whole weight."""

    name: str
    box: Sequence[slice] | None
    into: torch.Tensor


Destination = nn.Module | Mapping[str, Any] | Iterable[Target]


def load_into(
    destination: Destination,
    source: Source,
    *,
    group: Group = None,
    strict: bool = True,
    device: Device = None,
    timeout: Timeout = None,
) -> Report:
    """Fill a module, a state dict or `Target`s in place. All that metadata can show is checked before any write.

    Args:
        destination: Its tensors may be DTensors, of which this rank fills its part, or on the meta device.
        source: A folder, a file or an open `Checkpoint`.
        group: If given, all of its ranks must call this. They fail together, and may hold different names.
        strict: Refuse unless every name is filled and every stored weight is accounted for.
        device: Where tensors on the meta device get their memory. By default the CPU, or their mesh's device.
        timeout: How long, in seconds, a slow rank is waited for.
    """
    started = time.perf_counter()
    with together(group, timeout) as peers:
        return fill_among(peers, destination, open_among(peers, source), started, resolve_device(device), strict)


def fill_among(
    peers: Peers,
    destination: Destination,
    checkpoint: Checkpoint,
    started: float,
    device: torch.device,
    strict: bool = True,
    stackings: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> Report:
    peers.agree({"the checkpoint": [checkpoint.config, len(checkpoint.weights)], "`strict`": strict}, LayoutError)
    work: Filling | _Targets
    if isinstance(destination, nn.Module | Mapping):
        work = Filling(destination, checkpoint, stackings or {})
    else:
        work = _Targets(destination, checkpoint)
    accounts = account(checkpoint, work.claims, peers, strict)
    execution = Execution(work.prepare(device), node_threads(peers))
    try:
        run_among(peers, execution, progress)
        bytes_read = execution.bytes_read + work.finish()
        peers.gather(None, None)  # so that a late failure elsewhere also says what became of this rank's part
    except ShardloadError as error:
        error.args = (str(error) if _PARTLY_WRITTEN in str(error) else f"{error} {_PARTLY_WRITTEN}",)
        raise
    except BaseException as error:
        error.add_note(_PARTLY_WRITTEN)
        raise
    return Report(bytes_read, time.perf_counter() - started, execution.kernel, **accounts)


class _Targets:
    def __init__(self, targets: Iterable[Target], checkpoint: Checkpoint) -> None:
        listed = [targets] if isinstance(targets, Target) or not isinstance(targets, Iterable) else targets
        self._fills = [_fill_for(target, checkpoint) for target in listed]
        names = {fill.weight.name for fill in self._fills if all(fill.box)}
        self.claims = Claims(read=names, placed=names)

    def prepare(self, device: torch.device) -> list[Fill]:
        return self._fills

    def finish(self) -> int:
        return 0


def _fill_for(target: object, checkpoint: Checkpoint) -> Fill:
    if not isinstance(target, Target):
        raise LayoutError(f"A destination is a module, a state dict or Targets, not a {type(target).__name__}.")
    weight, into = checkpoint.weight_named(target.name), writable(target.name, target.into)
    box = as_box(target.name, weight.shape, target.box)
    if tuple(map(len, box)) != into.shape:
        raise LayoutError(
            f"The box {target.box} of {target.name} {weight.shape} is {tuple(map(len, box))}, but the tensor for it "
            f"is {tuple(into.shape)}. Pass a view of that shape; `.T` and `.view` copy nothing."
        )
    check_dtype(f"The tensor for {target.name}", weight, into.dtype)
    return Fill(weight, box, into)
