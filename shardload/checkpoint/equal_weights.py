"""Whether two stored weights have the same values, as the copies of a tied weight should."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch

from shardload.boxes import Region, narrowed, region_shape, whole
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.loader import Loader, run_copies

_COMPARED_BYTES = 16 << 20
WeightPair = tuple[Weight, Weight]


def same_values(first: Weight, second: Weight, run: Callable[[list[Copy]], object] = run_copies) -> bool:
    """Read both weights, a few rows at a time, until they differ."""
    if first is second or first.shape != second.shape:
        return first is second
    for region in _bands(first):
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
    unseen = [
        (x.name, y.name) for x, y in pairs if not all(z.file.visible for z in (*x.parts.values(), *y.parts.values()))
    ]
    asked = sorted({pair for own in loader.comm.gather(unseen, list[tuple[str, str]]) for pair in own})
    known = {(x, y): same_values(weights[x], weights[y], lambda copies: loader.compile(copies).run()) for x, y in asked}
    return lambda x, y: known[x.name, y.name] if (x.name, y.name) in known else same_values(x, y)


def _bands(weight: Weight) -> list[Region]:
    if not weight.shape:
        return [()]
    rows, height = range(weight.shape[0]), max(1, _COMPARED_BYTES // max(1, 4 * math.prod(weight.shape[1:])))
    return [narrowed(whole(weight.shape), 0, (rows[top : top + height],)) for top in rows[::height]]
