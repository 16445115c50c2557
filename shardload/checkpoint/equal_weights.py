"""Whether two stored weights have the same values, as the copies of a tied weight should."""

from collections.abc import Callable, Iterable, Mapping

import torch

from shardload.boxes import as_region, region_shape
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.loader import Loader, run_copies
from shardload.core.tiles import row_tiles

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
    unseen = [(first.name, second.name) for first, second in pairs if not (_is_visible(first) and _is_visible(second))]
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


def _is_visible(weight: Weight) -> bool:
    return all(part.file.visible for part in weight.parts.values())
