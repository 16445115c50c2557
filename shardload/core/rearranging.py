"""Undoing and chaining rearrangements of weights, which lazy tensors describe. Nothing is read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

from shardload.boxes import Box, Shape, as_region, as_slices
from shardload.core.lazy import LazyTensor, Piece, pad
from shardload.core.quantized import QuantizedTensor


def turned_round(made: LazyTensor, values: LazyTensor) -> Iterator[tuple[QuantizedTensor, list[Piece]]]:
    """Yield each weight in `made`, with the pieces of `values` that it needs for the two tensors to be equal."""
    for shared in made.pieces:
        for piece in shared.one_by_one():
            dims = [piece.axes.index(axis) if axis in piece.axes else None for axis in range(len(piece.box))]
            yield piece.sources[0], _carried(values, piece.place, piece.box, dims)


def inverted(pairs: Iterable[tuple[LazyTensor, LazyTensor]]) -> dict[str, LazyTensor]:
    """Return the whole weights that `turned_round` gives for some pairs, by name.

    Rows at a weight's end that no pair gives are zeros. A weight with any other gap is left out.
    """
    pieces: dict[tuple[str, Shape], list[Piece]] = {}
    for made, values in pairs:
        for weight, own in turned_round(made, values):
            pieces.setdefault((weight.name, weight.shape), []).extend(own)
    found = {}
    for (name, shape), own in pieces.items():
        covered = (max(piece.place[0].stop for piece in own), *shape[1:])
        covered = min(covered, shape)  # a range with a step may stop past the end
        if sum(prod(map(len, piece.place)) for piece in own) == prod(covered):
            found[name] = pad(LazyTensor(covered, own), shape)
    return found


def substituted(tensor: LazyTensor, values: Mapping[str, LazyTensor]) -> LazyTensor:
    """Return a lazy tensor in which each weight is replaced by the `values` under its name."""
    pieces = []
    for shared in tensor.pieces:
        for piece in shared.one_by_one():
            pieces += _carried(values[piece.sources[0].name], piece.box, piece.place, piece.axes)
    return LazyTensor(tensor.shape, pieces)


def _carried(values: LazyTensor, box: Box, place: Box, dims: Sequence[int | None]) -> list[Piece]:
    """Return the pieces that put a box of `values` in a place. `dims` has the box's axis for each of the place's."""
    pieces = []
    for piece in values.region(as_region(box)).pieces:
        spans, axes = [], []
        for span, dim in zip(place, dims, strict=True):
            spans.append(span if dim is None else span[as_slices(piece.place)[dim]])
            axes.append(None if dim is None else piece.axes[dim])
        pieces.append(Piece(piece.sources, piece.box, tuple(spans), tuple(axes)))
    return pieces
