"""Tensors described as boxes of stored weights. Slicing, stacking and transposing them reads and copies nothing."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, groupby, pairwise, product
from operator import attrgetter, itemgetter
from typing import Any, NoReturn

import msgspec
import torch

from shardload.boxes import Box, Region, Shape, ceil_div, moved, places_of, region_shape, whole, within
from shardload.core.quantized import QuantizedTensor
from shardload.core.sources import Series, Sources
from shardload.errors import CheckpointError, listing
from shardload.formats.encoding import Encoding

_form = attrgetter("encoding", "shape")


class NotAView(AttributeError):
    """An operation needs the values of a lazy tensor."""


class Piece(msgspec.Struct, frozen=True, gc=False):
    """One box of each of some like weights, and where those boxes lie in a lazy tensor."""

    sources: Sequence[QuantizedTensor]
    """They have one encoding and shape. With none, the piece is zeros."""
    box: Box
    place: Box
    axes: tuple[int | None, ...]
    """For each axis of the lazy tensor, the source's axis that runs along it. None where it counts sources."""

    def one_by_one(self) -> list["Piece"]:
        """Return a piece for each source."""
        if len(self.sources) < 2:
            return [self] if self.sources else []
        dim = next(dim for dim, axis in enumerate(self.axes) if axis is None and len(self.place[dim]) > 1)
        places = (_with(self.place, dim, range(index, index + 1)) for index in self.place[dim])
        return [
            Piece((source,), self.box, place, self.axes) for source, place in zip(self.sources, places, strict=True)
        ]


class LazyTensor:
    """An immutable description of a tensor. It has torch's operations that are views, and others raise NotAView."""

    __slots__ = ("pieces", "shape")

    def __init__(self, shape: Shape, pieces: Sequence[Piece]) -> None:
        self.shape, self.pieces = shape, pieces

    @property
    def sources(self) -> list[Any]:
        return [source for piece in self.pieces for source in piece.sources]

    def take(self, dim: int, indices: range) -> "LazyTensor":
        """Return a slice along one axis."""
        if indices == range(self.shape[dim]):
            return self
        pieces = (_taken(piece, dim, indices) for piece in self.pieces)
        return LazyTensor(_with(self.shape, dim, len(indices)), [piece for piece in pieces if piece])

    def region(self, region: Region) -> "LazyTensor":
        """Return the outer product of some runs along each axis."""
        result = self
        for dim, runs in enumerate(region):
            parts = [result.take(dim, run) for run in runs]
            result = parts[0] if len(parts) == 1 else cat(parts, dim)
        return result

    def unbind(self) -> list["LazyTensor"]:
        """Return the tensors along the first axis, in time linear in their number."""
        rows: list[list[Piece]] = [[] for _ in range(self.shape[0])]
        for piece in self.pieces:
            for index in piece.place[0]:
                if row := _taken(piece, 0, range(index, index + 1)):
                    rows[index].append(Piece(row.sources, row.box, row.place[1:], row.axes[1:]))
        return [LazyTensor(self.shape[1:], pieces) for pieces in rows]

    def transpose(self, dim0: int, dim1: int) -> "LazyTensor":
        def swapped(items: tuple[Any, ...]) -> tuple[Any, ...]:
            return _with(_with(items, dim0, items[dim1]), dim1, items[dim0])

        pieces = [Piece(piece.sources, piece.box, swapped(piece.place), swapped(piece.axes)) for piece in self.pieces]
        return LazyTensor(swapped(self.shape), pieces)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple["LazyTensor", ...]:
        length = self.shape[dim]
        stops = [*range(sizes, length, sizes), length] if isinstance(sizes, int) else list(accumulate(sizes))
        if stops[-1] != length:
            raise CheckpointError(f"{self} cannot be split into {sizes} along axis {dim}, as the model asks.")
        return tuple(self.take(dim, range(start, stop)) for start, stop in pairwise([0, *stops]))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["LazyTensor", ...]:
        return self.split(ceil_div(self.shape[dim], chunks), dim)

    def contiguous(self) -> "LazyTensor":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        first = [options.pop(name) for name in ("input", "tensor", "tensors") if name in options]
        return _VIEWS.get(function, _needs_values)(*first, *args, **options)

    def __getattr__(self, name: str) -> NoReturn:
        raise NotAView(name)

    def __repr__(self) -> str:
        return f"{listing(dict.fromkeys(source.name for source in self.sources), 2)} {self.shape}"


def lazy(source: QuantizedTensor, region: Region | None = None) -> LazyTensor:
    """Return a weight, or a region of it. The region's runs may have steps."""
    shape, boxes, axes = _boxes(source.shape, region)
    return LazyTensor(shape, [Piece((source,), box, place, axes) for box, place in boxes])


