"""A sync's source: which ranks hold which boxes of each weight, and reading those that this rank holds."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from shardload.boxes import Box, Region, Shape, as_slices, located, whole
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.open import Source, open_among
from shardload.checkpoint.tensors import LiveCheckpoint, tensors_among
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import lazy
from shardload.core.run import Runner
from shardload.errors import CheckpointError, LayoutError
from shardload.formats.encoding import WHOLE
from shardload.kernels.rounding import extremes, runs_in_c
from shardload.ranks.communicator import Communicator
from shardload.ranks.dtensors import local_region, local_tensor
from shardload.ranks.gather_once import gather_once
from shardload.sharding.shard import Shard
from shardload.sync.tiling import Boxes, Placement

AnySource = Source | nn.Module | Mapping[str, Any] | None
_PEFT = "The source has peft's names, but a state dict lacks the adapters' scaling. Pass the peft model itself."


def open_source(comm: Communicator, source: AnySource) -> Checkpoint:
    """Return the same checkpoint on every rank, even if only the trainer's ranks have made it."""
    if isinstance(source, Mapping) and source:
        raise LayoutError("A state dict needs its config. Pass from_tensors(state_dict, config) as the source.")
    if isinstance(source, Shard):
        raise LayoutError("A Shard can only be a sync's destination, which comes first: WeightSync(shard, trainer).")
    state: Any = source if isinstance(source, nn.Module | Mapping) else {}
    config = getattr(source, "config", None)
    is_stored = not (source is None or source is state or isinstance(source, LiveCheckpoint))
    is_shared = isinstance(source, LiveCheckpoint) and source.ranks == comm.size
    stored, shared = zip(*comm.gather((is_stored, is_shared), tuple[bool, bool]), strict=True)
    if any(stored) and not all(stored):
        raise LayoutError("Some ranks' source is a stored checkpoint, and others' is not. Pass its path on every rank.")
    if all(stored) or all(shared):
        checkpoint = open_among(comm, source)  # type: ignore[arg-type]
    else:
        checkpoint = tensors_among(comm, source.state if isinstance(source, LiveCheckpoint) else state, config)
    if any(".lora_" in name or ".base_layer." in name for name in checkpoint.weights):
        raise CheckpointError(_PEFT)
    shapes = [(name, each.shape, each.format) for name, each in checkpoint.weights.items()]
    comm.agree({"the source's config": checkpoint.config, "the source's weights": shapes}, CheckpointError)
    return checkpoint


