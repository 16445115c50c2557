"""One rank's share of a checkpoint, in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardload.boxes import Region
from shardload.core.compile import Copy
from shardload.core.loader import run_copies
from shardload.core.memory import allocate
from shardload.errors import LayoutError, listing
from shardload.loading.report import Report
from shardload.planning.layout import Layout
from shardload.planning.packed import from_packed
from shardload.planning.plan import Plan
from shardload.ranks.provenance import Provenance


class Origin(NamedTuple):
    """What a shard was cut from, and how."""

    source: str
    config: dict[str, Any]
    modelopt_config: dict[str, Any]
    layout: Layout
    plan: Plan
    local_paths: tuple[str, ...]
    provenance: Provenance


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
        """What a dense shard has under `name`, which is one of `regions`. It is made where the parts are."""
        plan = self._origin.plan
        if name not in self.regions:
            raise LayoutError(
                f"This shard has no weight {name}. Pass a name from its `regions`: {listing(self.regions, 3)}."
            )
        if not plan._form.packed:
            return self.tensors[name]
        dense, dtype = plan._dense[name]
        parts = (part.name for source in dense.sources for part in plan._packed[source.name].tensor.parts.values())
        (result,) = allocate([(dense.shape, dtype)], self.tensors[next(parts, next(iter(self.tensors)))].device)
        run_copies([Copy(result, from_packed(dense, plan._packed, self.tensors))])
        return result