def cat(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    _check_alike(parts, lambda part: _with(part.shape, dim, 0))
    pieces = []
    start = 0
    for part in parts:
        pieces += [_placed(piece, dim, moved(piece.place[dim], start)) for piece in part.pieces]
        start += part.shape[dim]
    return LazyTensor(_with(parts[0].shape, dim, start), pieces)


def stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Neighbours that are the same boxes of like weights share pieces, so that a thousand experts compile as one."""
    _check_alike(parts, lambda part: part.shape)
    dim %= len(parts[0].shape) + 1
    pieces = []
    start = 0
    for _, neighbours in groupby(parts, _signature):
        alike = list(neighbours)
        slots = range(start, start + len(alike))
        start = slots.stop
        for same in zip(*[part.pieces for part in alike], strict=True):
            sources = tuple([source for piece in same for source in piece.sources])
            first = same[0]
            place = _inserted(first.place, dim, slots)
            pieces.append(Piece(sources, first.box, place, _inserted(first.axes, dim, None)))
    return LazyTensor(_inserted(parts[0].shape, dim, len(parts)), pieces)


def stack_weights(sources: Sources[Any]) -> LazyTensor:
    """Return `stack` of whole weights, without describing each of them first."""
    runs: list[tuple[tuple[Encoding, Shape], Sequence[QuantizedTensor]]] = []
    for run in sources.runs:
        if isinstance(run, Series):
            runs.append((_form(run.sample), run))
        else:
            runs += [(form, tuple(neighbours)) for form, neighbours in groupby(run, _form)]
    parts = []
    for (_, shape), neighbours in groupby(runs, itemgetter(0)):
        first, *others = (run for _, run in neighbours)
        alike = Sources([first, *others]) if others else first
        box = tuple(map(range, shape))
        piece = Piece(alike, box, (range(len(alike)), *box), (None, *range(len(box))))
        parts.append(LazyTensor((len(alike), *shape), [piece]))
    return cat(parts)


def interleave(parts: Sequence[LazyTensor], dim: int) -> LazyTensor:
    _check_alike(parts, lambda part: part.shape)
    count = len(parts)
    pieces = []
    for turn, part in enumerate(parts):
        for piece in part.pieces:
            old = piece.place[dim]
            pieces.append(_placed(piece, dim, range(old.start * count + turn, old.stop * count, old.step * count)))
    return LazyTensor(_with(parts[0].shape, dim, count * parts[0].shape[dim]), pieces)


def pad(tensor: LazyTensor, shape: Shape | None) -> LazyTensor:
    """Return the tensor followed by rows of zeros, up to `shape`."""
    if shape is None or shape == tensor.shape:
        return tensor
    place = (range(tensor.shape[0], shape[0]), *map(range, shape[1:]))
    return LazyTensor(shape, [*tensor.pieces, Piece((), place, place, tuple(range(len(shape))))])


def _needs_values(*args: object, **options: object) -> NoReturn:
    raise NotAView


_VIEWS: dict[Any, Callable[..., Any]] = {
    torch.cat: cat,
    torch.stack: stack,
    torch.chunk: LazyTensor.chunk,
    torch.split: LazyTensor.split,
    torch.transpose: LazyTensor.transpose,
}
# Python looks operators up on the class, so `__getattr__` does not see them.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "lshift", "rshift")
_REFLECTED = tuple(f"r{name}" for name in _ARITHMETIC)
for _name in (*_ARITHMETIC, *_REFLECTED, "getitem", "len", "neg", "abs", "lt", "le", "gt", "ge"):
    setattr(LazyTensor, f"__{_name}__", _needs_values)
LazyTensor.__bool__ = lambda self: True  # type: ignore[attr-defined]


@lru_cache(maxsize=1024)
def _boxes(shape: Shape, region: Region | None) -> tuple[Shape, list[tuple[Box, Box]], tuple[int, ...]]:
    """Return a region's shape, its boxes with their places in it, and its axes."""
    region = whole(shape) if region is None else region
    boxes = list(zip(product(*region), product(*map(places_of, region)), strict=True))
    return region_shape(region), boxes, tuple(range(len(shape)))


def _taken(piece: Piece, dim: int, indices: range) -> Piece | None:
    """Return what a slice of the lazy tensor keeps of a piece. `picks` are the positions in the piece that it keeps."""
    place, axis = piece.place[dim], piece.axes[dim]
    if indices.step == 1:
        first, kept = within(place, indices.start, indices.stop)
        new_place = moved(kept, -indices.start)
        picks = slice(first, first + len(kept))
    elif place.step == 1:
        first, kept = within(indices, place.start, place.stop)
        new_place = range(first, first + len(kept))
        picks = slice(kept.start - place.start, kept.stop - place.start, kept.step)
    else:
        raise NotAView("every nth of every mth index")
    if not kept:
        return None
    sources = piece.sources[picks] if axis is None and len(place) > 1 else piece.sources
    box = piece.box if axis is None else _with(piece.box, axis, piece.box[axis][picks])
    return Piece(sources, box, _with(piece.place, dim, new_place), piece.axes)


def _signature(part: LazyTensor) -> object:
    """Return a key that is equal for tensors that can share pieces. A piece counts sources along one axis only."""
    return [
        (piece.sources[0].encoding, piece.sources[0].shape, piece.box, piece.place, piece.axes)
        if len(piece.sources) == 1
        else object()
        for piece in part.pieces
    ]


def _check_alike(parts: Sequence[LazyTensor], key: Callable[[LazyTensor], Shape]) -> None:
    if not all(isinstance(part, LazyTensor) for part in parts):
        raise NotAView("joining with a real tensor")
    first = key(parts[0])
    for part in parts:
        if key(part) != first:
            raise CheckpointError(f"The model joins {parts[0]} with {part}, but their shapes do not allow it.")


def _placed(piece: Piece, dim: int, indices: range) -> Piece:
    return Piece(piece.sources, piece.box, _with(piece.place, dim, indices), piece.axes)


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    index %= len(items)
    return (*items[:index], item, *items[index + 1 :])


def _inserted(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index:])
