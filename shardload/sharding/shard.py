"""What a load returns: one rank's share of a checkpoint, and a report."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch

from shardload.boxes import Region
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.compile import Copy
from shardload.core.loader import run_copies
from shardload.core.memory import allocate
from shardload.core.torn import check_whole
from shardload.errors import LayoutError, listing
from shardload.sharding.layout import Layout
from shardload.sharding.packed import from_packed
from shardload.sharding.plan import Plan
from shardload.sharding.provenance import Provenance
from shardload.storage.files import File

Referent = TypeVar("Referent")


@dataclass(frozen=True)
class Report:
    bytes_read: int
    """The bytes of weights that this rank read from storage."""
    seconds: float
    kernel: str
    """The decoder that ran: native-avx512, native-avx2, native-portable or torch."""
    replicated: tuple[str, ...] = field(default=(), repr=False)
    """From `load_shard`: the weights that are whole because no rule covers them."""

    # From `load_into`. Each stored weight is in exactly one of the first four.
    loaded: tuple[str, ...] = field(default=(), repr=False)
    elsewhere: tuple[str, ...] = field(default=(), repr=False)
    """The weights that only other ranks hold."""
    skipped: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The weights that are left out on purpose, each with the reason."""
    unexpected: tuple[str, ...] = ()
    """The weights that no rank has a place for."""
    missing: tuple[str, ...] = ()
    """The destination's names that the checkpoint has nothing for. They are left as they were."""

    bytes_sent: int = 0
    """From a `WeightSync`: to other ranks, with what this rank passed on."""
    bytes_received: int = 0

    bytes_written: int = 0
    """From a `WeightPublisher`: those that this rank wrote to the store."""
    version: int | None = None
    """The version that was published or fetched, or that the servers or the destination now have."""
    failed: Mapping[str, str] = field(default_factory=dict)
    """From `Servers`: the reason for each server that lacks the update, by its URL."""


@dataclass(frozen=True)
class Unpickled(Generic[Referent]):
    """A reference that a copy of its holder shares, and that a pickle leaves out."""

    value: Referent | None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpickled, (None,)


class Origin(NamedTuple):
    """What a shard was loaded from, and how. Decoding it, saving it as a snapshot and syncing it need this."""

    source: str
    config: dict[str, Any]
    modelopt_config: dict[str, Any]
    layout: Layout
    plan: Plan
    provenance: Provenance
    checkpoint: Unpickled[Checkpoint]
    """It has no value for a snapshot."""
    files: tuple[File, ...]
    """The source's files, to which the plan and the provenance refer."""
    states_cut_all: bool = True
    """False for a shard from a snapshot whose manifest has no `cut_all`."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A remote file holds the keys to its server, so a pickle gets one that cannot be read in its place."""
        remote = [file for file in self.files if file.is_remote]
        stand_ins = {id(file): File(file.name, file.path, file.size, file.version, file.sha256) for file in remote}
        return Origin, deepcopy(tuple(self), stand_ins) if remote else tuple(self)


@dataclass(frozen=True, eq=False)
class Shard:
    tensors: dict[str, torch.Tensor] = field(repr=False)
    regions: Mapping[str, Region] = field(repr=False)
    """Per axis, a tuple of step-1 ranges. The dense tensor is their outer product, in order."""
    experts: Mapping[str, tuple[int, ...]] = field(repr=False)
    """For each `<experts>` module, the global expert id in each local slot."""
    config: dict[str, Any] = field(repr=False)
    """config.json, with the quantization_config that describes these tensors, or with none if they are dense."""
    report: Report
    _origin: Origin = field(repr=False)

    def decode(self, name: str) -> torch.Tensor:
        """Return the dense tensor for `name`, which is one of `regions`, on the device of its packed parts."""
        plan = self._origin.plan
        if not isinstance(name, str):
            raise LayoutError(f"`name` must be the name of one weight, not the {type(name).__name__} {name!r:.80}.")
        if name not in self.regions:
            raise LayoutError(
                f"This shard has no weight {name}. Pass a name from its `regions`: {listing(self.regions, 3)}."
            )
        check_whole(self.tensors)
        if not plan._options.packed:
            return self.tensors[name]
        dense, dtype = plan._dense(name)
        parts = [part.name for source in dense.sources for part in plan._packed[source.name].tensors]
        # A tensor that is all padding has no parts, so any of the shard's tensors gives the device.
        beside = parts[0] if parts else next(iter(self.tensors))
        (result,) = allocate([(dense.shape, dtype)], self.tensors[beside].device)
        run_copies([Copy(result, from_packed(dense, plan._packed, self.tensors))])
        return result


def origin_of(shard: Shard) -> Origin:
    return shard._origin
