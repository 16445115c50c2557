"""Whether two weights have the same values, as the copies of a tied weight should."""

from collections.abc import Callable, Iterable, Mapping

import torch

from shardload import devices
from shardload.boxes import Region, as_region, as_slices, region_shape, whole
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.computed import ComputedWeight
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.loader import Loader, run_copies
from shardload.core.tiles import row_tiles
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once

_COMPARED_ELEMENTS = 4 << 20
WeightPair = tuple[Weight, Weight]


def same_values(first: Weight, second: Weight, run: Callable[[list[Copy]], object] = run_copies) -> bool:
    """Read both weights, a few rows at a time, until they differ."""
    if first is second or first.shape != second.shape:
        return first is second
    for tile in row_tiles(first.shape, _COMPARED_ELEMENTS):
        region = as_region(tile)
        values = [torch.empty(region_shape(region), dtype=torch.float32, device="cpu") for _ in range(2)]
        run([Copy(dst, lazy(weight, region)) for dst, weight in zip(values, (first, second), strict=True)])
        if not torch.equal(*values):
            return False
    return True


def compare_among(
    loader: Loader, weights: Mapping[str, Weight], pairs: Iterable[WeightPair]
) -> Callable[[Weight, Weight], bool]:
    """Return a `same_values` that also knows those of the pairs that only other ranks can read. All must call this."""
    if not loader.exchanges:
        return same_values
    unseen = [(first.name, second.name) for first, second in pairs if not (is_visible(first) and is_visible(second))]
    asked = {names for of_rank in loader.comm.gather(unseen, list[tuple[str, str]]) for names in of_rank}

    def run_together(copies: list[Copy]) -> None:
        loader.compile(copies).run()

    known = {}
    for first_name, second_name in sorted(asked):
        known[first_name, second_name] = same_values(weights[first_name], weights[second_name], run_together)

    def compare(first: Weight, second: Weight) -> bool:
        names = first.name, second.name
        return known[names] if names in known else same_values(first, second)

    return compare


def are_equal_among(comm: Communicator, checkpoint: Checkpoint, first: Weight, second: Weight) -> bool:
    """Return whether two weights have the same values now. All ranks must call this. A trainer sends only digests."""
    if not isinstance(checkpoint, LiveCheckpoint) or first.encoding.quantized or second.encoding.quantized:
        return compare_among(Loader(comm, checkpoint.files), checkpoint.weights, [(first, second)])(first, second)
    return first.shape == second.shape and _digest(comm, checkpoint, first) == _digest(comm, checkpoint, second)


def _digest(comm: Communicator, checkpoint: LiveCheckpoint, weight: Weight) -> int:
    """Return a sum over a weight's values, which does not depend on how the ranks have divided or copied it."""
    held = checkpoint.computed.get(weight.name)
    if held is None and weight.name in checkpoint.slices:
        held = ComputedWeight.of_slices(checkpoint.slices[weight.name], checkpoint.current())
    own = None if held is None else (held.region, _keyed_sum(held))
    sums = dict(filter(None, gather_once(comm, own, tuple[Region, int] | None)))
    return sums.get(whole(weight.shape), sum(sums.values())) % 2**64


def _keyed_sum(held: ComputedWeight) -> int:
    """Multiply the bits of each value by a random key for each of its indices in the whole weight, and add all up."""
    generator, keys = torch.Generator("cpu").manual_seed(0), []
    for size, runs in zip(held.shape, held.region, strict=True):
        of_axis = torch.randint(2**62, (size,), generator=generator, device="cpu") * 2 + 1
        keys.append(of_axis[[index for run in runs for index in run]])
    totals = []
    for tile in row_tiles(region_shape(held.region), _COMPARED_ELEMENTS):
        sums = (held.values(tile).float() + 0.0).view(torch.int32).long()  # the addition makes -0.0 a 0.0
        for of_axis, span in zip(keys[::-1], as_slices(tile)[::-1], strict=True):
            sums = sums.mul_(devices.upload(of_axis[span], sums.device)).sum(-1)
        totals.append(sums)
    return sum(torch.stack(totals).tolist()) % 2**64 if totals else 0


def is_visible(weight: Weight) -> bool:
    return all(part.file.visible for part in weight.parts.values())
