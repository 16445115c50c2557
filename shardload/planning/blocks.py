"""Weights that share their cuts. Each kind of block knows which layouts suit it, and each rank's regions."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardload.boxes import Region, Shape, ceil_div, narrowed, share, whole
from shardload.catalog.weights import Weight
from shardload.formats.encoding import WHOLE
from shardload.planning.layout import Layout, Position
from shardload.planning.rules import COLWISE, ROWWISE

Share = tuple[Weight, Region]


@dataclass
class Block:
    """Whole on every rank of its stage."""

    name: str
    weights: list[Weight]

    def check(self, layout: Layout) -> None:
        """Raise if any rank of the layout cannot have its share."""

    def shares(self, layout: Layout, position: Position) -> Iterator[Share]:
        for weight in self.weights:
            yield weight, self.region(weight, layout, position)

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        return whole(weight.shape)

    def all_shares(self, layout: Layout) -> Iterator[Share]:
        """Every way in which any rank cuts the last two axes of these weights."""
        for index in range(layout.tp):
            yield from self.shares(layout, Position(tp=index))

    def uncovered(self) -> list[Weight]:
        """The weights that are whole only because no rule knows them."""
        return []

    def padded_shape(self, weight: Weight, layout: Layout, position: Position) -> Shape | None:
        """The shape of a rank's tensor, if that is more than its region's."""
        return None


class Uncovered(Block):
    def uncovered(self) -> list[Weight]:
        return self.weights


class Vocabulary(Block):
    """The embedding or the head."""

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        if not self._has_rows(weight):
            return whole(weight.shape)
        rows, real = self._padded_rows(weight, layout, position), weight.shape[0]
        return narrowed(whole(weight.shape), 0, (range(min(rows.start, real), min(rows.stop, real)),))

    def padded_shape(self, weight: Weight, layout: Layout, position: Position) -> Shape | None:
        if not self._has_rows(weight):
            return None
        return (len(self._padded_rows(weight, layout, position)), *weight.shape[1:])

    def _has_rows(self, weight: Weight) -> bool:
        return weight.role.leaf in ("weight", "bias") and bool(weight.shape)

    def _padded_rows(self, weight: Weight, layout: Layout, position: Position) -> range:
        multiple = layout.vocab_multiple or 1
        return share(ceil_div(weight.shape[0], multiple) * multiple, layout.tp, position.tp)


@dataclass
class Declared(Block):
    """One module, cut as the caller's rule says: "colwise" by outputs, with the bias, and "rowwise" by inputs."""

    style: str

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        region, matrix = whole(weight.shape), len(weight.shape) > 1
        axis = {COLWISE: 0, ROWWISE: 1 if matrix else None}.get(self.style)
        if axis is None or not weight.shape or weight.shape == (1,):
            return region
        unit = max(grid_unit(each, axis) for each in self.weights) if layout.align == "group" else layout.align
        return narrowed(region, axis, (share(weight.shape[axis], layout.tp, position.tp, unit),))


def grid_unit(weight: Weight, axis: int) -> int:
    """How many elements along an axis share a scale, in a group or a block."""
    if not weight.encoding.quantized:
        return 1
    cell = weight.encoding.cell[axis % len(weight.shape) - len(weight.shape)]
    return 1 if cell == WHOLE else cell
