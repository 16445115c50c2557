"""Cutting requests that overlap on one host into boxes that are equal or apart, so that each crosses to it once.

Servers of different layouts make such requests: a half of a weight, and a quarter within it.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import combinations, pairwise, product

from shardload.boxes import Box, as_slices, shape_of
from shardload.quantize.box_math import intersection, relative
from shardload.quantize.geometry import Geometries, WeightGeometry, spec_of_box
from shardload.quantize.source_layout import RankSet, SourceLayout
from shardload.sync.requested_weight import RequestedWeight, Sink

_BoxesAndRanks = tuple[tuple[Box, RankSet], ...]


def without_overlaps(
    weights: list[RequestedWeight], layout: SourceLayout, geometries: Geometries, hosts: Sequence[str]
) -> list[RequestedWeight]:
    """Return the weights with their requests cut. An unquantized weight is one box, so others may replace it."""
    cuts_of = cache(partial(_cuts, hosts))
    unquantized: dict[object, list[RequestedWeight]] = {}
    for weight in weights:
        if not weight.geometry.is_quantized:
            unquantized.setdefault((weight.name, weight.geometry.encoding), []).append(weight)
        elif len(weight.receivers) > 1 and len({parts for _, parts in weight.receivers}) == 1:
            requests = tuple([(box, tuple(ranks)) for (box, _), ranks in weight.receivers.items()])
            if cuts := cuts_of(requests, weight.geometry):
                _cut_requests(weight, cuts)

    replaced: set[RequestedWeight] = set()
    added: list[RequestedWeight] = []
    for alike in unquantized.values():
        alike = [weight for weight in alike if all(indices.step == 1 for indices in _source_box(weight))]
        if len(alike) > 1:
            requests = tuple([(_source_box(weight), tuple(*weight.receivers.values())) for weight in alike])
            if cuts := cuts_of(requests, None):
                replaced.update(alike)
                added += _cut_weights(alike, cuts, layout, geometries)
    return [weight for weight in weights if weight not in replaced] + added


def _cuts(hosts: Sequence[str], requests: _BoxesAndRanks, geometry: WeightGeometry | None) -> dict[Box, list[Box]]:
    """Return the boxes that each is cut into, or nothing if none overlap on a host. No cut splits a group or a word."""
    boxes_by_host: dict[str, set[Box]] = {}
    for box, ranks in requests:
        for rank in ranks:
            boxes_by_host.setdefault(hosts[rank], set()).add(box)
    if not any(intersection(*pair) for boxes in boxes_by_host.values() for pair in combinations(boxes, 2)):
        return {}
    aligned = [geometry.aligned(box) if geometry else box for box, _ in requests]
    edges = []
    for ranges in zip(*aligned, strict=True):
        edges.append({indices.start for indices in ranges} | {indices.stop for indices in ranges})
    return {box: list(product(*map(_cut_at, box, edges))) for box, _ in requests}


def _cut_at(indices: range, edges: set[int]) -> list[range]:
    bounds = sorted({indices.start, indices.stop, *(edge for edge in edges if edge in indices)})
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _cut_requests(weight: RequestedWeight, cuts: dict[Box, list[Box]]) -> None:
    """A quantized weight's sinks stay as they are, since each is clipped to the slab that arrives."""
    receivers, sinks = weight.receivers, weight.sinks
    weight.receivers, weight.sinks = {}, {}
    for (box, parts), ranks in receivers.items():
        for smaller in cuts[box]:
            _add_request(weight, smaller, parts, ranks, sinks.get(box, []))


def _cut_weights(
    alike: list[RequestedWeight], cuts: dict[Box, list[Box]], layout: SourceLayout, geometries: Geometries
) -> list[RequestedWeight]:
    smaller_weights: dict[Box, RequestedWeight] = {}
    for weight in alike:
        (((whole, parts), ranks),) = weight.receivers.items()
        for source_box in cuts[_source_box(weight)]:
            box = tuple(map(range, shape_of(source_box)))
            if source_box not in smaller_weights:
                spec = spec_of_box(source_box, weight.geometry.spec.encoding)
                geometry = geometries.geometry(spec, [layout.weight_ids[source.name] for source in weight.sources])
                smaller_weights[source_box] = RequestedWeight(weight.name, geometry, weight.sources)
            index = as_slices(relative(source_box, _source_box(weight)))
            sinks = [Sink(sink.dst[index]) for sink in weight.sinks.get(whole, [])]
            _add_request(smaller_weights[source_box], box, parts, ranks, sinks)
    return list(smaller_weights.values())


def _add_request(
    weight: RequestedWeight, box: Box, parts: tuple[str, ...], ranks: list[int], sinks: list[Sink]
) -> None:
    weight.receivers[box, parts] = sorted({*weight.receivers.get((box, parts), ()), *ranks})
    if sinks:
        weight.sinks.setdefault(box, []).extend(sinks)


def _source_box(weight: RequestedWeight) -> Box:
    return weight.geometry.spec.pieces[0][0]