class SourceLayout:
    """Every rank must create it."""

    def __init__(self, comm: Communicator, checkpoint: Checkpoint) -> None:
        self.weights = list(checkpoint.weights.values())
        self.numbers = {each.name: number for number, each in enumerate(self.weights)}
        live = checkpoint if isinstance(checkpoint, LiveCheckpoint) else None
        self.current: Callable[[], Mapping[str, torch.Tensor]] = live.current if live else dict
        self.gather_adapters: Callable[[], object] = live.gather_adapters if live else tuple
        tensors, self._computed = self.current(), live.computed if live else {}
        self.tensors = {name: local_tensor(each) for name, each in tensors.items() if name in checkpoint.files}
        self._regions = {
            weight.name: local_region(weight.name, tensors[weight.name])
            for weight in self.weights
            if weight.name in self.tensors and not weight.encoding.quantized
        } | {name: each.region for name, each in self._computed.items()}
        self.bytes_read = 0
        """From files, in one run."""
        table: dict[Region | None, int] = {}
        own = np.array([table.setdefault(self._region_of(each), len(table)) for each in self.weights], np.int32)
        gathered = gather_once(comm, (list(table), own.tobytes()), tuple[list[Region | None], bytes])
        self._tables = [regions for regions, _ in gathered]
        self._held = np.stack([np.frombuffer(each, np.int32) for _, each in gathered], 1)
        self._placements: dict[tuple[Shape, bytes], Placement] = {}

    def placement(self, number: int) -> Placement:
        """Return who holds what of a weight. Weights that are held alike share the result."""
        weight, held = self.weights[number], self._held[number]
        if (key := (weight.shape, held.tobytes())) not in self._placements:
            regions = [table[each] for table, each in zip(self._tables, held.tolist(), strict=True)]
            self._placements[key] = _placement(weight, regions)
        return self._placements[key]

    def view(self, weight: Weight, box: Box) -> torch.Tensor | None:
        """Return the source's own memory for a box, or None if its values have to be read, decoded or merged."""
        is_plain = weight.name in self._regions and weight.name not in self._computed
        return self._local(weight, box) if is_plain else None

    def filler(self, dst: torch.Tensor, weight: Weight, box: Box, staging_bytes: int) -> Callable[[], None]:
        """Return a function that puts a box's current values into `dst`."""
        if weight.name not in self._regions:
            return self.copier(Copy(dst, lazy(weight, tuple((each,) for each in box))), staging_bytes)
        if computed := self._computed.get(weight.name):
            own = located(box, computed.region)
            return lambda: cast_into(dst, computed.values(own), weight.name)
        return partial(cast_into, dst, self._local(weight, box), weight.name)

    def copier(self, copy: Copy, staging_bytes: int) -> Callable[[], None]:
        program = compile_copies([copy], staging_bytes)
        self.bytes_read += 0 if self.tensors else program.bytes_read
        return Runner(program).run

    def check_finite(self, weight: Weight) -> None:
        """Check what this rank has in memory of a weight. A file's values are checked only as they are quantized."""
        factors = self._computed[weight.name].factors if weight.name in self._computed else ()
        own = [self.tensors[weight.name]] if weight.name in self._regions and weight.name in self.tensors else []
        for tensor in (*own, *(tensor for each in factors for tensor in (each.left, each.right))):
            if tensor.numel() and not _is_finite(tensor):
                raise not_finite(weight.name)

    def _region_of(self, weight: Weight) -> Region | None:
        is_visible = all(part.file.visible for part in weight.parts.values())
        return self._regions.get(weight.name, whole(weight.shape) if is_visible else None)

    def _local(self, weight: Weight, box: Box) -> torch.Tensor:
        return self.tensors[weight.name][as_slices(located(box, self._regions[weight.name]))]


def cast_into(dst: torch.Tensor, values: torch.Tensor, name: str) -> None:
    dst.copy_(values)
    if dst.dtype == torch.float16 != values.dtype and (dst.isinf() & values.to(dst.device).isfinite()).any():
        raise CheckpointError(
            f"{name} has a finite value that overflows float16, whose largest is 65504. Serve it in bfloat16."
        )


def _is_finite(tensor: torch.Tensor) -> bool:
    in_c = runs_in_c(tensor) and tensor.dtype in (torch.bfloat16, torch.float32) and tensor.is_contiguous()
    ends = extremes(tensor.view(-1, tensor.shape[-1]), (WHOLE, WHOLE)) if in_c else tensor.aminmax()
    return all(each.isfinite() for each in ends)


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(f"{name} has a NaN or an infinity, so it cannot be quantized. Mend the source.")


def _placement(weight: Weight, regions: list[Region | None]) -> Placement:
    """Cut a weight at the edges of all ranks' regions, so that each box is held wholly or not at all."""
    holders: dict[Region, list[int]] = {}
    for rank, region in enumerate(regions):
        if region is not None and all(map(any, ([bool(run) for run in runs] for runs in region))):
            holders.setdefault(region, []).append(rank)
    edges = [
        sorted({0, size, *(edge for each in holders for run in each[axis] for edge in (run.start, run.stop))})
        for axis, size in enumerate(weight.shape)
    ]
    cells: dict[tuple[int, ...], list[int]] = {cell: [] for cell in product(*(range(len(each) - 1) for each in edges))}
    for region, ranks in holders.items():
        indices = (
            [at for run in runs for at in range(bisect_left(each, run.start), bisect_left(each, run.stop))]
            for runs, each in zip(region, edges, strict=True)
        )
        for cell in product(*indices):
            cells[cell] += ranks
    boxes = [tuple(range(each[at], each[at + 1]) for at, each in zip(cell, edges, strict=True)) for cell in cells]
    for box, ranks in zip(boxes, cells.values(), strict=True):
        if not ranks:
            raise LayoutError(
                f"No rank of the group holds {[(each.start, each.stop) for each in box]} of {weight.name}. Pass a "
                "`group` with all ranks that hold a part of it. A quantized weight must be whole on one of them."
            )
    return Placement(Boxes(boxes), [tuple(sorted(each)) for each in cells.values()])
